"""Special functions that XLA sums as series, as formulas. They are rewritten like any program."""

import math
from fractions import Fraction

import jax.numpy as jnp
from jax import Array, lax

DIRECT_TERMS = 10


def _bernoulli_terms(count: int) -> list[float]:
    """B(2j) / (2j)! for j from 1 on. With the odd ones they are the series of x / (e^x - 1)."""
    terms = [Fraction(1)]
    for n in range(1, 2 * count + 1):
        terms.append(-Fraction(sum(t / math.factorial(n - k + 1) for k, t in enumerate(terms))))
    return [float(term) for term in terms[2::2]]


def _positive_zeta(s: Array, q: Array) -> Array:
    """Some terms, and Euler and Maclaurin's estimate of the others."""
    steps = lax.broadcasted_iota(q.dtype, (*[1] * q.ndim, DIRECT_TERMS + 1), q.ndim)
    powers, a = (q[..., None] + steps) ** -s[..., None], q + DIRECT_TERMS
    series = jnp.zeros_like(a)
    for j, term in reversed(list(enumerate(_bernoulli_terms(10)))):
        series = term + series * ((s + (2 * j + 1)) / a) * ((s + (2 * j + 2)) / a)
    rest = a ** (1 - s) / (s - 1) + powers[..., -1] * (0.5 + s / a * series)
    return powers[..., :-1].sum(-1) + jnp.where(a ** (1 - s) == 0, 0, rest)


def zeta(s: Array, q: Array) -> Array:
    """The terms with a negative base are a difference of two sums with positive ones."""
    s, q = jnp.broadcast_arrays(s, q)
    part, is_even = q - jnp.floor(q), s % 2 == 0
    starts = jnp.stack([jnp.where(q > 0, q, part), jnp.ceil(q) - q, 1 - q], -1)
    upward, near, far = jnp.unstack(_positive_zeta(s[..., None], starts), axis=-1)
    reflected = jnp.where(is_even, (upward + near) - far, (upward - near) + far)
    at_pole = jnp.where(is_even, math.inf, math.nan)
    below = jnp.where(s % 1 == 0, jnp.where(part == 0, at_pole, reflected), math.nan)
    return jnp.where(s > 1, jnp.where(q > 0, upward, below), jnp.where(s == 1, math.inf, math.nan))


def polygamma(order: Array, x: Array) -> Array:
    factorial = jnp.round(jnp.exp(lax.lgamma(order + 1)))
    found = jnp.where(order % 2 == 1, factorial, -factorial) * zeta(order + 1, x)
    return jnp.where(order == 0, lax.digamma(x), jnp.where(order % 1 == 0, found, math.nan))
