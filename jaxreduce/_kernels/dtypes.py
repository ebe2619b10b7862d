"""Which dtype a reduction gives, and which its kernel reads."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

DType = np.dtype[Any]

BOOL, INT32, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int32", "float32", "float64"))
SUPPORTED = frozenset(
    map(
        jnp.dtype,
        [
            "bool",
            "int8",
            "int16",
            "int32",
            "int64",
            "uint8",
            "uint16",
            "uint32",
            "uint64",
            "float16",
            "bfloat16",
            "float32",
            "float64",
            "complex64",
            "complex128",
        ],
    )
)


def is_inexact(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_unsigned(dtype: DType) -> bool:
    return dtype.kind == "u"


def real_of(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if is_complex(dtype) else dtype


def complex_of(dtype: DType) -> DType:
    """There is no complex type of half precision."""
    return np.dtype(np.complex128 if real_of(dtype).itemsize == 8 else np.complex64)


def inexact_of(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) else FLOAT64 if dtype.itemsize == 8 else FLOAT32


def working(dtype: DType) -> DType:
    """The dtype for element-wise work around a kernel: half precision is widened."""
    return FLOAT32 if dtype.itemsize < 4 else inexact_of(dtype)


def default_int() -> DType:
    return jax.dtypes.canonicalize_dtype(np.int64)


def promote_integers(dtype: DType) -> DType:
    if is_inexact(dtype):
        return dtype
    widest = jax.dtypes.canonicalize_dtype(np.uint64 if is_unsigned(dtype) else np.int64)
    return max(widest, dtype, key=lambda candidate: candidate.itemsize)


def term_type(dtype: DType) -> str:
    """The suffix of the kernel that computes on values of `dtype`."""
    return ("f" if is_inexact(dtype) else "i") + ("64" if real_of(dtype).itemsize == 8 else "32")


def loadable(x: Array, dtype: DType) -> Array:
    """`x`, if a kernel for `dtype` converts it on load as `astype` would; else a converted copy.

    Integers count as loadable into any integer dtype, which is right for sums and products.
    """
    source, target = real_of(x.dtype), real_of(dtype)
    if is_complex(x.dtype) != is_complex(dtype):
        on_load = False
    elif is_inexact(source):
        on_load = is_inexact(target) and (source == target or source.itemsize < target.itemsize)
    else:
        on_load = not is_inexact(target) or target.itemsize >= 4 or source.itemsize == 1
    return x if on_load else lax.convert_element_type(x, dtype)
