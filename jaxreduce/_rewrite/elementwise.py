"""Makes element-wise code give the same bits whatever its shape and its neighbours.

XLA and LLVM rewrite across operations: they contract a multiplication and an addition, turn a
division into a multiplication, fold constants, and leave half precision unrounded. Which of that
happens depends on the shapes. So each result is hidden from the operation that uses it. Functions
such as `exp` are polynomials that LLVM contracts too, so each of those gets a loop of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce import _compat
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._lowering.bits import from_order_keys, order_keys
from jaxreduce._primitives.stand_ins import far_end
from jaxreduce._primitives.stored import opaque, stored


def rounded(x: Array) -> Array:
    """Makes a NaN canonical. That hides `x` as a barrier would, but keeps it out of memory."""
    if dtypes.is_complex(x.dtype):
        return lax.complex(rounded(x.real), rounded(x.imag))
    if not dtypes.is_inexact(x.dtype):
        return x
    if x.dtype.itemsize == 1:
        return stored(x)
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    nan = lax.full_like(bits, np.array(np.nan, x.dtype).view(bits.dtype))
    found = lax.bitcast_convert_type(lax.select(lax.ne(x, x), nan, bits), x.dtype)
    # XLA computes half precision in float32, and rounds only what it stores.
    found = stored(found) if x.dtype.itemsize == 2 else found
    return _compat.weakly_typed(found) if jax.typeof(x).weak_type else found


def divide(bind: Callable[..., Array], x: Array, y: Array) -> Array:
    """XLA would multiply by the reciprocal of a divisor that is broadcast. This one is not."""
    return rounded(bind(x, jnp.where(lax.ne(x, x), x, y)))


def alone(bind: Callable[..., Array], *values: Array) -> Array:
    return rounded(stored(bind(*map(opaque, values))))


def alone_and_flat(bind: Callable[..., Array], *values: Array) -> Array:
    """For a function that XLA expands into many operations. Their loop must have one dimension."""
    shape, spec = (
        lax.broadcast_shapes(*(x.shape for x in values)),
        specs.common_spec([*map(jax.typeof, values)]),
    )
    flat = (specs.shard_leading(jnp.broadcast_to(x, shape), spec[:1]).ravel() for x in values)
    return specs.shard_leading(alone(bind, *flat).reshape(shape), spec)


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


def in_working_precision(formula: Callable[[Array], Array]) -> Callable[..., Array]:
    def run(x: Array, **_: Any) -> Array:
        return (
            formula(x) if x.dtype.itemsize >= 4 else formula(x.astype(np.float32)).astype(x.dtype)
        )

    return run


def multiply_complex(x: Array, y: Array) -> Array:
    ac, bd, ad, bc = (
        rounded(p * q)
        for p, q in ((x.real, y.real), (x.imag, y.imag), (x.real, y.imag), (x.imag, y.real))
    )
    return lax.complex(rounded(ac - bd), rounded(ad + bc))


def horner(x: Array, *ascending: Array, **_: Any) -> Array:
    value = functools.reduce(lambda value, c: value * x + c, reversed(ascending))
    return jnp.broadcast_to(value, jnp.broadcast_shapes(x.shape, value.shape))
