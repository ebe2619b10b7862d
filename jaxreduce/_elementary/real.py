"""Arithmetic that no compiler can rearrange, so that a formula has the same bits everywhere.

LLVM would contract a product and a sum into one rounding on some machines, and XLA would merge
constants and turn divisions into products. So -0 is added to each such result, which changes
nothing. That zero is computed from the argument, in a way that neither can see through. Where LLVM
does contract, the sum with it is free.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._primitives import ieee

Table = Mapping[int, Sequence[float]]


@dataclasses.dataclass(frozen=True, eq=False)
class Real:
    """An array of float32 or float64. The other operand of an operator may be a Python number."""

    value: Array
    zero: Array  # -0, or NaN where the argument is
    is_shifted: bool = False  # its last operation added a constant

    @staticmethod
    def of(x: Array) -> "Real":
        unsigned = lax.shift_left(ieee.bits_of(x), _word(x, 1))
        is_nan = lax.eq(unsigned, np.array(np.nan, x.dtype).view(unsigned.dtype) << _word(x, 1))
        return Real(x, lax.select(is_nan, x, lax.full_like(x, -0.0)))

    @property
    def info(self) -> Any:
        return jnp.finfo(self.value.dtype)

    @property
    def bits(self) -> Array:
        return ieee.bits_of(self.value)

    @property
    def is_negative(self) -> Array:
        """Whether its sign bit is set."""
        return lax.ge(self.bits, _word(self.value, 1 << self.info.bits - 1))

    @property
    def is_nan(self) -> Array:
        return lax.ne(self.value, self.value)

    def like(self, x: Any) -> "Real":
        """A number or an array, of any dtype, in the dtype of this."""
        if isinstance(x, Real):
            return x
        if isinstance(x, Array):
            return Real(lax.convert_element_type(x, self.value.dtype), self.zero)
        return Real(lax.full_like(self.value, x), self.zero)

    def from_bits(self, bits: Array) -> "Real":
        return Real(lax.bitcast_convert_type(bits, self.value.dtype), self.zero)

    def astype(self, dtype: Any) -> "Real":
        value, zero = (lax.convert_element_type(x, dtype) for x in (self.value, self.zero))
        return Real(lax.add(value, zero), zero)

    def hidden(self) -> "Real":
        return Real(lax.add(self.value, self.zero), self.zero)

    def _raw(self, other: Any) -> Any:
        return other.value if isinstance(other, Real) else self.value.dtype.type(other)

    def _sum(self, other: Any, operation: Callable[[Any, Any], Array]) -> "Real":
        is_constant = not isinstance(other, Real)
        own = self.hidden() if is_constant and self.is_shifted else self
        return Real(operation(own.value, self._raw(other)), self.zero, is_constant)

    def __add__(self, other: Any) -> "Real":
        return self._sum(other, lax.add)

    def __sub__(self, other: Any) -> "Real":
        return self._sum(other, lax.sub)

    def __rsub__(self, other: Any) -> "Real":
        return self._sum(other, lambda own, first: lax.sub(first, own))

    def __mul__(self, other: Any) -> "Real":
        return Real(lax.mul(self.value, self._raw(other)), self.zero).hidden()

    def __truediv__(self, other: "Real") -> "Real":
        return Real(ieee.divided(self.value, other.value), self.zero).hidden()

    def __rtruediv__(self, other: float) -> "Real":
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Real":
        return dataclasses.replace(self, value=lax.neg(self.value))

    def __abs__(self) -> "Real":
        return Real(lax.abs(self.value), self.zero)

    def __lt__(self, other: Any) -> Array:
        return lax.lt(self.value, self._raw(other))

    def __gt__(self, other: Any) -> Array:
        return lax.gt(self.value, self._raw(other))

    def equals(self, other: Any) -> Array:
        return lax.eq(self.value, self._raw(other))

    def root(self) -> "Real":
        return Real(ieee.square_root(self.value), self.zero).hidden()

    def round(self) -> "Real":
        return Real(lax.round(self.value, lax.RoundingMethod.TO_NEAREST_EVEN), self.zero)

    def clip(self, low: float | None, high: float | None) -> "Real":
        """A NaN stays."""
        found = self if low is None else where(self < low, low, self)
        return found if high is None else where(self > high, high, found)

    def times_sign_of(self, other: "Real") -> "Real":
        return self.from_bits(lax.bitwise_xor(self.bits, ieee.zero_like(other.bits)))

    def power_of_two(self) -> "Real":
        """2 to this whole number, which must give a normal result."""
        shifted = self + (1.5 * 2.0**self.info.nmant + 1 - self.info.minexp)
        return self.from_bits(lax.shift_left(shifted.bits, _word(self.value, self.info.nmant)))

    def constant(self, table: Table) -> Sequence[float]:
        return table[self.info.bits]

    def polynomial(self, table: Table) -> "Real":
        """A long one is dealt into several chains, which a processor can work on at once."""
        first, second, *others = self.constant(table)
        ways = 1 if len(others) < 4 else 2 if len(others) < 12 else 4
        step = functools.reduce(lambda power, _: power * power, range(ways // 2), self)
        chains = [_horner(step, others[start::ways]) for start in range(ways)]
        return _horner(self, [first, second, *chains])

    def halves(self) -> tuple["Real", "Real"]:
        """Its leading digits and the others. The product of two leading halves is exact."""
        mask = (1 << self.info.bits) - (1 << (self.info.nmant + 2) // 2)
        high = self.from_bits(lax.bitwise_and(self.bits, _word(self.value, mask)))
        return high, self - high


def _horner(x: Real, ascending: Sequence[Any]) -> Any:
    return functools.reduce(lambda value, c: x * value + c, reversed(ascending))


def _word(like: Array, number: int) -> Any:
    return np.dtype(f"uint{8 * like.dtype.itemsize}").type(number)


def where(condition: Array, a: Any, b: Any) -> Real:
    """At least one of the two is a Real."""
    own = a if isinstance(a, Real) else b
    return Real(lax.select(condition, own.like(a).value, own.like(b).value), own.zero)


def two_sum(a: Real, b: Real) -> tuple[Real, Real]:
    """The sum, and what rounding took from it."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def fast_two_sum(a: Any, b: Real) -> tuple[Real, Real]:
    """The same, if `a` is the larger."""
    total = a + b
    return total, b - (total - a)


def two_product(a: Real, b: Real) -> tuple[Real, Real]:
    """The product, and nearly all that rounding took from it."""
    product, (a_high, a_low), (b_high, b_low) = a * b, a.halves(), b.halves()
    return product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
