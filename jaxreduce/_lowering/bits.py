"""Moves floats as integers, so that subnormals and the sign of zero arrive.

XLA would widen half precision to float32 on the way. Between devices it may move any float by
adding zeros to it, in an all-reduce.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType


def _is_plain_float(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.finfo(dtype).bits >= 8


def as_bits(x: Array) -> Array:
    """For work on one device, where only half precision is at risk."""
    return lax.bitcast_convert_type(x, jnp.uint16) if x.dtype.itemsize == 2 else x


def from_bits(x: Array, dtype: DType) -> Array:
    return lax.bitcast_convert_type(x, dtype) if dtype.itemsize == 2 else x


def as_integers(move: Callable[..., Array], *values: Array) -> Array:
    """`move(*values)`, where that only rearranges the elements of operands of one dtype."""
    dtype = values[0].dtype
    if jnp.issubdtype(dtype, jnp.complexfloating):
        parts = ([part(x) for x in values] for part in (lax.real, lax.imag))
        return jax.tree.map(lax.complex, *(as_integers(move, *each) for each in parts))
    if not _is_plain_float(dtype):
        return move(*values)
    found = move(*(lax.bitcast_convert_type(x, f"uint{8 * dtype.itemsize}") for x in values))
    return jax.tree.map(lambda x: lax.bitcast_convert_type(x, dtype), found)


def as_doubles(x: Array) -> Array:
    """XLA's cast would flush subnormals on a CPU, and could skip the rounding that made `x`."""
    if not dtypes.is_inexact(x.dtype) or x.dtype.itemsize == 8:
        return x.astype(jnp.float64)
    single = lax.optimization_barrier(x).astype(jnp.float32)
    bits = lax.bitcast_convert_type(single, jnp.int32)
    multiples = (bits & 0x7FFFFF).astype(jnp.float64) * 2.0**-149
    return jnp.where(
        bits & 0x7F800000 == 0,
        jnp.where(bits < 0, -multiples, multiples),
        single.astype(jnp.float64),
    )


def _flipped(bits: Array) -> Array:
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & jnp.iinfo(bits.dtype).max)


def order_keys(x: Array) -> Array:
    """Integers in the order of the floats. XLA's own comparison takes subnormals for zeros."""
    return _flipped(lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}"))


def from_order_keys(keys: Array, dtype: DType) -> Array:
    return lax.bitcast_convert_type(_flipped(keys), dtype)
