"""Moves half precision as integers. XLA would widen it to float32, and flush its subnormals."""

import numpy as np
from jax import Array, lax

from jaxreduce._kernels.dtypes import DType


def as_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.uint16) if x.dtype.itemsize == 2 else x


def from_bits(x: Array, dtype: DType) -> Array:
    return lax.bitcast_convert_type(x, dtype) if dtype.itemsize == 2 else x
