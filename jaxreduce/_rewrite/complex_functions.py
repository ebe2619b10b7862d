"""Functions of complex numbers, as formulas in real ones. They are rewritten like any program.

Their errors are a few ulps of the result's magnitude. Branch cuts follow the sign of zero, as in C.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._primitives.elementwise import times

LN2 = math.log(2)


def _sides(a: Array, b: Array) -> tuple[Array, Array]:
    """The larger magnitude and the smaller."""
    is_steep = abs(a) < abs(b)
    return abs(jnp.where(is_steep, b, a)), abs(jnp.where(is_steep, a, b))


def _size(a: Array, b: Array) -> tuple[Array, Array]:
    """|a + ib| times a power of 4 that keeps the squares in range, and that power."""
    large, reach = _sides(a, b)[0], jnp.finfo(a.dtype).maxexp
    limit, step = 2.0 ** (reach * 3 // 8), 2.0 ** (reach * 5 // 8)
    scale = jnp.where(large > limit, 1 / step, jnp.where(large < 1 / limit, step, jnp.ones_like(a)))
    size = jnp.sqrt((a * scale) ** 2 + (b * scale) ** 2)
    return jnp.where(jnp.isinf(a) | jnp.isinf(b), math.inf, size), scale


def _log_size(a: Array, b: Array) -> Array:
    (large, small), (size, scale) = _sides(a, b), _size(a, b)
    near_one = jnp.log1p((large - 1) * (large + 1) + small * small) * 0.5
    return jnp.where((large > 0.6) & (large < 2), near_one, jnp.log(size) - jnp.log(scale))


def _scaled(direction: Array, size: Array, more: Any = 1) -> Array:
    """A part that is 0 stays 0 at any size."""
    return jnp.where(direction == 0, direction * jnp.copysign(1, size), direction * size * more)


def absolute(z: Array) -> Array:
    size, scale = _size(z.real, z.imag)
    return size / scale


def sign(z: Array) -> Array:
    size, scale = _size(z.real, z.imag)
    size = jnp.where(size == 0, 1, size)
    return lax.complex(z.real * scale / size, z.imag * scale / size)


def divide(x: Array, y: Array) -> Array:
    """Smith's way: both are divided by the larger part of `y`, so no square is formed."""
    is_steep = (abs(y.real) < abs(y.imag)) | jnp.isnan(y.real)  # its other part may be infinite
    top, bottom = (jnp.where(is_steep, _turned_back(v), v) for v in jnp.broadcast_arrays(x, y))
    half = jnp.where(jnp.maximum(*(_sides(v.real, v.imag)[0] for v in (x, y))) > 2.0**126, 0.5, 1)
    a, b, c, d = (v * half.astype(v.dtype) for v in (top.real, top.imag, bottom.real, bottom.imag))
    ratio = jnp.where((d == 0) | jnp.isinf(c), 0, d / c)
    size = c + _scaled(ratio, d)
    return lax.complex((a + _scaled(ratio, b)) / size, (b - _scaled(ratio, a)) / size)


def _exp_in_two(a: Array) -> tuple[Array, Array]:
    """Two factors, since a cosine may bring their product back into range."""
    is_large = a > 80
    first = jnp.exp(jnp.where(is_large, a * 0.5, a))
    return first, jnp.where(is_large, first, 1)


def _polar(angle: Array, size: Array, more: Any = 1) -> Array:
    return lax.complex(*(_scaled(f(angle), size, more) for f in (jnp.cos, jnp.sin)))


def _angle(exponent: Array) -> Array:
    """Of its power. That of 0 does not matter."""
    return jnp.where((exponent.real == -math.inf) & ~jnp.isfinite(exponent.imag), 0, exponent.imag)


def exp(z: Array) -> Array:
    return _polar(_angle(z), *_exp_in_two(z.real))


def expm1(z: Array) -> Array:
    a, b, whole = z.real, z.imag, _polar(z.imag, *_exp_in_two(z.real))
    near = jnp.expm1(a) * jnp.cos(b) - 2 * jnp.sin(b * 0.5) ** 2
    return lax.complex(jnp.where(abs(a) < 1, near, whole.real - 1), whole.imag)


def log(z: Array) -> Array:
    return lax.complex(_log_size(z.real, z.imag), lax.atan2(z.imag, z.real))


def log1p(z: Array) -> Array:
    a, b = z.real, z.imag
    near = jnp.log1p(a * (2 + a) + b * b) * 0.5
    real = jnp.where((abs(a) < 0.4) & (abs(b) < 1), near, _log_size(1 + a, b))
    return lax.complex(real, lax.atan2(b, 1 + a))


def _root(a: Array, b: Array) -> tuple[Array, Array]:
    size, scale = _size(a, b)
    large = jnp.sqrt((abs(a) * scale + size) * 0.5) / jnp.sqrt(scale)
    small = jnp.where(large == 0, 0, abs(b) / (large + large))
    large, small = (jnp.where(jnp.isinf(b), math.inf, part) for part in (large, small))
    return jnp.where(a < 0, small, large), jnp.copysign(jnp.where(a < 0, large, small), b)


def sqrt(z: Array) -> Array:
    return lax.complex(*_root(z.real, z.imag))


def power(x: Array, y: Array) -> Array:
    y, size, logarithm = y.astype(x.dtype), absolute(x), log(x)
    angle = _scaled(y.real, logarithm.imag) + _scaled(y.imag, logarithm.real)
    angle = jnp.where((size == 0) & (y.real > 0), 0, angle)
    whole = jnp.exp(_scaled(y.real, logarithm.real) - _scaled(y.imag, logarithm.imag))
    first, second = size**y.real, jnp.exp(-_scaled(y.imag, logarithm.imag))
    is_in_range = (first * second > 0) & (first * second < math.inf)
    return jnp.where(x == 1, 1, _polar(angle, jnp.where(is_in_range, first * second, whole)))


def _hyperbolic(z: Array, is_odd: bool) -> Array:
    a, b = z.real, z.imag
    first, more = _exp_in_two(abs(a))
    sinh = jnp.where(abs(a) > 80, jnp.copysign(first * 0.5, a), jnp.sinh(a))
    cosh = jnp.where(abs(a) > 80, first * 0.5, jnp.cosh(a))
    along, across = (sinh, cosh) if is_odd else (cosh, sinh)
    return lax.complex(_scaled(jnp.cos(b), along, more), _scaled(jnp.sin(b), across, more))


def sinh(z: Array) -> Array:
    return _hyperbolic(z, is_odd=True)


def cosh(z: Array) -> Array:
    return _hyperbolic(z, is_odd=False)


def tanh(z: Array) -> Array:
    """Kahan's formula, which does not cancel near the poles."""
    a, is_far = z.real, abs(z.real) > 19
    t, s = jnp.tan(z.imag), jnp.sinh(a)
    stretch = 1 + t * t
    divisor = 1 + stretch * s * s
    real = jnp.where(
        is_far & (jnp.isinf(a) | (t == t)), jnp.sign(a), stretch * jnp.cosh(a) * s / divisor
    )
    far = jnp.where(jnp.isinf(a), 0, 4 * t / stretch * jnp.exp(-2 * abs(a)))
    return lax.complex(real, jnp.where(t == 0, t, jnp.where(is_far, far, t / divisor)))


def _arcs(z: Array) -> tuple[Array, Array, Array]:
    """The real parts of asin and acos, and the size of their imaginary parts, after Kahan."""
    a, b = z.real, abs(z.imag)
    (p, q), (r, s) = _root(1 - a, -b), _root(1 + a, b)
    is_far = _sides(a, b)[0] > 2.0**30
    return (
        lax.atan2(a, jnp.where(is_far, b, p * r - q * s)),
        jnp.where(is_far, lax.atan2(b, a), 2 * lax.atan2(p, r)),
        jnp.where(is_far, _log_size(a, b) + LN2, jnp.arcsinh(p * s - q * r)),
    )


def asin(z: Array) -> Array:
    angle, _, size = _arcs(z)
    return lax.complex(angle, jnp.copysign(size, z.imag))


def acos(z: Array) -> Array:
    _, angle, size = _arcs(z)
    return lax.complex(angle, -jnp.copysign(size, z.imag))


def acosh(z: Array) -> Array:
    _, angle, size = _arcs(z)
    return lax.complex(size, jnp.copysign(angle, z.imag))


def atanh(z: Array) -> Array:
    a, b = abs(z.real), z.imag
    large, gap = jnp.fmax(a, abs(b)), (1 - a) ** 2 + b * b
    at_pole = (_log_size(1 + a, b) - _log_size(1 - a, b)) * 0.5
    real = jnp.where(gap < 0.0625, at_pole, jnp.log1p(4 * a / gap) * 0.25)
    far = jnp.where(jnp.isinf(large), 0, divide(jnp.ones_like(z), z).real)
    is_far = (large > 2.0**30) & ((a == a) | jnp.isinf(b))
    angle = lax.atan2(b + b, (1 - a) * (1 + a) - b * b) * 0.5
    return lax.complex(
        jnp.copysign(jnp.where(is_far, far, real), z.real),
        jnp.where(is_far & (b == b), jnp.copysign(math.pi / 2, b), angle),
    )


def _square(z: Array) -> Array:
    a, b = z.real, z.imag
    return lax.complex(_scaled(abs(a) - abs(b), abs(a) + abs(b)), 2 * (a * b))


def _turned(z: Array) -> Array:
    return lax.complex(-z.imag, z.real)


def _turned_back(z: Array) -> Array:
    return lax.complex(z.imag, -z.real)


def _across(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """-i f(iz), which turns a hyperbolic function into its circular twin, and the reverse."""
    return lambda z: _turned_back(function(_turned(z)))


# By the names of JAX's primitives.
FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{f.__name__: f for f in (sign, exp, expm1, log, log1p, sqrt, sinh, cosh, tanh)},
    **{f.__name__: f for f in (asin, acos, acosh, atanh)},
    "abs": absolute,
    "div": divide,
    "pow": power,
    "sin": _across(sinh),
    "cos": lambda z: cosh(_turned(z)),
    "tan": _across(tanh),
    "asinh": _across(asin),
    "atan": _across(atanh),
    "exp2": lambda z: _polar(_angle(z) * LN2, jnp.exp2(z.real)),
    "log2": lambda z: times(log(z), 1 / LN2),
    "logistic": lambda z: 1 / (1 + exp(-z)),
    "square": _square,
}
