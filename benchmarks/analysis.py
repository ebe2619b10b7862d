"""Cumulative sums, quantiles and group-by statistics."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, jitted
from jax import Array
from reductions import LAYOUTS, normal, place
from segments import SHAPES, make_ids

import jaxreduce as jr

FIVE = [0.05, 0.25, 0.5, 0.75, 0.95]


def cumsum(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(layout: str) -> Contest:
        shape, axis = place(layout, size, np.float32)
        x = normal(shape, np.float32)
        host = np.asarray(x)
        contenders = {
            "ours": jitted(lambda x: jr.cumsum(x, axis), x),
            "x + 1": jitted(lambda x: x + 1, x),
            "jax": jitted(lambda x: jnp.cumsum(x, axis), x),
            "numpy": lambda: np.cumsum(host, axis),
        }
        return Contest(x.nbytes, contenders, np.cumsum(host, axis, np.float64), 1e-7)

    for layout in list(LAYOUTS)[:-1]:
        yield f"cumsum {layout}", functools.partial(prepare, layout)


def quantiles(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(name: str, layout: str, *q: Any) -> Contest:
        shape, axis = place(layout, size, np.float32)
        x = normal(shape, np.float32)
        host = np.asarray(x)
        contenders = {
            "ours": jitted(lambda x: getattr(jr, name)(x, *q, axis), x),
            "numpy": lambda: getattr(np, name)(host, *q, axis),
        }
        return Contest(x.nbytes, contenders, contenders["numpy"](), 1e-6)

    for layout in LAYOUTS:
        yield f"median {layout}", functools.partial(prepare, "median", layout)
        yield f"five quantiles {layout}", functools.partial(prepare, "quantile", layout, FIVE)


def _plain_var(x: Array, ids: Array, segments: int, in_order: bool) -> Array:
    def total(v: Array) -> Array:
        return jax.ops.segment_sum(v, ids, segments, in_order)

    count = total(jnp.ones((len(x), *[1] * (x.ndim - 1)), x.dtype))
    return total((x - (total(x) / count)[ids]) ** 2) / count


def _plain_argmax(x: Array, ids: Array, segments: int, in_order: bool) -> Array:
    holds = x == jax.ops.segment_max(x, ids, segments, in_order)[ids]
    rows = jnp.where(holds, jax.lax.broadcasted_iota(np.int32, x.shape, 0), len(x))
    first = jax.ops.segment_min(rows, ids, segments, in_order)
    return jnp.where(first < len(x), first, -1).astype(int)


def group_by(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(name: str, kind: str, shape: tuple[int, ...], segments: int) -> Contest:
        x, ids = normal(shape, np.float32), make_ids(kind, shape[0], segments)
        plain = {"var": _plain_var, "argmax": _plain_argmax}[name]
        ours, theirs, wide = (
            jitted(lambda x, ids, f=f: f(x, ids, segments, kind == "sorted"), v, ids)
            for f, v in ((getattr(jr, f"segment_{name}"), x), (plain, x), (plain, x.astype(float)))
        )
        return Contest(x.nbytes, {"ours": ours, "jax": theirs}, wide(), 1e-7 * (name == "var"))

    shrink = max((256 << 20) // size, 1)
    for name in ("var", "argmax"):
        for kind in ("sorted", "uniform"):
            for rows, trailing, segments in SHAPES:
                shape = (rows // shrink, *trailing)
                yield (
                    f"{name} {kind} {shape} into {segments}",
                    functools.partial(prepare, name, kind, shape, segments),
                )


def weighted_means(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(layout: str) -> Contest:
        shape, axis = place(layout, size, np.float32)
        x, along = normal(shape, np.float32), np.atleast_1d(axis)[-1]
        w = abs(normal([n if d == along else 1 for d, n in enumerate(shape)], np.float32)) + 1
        gaps = jnp.where(x > 2, np.nan, x)
        contenders = {
            "ours": jitted(lambda x, w: jr.average(x, axis, w, skip_nan=True), gaps, w),
            "jr.sum": jitted(lambda x: jr.sum(x, axis), x),
        }
        live = jnp.where(x > 2, 0, w.astype(float))
        return Contest(x.nbytes, contenders, (x * live).sum(axis) / live.sum(axis), 1e-7)

    for layout in list(LAYOUTS)[1:]:
        yield f"average {layout}", functools.partial(prepare, layout)
