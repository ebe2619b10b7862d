"""The trigonometric functions and their inverses."""

import math
from typing import NamedTuple

import numpy as np
from jax import Array, lax

from jaxreduce._elementary import coefficients as c
from jaxreduce._elementary.real import Real, fast_two_sum, two_product, two_sum, where

U32, U64 = np.uint32, np.uint64
# The digits of 2 / pi in words of 32 bits, after two words of zeros.
WORDS = [0, 0, *((c.TWO_OVER_PI >> shift) & 0xFFFFFFFF for shift in range(1248, -1, -32))]


def _digits_from(start: Array, limit: int, count: int) -> list[Array]:
    """`count` words of WORDS from the bit `start` on, which is below `limit`.

    A tree of selections stays in vector registers, where a gather would not.
    """
    last = (limit - 1) // 32
    words = [lax.full_like(start, word) for word in WORDS[: last + count + 1]]
    for level in reversed(range(last.bit_length())):
        is_set, step = (start & U32(32 << level)) != 0, 1 << level
        later = words[step:]
        words = [
            lax.select(is_set, later[i], word) if i < len(later) else word
            for i, word in enumerate(words[: step + count])
        ]
    up = start & U32(31)
    return [words[i] << up | words[i + 1] >> U32(1) >> (U32(31) - up) for i in range(count)]


def _quarter_turns(a: Real) -> tuple[Array, list[Array]]:
    """a * 2 / pi for an `a` of 1/2 or more: its nearest whole number modulo 4, and what is left.

    That is a signed word in units of 2^-30, and the words that follow it. The digits of 2 / pi that
    would give whole turns are skipped, so the size of `a` does not matter.
    """
    places, count = a.info.nmant, 3 if a.info.bits == 32 else 6
    bits, bias = a.bits.astype(U64), 1 - a.info.minexp
    field = (bits >> U64(places)).astype(U32)
    skipped = 62 - places - bias
    digits = _digits_from(field - U32(-skipped), 2 * bias + 1 + skipped, count)
    mantissa = bits & U64((1 << places) - 1) | U64(1 << places)
    factors = [mantissa] if places < 32 else [mantissa & U64(0xFFFFFFFF), mantissa >> U64(32)]

    words: list[Array] = []
    carry = lax.full_like(bits, 0)
    for i in reversed(range(count)):
        low = factors[0] * digits[i].astype(U64)
        column = carry + (low & U64(0xFFFFFFFF))
        if factors[1:] and i + 1 < count:
            column += factors[1] * digits[i + 1].astype(U64)
        words.insert(0, column.astype(U32))
        carry = (column >> U64(32)) + (low >> U64(32))
    whole = (words[0] + U32(1 << 29)) >> U32(30)
    return whole, [lax.bitcast_convert_type(words[0] - (whole << U32(30)), np.int32), *words[1:5]]


class Angle(NamedTuple):
    """So many quarter turns, and a head and a tail of at most an eighth of a turn."""

    quarters: Array
    head: Real
    tail: Real

    @staticmethod
    def of(a: Real) -> "Angle":
        """`a` is not negative."""
        quarters, words = _quarter_turns(a)
        wide = a.astype(np.float64)
        first, second, *others = (
            wide.like(word) * 2.0 ** (-30 - 32 * i) for i, word in enumerate(words)
        )
        if a.info.bits == 32:
            whole = (first + second + others[0]) * (math.pi / 2)
            head = whole.astype(np.float32)
            tail = (whole - head.astype(np.float64)).astype(np.float32)
        else:
            head, tail = two_sum(first, second)
            head, lost = two_sum(head, others[0])
            share, rest = fast_two_sum(head, (tail + lost) + (others[1] + others[2]))
            high, low = (2 * part for part in a.constant(c.QUARTER_PI))
            head, tail = two_product(share, a.like(high))
            head, tail = fast_two_sum(head, tail + (share * low + rest * high))
        is_small = a < 0.78
        quarters = lax.select(is_small, lax.full_like(quarters, 0), quarters)
        head = where(a < math.inf, where(is_small, a, head), math.nan)
        return Angle(quarters, head, where(is_small, 0, tail))

    @staticmethod
    def of_half_turns(a: Real) -> "Angle":
        # Any larger float is even. An infinity gives NaN.
        a = where(a > 2.0 ** (a.info.nmant + 1), a - a, a)
        a = a - (a * 0.5).round() * 2
        quarters = (a + a).round()
        head, tail = two_product(a - quarters * 0.5, a.like(math.pi))
        tail = where(abs(head) < 2.0**-60, 0, tail)
        return Angle((quarters + 4).value.astype(U32), head, tail)

    def _sine_and_cosine(self) -> tuple[tuple[Real, Real], tuple[Real, Real]]:
        """Of the head and the tail. Each is the sum of a pair."""
        r, z = self.head, self.head * self.head
        cosine, lost = fast_two_sum(1, z * -0.5)
        sine_tail = where(z < 2.0**-60, self.tail, r * z * z.polynomial(c.SIN) + self.tail * cosine)
        return (r, sine_tail), (cosine, lost + (z * z * z.polynomial(c.COS) - r * self.tail))

    def sine(self, more_quarters: int = 0) -> Real:
        (s, s_tail), (k, k_tail) = self._sine_and_cosine()
        quarters = self.quarters + U32(more_quarters)
        found = where((quarters & U32(1)) == 0, s + s_tail, k + k_tail)
        return where((quarters & U32(2)) == 0, found, -found)

    def tangent(self) -> Real:
        """The remainder of one division mends it."""
        sine, cosine = (fast_two_sum(*pair) for pair in self._sine_and_cosine())
        is_even = (self.quarters & U32(1)) == 0
        top, top_tail = (where(is_even, s, -k) for s, k in zip(sine, cosine, strict=True))
        bottom, bottom_tail = (where(is_even, k, s) for s, k in zip(sine, cosine, strict=True))
        q = top / bottom
        back, back_tail = two_product(q, bottom)
        mended = q + (((top - back) - back_tail) + (top_tail - q * bottom_tail)) / bottom
        return where(abs(q) < 2.0**-60, q, mended)


def sin(x: Real) -> Real:
    return Angle.of(abs(x)).sine().times_sign_of(x)


def cos(x: Real) -> Real:
    return Angle.of(abs(x)).sine(1)


def tan(x: Real) -> Real:
    return Angle.of(abs(x)).tangent().times_sign_of(x)


def _with_positive_zero(x: Real) -> Real:
    return where(x.equals(0), 0, x)


def sinpi(x: Real) -> Real:
    return _with_positive_zero(Angle.of_half_turns(abs(x)).sine()).times_sign_of(x)


def cospi(x: Real) -> Real:
    return _with_positive_zero(Angle.of_half_turns(abs(x)).sine(1))


def tanpi(x: Real) -> Real:
    return sinpi(x) / cospi(x)


def _direction(y: Real, x: Real) -> tuple[Real, Real, Real]:
    """The angle of (x, |y|), as so many eighths of a turn plus a head and a tail."""
    a, b = abs(y), abs(x)
    is_steep = a > b
    small, large = where(is_steep, b, a), where(is_steep, a, b)
    # The sum and the difference below must stay in range. Two infinities count as equal.
    scale = where(large < 1, 2.0**60, where(large > 2.0**100, 0.25, a.like(1)))
    are_infinite = small.equals(math.inf)
    small = where(are_infinite, 1, small * scale)
    large = where(are_infinite | large.equals(0), 1, large * scale)
    is_diagonal = small > large * 0.6
    t = where(is_diagonal, small - large, small) / where(is_diagonal, small + large, large)
    eighths = where(is_diagonal, 1, a.like(0))
    eighths = where(is_steep, 2 - eighths, eighths)
    eighths = where(x.is_negative, 4 - eighths, eighths)
    return eighths, *_arctangent(where(is_steep != x.is_negative, -t, t))


def _arctangent(t: Real) -> tuple[Real, Real]:
    """As a head and a tail, for |t| up to 0.6."""
    z = t * t
    return t, t * (z * z.polynomial(c.ATAN))


def _in_radians(eighths: Real, head: Real, tail: Real) -> Real:
    high, low = head.constant(c.QUARTER_PI)
    return eighths * high + (head + (tail + eighths * low))


def atan(x: Real) -> Real:
    a = abs(x)
    is_flat, is_steep = a < 0.6, a > 1 / 0.6
    top = where(is_flat, a, where(is_steep, -1, a - 1))
    bottom = where(is_flat, 1, where(is_steep, a, a + 1))
    eighths = where(is_flat, 0, where(is_steep, 2, a.like(1)))
    return _in_radians(eighths, *_arctangent(top / bottom)).times_sign_of(x)


def atan2(y: Real, x: Real) -> Real:
    return where(x.is_nan | y.is_nan, math.nan, _in_radians(*_direction(y, x)).times_sign_of(y))


def atan2pi(y: Real, x: Real) -> Real:
    eighths, head, tail = _direction(y, x)
    found = eighths * 0.25 + (head + tail) * (1 / math.pi)
    return where(x.is_nan | y.is_nan, math.nan, found.times_sign_of(y))


def other_leg(x: Real) -> Real:
    """Of a right triangle whose hypotenuse is 1."""
    return ((1 - x) * (1 + x)).root()
