"""Moving windows, and their derivatives. sequences/moving.h has the method."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.extremes import real_extreme
from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering.operations import Operation, Shard, aligned
from jaxreduce._primitives import labelled
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import (
    exponent_of,
    keep,
    ordinal,
    power_of_two,
    reciprocal,
    scaled,
    widen,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.slopes import sloped

CUDA_STEPS = 16  # kSteps in cuda/moving.cu


@dataclasses.dataclass(frozen=True)
class Moving(Operation):
    """Along one label. A sum that keeps its NaNs is linear, and transposes to one in reverse."""

    along: int
    op: str
    window: int
    min_count: int
    ddof: float
    skip_nan: bool

    def _scratch(self, x: Array) -> Any:
        pieces = x.shape[0] * x.shape[2] * ((x.shape[1] + CUDA_STEPS - 1) // CUDA_STEPS)
        total_bytes = find(self.op, x.dtype).state_bytes + 24
        return pieces * (1 + 3 * total_bytes * (self.window >= 2 * CUDA_STEPS)) + (1 << 21)

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        (result,), (labels,), (x,) = shard.signature.results, shard.signature.operands, values
        axis, dtype = labels.index(self.along), jnp.dtype(result.dtype)
        view = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
        options = ffi.rounding(dtype) | {
            "op": self.op,
            "window": np.int64(self.window),
            "min_count": np.int64(self.min_count),
            "ddof": np.float64(self.ddof),
            "skip_nan": self.skip_nan,
        }
        with jax.enable_x64(True):
            if not dtypes.is_inexact(x.dtype):
                view = view.astype(np.float64 if x.dtype.itemsize >= 4 else np.float32)
            (found,) = ffi.on_sequences(
                shard.platform, "moving", [(x.shape, dtype)], [view], self._scratch(view), **options
            )
        return [aligned(found, labels, result.labels)]

    def tangent(self, signature: Signature, again: Any, primals: Any, tangents: Any) -> Array:
        assert not self.skip_nan, "the others are inside a `differentiable` function"
        return again(*tangents)

    def transpose(self, signature: Signature, cotangent: Array, *values: Any) -> list[Array | None]:
        (labels,), (result,) = signature.operands, signature.results
        cotangent = lax.transpose(cotangent, [result.labels.index(n) for n in labels])
        return [Windows(labels.index(self.along), self.window).leading_total(cotangent)]

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        (result,), (labels,) = signature.results, signature.operands
        x = aligned(values[0], labels, result.labels).astype(dtypes.working(values[0].dtype))
        windows = Windows(result.labels.index(self.along), self.window)
        live = ~jnp.isnan(x) | (not self.skip_nan)
        count = live.astype(x.dtype)
        start = {"min": np.inf, "max": -np.inf}.get(self.op, 0)

        def join(a: Any, b: Any) -> Any:
            n = a[0] + b[0]
            if self.op in ("var", "std"):
                gap, share = b[1] - a[1], b[0] / jnp.maximum(n, 1)
                return n, a[1] + gap * share, a[2] + b[2] + gap * (gap * a[0] * share)
            return n, {"min": lax.min, "max": lax.max}.get(self.op, lax.add)(a[1], b[1]), a[2]

        terms = count, keep(live, x, start), count * 0 * keep(live, x)
        count, value, squares = windows.by_doubling(join, terms, (0, start, 0))
        variance = keep(count > self.ddof, squares / (count - self.ddof), np.nan)
        value = {"mean": value / count, "var": variance, "std": jnp.sqrt(variance)}.get(
            self.op, value
        )
        return [keep(count >= self.min_count, value, np.nan).astype(result.dtype)]


class Windows(NamedTuple):
    axis: int
    size: int

    def _bind(self, x: Array, dtype: DType, op: str, *options: Any) -> Array:
        result = labelled.along(x.shape, (), dtype)
        signature = Signature((result.labels,), (result,), (self.axis,))
        return labelled.bind(Moving(self.axis, op, self.size, *options), signature, [x])[0]

    def reduce(self, x: Array, op: str, min_count: int, ddof: float, dtype: DType) -> Array:
        return self._bind(x, dtype, op, min_count, ddof, True)

    def total(self, x: Array) -> Array:
        return self._bind(x, x.dtype, "sum", 0, 0.0, False)

    def leading_total(self, x: Array) -> Array:
        """Of the window that starts with each element."""
        return jnp.flip(self.total(jnp.flip(x, self.axis)), self.axis)

    def by_doubling(self, join: Callable[..., Any], terms: Any, identity: Any) -> Any:
        """Each window, by XLA's operations on tuples of arrays. The time grows as its logarithm."""

        def earlier(arrays: Any, steps: int) -> Any:
            widths = [
                (steps, -steps, 0) if d == self.axis else (0, 0, 0) for d in range(terms[0].ndim)
            ]
            return [
                lax.pad(x, x.dtype.type(fill), widths)
                for x, fill in zip(arrays, identity, strict=True)
            ]

        found = terms
        for bit in reversed(range(self.size.bit_length() - 1)):
            found = join(found, earlier(found, self.size >> bit + 1))
            if self.size >> bit & 1:
                found = join(found, earlier(terms, (self.size >> bit) - 1))
        return found


def _extreme_tangent(windows: Windows, x: Array, dx: Array, lowest: bool) -> Array:
    """Tied elements share evenly."""

    def join(a: Any, b: Any) -> Any:
        best = jnp.maximum(a[0], b[0])
        return best, *(keep(a[0] == best, a[k]) + keep(b[0] == best, b[k]) for k in (1, 2))

    keys, live = -ordinal(x) if lowest else ordinal(x), ~jnp.isnan(x)
    last = keys.dtype.type(jnp.iinfo(keys.dtype).min)
    terms = keep(live, keys, last), live.astype(x.dtype), dx
    _, ties, total = windows.by_doubling(join, terms, (last, 0, 0))
    return total * reciprocal(ties)


def _deviations_dot(windows: Windows, x: Array, dx: Array) -> Array:
    """sum((x - mean) dx) for each window, without cancelling at any offset.

    Every window has just one element whose place is a multiple of its size, and that is its center.
    An element meets two such centers, so the windows of the even and of the odd ones go apart.
    """
    of = functools.partial(moving, None, windows=windows, op="mean", min_count=1, ddof=0.0)
    place = lax.broadcasted_iota(
        np.int32, [n if d == windows.axis else 1 for d, n in enumerate(x.shape)], windows.axis
    )
    is_odd, live = place // windows.size % 2 == 1, ~jnp.isnan(x)
    centers = lax.stop_gradient(keep(live, x, of(lax.stop_gradient(x))))
    centers = keep((place % windows.size == 0) & jnp.isfinite(centers), centers)
    following = keep(place % windows.size != 0, windows.leading_total(centers))
    own, moved = windows.total(centers), windows.total(dx)

    def for_windows(wanted: Array) -> Array:
        u = keep(live, x) - keep(wanted, own, following)
        return windows.total(sloped(u, dx)) - sloped(of(keep(live, u, x)), moved)

    return keep(is_odd, for_windows(is_odd), for_windows(~is_odd))


def _within_range(windows: Windows, x: Array) -> tuple[Array, Array]:
    """Each sequence in a unit, which is 1 unless it lies near an end of the range."""
    most = jnp.finfo(x.dtype).maxexp
    sizes = keep(jnp.isfinite(x), exponent_of(x), -most)
    size = real_extreme(Along((windows.axis,)), sizes, None, lowest=False)
    exponent = keep(
        size > most - 8, jnp.full_like(size, 8), keep(size < -most / 2, size + most // 2)
    )
    return scaled(x, power_of_two(-exponent)), power_of_two(exponent)


@differentiable
def moving(
    groups: None, x: Array, *, windows: Windows, op: str, min_count: int, ddof: float
) -> Array:
    return windows.reduce(x, op, min_count, ddof, dtypes.inexact_of(x.dtype))


@moving.derivative
def _(groups: None, x: Array, dx: Array, **options: Any) -> tuple[Array, Array]:
    """An output with too few terms is a constant, and so is one of constant data."""
    value, windows, op = moving(None, x, **options), options["windows"], options["op"]
    wide, live = widen(x), ~jnp.isnan(x)
    dx, count = keep(live, widen(dx)), windows.total(live.astype(wide.dtype))
    if op in ("min", "max"):
        tangent = _extreme_tangent(windows, wide, dx, lowest=op == "min")
    elif op in ("sum", "mean"):
        tangent = windows.total(dx) * reciprocal(count) if op == "mean" else windows.total(dx)
    else:
        wide, unit = _within_range(windows, wide)
        dx = dx if op == "std" else dx * unit
        slope = reciprocal(moving(None, wide, **options)) if op == "std" else 2
        slope *= reciprocal(count - options["ddof"])
        tangent = sloped(slope, _deviations_dot(windows, wide, dx))
    return value, keep((count >= options["min_count"]) & (count > options["ddof"]), tangent)
