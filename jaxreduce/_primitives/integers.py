"""Integers as operands of floating-point kernels, with none of their digits lost."""

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.catalogue import Kernel, find
from jaxreduce._kernels.dtypes import DType


def is_long_integer(dtype: DType) -> bool:
    """Whether not even a double holds its values."""
    return not dtypes.is_inexact(dtype) and dtype.itemsize == 8


def is_rounded_by(floats: DType, dtype: DType) -> bool:
    """Whether `dtype` has integers that the working precision of `floats` does not hold."""
    working = dtypes.real_of(dtypes.working(floats))
    return not dtypes.is_inexact(dtype) and dtype.itemsize >= working.itemsize


def in_two(x: Array) -> tuple[Array, Array]:
    """The high and the low half of 32 or 64 bits, as floats of that size that add up to `x`."""
    low = lax.rem(x, x.dtype.type(1 << 4 * x.dtype.itemsize))
    return (x - low).astype(dtypes.inexact_of(x.dtype)), low.astype(dtypes.inexact_of(x.dtype))


def as_factors(x: Array, axis: int) -> Array:
    """Two floats along a new axis that add up to `x`. Both have its sign, as infinities need."""
    high, low = in_two(x)
    alone, half = (high == 0) | (low == 0), (high + low) / 2
    return jnp.stack([jnp.where(alone, half, piece) for piece in (high, low)], axis)


def in_pieces(x: Array, y: Array, floats: DType, axis: int) -> tuple[Array, Array, int]:
    """Operands with a new axis, whose products along it add up to x y. And the pieces of `x`."""
    x, y = (
        as_factors(v, axis) if is_rounded_by(floats, v.dtype) else jnp.expand_dims(v, axis)
        for v in (x, y)
    )
    count = x.shape[axis]
    if count == y.shape[axis] == 2:
        x, y = jnp.concatenate([x, x], axis), jnp.concatenate([y, jnp.flip(y, axis)], axis)
    return x, y, count


def exact_kernel(op: str, dtype: DType, *operands: Array) -> Kernel:
    """That for `dtype`, unless it would round an operand."""
    if len(operands) == 1 and is_long_integer(operands[0].dtype):
        return find(op, operands[0].dtype)
    large = any(
        is_rounded_by(dtypes.FLOAT32, x.dtype) or x.dtype == dtypes.FLOAT64 for x in operands
    )
    return find(op, dtypes.FLOAT64 if large else dtype)
