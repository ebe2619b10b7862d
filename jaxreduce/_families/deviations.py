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
from jaxreduce._primitives import ieee
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import (
    add_all,
    by_parts,
    keep,
    ldexp,
    nan_where,
    power_of_two,
    scaled,
    split,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.linear import broadcast_with
from jaxreduce._primitives.slopes import with_slopes
from jaxreduce._primitives.stored import stored


class Deviations(NamedTuple):
    """(head + tail) 2^exponent. The heads are at most 4, so no sum of their products overflows."""

    head: Array
    tail: Array  # it has no derivative
    exponent: Array


def _less(x: Array, center: Array) -> tuple[Array, Array]:
    """The difference, and what rounding took from it."""
    difference = x - broadcast_with(center, x)
    part = difference - x
    return difference, lax.stop_gradient((x - (difference - part)) - (center + part))


def in_its_unit(groups: Along, x: Array) -> tuple[Array, Array]:
    """`x` over a power of two near its largest element, and that exponent. For zeros it is 0."""
    x, real = keep(groups.mask, x), dtypes.real_of(x.dtype)
    least = jnp.full((1,) * x.ndim, jnp.finfo(real).minexp - 1, real)
    mantissas, exponents = split(lax.stop_gradient(x))
    exponent = real_extreme(
        groups.whole(), keep(mantissas != 0, exponents, least), least, lowest=False
    )
    exponent = keep(exponent != least, exponent)
    return stored(scaled(x, power_of_two(-exponent))), exponent


def deviations(groups: Along, x: Array, weights: Array | None) -> Deviations:
    """`x` is in working precision. The deviation of a masked element is finite, and of no use."""
    real = dtypes.real_of(x.dtype)

    def mean(part: Array) -> Array:
        if weights is None:
            return groups.reduce(find("mean", real), {"value": real}, part)["value"]
        return weighted_mean(groups, part, weights, dtype=real)["value"]

    x, exponent = in_its_unit(groups, x)
    head, tail = _less(x, by_parts(mean, x))
    head, lost = _less(head, lax.stop_gradient(by_parts(mean, head) + by_parts(mean, tail)))
    return Deviations(head, tail + lost, exponent)


def tangents_along(function: Callable[..., Array], operands: Any, tangents: Any) -> list[Array]:
    """What each operand that has a tangent adds to that of the result."""

    def along(at: int) -> Array:
        def of_one(value: Array) -> Array:
            return function(*operands[:at], value, *operands[at + 1 :])

        return jax.jvp(of_one, (operands[at],), (tangents[at],))[1]

    return [along(at) for at, tangent in enumerate(tangents) if tangent is not None]


def _variance(groups: Along, x: Array, weights: Array, ddof: Array, root: bool) -> Array:
    """An element counts as often as its weight says, so one of weight 0 is absent."""
    groups = groups.only(weights != 0)
    head, tail, exponent = deviations(groups, x, weights)
    parts = (jnp.real, jnp.imag) if dtypes.is_complex(x.dtype) else (jnp.real,)
    squares = [
        stored(with_slopes(jnp.multiply, part(head), part(head + 2 * tail))) for part in parts
    ]
    found = weighted_mean(
        groups, sum(squares[1:], squares[0]), weights, dtype=weights.dtype, with_weight=True
    )
    count = keep(jnp.isfinite(found["weight"]), found["weight"], jnp.finfo(weights.dtype).max / 2)
    factor = nan_where(count <= ddof, with_slopes(ieee.divided, count, count - ddof))
    variance = with_slopes(jnp.multiply, found["value"], factor)
    if not root:
        return ldexp(variance, 2 * exponent)
    size = with_slopes(ieee.square_root, keep(variance != 0, variance, 1))
    return ldexp(keep(variance != 0, size), exponent)


@differentiable
def weighted_variance(groups: Along, x: Array, weights: Array, ddof: Array, *, root: bool) -> Array:
    return _variance(groups, x, weights, ddof, root)


@weighted_variance.derivative
def _(
    groups: Along, x: Array, w: Array, ddof: Array, dx: Array | None, *others: Any, root: bool
) -> tuple[Array, Array]:
    """A tangent of x stays out of the unit, whose square may be out of range."""
    shares = tangents_along(functools.partial(_variance, groups, x, root=root), (w, ddof), others)
    if dx is not None:
        near_one, exponent = in_its_unit(groups.only(w != 0), x)
        share = jax.jvp(lambda v: _variance(groups, v, w, ddof, root), (near_one,), (dx,))[1]
        shares.append(share if root else ldexp(share, exponent))
    return weighted_variance(groups, x, w, ddof, root=root), add_all(shares)
