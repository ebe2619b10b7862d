"""The derivatives of a product: for each factor, the product of all the others.

Dividing the product by a factor fails at zeros and after underflow. So the product is taken apart
into a count of zeros, and the mantissa and exponent of the rest. Where a product has a zero,
derivatives are right to second order; elsewhere, to any order.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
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

    # The smallest factors have by far the largest u. Taking one's own term out of a sum that held
    # the others' too would cancel, forward or in reverse, so their pairs are summed apart.
    exponents = [keep(x != 0, e, jnp.inf) for x, (_, e) in zip(factors, parts, strict=True)]
    lowest = least(exponents)
    small = [(e == lowest) & (e < jnp.inf) for e in exponents]
    large = [(e != lowest) & (e < jnp.inf) for e in exponents]
    no_zero, one_zero = ([_other_zeros(x, product) == n for x in factors] for n in (0, 1))

    def partners(givers: list[Array], takers: list[Array]) -> list[Array]:
        """For each taker i, the sum of u_j dx_j over the givers j but i."""
        terms = [keep(m, u * dx) for m, u, dx in zip(givers, us, tangents, strict=True)]
        pooled = zip(takers, pool(terms), terms, strict=True)
        return [keep(takes, whole - own) for takes, whole, own in pooled]

    shares = (
        partners(small, [a & b for a, b in zip(no_zero, small, strict=True)]),
        partners(small, [a & ~b for a, b in zip(no_zero, small, strict=True)]),
        partners(large, no_zero),
        partners([x == 0 for x in factors], one_zero),
    )
    scale = times(product.mantissa, 1 + product.exponent - 2 * half)
    return [scale * (u * sum(rest, first)) for u, first, *rest in zip(us, *shares, strict=True)]


@jax.custom_jvp
def _unless_infinite(cofactor: Array) -> Array:
    return keep(~jnp.isinf(cofactor), cofactor)


# An overflowed cofactor can still have a finite derivative.
_unless_infinite.defjvps(lambda tangent, result, cofactor: tangent)


def times_cofactor(cofactor: Array, dx: Array) -> Array:
    """cofactor * dx. Where the cofactor has overflowed, a tangent of 0 still gives 0."""
    largest = keep(jnp.isinf(cofactor), jnp.nan_to_num(lax.stop_gradient(cofactor)))
    return _unless_infinite(cofactor) * dx + times(
        largest * dx, jnp.maximum(abs(largest.real), abs(largest.imag))
    )
