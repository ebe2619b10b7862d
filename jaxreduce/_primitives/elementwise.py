"""Element-wise pieces of derivative rules. XLA fuses them.

XLA's arithmetic takes a subnormal for zero on the CPU, so what must see one reads its bits.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering.specs import shard_alike
from jaxreduce._primitives.ieee import divided
from jaxreduce._primitives.stored import stored


def both(a: Array | None, b: Array | None) -> Array | None:
    """The conjunction of two masks, where None keeps everything."""
    return b if a is None else a if b is None else a & b


def keep(mask: Array | None, x: Array, fill: Any = 0) -> Array:
    """`jnp.where`, without the nested jit that every transformation would have to work through."""
    if mask is None:
        return x
    fill = lax.convert_element_type(fill, x.dtype)
    return lax.select(*shard_alike(jnp.broadcast_arrays(mask, x, fill)))


def nan_where(mask: Array, x: Array) -> Array:
    """A NaN is made only where it is wanted: `debug_nans` would stop at a constant."""
    nan = abs(keep(mask, jnp.full((), np.inf, np.float32)) * 0)
    return keep(mask, nan.astype(x.dtype), x)


def add_all(terms: Sequence[Array | None]) -> Array:
    """The sum of those that are given, of which there is at least one."""
    first, *rest = (term for term in terms if term is not None)
    return sum(rest, first)


def by_parts(function: Callable[[Array], Array], x: Array) -> Array:
    if dtypes.is_complex(x.dtype):
        return lax.complex(function(x.real), function(x.imag))
    return function(x)


def times(x: Array, factor: Array | float) -> Array:
    """`x` times a real factor. A complex product would make NaN of an infinite part."""
    return by_parts(lambda part: part * factor, x)


def inner(x: Array, y: Array) -> Array:
    """Re(conj(x) y)."""
    return x.real * y.real + x.imag * y.imag if dtypes.is_complex(x.dtype) else x * y


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(lax.stop_gradient(x), np.dtype(f"int{8 * x.dtype.itemsize}"))


def ordinal(x: Array) -> Array:
    """How many floats lie from 0 to `x`. LLVM would turn a plainer test of bits into `x == 0`."""
    bits = _bits(x)
    sign = bits >> (8 * x.dtype.itemsize - 1)
    return (bits ^ (sign & jnp.iinfo(bits.dtype).max)) - sign


def same(a: Array, b: Array) -> Array:
    """a == b for real floats of one dtype."""
    a, b = (x.astype(dtypes.native(x.dtype)) for x in (a, b))
    return (ordinal(a) == ordinal(b)) & ~jnp.isnan(a)


def scaled(x: Array, factor: Array | float) -> Array:
    """`x` times a power of two that may lift it out of the subnormals."""

    def scale(part: Array) -> Array:
        info, bits, product = jnp.finfo(part.dtype), _bits(part), part * factor
        multiples = bits & ((1 << info.bits - 1) - 1)  # a subnormal is so many of the least one
        # By the exponent's field, since XLA would fold a product of constants to 0.
        field = _bits(jnp.asarray(factor, part.dtype)) + ((info.minexp - info.nmant) << info.nmant)
        size = multiples.astype(part.dtype) * lax.bitcast_convert_type(
            jnp.maximum(field, 0), part.dtype
        )
        subnormal = (multiples > 0) & (multiples < 1 << info.nmant)
        exact = keep(bits < 0, -size, size) + (product - lax.stop_gradient(product))
        return keep(subnormal, exact, product)

    return by_parts(scale, x)


def converted(x: Array, dtype: DType) -> Array:
    """`x.astype(dtype)`, with no subnormal lost on the way to double precision."""
    real = dtypes.real_of(dtype)
    if real != dtypes.FLOAT64 or not dtypes.is_inexact(x.dtype) or dtypes.real_of(x.dtype) == real:
        return lax.convert_element_type(x, dtype)

    def convert(part: Array) -> Array:
        small = abs(part) < 1
        lifted = scaled(keep(small, part), 2.0**64).astype(real)
        return jnp.where(small, lifted * 2.0**-64, part.astype(real))

    return by_parts(convert, x.astype(dtypes.working(x.dtype))).astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _narrowed(x: Array, dtype: DType) -> Array:
    """Doubles as floats or bfloat16s. XLA's cast would flush a subnormal result on a CPU."""
    info, cast = jnp.finfo(dtype), _bits(x.astype(dtype))
    multiples = jnp.round(abs(x) * 2.0 ** (info.nmant - info.minexp)).astype(cast.dtype)
    bits = keep(abs(x) < float(info.tiny), multiples | (cast & jnp.iinfo(cast.dtype).min), cast)
    return lax.bitcast_convert_type(bits, dtype)


@_narrowed.defjvp
def _(dtype: DType, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _narrowed(*primals, dtype), tangents[0].astype(dtype)


def loadable(x: Array, dtype: DType) -> Array:
    """`x`, if a kernel for `dtype` converts it on load; else a converted copy."""
    if dtypes.loads_as(x.dtype, dtype):
        return x
    if x.dtype in (np.float64, np.complex128) and dtype in (np.float32, jnp.bfloat16, np.complex64):
        x = x if dtypes.is_complex(dtype) else converted(x, dtypes.FLOAT64)
        x = by_parts(lambda part: _narrowed(part, dtypes.real_of(dtype)), x)
    return stored(converted(x, dtype))


def widen(x: Array, dtype: DType | None = None) -> Array:
    """`x` in the working precision of `dtype`, or of its own. It stays real or complex."""
    real = dtypes.real_of(dtypes.working(x.dtype if dtype is None else dtype))
    return converted(x, dtypes.complex_of(real) if dtypes.is_complex(x.dtype) else real)


def _within(x: Array, limit: int) -> Array:
    return jnp.minimum(jnp.maximum(x, -limit), limit)


def exponent_of(x: Array) -> Array:
    """floor(log2) of the larger part, as a float, within the range of `power_of_two` both ways."""
    x = lax.stop_gradient(x)
    size = jnp.maximum(abs(x.real), abs(x.imag)) if dtypes.is_complex(x.dtype) else abs(x)
    info = jnp.finfo(size.dtype)
    exponent = (_bits(size) >> info.nmant) + (info.minexp - 1)
    return _within(exponent, -info.minexp).astype(size.dtype)


def power_of_two(exponent: Array) -> Array:
    info = jnp.finfo(exponent.dtype)
    field = exponent.astype(f"int{info.bits}") - (info.minexp - 1)
    return lax.bitcast_convert_type(field << info.nmant, exponent.dtype)


def split(x: Array) -> tuple[Array, Array]:
    """A mantissa and an exponent. The mantissa is 0 only for 0, and near 1 for a normal number."""
    exponent = exponent_of(x)
    return scaled(x, power_of_two(-exponent)), exponent


def ldexp(x: Array, exponent: Array) -> Array:
    """x * 2^exponent for x near 1, and any exponent that is a whole number."""
    limit = -jnp.finfo(exponent.dtype).minexp
    half = _within(jnp.floor(exponent / 2), limit)
    rest = _within(exponent - half, limit)
    return times(times(x, power_of_two(half)), power_of_two(rest))


def reciprocal(x: Array) -> Array:
    """1 / x, and 0 where x is."""
    return keep(x != 0, divided(1, keep(x != 0, x, 1)))


def ratio(x: Array, size: Array) -> Array:
    """x / size, and 0 where size is. XLA multiplies by a reciprocal, which could underflow."""
    scale = power_of_two(-exponent_of(size))
    return times(scaled(x, scale), reciprocal(scaled(size, scale)))


def direction(x: Array) -> Array:
    """x / |x|, and 0 at 0, even where |x| overflows."""
    mantissa, _ = split(x)
    if not dtypes.is_complex(x.dtype):
        return jnp.sign(mantissa)
    return times(mantissa, reciprocal(abs(mantissa)))
