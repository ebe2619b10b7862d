"""Products of elements, as powers of exact sums of logarithms.

So they depend on no order, and nothing overflows on the way. The logarithms have so many digits
that a real product is within an ulp, and is exact if a float holds it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._elementary import angles, exponentials
from jaxreduce._elementary.real import Real, two_product, two_sum, where
from jaxreduce._families.cumsum import cumsum_of
from jaxreduce._functions import sums
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._lowering.bits import as_doubles, as_integers
from jaxreduce._primitives import ieee, linear
from jaxreduce._primitives.elementwise import keep, power_of_two, split
from jaxreduce._rewrite import scatters
from jaxreduce._rewrite.elementwise import rounded

LN2_TAIL, LOG2_E_TAIL = 2.3190468138462996e-17, 2.0355273740931033e-17
GRID = 2.0**20  # its multiples have an exact sum, and what is left of a term is too small to matter


def _on_grid(head: Real, tail: Any = 0, whole: Any = 0) -> list[Real]:
    coarse = (head * GRID).round() * (1 / GRID)
    return [coarse + whole, (head - coarse) + tail]


def _times(head: Real, tail: Real, high: float, low: float) -> tuple[Real, Real]:
    product, lost = two_product(head, head.like(high))
    return product, lost + (head * low + tail * high)


def _fine_doublings(size: Real, exponent: Array, more: Real | None = None) -> list[Real]:
    """log2(size e^more) + exponent."""
    head, tail = _times(*exponentials.fine_log(size), exponentials.LOG2_E, LOG2_E_TAIL)
    coarse, fine = _on_grid(head, tail, size.like(exponent))
    if more is not None:
        coarse, fine = _on_grid(more * exponentials.LOG2_E, fine, coarse)
    is_ordinary = (size > 0) & (size < math.inf)
    return [
        where(is_ordinary, coarse, where(size.equals(0), -math.inf, size)),
        where(is_ordinary, fine, 0),
    ]


@functools.partial(jax.jit, static_argnums=1)
def _logarithms(x: Array, dtype: DType) -> list[Array]:
    """log2 |x|, and then its angle in half turns. For doubles, each may come in two parts."""
    is_fine, is_complex = dtypes.real_of(dtype).itemsize == 8, dtypes.is_complex(dtype)
    parts = [as_doubles(part) for part in ((x.real, x.imag) if is_complex else (x,))]
    if is_fine:
        mantissa, exponent = split(lax.complex(*parts) if is_complex else parts[0])
        scaled = (mantissa.real, mantissa.imag) if is_complex else (mantissa,)
        parts = [rounded(part, inexact=True) for part in scaled]
    a = Real.of(parts[0])
    if not is_complex:
        sizes = _fine_doublings(abs(a), exponent) if is_fine else [exponentials.log2(abs(a))]
        return [*(size.value for size in sizes), a.is_negative.astype(np.float64)]
    b = a.like(parts[1])
    turns = angles.atan2pi(b, a)
    if not is_fine:
        return [(exponentials.log2(a * a + b * b) * 0.5).value, turns.value]
    large, small = where(abs(a) < abs(b), b, a), where(abs(a) < abs(b), a, b)
    ratio = where(abs(small) > abs(large) * 2.0**-60, small / large, 0)
    sizes = _fine_doublings(abs(large), exponent, exponentials.log1p(ratio * ratio) * 0.5)
    return [part.value for part in (*sizes, *_on_grid(turns))]


class Product(NamedTuple):
    """size * direction * 2^exponent, in doubles. A real direction is only a sign."""

    size: Array
    direction: list[Array]
    exponent: Array

    def rounded_to(self, dtype: DType, exponent: Array | None = None) -> Array:
        """A kernel multiplies, since the result may be subnormal."""
        real = dtypes.real_of(dtype)
        exponent = jnp.clip(self.exponent if exponent is None else exponent, -1200, 1200)
        half = jnp.floor(exponent * 0.5)

        def part(factor: Array) -> Array:
            size = rounded(self.size * abs(factor) * power_of_two(half), inexact=True)
            found = linear.dot(size, power_of_two(exponent - half), (), real, dtypes.FLOAT64)
            return rounded(as_integers(functools.partial(_signed, factor), found))

        parts = [*map(part, self.direction)]
        return lax.complex(*parts) if parts[1:] else parts[0]

    def output(self, name: str, dtype: DType) -> Array:
        """As our kernels name it."""
        if name == "exponent":
            return self.exponent.astype(dtype)
        return self.rounded_to(dtype, None if name == "value" else jnp.zeros_like(self.exponent))


def _signed(sign: Array, bits: Array) -> Array:
    return keep(sign < 0, bits | ieee.zero_like(~lax.full_like(bits, 0)), bits)


@functools.partial(jax.jit, static_argnums=1)
def _power(totals: Sequence[Array], dtype: DType) -> Product:
    is_fine, doublings = dtypes.real_of(dtype).itemsize == 8, Real.of(totals[0])
    rest = [doublings.like(total) for total in totals[1:]]
    is_finite, whole = abs(doublings) < math.inf, doublings.round()
    head, tail = two_sum(doublings - whole, rest.pop(0) if is_fine else doublings.like(0))
    more = head.round()
    size = exponentials.fine_exp(*_times(head - more, tail, exponentials.LN2, LN2_TAIL))
    size = where(is_finite, size, where(doublings < 0, 0, doublings))
    turns = sum(rest[1:], rest[0] - (rest[0] * 0.5).round() * 2)
    direction = [1 - abs(turns) * 2]
    if dtypes.is_complex(dtype):
        direction = [angles.cospi(turns), angles.sinpi(turns)]
    exponent = where(is_finite, whole + more, 0)
    return Product(size.value, [part.value for part in direction], exponent.value)


def product(total: Callable[..., Array], dtype: DType, *factors: Array) -> Product:
    """`total` adds up arrays of doubles that are shaped as the factors are. It needs x64."""
    terms = zip(*(_logarithms(x, dtype) for x in factors), strict=True)
    return _power([total(*each) for each in terms], dtype)


@jax.enable_x64(True)
def reduce_prod(out: Any, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    return product(lambda terms: sums.sum(terms, tuple(axes)), x.dtype, x).rounded_to(x.dtype)


@jax.enable_x64(True)
def cumprod(out: Any, x: Array, *, axis: int, reverse: bool, **_: Any) -> Array:
    total = functools.partial(cumsum_of, axis=axis, dtype=dtypes.FLOAT64, reverse=reverse)
    return product(total, x.dtype, x).rounded_to(x.dtype)


@jax.enable_x64(True)
def scatter_mul(out: Any, x: Array, indices: Array, updates: Array, **params: Any) -> Array:
    def total(own: Array, terms: Array) -> Array:
        return scatters.scatter_add(out, (), own, indices, terms, onto_zeros=False, **params)

    found = product(total, x.dtype, x, updates).rounded_to(x.dtype)
    is_hit = total(jnp.zeros_like(x, np.float32), jnp.ones_like(updates, np.float32)) > 0
    return as_integers(functools.partial(keep, is_hit), *specs.vary_alike([found, x]))
