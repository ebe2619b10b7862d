"""The kernels, as the C++ registry describes them."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxreduce import _cpu
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    name: str  # what the FFI calls it
    op: str
    variant: str  # "usual", "inexact" or "packed", as in core/registry.h
    first_read_name: str | None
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

    @property
    def first_read(self) -> "Kernel | None":
        """The kernel whose first output, for the same terms, is the second operand of this one."""
        return KERNELS[self.first_read_name] if self.first_read_name else None


def _read(record: dict[str, Any]) -> Kernel:
    record |= {field: np.dtype(record[field]) for field in ("term_dtype", "output_dtype")}
    record["outputs"] = tuple(record["outputs"].split())
    return Kernel(**record)


KERNELS = {kernel.name: kernel for kernel in map(_read, _cpu.kernels())}


@functools.cache
def find(op: str, dtype: DType, variant: str = "usual") -> Kernel:
    """The kernel that runs `op` on values of `dtype`."""
    candidates = [k for k in KERNELS.values() if (k.op, k.variant) == (op, variant)]
    matches = [
        kernel
        for kernel in candidates
        if (
            dtypes.is_complex(dtype) and 2 * kernel.term_dtype.itemsize >= dtype.itemsize
            if kernel.paired
            else kernel.term_dtype == dtypes.term_dtype(dtype)
            and (dtypes.is_unsigned(dtype) or not kernel.unsigned)
        )
    ]
    if not matches:
        known = candidates or sorted({kernel.op for kernel in KERNELS.values()})
        raise ValueError(f"jaxreduce has no kernel for {op!r} of {dtype}. It has {known}.")
    return max(matches, key=lambda k: (k.paired or k.unsigned, -k.term_dtype.itemsize))
