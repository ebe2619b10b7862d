"""The derivatives of a product: for each factor, the product of all the others.

Dividing the product by a factor fails at zeros and after underflow. So the product is taken apart
into a count of zeros, and the mantissa and exponent of the rest. Where a product has a zero,
derivatives are right to second order; elsewhere, to any order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._elementwise import exponent_of, keep, ldexp, power_of_two, times


class Product(NamedTuple):
    """Each of these broadcasts against the factors."""

    zeros: Array  # how many factors are
    mantissa: Array  # of the product of the rest
    exponent: Array


def split(x: Array) -> tuple[Array, Array]:
    exponent = exponent_of(x)
    return times(x, power_of_two(-exponent)), exponent


def _other_zeros(x: Array, product: Product) -> Array:
    return product.zeros - (x == 0).astype(product.zeros.dtype)


def cofactors(x: Array, product: Product) -> Array:
    mantissa, exponent = split(keep(x != 0, x, 1))
    others = keep(_other_zeros(x, product) == 0, product.mantissa / mantissa)
    return ldexp(others, product.exponent - exponent)


def cofactor_tangents(
    factors: Sequence[Array],
    tangents: Sequence[Array],
    product: Product,
    pool: Callable[[list[Array]], list[Array]],
    least: Callable[[list[Array]], Array],
) -> list[Array]:
    """For several arrays of factors. `pool` and `least` reduce over each element's product.

    The product without i and j is mantissa * u_i * u_j, where u is the reciprocal of a factor
    scaled by half of the product's exponent, so that neither u leaves the range for the other.
    """
    half = jnp.floor(product.exponent / 2)
    limit = -jnp.finfo(half.dtype).minexp
    parts = [split(keep(x != 0, x, 1)) for x in factors]
    us = [ldexp(1 / mantissa, jnp.minimum(half - exponent, limit)) for mantissa, exponent in parts]

    # The smallest factors have by far the largest u. Taking an element's own term out of a sum that
    # held theirs too would cancel, so they are summed apart. So are the zeros.
    exponents = [keep(x != 0, e, jnp.inf) for x, (_, e) in zip(factors, parts, strict=True)]
    smallest = least(exponents)

    def partners(members: list[Array], zeros: int) -> list[Array]:
        """The sum of u_j dx_j over the other members, where i has so many zeros beside it."""
        terms = [keep(m, u * dx) for m, u, dx in zip(members, us, tangents, strict=True)]
        pooled = zip(factors, pool(terms), terms, strict=True)
        return [keep(_other_zeros(x, product) == zeros, whole - own) for x, whole, own in pooled]

    shares = (
        partners([(e == smallest) & (e < jnp.inf) for e in exponents], 0),
        partners([(e != smallest) & (e < jnp.inf) for e in exponents], 0),
        partners([x == 0 for x in factors], 1),
    )
    scale = times(product.mantissa, 1 + product.exponent - 2 * half)
    return [scale * (u * (a + b + c)) for u, a, b, c in zip(us, *shares, strict=True)]


def times_cofactor(cofactor: Array, dx: Array) -> Array:
    """cofactor * dx. Where the cofactor has overflowed, a tangent of 0 still gives 0."""
    overflowed, largest = jnp.isinf(cofactor), jnp.finfo(cofactor.dtype).max
    finite = keep(~overflowed, cofactor, jnp.nan_to_num(lax.stop_gradient(cofactor)))
    return times(finite * dx, jnp.where(overflowed, largest, 1))
