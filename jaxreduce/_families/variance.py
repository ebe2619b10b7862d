"""Sums of squared differences: from the mean, or from a second operand."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._families.mean import mean_tangent
from jaxreduce._families.norms import in_unit_of_one, root_with_parts
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Axes, Call, Operands, Outputs
from jaxreduce._kernels.catalogue import Kernel
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.ffi import is_static
from jaxreduce._lowering.specs import common_spec
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import (
    add_all,
    converted,
    inner,
    keep,
    nan_where,
    scaled,
    times,
    widen,
)
from jaxreduce._primitives.groups import Along, Groups
from jaxreduce._primitives.ieee import divided
from jaxreduce._primitives.integers import in_two, is_long_integer
from jaxreduce._primitives.linear import stretched_axes, total
from jaxreduce._primitives.slopes import sloped, sloped_inner
from jaxreduce._primitives.stand_ins import XlaReductions, stands_in_for
from jaxreduce._primitives.stored import stored, with_stored_cotangent

Parts = tuple[str, ...]


def degrees_of_freedom(size: Array, ddof: Array | float) -> Array:
    return nan_where(size <= ddof, size - ddof)


def _ddof(known: float | None, traced: Array | None, dtype: DType) -> Array | float:
    return known or 0.0 if traced is None else traced.astype(dtype)


@stands_in_for("var", "std", "var_about", "std_about", "squared_distance")
def _(xla: XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    x, size = operands.x, xla.size(operands.x.dtype)
    center = times(xla.sum(x), 1 / size) if operands.y is None else operands.y
    degrees = degrees_of_freedom(size, _ddof(call.ddof, operands.initial, size.dtype))
    deviations = x - xla.spread(center)
    value = xla.sum(inner(deviations, deviations))
    value = value / degrees if call.kernel.divides else value
    found = in_unit_of_one(jnp.sqrt(value) if call.kernel.root else value)
    return found | {"degrees": degrees, "mean": center, "residual": jnp.zeros_like(center)}


def _deviations(
    kernel: Kernel, live: Array | None, x: Array, centers: list[Array], found: Outputs
) -> tuple[Array, float]:
    """An array and a factor, whose product is 2 (x - center), or (x - center) / std for a root.

    The center comes in pieces. Where the result could be in range, their difference is too.
    """
    if kernel.root:
        live = keep(live, found["scaled"] != 0, False)
        terms = [scaled(keep(live, v), 1 / found["unit"]) for v in (x, *centers)]
        return times(
            functools.reduce(jnp.subtract, terms), divided(1, keep(live, found["scaled"], 1))
        ), 1
    terms = [keep(live, v * 0.5 if kernel.divides else v) for v in (x, *centers)]
    return functools.reduce(jnp.subtract, terms), 4 if kernel.divides else 2


def _tangents(tangent: Array, found: Outputs) -> Outputs:
    return {"value": tangent} | ({"scaled": tangent / found["unit"]} if "unit" in found else {})


def _share_of_ddof(kernel: Kernel, value: Array, degrees: Array, change: Any) -> Array | None:
    """d var = var d ddof / degrees."""
    if change is None:
        return None
    return sloped(widen(value) / degrees * (0.5 if kernel.root else 1), change)


@differentiable
def variance(
    groups: Groups,
    x: Array,
    traced_ddof: Array | None,
    *,
    kernel: Kernel,
    ddof: float | None,
    dtype: DType,
    parts: Parts = (),
) -> Outputs:
    """The variance, or its root. The mean and its residual are complex if `x` is."""
    center = dtypes.complex_of(dtype) if dtypes.is_complex(x.dtype) else dtype
    outputs = {"value": dtype} | {n: center if n in ("mean", "residual") else dtype for n in parts}
    return groups.reduce(kernel, outputs, x, initial=traced_ddof, ddof=ddof)


@variance.derivative
def _(
    groups: Groups,
    x: Array,
    traced_ddof: Array | None,
    dx: Array | None,
    dddof: Array | None,
    *,
    dtype: DType,
    parts: Parts = (),
    **options: Any,
) -> tuple[Outputs, Outputs]:
    """d var = sum(2 (x - mean) . dx) / degrees, and d std = d var / (2 std)."""
    kernel, live = options["kernel"], groups.live(x)
    needed = ("degrees", "mean", "residual", *("scaled", "unit") * kernel.root)
    run = functools.partial(variance, groups, x, traced_ddof, **options)
    result, found = root_with_parts(run, dtype, parts, needed)
    shares = [_share_of_ddof(kernel, found["value"], found["degrees"], dddof)]
    tangents = {} if dddof is None else {"degrees": -dddof}
    if dx is not None:
        dx, spread = widen(dx, dtype), {name: groups.spread(found[name]) for name in needed}
        if groups.may_be_empty and kernel.root:
            spread["unit"] = keep(live, spread["unit"], 1)
        centers = [spread["mean"], spread["residual"]]
        deviations, factor = _deviations(kernel, live, widen(x, dtype), centers, spread)
        degrees = keep(live if groups.may_be_empty else None, spread["degrees"], 1)
        slope = times(deviations, keep(live, divided(factor, degrees)))
        shares.append(groups.total(sloped_inner(slope, dx), live))
        tangents |= {"mean": mean_tangent(groups, live, dx)} if "mean" in parts else {}
    return result, _tangents(add_all(shares), found) | tangents


def _is_pairwise(x: Array, y: Array) -> bool:
    shape = Operands(x, y).shape()
    return bool(stretched_axes(x.shape, shape) and stretched_axes(y.shape, shape))


def _goes_by_feature(groups: Along, x: Array, y: Array) -> bool:
    """Whether there are so many pairs that a loop over the reduced axis costs nothing."""
    shape = Operands(x, y).shape()
    if len(groups.axes) != 1 or not is_static(shape) or not _is_pairwise(x, y):
        return False
    (axis,) = groups.axes
    is_whole = not common_spec([jax.typeof(v) for v in Operands(x, y, groups.mask).present()])[axis]
    return is_whole and shape[axis] > 1 and math.prod(shape) >= shape[axis] << 16


def _by_feature(function: Callable[..., Array], axis: int, arrays: Any) -> Array:
    """The sum of `function` over slices along `axis`. XLA vectorises those, and not the whole."""

    @jax.checkpoint
    def at(index: Any, arrays: Any) -> Array:
        def slice_of(v: Array) -> Array:
            return lax.dynamic_index_in_dim(v, index if v.shape[axis] > 1 else 0, axis, False)

        return function(*jax.tree.map(slice_of, arrays))

    features = max(v.shape[axis] for v in jax.tree.leaves(arrays))
    total = lax.fori_loop(1, features, lambda i, total: total + at(i, arrays), at(0, arrays))
    return jnp.expand_dims(total, axis)


@differentiable
def _distance(
    groups: Along,
    x: Array,
    y: Array,
    traced_ddof: Array | None,
    *,
    kernel: Kernel,
    ddof: float | None,
    dtype: DType,
    parts: Parts = (),
) -> Outputs:
    outputs = dict.fromkeys(("value", *parts), dtype)
    return groups.reduce(kernel, outputs, x, y, initial=traced_ddof, ddof=ddof)


@_distance.derivative
def _(
    groups: Along,
    x: Array,
    y: Array,
    traced_ddof: Array | None,
    dx: Array | None,
    dy: Array | None,
    dddof: Array | None,
    *,
    dtype: DType,
    parts: Parts = (),
    **options: Any,
) -> tuple[Outputs, Outputs]:
    """As for the variance, with y for the mean and dx - dy for dx."""
    kernel, live = options["kernel"], groups.live(x)
    run = functools.partial(_distance, groups, x, y, traced_ddof, **options)
    if kernel.root or parts:
        result, found = root_with_parts(run, dtype, parts, ("scaled", "unit"))
    else:
        result, found = run(dtype=dtype), {}

    def tangent_of(
        axes: Axes, found: Outputs, live: Array | None, x: Array, y: Array, dx: Any, dy: Any
    ) -> Array:
        def share(a: Array, b: Array, da: Array) -> Array:
            deviations, factor = _deviations(
                kernel, live, widen(a, dtype), [widen(b, dtype)], found
            )
            # XLA's fused sum, since ours would store the broadcast product.
            terms = sloped_inner(deviations, times(widen(da, dtype), factor), fusing=True)
            return jnp.sum(keep(live, terms), axes, keepdims=True)

        # XLA would store a broadcast that the two shares had in common, so barriers set one apart.
        in_y = None if dy is None else with_stored_cotangent(share(stored(y), stored(x), dy))
        return add_all([None if dx is None else share(x, y, dx), in_y])

    arrays = found, live, x, y, dx, dy
    if dx is None and dy is None:
        tangent = jnp.zeros_like(widen(result["value"]))
    elif _goes_by_feature(groups, x, y):
        tangent = _by_feature(functools.partial(tangent_of, ()), groups.axes[0], arrays)
    else:
        tangent = tangent_of(groups.axes, *arrays)
    if groups.devices:
        tangent = total(tangent, (), devices=groups.devices)
    if kernel.divides:
        size = groups.count(live, Operands(x, y, live).shape(), tangent.dtype)
        degrees = degrees_of_freedom(size, _ddof(options["ddof"], traced_ddof, size.dtype))
        of_ddof = _share_of_ddof(kernel, result["value"], degrees, dddof)
        tangent = add_all([sloped(divided(1, degrees), tangent), of_ddof])
    return result, _tangents(tangent, found)


def distance(
    groups: Along, x: Array, y: Array, traced_ddof: Array | None = None, **options: Any
) -> Outputs:
    """sum(|x - y|^2), divided and rooted as the kernel says."""
    run: Any = functools.partial(_distance, **options)
    x, y = _as_close_doubles(x, y)
    # Without the checkpoint, the slopes would be kept for the backward pass.
    return (jax.checkpoint(run) if _is_pairwise(x, y) else run)(groups, x, y, traced_ddof)


def _as_close_doubles(x: Array, y: Array) -> tuple[Array, Array]:
    """Operands with the same difference, where reading 64-bit integers as doubles would lose it."""
    long = [is_long_integer(v.dtype) for v in (x, y)]
    if not any(long) or dtypes.is_complex(x.dtype) or dtypes.is_complex(y.dtype):
        return x, y
    x_high, x_low, y_high, y_low = (
        piece
        for v, is_long in zip((x, y), long, strict=True)
        for piece in (
            in_two(v) if is_long else (converted(v, dtypes.FLOAT64), jnp.zeros((), float))
        )
    )
    large = (abs(x_high) >= 2.0**53) | (abs(y_high) >= 2.0**53)
    return (
        stored(jnp.where(large, x_high - y_high, converted(x, dtypes.FLOAT64))),
        stored(jnp.where(large, y_low - x_low, converted(y, dtypes.FLOAT64))),
    )
