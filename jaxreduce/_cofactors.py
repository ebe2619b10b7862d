"""The derivatives of a product: for each factor, the product of all the others.

Dividing the product by a factor fails at zeros and after underflow. So the product is taken apart
into a count of zeros, and the mantissa and exponent of the rest. Where a product has a zero,
derivatives are right to second order; elsewhere, to any order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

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
) -> list[Array]:
    """For several arrays of factors. `pool` gives each element the sum over its whole product.

    The product without i and j is mantissa * u_i * u_j, where u is the reciprocal of a factor
    scaled by half of the product's exponent, so that neither u leaves the range for the other.
    """
    half = jnp.floor(product.exponent / 2)
    limit = -jnp.finfo(half.dtype).minexp
    parts = [split(keep(x != 0, x, 1)) for x in factors]
    us = [ldexp(1 / mantissa, jnp.minimum(half - exponent, limit)) for mantissa, exponent in parts]

    def partners(zeros: int) -> list[Array]:
        """The sum of u_j dx_j over the j that leave no other zero, if i has so many beside it."""
        terms = [
            keep((x == 0) == bool(zeros), u * dx)
            for x, u, dx in zip(factors, us, tangents, strict=True)
        ]
        pooled = zip(factors, pool(terms), terms, strict=True)
        return [keep(_other_zeros(x, product) == zeros, whole - own) for x, whole, own in pooled]

    scale = times(product.mantissa, 1 + product.exponent - 2 * half)
    return [scale * (u * (a + b)) for u, a, b in zip(us, partners(0), partners(1), strict=True)]
