"""Ordinary work that lies beside the eight layouts: other dtypes, tables, small blocks and NaN."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, jitted
from reductions import IN_JAX, normal, tolerance
from segments import make_ids

import jaxreduce as jr


def _contest(ours: Callable[..., Any], theirs: Callable[..., Any], *arrays: jax.Array) -> Contest:
    wide = [x.astype(np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x for x in arrays]
    contenders = {"ours": jitted(ours, *arrays), "jax": jitted(theirs, *arrays)}
    slack = tolerance(arrays[0].real.dtype)
    return Contest(sum(x.nbytes for x in arrays), contenders, jax.jit(theirs)(*wide), slack)


def _values(name: str, dtype: str, shape: tuple[int, ...]) -> jax.Array:
    if dtype == "bool":
        return normal(shape, np.float32) > 2
    if dtype == "complex64":
        return normal(shape, np.float32) * (1 + 2j)
    return normal(shape, dtype, name == "prod", {"int32": 100}.get(dtype, 0.001))


def _segments(name: str, dtype: str, shape: tuple[int, ...], segments: int) -> Contest:
    ours, theirs = (
        functools.partial(getattr(home, f"segment_{name}"), num_segments=segments)
        for home in (jr, jax.ops)
    )
    return _contest(
        ours, theirs, _values(name, dtype, shape), make_ids("uniform", shape[0], segments)
    )


def _along(name: str, dtype: str, shape: tuple[int, ...], gaps: bool = False) -> Contest:
    x = _values(name, dtype, shape)
    x = jnp.where(normal(shape, np.float32) > 2.33, jnp.nan, x) if gaps else x
    theirs = IN_JAX.get(name) or getattr(jnp, name)
    return _contest(lambda x: getattr(jr, name)(x, 1), lambda x: theirs(x, 1), x)


def _distances(points: int, dimensions: int) -> Contest:
    def gradient(distance: Callable[..., jax.Array]) -> Callable[..., Any]:
        def pull_back(a: jax.Array, b: jax.Array, weights: jax.Array) -> Any:
            return jax.vjp(lambda a, b: distance(a[:, None], b[None]), a, b)[1](weights)

        return pull_back

    a, weights = normal((points, dimensions), np.float32), normal((points, points), np.float32, 1)
    ours = gradient(lambda a, b: jr.squared_distance(a, b, -1))
    return _contest(ours, gradient(lambda a, b: jnp.sum((a - b) ** 2, -1)), a, a[::-1] + 1, weights)


def awkward(size: int, peers: bool) -> Iterator[Cell]:
    """The sizes are fixed."""
    n = 1 << 21
    tables = [("sum", "int32", 4, 1000), ("max", "float32", 4, 1000), ("prod", "float32", 4, 1000)]
    tables += [("sum", "float32", width, 1000) for width in (1, 2, 3, 9, 16, 32, 64)]
    tables += [
        (*kind, 1, 10_000) for kind in (("max", "float32"), ("sum", "int32"), ("sum", "float64"))
    ]
    for name, dtype, width, segments in tables:
        label = f"segment_{name} {dtype} {n // width} × {width} into {segments}"
        yield label, functools.partial(_segments, name, dtype, (n // width, width), segments)
    yield (
        "segment_sum float32 64 × 128 into 50000",
        functools.partial(_segments, "sum", "float32", (64, 128), 50_000),
    )

    for shape in ((32_768, 8, 8), (65_536, 8, 4), (140_000, 5, 3)):
        for name, dtype in (
            ("any", "bool"),
            ("max", "int32"),
            ("prod", "float32"),
            ("sum", "float64"),
        ):
            yield f"{name} {dtype} {shape}", functools.partial(_along, name, dtype, shape)
    for shape in ((n // 2, 2), (n // 8, 8)):
        yield f"sum complex64 {shape}", functools.partial(_along, "sum", "complex64", shape)
    for name in ("sum", "l2_norm"):
        for shape in ((n // 4096, 4096), (n // 4, 4)):
            yield (
                f"{name} float64 {shape}, 1% NaN",
                functools.partial(_along, name, "float64", shape, True),
            )
    for dimensions in (3, 16):
        yield (
            f"gradient of squared_distance, 2000 × 2000 × {dimensions}",
            functools.partial(_distances, 2000, dimensions),
        )


def ties(size: int, peers: bool) -> Iterator[Cell]:
    """Results that bounds alone often cannot decide."""
    n = 1 << 21

    def deviation(shape: tuple[int, int], axis: int, constant: bool = False) -> Contest:
        x = normal(shape, np.float64)
        x = x[:, :1] + jnp.zeros_like(x) if constant else x
        contest = _contest(lambda x: jr.std(x, axis), lambda x: jnp.std(x, axis), x)
        return dataclasses.replace(contest, expected=np.zeros(len(x))) if constant else contest

    def average(length: int) -> Contest:
        x, weights = normal((n // length, length), np.float64), jnp.full(length, 0.1)
        return _contest(*(lambda x, w, m=m: m.average(x, 1, w) for m in (jr, jnp)), x, weights)

    yield "std of pairs in rows", functools.partial(deviation, (n // 2, 2), 1)
    yield "std of pairs in columns", functools.partial(deviation, (2, n // 2), 0)
    for length in (4, 8, 64, 4096):
        shape = (n // length, length)
        yield f"std of constant rows of {length}", functools.partial(deviation, shape, 1, True)
        yield f"average of {length} equal weights", functools.partial(average, length)
