"""The kernels, as the C++ registry describes them."""

import dataclasses
from typing import Any

import numpy as np

from jaxreduce import _cpu
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    name: str  # what the FFI calls it
    operation: str
    term_dtype: DType
    output_dtype: DType
    outputs: tuple[str, ...]  # a name that stands twice is a complex number
    state_bytes: int
    slow_state_bytes: int  # 0 if it has no slow path
    positional: bool  # its result is a position among the terms
    repeats: bool  # its bits depend on nothing but the terms
    unsigned: bool
    paired: bool  # it reads a complex number as one term
    divides: bool  # by the number of terms, less `ddof`
    empty_is_zero: bool  # and not NaN, when it divides
    root: bool  # of the power that it sums
    lowest: bool  # it selects the least, or tests for all

    def __repr__(self) -> str:
        return self.name


# Those that select, or that add integers on the way.
_ANY_ORDER = (
    "min",
    "max",
    "top_two",
    "grid_logsumexp",
    "grid_softmax",
    "zipped_logsumexp",
    "zipped_softmax",
)


def _read(record: dict[str, Any]) -> Kernel:
    record |= {field: np.dtype(record[field]) for field in ("term_dtype", "output_dtype")}
    record["outputs"] = tuple(record["outputs"].split())
    is_exact = record["slow_state_bytes"] or not dtypes.is_inexact(record["output_dtype"])
    return Kernel(**record, repeats=bool(is_exact) or record["operation"] in _ANY_ORDER)


KERNELS = {kernel.name: kernel for kernel in map(_read, _cpu.kernels())}


def find(operation: str, dtype: DType) -> Kernel:
    """The kernel that runs `operation` on values of `dtype`."""
    variants = [kernel for kernel in KERNELS.values() if kernel.operation == operation]
    matches = [
        kernel
        for kernel in variants
        if (
            dtypes.is_complex(dtype) and 2 * kernel.term_dtype.itemsize >= dtype.itemsize
            if kernel.paired
            else kernel.term_dtype == dtypes.term_dtype(dtype)
            and (dtypes.is_unsigned(dtype) or not kernel.unsigned)
        )
    ]
    if not matches:
        known = variants or sorted({kernel.operation for kernel in KERNELS.values()})
        raise ValueError(f"jaxreduce has no kernel for {operation!r} of {dtype}. It has {known}.")
    return max(matches, key=lambda k: (k.paired or k.unsigned, -k.term_dtype.itemsize))
