"""Segment reductions, beside jax.ops."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import ON_GPU, Cell, Contest, jitted
from reductions import normal

import jaxreduce as jr

# Rows, their shape and segments, for an input size of 256 MiB or more.
SHAPES = [
    (1 << 24, (), 10),
    (1 << 24, (), 10_000),
    (1 << 24, (), 1 << 22),
    (1 << 20, (64,), 100_000),
    (1 << 16, (1024,), 50_257),
]


def make_ids(kind: str, rows: int, segments: int) -> jax.Array:
    rng = np.random.default_rng(0)
    ids = rng.integers(0, segments, rows, np.int32)
    if kind == "zipf":  # the probability of id k falls as 1 / k, and one more has half the rows
        ids = np.where(rng.random(rows) < 0.5, 0, segments ** rng.random(rows)).astype(np.int32)
    return jnp.asarray(np.sort(ids) if kind == "sorted" else ids)


def plain_logsumexp(x: jax.Array, ids: jax.Array, segments: int, in_order: bool) -> jax.Array:
    peak = jax.ops.segment_max(x, ids, segments, in_order)
    return peak + jnp.log(jax.ops.segment_sum(jnp.exp(x - peak[ids]), ids, segments, in_order))


def plain_softmax(x: jax.Array, ids: jax.Array, segments: int, in_order: bool) -> jax.Array:
    terms = jnp.exp(x - jax.ops.segment_max(x, ids, segments, in_order)[ids])
    return terms / jax.ops.segment_sum(terms, ids, segments, in_order)[ids]


PLAIN: dict[str, Callable[..., jax.Array]] = {
    "sum": jax.ops.segment_sum,
    "logsumexp": plain_logsumexp,
    "softmax": plain_softmax,
}


def _cells(name: str, kinds: tuple[str, ...], dtypes: tuple[str, ...], size: int) -> Iterator[Cell]:
    def prepare(kind: str, dtype: str, shape: tuple[int, ...], segments: int) -> Contest:
        x, ids = normal(shape, dtype), make_ids(kind, shape[0], segments)

        def bound(function: Callable[..., jax.Array], data: jax.Array = x, **options: Any) -> Any:
            return jitted(
                lambda x, ids: function(x, ids, segments, kind == "sorted"), data, ids, **options
            )

        contenders = {"ours": bound(getattr(jr, f"segment_{name}")), "jax": bound(PLAIN[name])}
        if ON_GPU:
            contenders["deterministic"] = bound(
                PLAIN[name], compiler_options={"xla_gpu_deterministic_ops": True}
            )
        expected = bound(PLAIN[name], x.astype(np.float64))()
        return Contest(x.nbytes + ids.nbytes, contenders, expected, 4 * float(jnp.finfo(dtype).eps))

    shrink = max((256 << 20) // size, 1)
    for dtype in dtypes:
        for kind in kinds:
            for rows, trailing, segments in SHAPES:
                shape = (rows // shrink, *trailing)
                yield (
                    f"{name} {dtype} {kind} {shape} into {segments}",
                    functools.partial(prepare, kind, dtype, shape, segments),
                )


def sorted_segments(size: int, peers: bool) -> Iterator[Cell]:
    return _cells("sum", ("sorted",), ("float32", "bfloat16"), size)


def unsorted_segments(size: int, peers: bool) -> Iterator[Cell]:
    return _cells("sum", ("uniform", "zipf"), ("float32", "bfloat16"), size)


def segment_softmaxes(size: int, peers: bool) -> Iterator[Cell]:
    for name in ("logsumexp", "softmax"):
        yield from _cells(name, ("sorted", "uniform"), ("float32",), size)
