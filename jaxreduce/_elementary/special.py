"""The error, gamma and Bessel functions."""

import math

from jaxreduce._elementary import coefficients as c
from jaxreduce._elementary.angles import cospi, sinpi
from jaxreduce._elementary.exponentials import Exponential, exp, log
from jaxreduce._elementary.real import Real, Table, two_product, where

HALF_LOG_TWO_PI = 0.9189385332046728


def erf(x: Real) -> Real:
    a = abs(x).clip(None, 4 if x.info.bits == 32 else 6)
    lifted = a * 2.0**30  # so that no step is subnormal
    near = (lifted + lifted * (a * a).polynomial(c.ERF)) * 2.0**-30
    root = (a - 1).polynomial(c.ROOT_OF_ERFC)
    square = root * root
    return where(a < 1, near, 1 - square * square).times_sign_of(x)


def erfc(x: Real) -> Real:
    a = abs(x).clip(None, 10 if x.info.bits == 32 else 28)
    square, lost = two_product(a, a)
    parts, divisor = Exponential.of(-square, -lost), a + 3
    curve = ((a - 3) / divisor).polynomial(c.ERFC) / divisor
    found = parts.scaled(curve + curve * (parts.head + parts.tail))
    return where(x < 0, 2 - found, where(a < 2.0**-60, 1, found))


def erf_inv(x: Real) -> Real:
    w = -log((1 - x) * (1 + x))
    root = w.root()
    tail = (4 / root - 1.25).polynomial(c.ERF_INV_TAIL) * root
    return x * where(w < 4, (w - 2).polynomial(c.ERF_INV), where(w.equals(math.inf), w, tail))


def lgamma(x: Real) -> Real:
    """Below 1 it steps up by one, and from 3 on it is Stirling's. Negative arguments reflect."""
    a = abs(x)
    is_small, logarithm, inverse = a < 1, log(a), 1 / a
    u = where(is_small, a - 1, a - 2)
    near = u * where(is_small, a, a - 1) * u.polynomial(c.LGAMMA)
    series = inverse * (inverse * inverse).polynomial(c.STIRLING)
    far = (a - 0.5) * (logarithm - 1) + (series + (HALF_LOG_TWO_PI - 0.5))
    found = where(a < 3, where(is_small, near - logarithm, near), far)
    sine = abs(sinpi(a))
    reflected = -(log(sine * (1 / math.pi)) + logarithm) - found
    found = where(x < -(2.0**-60), where(sine > 0, reflected, math.inf), found)
    return where(found.equals(0), 0, found)


def digamma(x: Real) -> Real:
    """As `lgamma`. It is NaN at its negative poles, as JAX's is."""
    a, (root, root_tail) = abs(x), x.constant(c.DIGAMMA_ROOT)
    is_small, inverse = a < 1, 1 / a
    beyond_root = where(is_small, a - (root - 1), a - root) - root_tail
    curve = where(is_small, a - 1, a - 2).polynomial(c.DIGAMMA)
    near = beyond_root * curve / where(is_small, a + 1, a)
    z = inverse * inverse
    found = where(a < 3, near, log(a) - (inverse * 0.5 + z * z.polynomial(c.DIGAMMA_TAIL)))
    # For a small `a` that is digamma(a + 1), which is also what the reflection takes.
    sine = sinpi(a)
    reflected = where(is_small, found, found + inverse) + cospi(a) / sine * math.pi
    found = where(x < 0, reflected, where(is_small, found - inverse, found))
    return where(
        x.equals(0), -inverse.times_sign_of(x), where((x < 0) & sine.equals(0), math.nan, found)
    )


def _scaled_bessel(a: Real, series: Real, tail: Table) -> Real:
    return where(a > 8, (16 / a - 1).polynomial(tail) / a.root(), series * exp(-a))


def bessel_i0e(x: Real) -> Real:
    return _scaled_bessel(abs(x), (x * x).polynomial(c.BESSEL_I0), c.BESSEL_I0_TAIL)


def bessel_i1e(x: Real) -> Real:
    series = abs(x) * (x * x).polynomial(c.BESSEL_I1)
    return _scaled_bessel(abs(x), series, c.BESSEL_I1_TAIL).times_sign_of(x)
