"""Makes element-wise code give the same bits whatever its shape and its neighbours.

XLA and LLVM rewrite across operations: they contract a multiplication and an addition, turn a
division into a multiplication, fold constants, and leave half precision unrounded. Which of that
happens depends on the shapes. So each result is hidden from the operation that uses it. Functions
such as `exp` are our own.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce import _compat, _elementary
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._lowering.bits import from_order_keys, order_keys
from jaxreduce._primitives import ieee
from jaxreduce._primitives.stand_ins import far_end
from jaxreduce._primitives.stored import stored


def _can_be_subnormal_float(dtype: Any) -> bool:
    """Arithmetic is done in float32 at least, where the subnormals of float16 are normal."""
    return jnp.issubdtype(dtype, jnp.floating) and dtype in (jnp.bfloat16, np.float32, np.float64)


def operand(x: Any, is_compared: bool = False) -> Any:
    """For arithmetic or a comparison, which then takes a subnormal for 0 on any back end."""
    if dtypes.is_complex(dtype := jax.typeof(x).dtype):
        return lax.complex(operand(x.real, is_compared), operand(x.imag, is_compared))
    if not _can_be_subnormal_float(dtype):
        return x
    return ieee.flushed(jnp.asarray(x)) if is_compared else ieee.without_subnormals(x)


def rounded(x: Array, inexact: bool = False) -> Array:
    """Makes a NaN canonical. That hides `x` as a barrier would, but keeps it out of memory.

    Processors disagree on a result that is rounded up to the least normal number. So if `x` may be
    `inexact` down there, as a product and unlike a sum, that number becomes 0 too.
    """
    if dtypes.is_complex(x.dtype):
        return lax.complex(rounded(x.real, inexact), rounded(x.imag, inexact))
    if not dtypes.is_inexact(x.dtype):
        return x
    if x.dtype.itemsize == 1:
        return stored(x)
    bits = ieee.bits_of(x)
    if inexact and _can_be_subnormal_float(x.dtype):
        is_small = lax.le(lax.abs(x), x.dtype.type(jnp.finfo(x.dtype).tiny))
        bits = lax.select(is_small, ieee.zero_like(bits), bits)
    nan = lax.full_like(bits, np.array(np.nan, x.dtype).view(bits.dtype))
    found = lax.bitcast_convert_type(lax.select(lax.ne(x, x), nan, bits), x.dtype)
    # XLA computes half precision in float32, and rounds only what it stores.
    found = stored(found) if x.dtype.itemsize == 2 else found
    return _compat.weakly_typed(found) if jax.typeof(x).weak_type else found


def added(x: Array) -> Array:
    """The result of a sum or a difference."""
    return rounded(operand(x))


def narrowed(x: Array, dtype: Any) -> Array:
    """Half precision is rounded from float32, since only some machines could skip that."""
    if x.dtype.itemsize == 8 and jnp.dtype(dtype).itemsize < 4:
        x = narrowed(x, np.float32)
    return rounded(lax.convert_element_type(x, dtype), inexact=True)


def computed(function: Callable[..., Array], *values: Array) -> Array:
    """`function` of arrays of one shape, in the first one's dtype or else in float32."""
    dtype = jax.typeof(values[0]).dtype
    wide = (lax.convert_element_type(x, dtypes.working(dtype)) for x in values)
    found = function(
        *map(operand, specs.vary_alike(specs.shard_alike(jnp.broadcast_arrays(*wide))))
    )
    found = rounded(found, inexact=True)
    return found if found.dtype == dtype else narrowed(found, dtype)


def divide(x: Array, y: Array) -> Array:
    """XLA would multiply by the reciprocal of a divisor that is broadcast. This one is not."""
    return ieee.divided(x, lax.select(lax.ne(x, x), x, y))


def elementary(name: str, *values: Array) -> Array:
    values = tuple(operand(x, is_compared=name in ("cbrt", "pow")) for x in values)
    return computed(functools.partial(_elementary.evaluate, name), *values)


def integer_power(x: Array, *, y: int) -> Array:
    """By squaring, from the leading bit of the exponent on."""
    if y < -1 and dtypes.is_complex(x.dtype):  # a product that overflows would be NaN
        x, y = 1 / x, -y
    found = x if y else lax.full_like(x, 1)
    for bit in f"{abs(y):b}"[1:]:
        found = found * found * x if bit == "1" else found * found
    return 1 / found if y < 0 else found


def by_order(lowest: bool, select: Callable[..., Array], *values: Array) -> Array:
    """A least or greatest element, from `select` on integers. A NaN wins, and -0 is below +0."""
    dtype = values[0].dtype

    def keys(x: Array) -> Array:
        own = order_keys(x.astype(dtypes.native(dtype)))
        ends = jnp.iinfo(own.dtype)
        return jnp.where(lax.ne(x, x), own.dtype.type(ends.min if lowest else ends.max), own)

    # Where there are no elements, the integers' own start stands for that of the floats.
    start = order_keys(jnp.asarray(far_end(lowest, dtype)))
    found = (jnp.minimum if lowest else jnp.maximum)(select(*map(keys, values)), start)
    return rounded(from_order_keys(found, dtypes.native(dtype)).astype(dtype))


def in_working_precision(formula: Callable[..., Array]) -> Callable[..., Array]:
    def run(*values: Array, **options: Any) -> Array:
        if (dtype := values[0].dtype).itemsize >= 4:
            return formula(*values, **options)
        return formula(*(x.astype(np.float32) for x in values), **options).astype(dtype)

    return run


def multiply_complex(x: Array, y: Array) -> Array:
    a, b, c, d = map(operand, (x.real, x.imag, y.real, y.imag))
    ac, bd, ad, bc = (rounded(p * q, inexact=True) for p, q in ((a, c), (b, d), (a, d), (b, c)))
    return lax.complex(added(ac - bd), added(ad + bc))


def horner(x: Array, *ascending: Array, **_: Any) -> Array:
    value = functools.reduce(lambda value, c: value * x + c, reversed(ascending))
    return jnp.broadcast_to(value, jnp.broadcast_shapes(x.shape, value.shape))
