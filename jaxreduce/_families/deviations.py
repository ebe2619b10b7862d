"""Deviations from a mean, in twice the precision, for covariances and weighted variances."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._families.extremes import real_extreme
from jaxreduce._families.mean import weighted_mean
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.catalogue import find
from jaxreduce._primitives import ieee
from jaxreduce._primitives.elementwise import (
    by_parts,
    exponent_of,
    keep,
    ldexp,
    nan_where,
    power_of_two,
    scaled,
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


def deviations(groups: Along, x: Array, weights: Array | None) -> Deviations:
    """`x` is in working precision. The deviation of a masked element is finite, and of no use."""
    real = dtypes.real_of(x.dtype)

    def mean(part: Array) -> Array:
        if weights is None:
            return groups.reduce(find("mean", real), {"value": real}, part)["value"]
        return weighted_mean(groups, part, weights, dtype=real)["value"]

    x, least = keep(groups.mask, x), jnp.full((1,) * x.ndim, jnp.finfo(real).minexp, real)
    exponent = real_extreme(groups.whole(), exponent_of(x), least, lowest=False)
    x = stored(scaled(x, power_of_two(-exponent)))
    head, tail = _less(x, by_parts(mean, x))
    head, lost = _less(head, lax.stop_gradient(by_parts(mean, head) + by_parts(mean, tail)))
    return Deviations(head, tail + lost, exponent)


def weighted_variance(groups: Along, x: Array, weights: Array, ddof: Array, root: bool) -> Array:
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
