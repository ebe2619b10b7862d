"""Means, and sums and means with real weights. Their products are exact."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import (
    add_all,
    exponent_of,
    keep,
    power_of_two,
    scaled,
    times,
    widen,
)
from jaxreduce._primitives.groups import ById, Groups
from jaxreduce._primitives.ieee import divided
from jaxreduce._primitives.integers import exact_kernel
from jaxreduce._primitives.linear import broadcast_with, ordering_zeros
from jaxreduce._primitives.slopes import sloped
from jaxreduce._primitives.stand_ins import XlaReductions, stands_in_for


@stands_in_for("average")
def _(xla: XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    x, w = operands.present()
    return {"value": xla.sum(x * w) / xla.sum(w), "weight": xla.sum(w)}


def _by_id(groups: ById, operation: str, outputs: dict[str, DType], x: Array, w: Array) -> Outputs:
    """A segment kernel has one operand, so the two travel as a complex number."""
    dtype = dtypes.FLOAT64 if dtypes.FLOAT64 in (x.dtype, w.dtype) else outputs["value"]
    pairs = lax.complex(*jnp.broadcast_arrays(widen(x, dtype), widen(w, dtype)))
    return groups.reduce(find(operation, pairs.dtype, "packed"), outputs, pairs)


@differentiable
def weighted_sum(groups: ById, x: Array, w: Array, *, dtype: DType) -> Array:
    return _by_id(groups, "dot", {"value": dtype}, x, w)["value"]


@weighted_sum.derivative
def _(
    groups: ById, x: Array, w: Array, dx: Array | None, dw: Array | None, *, dtype: DType
) -> tuple[Array, Array]:
    live = groups.live(x)
    shares = [
        sloped(keep(live, widen(v, dtype)), broadcast_with(widen(d, dtype), v))
        for v, d in ((w, dx), (x, dw))
        if d is not None
    ]
    return weighted_sum(groups, x, w, dtype=dtype), groups.total(broadcast_with(add_all(shares), x))


@differentiable
def weighted_mean(
    groups: Groups, x: Array, w: Array, *, dtype: DType, with_weight: bool = False
) -> Outputs:
    outputs = dict.fromkeys(["value", *["weight"] * with_weight], dtype)
    if isinstance(groups, ById):
        return _by_id(groups, "average", outputs, x, w)
    return groups.reduce(exact_kernel("average", dtype, x, w), outputs, x, w)


@weighted_mean.derivative
def _(
    groups: Groups,
    x: Array,
    w: Array,
    dx: Array | None,
    dw: Array | None,
    *,
    dtype: DType,
    with_weight: bool = False,
) -> tuple[Outputs, Outputs]:
    """d mean = sum(w dx + (x - mean) dw) / sum(w), in a unit that keeps that sum in range."""
    live, working = groups.live(x), dtypes.working(dtype)
    wide, small = (
        weighted_mean(groups, x, v, dtype=working, with_weight=True)
        for v in (w, scaled(widen(w, dtype), 2.0**-64))
    )
    overflowed = jnp.isinf(wide["weight"])
    total = jnp.where(overflowed, small["weight"], wide["weight"])
    scale = power_of_two(-exponent_of(total))
    inverse = keep(live, groups.spread(divided(1, scaled(total, scale))), 1)
    scale, unit = (
        groups.spread(v) for v in (scale, keep(overflowed, jnp.full_like(scale, 2.0**-64), 1))
    )
    # In halves, the deviations cannot overflow.
    halves = keep(live, keep(live, widen(x, dtype)) / 2 - groups.spread(wide["value"]) / 2)

    def over_total(v: Array) -> Array:
        return scaled(jnp.where(unit == 1, v, v * unit), scale) * inverse

    if dx is not None:
        dx = broadcast_with(widen(dx, dtype), halves)
    if dw is not None:
        dw = widen(dw, dtype)
        if dx is not None and dw.shape != dx.shape:
            dw += ordering_zeros(dx, dw, scale == 0)
        dw = broadcast_with(dw, halves)
        # The mean was rounded. What it lost is the mean of the deviations from it.
        residual = weighted_mean(groups, *lax.stop_gradient((halves, w)), dtype=working)["value"]
        halves -= keep(live, groups.spread(residual))
    shares = [
        None if dx is None else sloped(over_total(keep(live, widen(w, dtype))), dx),
        None if dw is None else sloped(2 * over_total(halves), dw),
    ]
    if dtype != working:
        wide = weighted_mean(groups, x, w, dtype=dtype, with_weight=True)
    found = wide if with_weight else {"value": wide["value"]}
    tangents = {"value": groups.total(add_all(shares), live)}
    if with_weight and dw is not None:
        tangents["weight"] = groups.total(dw, live)
    return found, tangents


@differentiable
def mean_or_zero(groups: Groups, x: Array) -> Array:
    kernel = exact_kernel("mean_or_zero", dtypes.inexact_of(x.dtype), x)
    return groups.reduce(kernel, {"value": dtypes.inexact_of(x.dtype)}, x)["value"]


@mean_or_zero.derivative
def _(groups: Groups, x: Array, dx: Array) -> tuple[Array, Array]:
    """d mean = sum(dx) / n."""
    return mean_or_zero(groups, x), mean_tangent(groups, groups.live(x), widen(dx))


def mean_tangent(groups: Groups, live: Array | None, dx: Array) -> Array:
    shape = dx.shape if live is None else jnp.broadcast_shapes(dx.shape, live.shape)
    size = groups.count(live, shape, dx.dtype)
    return times(groups.total(dx, live), divided(1, jnp.maximum(size, 1)))
