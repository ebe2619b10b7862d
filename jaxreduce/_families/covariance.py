"""Covariances and correlations of rows, from one exact product of deviations."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._families.deviations import (
    Deviations,
    deviations,
    in_its_unit,
    lifted,
    tangents_along,
    total_less,
)
from jaxreduce._families.matmul import contract
from jaxreduce._kernels.labels import Result
from jaxreduce._primitives import ieee
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import (
    add_all,
    by_parts,
    exponent_of,
    keep,
    ldexp,
    nan_where,
    power_of_two,
    scaled,
    times,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.linear import broadcast_with
from jaxreduce._primitives.slopes import sloped, with_slopes
from jaxreduce._primitives.stored import stored

SAMPLES = Along((1,))


@differentiable
def _zero_if_unknown(groups: None, x: Array) -> Array:
    """In a matrix product, a NaN would reach the gradients of the other variables."""
    return keep(jnp.isfinite(x), x)


@_zero_if_unknown.derivative
def _(groups: None, x: Array, tangent: Array) -> tuple[Array, Array]:
    return _zero_if_unknown(None, x), tangent


def _spoiler(rows: Array) -> Array:
    """NaN for the entries of those variables whose rows are not finite, and 1 for the others."""
    counts = SAMPLES.count(~jnp.isfinite(rows), rows.shape, rows.dtype)
    both = counts + counts.T
    return nan_where(both > 0, jnp.ones_like(both))


def _inner_products(left: Array, right: Array) -> Array:
    """Of arrays of the shape [parts, variables, samples]."""
    result = Result((1, 3), (left.shape[1],) * 2, left.dtype.name)
    return contract(left, (0, 1, 2), right, (0, 3, 2), result, (None, None))


def weights_and_degrees(f: Array | None, a: Array, ddof: Any) -> tuple[Array, Array]:
    """For frequencies `f` and reliabilities `a`, whose scale does not matter.

    The degrees of freedom are sum(w (W - ddof a)) / W, where W is the sum of the weights w. If one
    weight dominates, its term is what the others leave, so W has twice the precision.
    """
    a = keep(None if f is None else f != 0, a)
    *_, exponent = in_its_unit(SAMPLES, a, None)
    if f is not None:
        exponent += exponent_of(SAMPLES.total(f))
    # They are brought well above 1, so that the least are not flushed.
    limit = -jnp.finfo(a.dtype).minexp
    a = stored(scaled(a, power_of_two(jnp.clip(24 - exponent, -limit, limit))))
    w = a if f is None else stored(f * a)
    total = SAMPLES.total(w)
    lost = lax.stop_gradient(total_less(SAMPLES, w, total))
    return w, with_slopes(ieee.divided, SAMPLES.dot(w, (total - stored(ddof * a)) + lost), total)


def _scatter(own: Deviations, w: Array | None) -> Array:
    """The sums of their products, in their units."""
    given, tail, _ = own
    head, tail = _zero_if_unknown(None, given), keep(jnp.isfinite(tail), tail)
    left, right = jnp.stack([head, head, tail]), jnp.stack([head, tail, head]).conj()
    left = left if w is None else times(left, w[None])
    found = _inner_products(left, right)
    found = found if w is None else times(found + found.conj().T, 0.5)
    return by_parts(lambda part: with_slopes(jnp.multiply, part, _spoiler(given)), found)


def _over(x: Array, divisor: Array) -> Array:
    """XLA would multiply by the reciprocal of a divisor that is broadcast."""
    whole = stored(broadcast_with(divisor, x))
    return by_parts(lambda part: with_slopes(ieee.divided, part, whole), x)


def _covariance(own: Deviations, w: Array | None, degrees: Array) -> Array:
    return ldexp(_over(_scatter(own, w), degrees), own.exponent + own.exponent.T)


@differentiable
def covariance(groups: None, x: Array, w: Array | None, degrees: Array) -> Array:
    present, own = deviations(SAMPLES, x, w)
    return _covariance(own if w is None else lifted(present, own, w), w, degrees)


@covariance.derivative
def _(
    groups: None, x: Array, w: Array | None, degrees: Array, dx: Array | None, *others: Any
) -> tuple[Array, Array]:
    """A tangent of x stays out of the units, whose products may be out of range."""

    def of_weights(w: Array | None, degrees: Array) -> Array:
        return _covariance(deviations(SAMPLES, x, w)[1], w, degrees)

    shares = tangents_along(of_weights, (w, degrees), others)
    if dx is not None:
        _, (head, _, exponent) = deviations(SAMPLES, x, w)
        slopes = ldexp(_over(head if w is None else times(head, w), degrees), exponent)
        known = _zero_if_unknown(None, slopes).conj()
        half = _inner_products(dx[None], known[None])
        shares.append(sloped(_spoiler(slopes), half + half.conj().T))
    return covariance(None, x, w, degrees), add_all(shares)


def correlation(x: Array) -> Array:
    sums = _scatter(deviations(SAMPLES, x, None)[1], None)
    own = broadcast_with(jnp.diagonal(sums).real[None], sums)
    found = _over(sums, with_slopes(ieee.square_root, with_slopes(jnp.multiply, own, own.T)))
    return found - lax.stop_gradient(by_parts(lambda part: part - jnp.clip(part, -1, 1), found))
