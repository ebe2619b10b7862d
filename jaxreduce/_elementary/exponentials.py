"""Exponentials, logarithms, powers and the hyperbolic functions."""

import math
from typing import NamedTuple

import numpy as np
from jax import lax

from jaxreduce._elementary import coefficients as c
from jaxreduce._elementary.real import Real, fast_two_sum, two_product, where

LN2, LOG2_E = 0.6931471805599453, 1.4426950408889634


class Exponential(NamedTuple):
    """2^k (1 + head + tail), where |head| < 0.35 is exact and the tail is far smaller."""

    k: Real
    head: Real
    tail: Real

    @staticmethod
    def of(x: Real, correction: Real | None = None) -> "Exponential":
        limit = (x.info.maxexp + 3) * LN2
        return Exponential.of_moderate(x.clip(-limit, limit), correction)

    @staticmethod
    def of_moderate(x: Real, correction: Real | None = None) -> "Exponential":
        k, (high, low) = (x * LOG2_E).round(), x.constant(c.LN2)
        head, rest = x - k * high, k * -low
        rest = rest if correction is None else rest + correction
        r = head + rest
        return Exponential(k, head, r * r * r.polynomial(c.EXP) + rest)

    @staticmethod
    def of_doublings(x: Real) -> "Exponential":
        x = x.clip(-x.info.maxexp - 3, x.info.maxexp + 3)
        k = x.round()
        r = (x - k) * LN2
        return Exponential(k, r, r * r * r.polynomial(c.EXP))

    def scaled(self, y: Real, doublings: int = 0) -> Real:
        """y 2^k, in two steps, since 2^k alone may be out of range."""
        half = where(self.k < 0, self.k.like(-8), 8)
        return y * (self.k - half).power_of_two() * (half + doublings).power_of_two()

    def value(self, doublings: int = 0) -> Real:
        return self.scaled(1 + (self.head + self.tail), doublings)

    def less_one(self) -> Real:
        """For a k of -64 or more."""
        return self.scaled(((1 - (-self.k.clip(None, 64)).power_of_two()) + self.head) + self.tail)


def exp(x: Real) -> Real:
    return Exponential.of(x).value()


def exp2(x: Real) -> Real:
    return Exponential.of_doublings(x).value()


def _unless_tiny(x: Real, slope: float, found: Real) -> Real:
    """It keeps the sign of a zero, and no subnormal step counts."""
    return where(abs(x) < 2.0**-60, x * slope if slope != 1 else x, found)


def expm1(x: Real) -> Real:
    return _unless_tiny(x, 1, Exponential.of(x.clip(-40, None)).less_one())


def exp2m1(x: Real) -> Real:
    return _unless_tiny(x, LN2, Exponential.of_doublings(x.clip(-60, None)).less_one())


def logistic(x: Real) -> Real:
    return 1 / (1 + exp(-x))


def sinh(x: Real) -> Real:
    parts = Exponential.of(abs(x))
    half, excess = parts.value(-1), parts.less_one()
    is_small = abs(x) < 1
    ratio = where(is_small, excess, -0.25) / where(is_small, excess + 1, half)
    return _unless_tiny(
        x, 1, where(is_small, (excess + ratio) * 0.5, half + ratio).times_sign_of(x)
    )


def cosh(x: Real) -> Real:
    half = Exponential.of(abs(x)).value(-1)
    return half + 0.25 / half


def tanh(x: Real) -> Real:
    a = abs(x).clip(None, 20)
    k, head, tail = Exponential.of_moderate(a + a)
    far, square = 1 - 2 / ((1 + (head + tail)) * k.power_of_two() + 1), a * a
    near = a + a * (square * square.polynomial(c.TANH))
    return where(a < 0.7, near, far).times_sign_of(x)


def _split(x: Real) -> tuple[Real, Real]:
    """k and f, where x = 2^k (1 + f) and 1 + f lies between the square roots of 1/2 and 2."""
    signed = np.dtype(f"int{x.info.bits}")
    least, shift = np.array(math.sqrt(0.5), x.info.dtype).view(signed), signed.type(x.info.nmant)
    bits = lax.bitcast_convert_type(x.value, signed)
    k = lax.shift_right_arithmetic(lax.sub(bits, least), shift)
    mantissa = x.from_bits(lax.sub(bits, lax.shift_left(k, shift)))
    return x.like(lax.convert_element_type(k, np.int32)), mantissa - 1


class Logarithm(NamedTuple):
    """k log(2) + f - rest, where |f| < 0.42 is exact and the rest is far smaller."""

    k: Real
    f: Real
    rest: Real

    @staticmethod
    def of(x: Real) -> "Logarithm":
        """log(1 + f) = 2 atanh(s), and 2 s = f - f^2 / 2 + s f^2 / 2."""
        k, f = _split(x)
        s, half_square = f / (f + 2), f * f * 0.5
        z = s * s
        return Logarithm(k, f, half_square - s * (half_square + (z + z) * z.polynomial(c.ATANH)))

    @staticmethod
    def of_one_plus(x: Real) -> "Logarithm":
        whole = 1 + x
        lost = where(x > 1, 1 - (whole - x), x - (whole - 1))
        k, f, rest = Logarithm.of(whole)
        return Logarithm(k, f, rest - lost / whole)

    def natural(self) -> Real:
        high, low = self.k.constant(c.LN2)
        return self.k * high + (self.f - (self.rest - self.k * low))

    def binary(self) -> Real:
        return self.k + (self.f - self.rest) * LOG2_E


def _within_domain(x: Real, pole: float, found: Real) -> Real:
    beyond = where(x.equals(pole), x.like(-math.inf), math.nan)
    return where(x > pole, where(x < math.inf, found, x), beyond)


def log(x: Real) -> Real:
    return _within_domain(x, 0, Logarithm.of(x).natural())


def log2(x: Real) -> Real:
    return _within_domain(x, 0, Logarithm.of(x).binary())


def log1p(x: Real) -> Real:
    return _unless_tiny(x, 1, _within_domain(x, -1, Logarithm.of_one_plus(x).natural()))


def log2p1(x: Real) -> Real:
    return _unless_tiny(x, LOG2_E, _within_domain(x, -1, Logarithm.of_one_plus(x).binary()))


def asinh(x: Real) -> Real:
    a = abs(x)
    is_huge = a > 2.0**60
    found = log1p(where(is_huge, a, a + a * a / (1 + (1 + a * a).root())))
    return _unless_tiny(x, 1, where(is_huge, found + LN2, found).times_sign_of(x))


def acosh(x: Real) -> Real:
    t, is_huge = x - 1, x > 2.0**30
    found = log1p(where(is_huge, t, t + (t * (x + 1)).root()))
    return where(x < 1, math.nan, where(is_huge, found + LN2, found))


def atanh(x: Real) -> Real:
    a = abs(x)
    return _unless_tiny(x, 1, (log1p((a + a) / (1 - a)) * 0.5).times_sign_of(x))


def cbrt(x: Real) -> Real:
    """One step of Newton's mends what the logarithm lost."""
    a = abs(x)
    guess = exp(Logarithm.of(a).natural() * (1 / 3))
    found = guess + (a / (guess * guess) - guess) * (1 / 3)
    return where((a > 0) & (a < math.inf), found.times_sign_of(x), x)


def fine_log(x: Real) -> tuple[Real, Real]:
    """log(x) as a head and a tail, to about 64 bits."""
    k, f = _split(x)
    (high, low), (third, third_tail) = x.constant(c.LN2), x.constant(c.THIRD)
    divisor, divisor_tail = fast_two_sum(2, f)
    s = f / divisor
    back, back_tail = two_product(s, divisor)
    s_tail = (((f - back) - back_tail) - s * divisor_tail) / divisor
    z, z_tail = two_product(s, s)
    cube, cube_tail = two_product(z, s)
    # atanh(s) = s + s^3 (1/3 + z P(z)), and the tail of s counts 1 / (1 - z) times.
    curve, curve_tail = fast_two_sum(third, z * z.polynomial(c.FINE_ATANH))
    term, term_tail = two_product(cube, curve)
    term_tail = term_tail + (cube_tail + z_tail * s) * curve + cube * (curve_tail + third_tail)
    half, half_tail = fast_two_sum(s, term)
    half_tail = half_tail + (term_tail + s_tail * (1 + (z + z * z)))
    head, tail = fast_two_sum(k * high, half + half)
    return fast_two_sum(head, tail + (k * low + (half_tail + half_tail)))


def fine_exp(head: Real, tail: Real) -> Real:
    """Of a sum whose tail is far smaller than 1. It is rounded only once, from about 57 bits."""
    parts = Exponential.of(head, tail)
    whole, rest = fast_two_sum(1, parts.head)
    return parts.scaled(whole + (rest + parts.tail))


def _positive_power(a: Real, y: Real) -> Real:
    """For a finite `a` above 0. A result that a float holds comes out exactly."""
    y = y.clip(-(2.0**70), 2.0**70)
    if a.info.bits == 32:
        logarithm = Logarithm.of(a.astype(np.float64)).natural()
        return exp(y.astype(np.float64) * logarithm).astype(np.float32)
    head, tail = fine_log(a)
    product, lost = two_product(y, head)
    return fine_exp(product, where(abs(product) < 1000, lost + y * tail, 0))


def power(x: Real, y: Real) -> Real:
    a, half = abs(x), y * 0.5
    is_ordinary, is_whole = (a > 0) & (a < math.inf), y.round().equals(y)
    extreme = where((a > 1) == (y > 0), a.like(math.inf), 0)
    found = where(is_ordinary, _positive_power(a, y), extreme)
    found = where(is_whole & ~half.round().equals(half), found.times_sign_of(x), found)
    is_undefined = (is_ordinary & (x < 0) & ~is_whole) | x.is_nan | y.is_nan
    return where(y.equals(0) | x.equals(1), 1, where(is_undefined, math.nan, found))
