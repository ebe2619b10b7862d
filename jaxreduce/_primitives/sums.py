"""Sums and means of groups."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.catalogue import Kernel, find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering.integers import is_rounded_by
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import times, widen
from jaxreduce._primitives.groups import Groups
from jaxreduce._primitives.linear import sum_p


def mean_kernel(operation: str, dtype: DType) -> Kernel:
    """One that reads every value of `dtype` exactly."""
    if dtypes.is_inexact(dtype) or dtype.itemsize == 8:
        return find(operation, dtype)
    return find(operation, dtypes.FLOAT32 if dtype.itemsize < 4 else dtypes.FLOAT64)


def exact_kernel(operation: str, dtype: DType, *operands: Array) -> Kernel:
    """That for `dtype`, unless that would round an operand to float32."""
    large = any(is_rounded_by(dtypes.FLOAT32, x.dtype) or x.dtype == np.float64 for x in operands)
    return find(operation, dtypes.FLOAT64 if large else dtype)


@differentiable
def mean_or_zero(groups: Groups, x: Array) -> Array:
    kernel = mean_kernel("mean_or_zero", x.dtype)
    return groups.reduce(sum_p, kernel, {"value": dtypes.inexact_of(x.dtype)}, x)["value"]


@mean_or_zero.derivative
def _(groups: Groups, x: Array, dx: Array) -> tuple[Array, Array]:
    """d mean = sum(dx) / n."""
    return mean_or_zero(groups, x), mean_tangent(groups, groups.live(x), widen(dx))


def mean_tangent(groups: Groups, live: Array | None, dx: Array) -> Array:
    shape = dx.shape if live is None else jnp.broadcast_shapes(dx.shape, live.shape)
    size = groups.count(live, shape, dx.dtype)
    return times(groups.total(dx, live), 1 / jnp.maximum(size, 1))
