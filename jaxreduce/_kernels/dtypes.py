"""Which dtype a reduction gives, and which its kernel reads."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

DType = np.dtype[Any]

BOOL, INT32, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int32", "float32", "float64"))

# The dtypes that the kernels read and write.
NATIVE = frozenset(
    jnp.dtype(name)
    for name in [
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    ]
)
# Floats of at most 8 bits, and integers of fewer. They are widened for the kernels.
WIDENED = frozenset(
    jnp.dtype(getattr(jnp, name))
    for name in dir(jnp)
    if re.fullmatch(r"float[468]_\w+|u?int[124]", name)
)
SUPPORTED = NATIVE | WIDENED


def is_inexact(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_unsigned(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.unsignedinteger)


def real_of(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if is_complex(dtype) else dtype


def complex_of(dtype: DType) -> DType:
    """There is no complex type of half precision."""
    return np.dtype(np.complex128 if real_of(dtype).itemsize == 8 else np.complex64)


def inexact_of(dtype: DType) -> DType:
    return dtype if is_inexact(dtype) else FLOAT64 if dtype.itemsize == 8 else FLOAT32


def unsigned_of(dtype: DType) -> DType:
    return jnp.dtype(f"uint{jnp.iinfo(dtype).bits}")


def working(dtype: DType) -> DType:
    """The dtype for element-wise work around a kernel: half precision is widened."""
    return FLOAT32 if dtype.itemsize < 4 else inexact_of(dtype)


def native(dtype: DType) -> DType:
    """The least dtype that the kernels know, and that holds every value of `dtype`."""
    if dtype not in WIDENED:
        return dtype
    return jnp.dtype("bfloat16" if is_inexact(dtype) else "uint8" if is_unsigned(dtype) else "int8")


def of_buffer(result: DType) -> DType:
    """The dtype in which a kernel gives a result."""
    return FLOAT32 if result in WIDENED and is_inexact(result) else native(result)


def default_int() -> DType:
    return jax.dtypes.canonicalize_dtype(np.int64)


def promote_integers(dtype: DType) -> DType:
    if is_inexact(dtype):
        return dtype
    widest = jax.dtypes.canonicalize_dtype(np.uint64 if is_unsigned(dtype) else np.int64)
    return max(widest, dtype, key=lambda candidate: candidate.itemsize)


def term_dtype(dtype: DType) -> DType:
    """Which of its four types a kernel computes in, for values of `dtype`."""
    bits = 64 if real_of(dtype).itemsize == 8 else 32
    return np.dtype(f"{'float' if is_inexact(dtype) else 'int'}{bits}")


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one floating-point dtype is a value of another."""
    a, b = jnp.finfo(wide), jnp.finfo(narrow)
    fits = a.nmant >= b.nmant and a.maxexp >= b.maxexp and a.minexp <= b.minexp
    return wide == narrow or (fits and wide not in WIDENED)


def loads_as(source: DType, target: DType) -> bool:
    """Whether a kernel for `target` converts `source` on load, as `astype` would.

    Integers load as any integer dtype, which is right for sums and products.
    """
    if is_complex(source) != is_complex(target):
        return False
    if is_inexact(source):
        return is_inexact(target) and holds(real_of(target), real_of(source))
    return not is_inexact(target) or target.itemsize >= 4 or source.itemsize < target.itemsize
