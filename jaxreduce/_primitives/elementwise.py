"""Element-wise pieces of derivative rules. XLA fuses them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce import _dtypes
from jaxreduce._call import Call, Operands
from jaxreduce._dtypes import DType


def both(a: Array | None, b: Array | None) -> Array | None:
    """The conjunction of two masks, where None keeps everything."""
    return b if a is None else a if b is None else a & b


def live(call: Call, operands: Operands) -> Array | None:
    """The elements that are neither masked nor skipped."""
    return both(operands.mask, ~jnp.isnan(operands.x) if call.skip_nan else None)


def keep(mask: Array | None, x: Array, fill: Any = 0) -> Array:
    return x if mask is None else jnp.where(mask, x, fill)


def widen(x: Array, dtype: DType) -> Array:
    """`x` in the working precision of `dtype`. It stays real or complex."""
    real = _dtypes.real_of(_dtypes.working(dtype))
    return x.astype(_dtypes.complex_of(real) if _dtypes.is_complex(x.dtype) else real)


def times(x: Array, factor: Array) -> Array:
    """`x` times a real factor, part by part if it is complex."""
    if _dtypes.is_complex(x.dtype):
        return lax.complex(x.real * factor, x.imag * factor)
    return x * factor


def inner(x: Array, y: Array) -> Array:
    """Re(conj(x) y)."""
    return x.real * y.real + x.imag * y.imag if _dtypes.is_complex(x.dtype) else x * y


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(lax.stop_gradient(x), np.dtype(f"int{8 * x.dtype.itemsize}"))


def same(a: Array, b: Array) -> Array:
    """a == b for real floats. XLA's own comparison takes subnormals for zero."""
    a_bits, b_bits = _bits(a), _bits(b)
    return (a == b) & ((a_bits == b_bits) | ((a_bits | b_bits) << 1 == 0))


def exponent_of(x: Array) -> Array:
    """floor(log2) of the larger part, as a float, within the range of `power_of_two` both ways."""
    x = lax.stop_gradient(x)
    size = jnp.maximum(abs(x.real), abs(x.imag)) if _dtypes.is_complex(x.dtype) else abs(x)
    info = jnp.finfo(size.dtype)
    exponent = (_bits(size) >> info.nmant) + (info.minexp - 1)
    return jnp.clip(exponent, info.minexp, -info.minexp).astype(size.dtype)


def power_of_two(exponent: Array) -> Array:
    info = jnp.finfo(exponent.dtype)
    field = exponent.astype(f"int{info.bits}") - (info.minexp - 1)
    return lax.bitcast_convert_type(field << info.nmant, exponent.dtype)


def ldexp(x: Array, exponent: Array) -> Array:
    """x * 2^exponent for x near 1, and any exponent that is a whole number."""
    limit = -jnp.finfo(exponent.dtype).minexp
    half = jnp.clip(jnp.floor(exponent / 2), -limit, limit)
    rest = jnp.clip(exponent - half, -limit, limit)
    return times(times(x, power_of_two(half)), power_of_two(rest))


def ratio(x: Array, size: Array) -> Array:
    """x / size, and 0 where size is. XLA multiplies by a reciprocal, which could underflow."""
    vanishes = size == 0
    scale = power_of_two(-exponent_of(size))
    return times(times(x, scale), keep(~vanishes, 1 / keep(~vanishes, size * scale, 1)))
