"""Deviations from a mean, in twice the precision, for covariances and weighted variances."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._families.extremes import real_extreme
from jaxreduce._families.mean import weighted_mean
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives import ieee
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import (
    add_all,
    both,
    by_parts,
    converted,
    exponent_of,
    keep,
    ldexp,
    nan_where,
    ordinal,
    power_of_two,
    reciprocal,
    scaled,
    split,
    widen,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.integers import is_rounded_by
from jaxreduce._primitives.linear import broadcast_with
from jaxreduce._primitives.slopes import sloped, with_slopes
from jaxreduce._primitives.stored import stored


class Deviations(NamedTuple):
    """(head + tail) 2^exponent. A head that has weight is at most 4, so no sum overflows."""

    head: Array
    tail: Array  # it has no derivative
    exponent: Array


def _less(x: Array, center: Array) -> tuple[Array, Array]:
    """The difference, and what rounding took from it."""
    difference = x - broadcast_with(center, x)
    part = difference - x
    return difference, lax.stop_gradient((x - (difference - part)) - (center + part))


def _mean(groups: Along, weights: Array | None, x: Array) -> Array:
    if weights is None:
        return groups.reduce(find("mean", x.dtype), {"value": x.dtype}, x)["value"]
    return weighted_mean(groups, x, weights, dtype=x.dtype)["value"]


def without_offset(groups: Along, x: Array, weights: Array | None, dtype: DType) -> Array:
    """`x` as `dtype`. Integers that it would round lose an integer near their mean first."""
    if is_rounded_by(dtypes.real_of(dtype), x.dtype) and 0 not in x.shape:
        floats = dtypes.inexact_of(x.dtype)
        weights = None if weights is None else lax.stop_gradient(converted(weights, floats))
        center = _mean(groups, weights, x.astype(floats))
        center = broadcast_with(keep(~jnp.isnan(center), center).astype(x.dtype), x)
        size = (jnp.maximum(x, center) - jnp.minimum(x, center)).view(dtypes.unsigned_of(x.dtype))
        x = keep(x < center, -size.astype(floats), size.astype(floats))
    return widen(x, dtype).astype(dtype)


def total_less(groups: Along, weights: Array, taken: Array) -> Array:
    """Their sum less one number, rounded once."""
    kernel, start = find("sum", weights.dtype), -taken.reshape((1,) * weights.ndim)
    return groups.reduce(kernel, {"value": weights.dtype}, weights, initial=start)["value"]


def in_its_unit(groups: Along, x: Array, weights: Array | None) -> tuple[Along, Array, Array]:
    """`x` over a power of two near its largest element, and that exponent. For zeros it is 0.

    An element of weight 0 matters only to the derivative in that weight. It has no say in the unit,
    and the groups that are returned leave it out if its square is not finite there.
    """
    info, has_weight = jnp.finfo(x.dtype), None if weights is None else ordinal(weights) != 0
    least = jnp.full((1,) * x.ndim, info.minexp - 1, info.dtype)
    mantissas, exponents = split(lax.stop_gradient(keep(groups.mask, x)))
    counted = keep(both(has_weight, mantissas != 0), exponents, least)
    exponent = real_extreme(groups.whole(), counted, least, lowest=False)
    exponent = keep(exponent != least, exponent)
    if has_weight is not None:
        is_near = jnp.isfinite(mantissas) & (exponents < exponent + (info.maxexp // 2 - 4))
        groups = groups.only(has_weight | is_near)
    return groups, stored(scaled(keep(groups.mask, x), power_of_two(-exponent))), exponent


def deviations(groups: Along, x: Array, weights: Array | None) -> tuple[Along, Deviations]:
    """`x` is in working precision. An element that the returned groups leave out deviates by 0."""
    groups, x, exponent = in_its_unit(groups, x, weights)
    mean = functools.partial(by_parts, functools.partial(_mean, groups, weights))
    head, tail = _less(x, mean(x))
    head, lost = _less(head, lax.stop_gradient(mean(head) + mean(tail)))
    return groups, Deviations(keep(groups.mask, head), keep(groups.mask, tail + lost), exponent)


def lifted(groups: Along, found: Deviations, weights: Array) -> Deviations:
    """In a smaller unit, where tiny weights would make the mean square underflow.

    A derivative needs none of this, and its tangents would lose their range.
    """
    head, tail, exponent = found
    head, tail = (keep(ordinal(weights) != 0, v) for v in (head, tail))
    size = exponent_of(_mean(groups, weights, abs(head.real) + abs(head.imag)))
    lift = jnp.maximum(jnp.floor(-size / 2) - jnp.finfo(size.dtype).maxexp // 8, 0)
    factor = power_of_two(lift)
    return Deviations(scaled(head, factor), scaled(tail, factor), exponent - lift)


def tangents_along(function: Callable[..., Array], operands: Any, tangents: Any) -> list[Array]:
    """What each operand that has a tangent adds to that of the result."""

    def along(at: int) -> Array:
        def of_one(value: Array) -> Array:
            return function(*operands[:at], value, *operands[at + 1 :])

        return jax.jvp(of_one, (operands[at],), (tangents[at],))[1]

    return [along(at) for at, tangent in enumerate(tangents) if tangent is not None]


def _variance(groups: Along, found: Deviations, weights: Array, ddof: Array) -> Array:
    """In the square of their unit. An element counts as often as its weight says."""
    (head, tail, _), info = found, jnp.finfo(weights.dtype)
    parts = (jnp.real, jnp.imag) if dtypes.is_complex(head.dtype) else (jnp.real,)
    squares = [
        stored(with_slopes(jnp.multiply, part(head), part(head + 2 * tail))) for part in parts
    ]
    counts = [total_less(groups, broadcast_with(weights, head), v) for v in (0 * ddof, ddof)]
    factor = with_slopes(ieee.divided, *(jnp.clip(n, info.tiny, info.max) for n in counts))
    mean_square = _mean(groups, weights, sum(squares[1:], squares[0]))
    return with_slopes(jnp.multiply, mean_square, nan_where(ordinal(counts[1]) <= 0, factor))


@differentiable
def weighted_variance(groups: Along, x: Array, weights: Array, ddof: Array, *, root: bool) -> Array:
    groups, found = deviations(groups, x, weights)
    found = lifted(groups, found, weights)
    variance = _variance(groups, found, weights, ddof)
    if root:
        return ldexp(ieee.square_root(variance), found.exponent)
    return ldexp(variance, 2 * found.exponent)


@weighted_variance.derivative
def _(
    groups: Along, x: Array, w: Array, ddof: Array, dx: Array | None, *others: Any, root: bool
) -> tuple[Array, Array]:
    """A tangent of x stays out of the unit, whose square may be out of range."""
    present, near_one, exponent = in_its_unit(groups, x, w)

    def variance(x: Array, w: Array, ddof: Array) -> Array:
        found = deviations(present, x, w)[1]
        return ldexp(_variance(present, found, w, ddof), 2 * found.exponent)

    shares = tangents_along(variance, (near_one, w, ddof), (dx, *others))
    powers = [power for power, v in zip((1, 2, 2), (dx, *others), strict=True) if v is not None]
    if root:
        slope = reciprocal(2 * weighted_variance(present, near_one, w, ddof, root=True))
        shares = [sloped(slope, share) for share in shares]
    shares = [ldexp(v, (power - root) * exponent) for v, power in zip(shares, powers, strict=True)]
    return weighted_variance(groups, x, w, ddof, root=root), add_all(shares)
