"""Records: exact sums in the form in which users store them. docs/export.md has their layouts."""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.catalogue import Kernel, find
from jaxreduce._kernels.dtypes import DType

TARGET = "jaxreduce_records_v1"
# For what a record holds, an operation whose states have the same, and its words for each width.
_LAYOUTS = {
    "sums": ("sum", 13, 70),
    "squares": ("sum_squares", 21, 135),
    "variance": ("var", 32, 203),
    "logsumexp": ("logsumexp", 8, 10),
    "integers": ("sum", 2, 2),
    "integer_squares": ("sum_squares", 2, 2),
}
_STORED_NAMES = {"variance": "moments", "logsumexp": "exponentials"}


class RecordLayout(NamedTuple):
    holds: str
    wide: bool  # its terms are doubles

    @classmethod
    def of(cls, holds: str, terms: DType) -> "RecordLayout":
        return cls(holds, dtypes.term_dtype(terms).itemsize == 8)

    @property
    def words(self) -> int:
        narrow, wide = _LAYOUTS[self.holds][1:]
        return wide if self.wide else narrow

    @property
    def of_integers(self) -> bool:
        return self.holds.startswith("integer")

    @property
    def op(self) -> str:
        stored = _STORED_NAMES.get(self.holds, self.holds)
        return "integers" if self.of_integers else f"{stored}_f{64 if self.wide else 32}"

    def kernel(self, operation: str | None = None) -> Kernel:
        terms = np.dtype("int64" if self.of_integers else "float64" if self.wide else "float32")
        return find(operation or _LAYOUTS[self.holds][0], terms)


def _call(platform: str, layout: RecordLayout, action: str, words: int, *arguments: Array) -> Array:
    shape = (*arguments[0].shape[:-1], words)
    ballast, in_place = ffi.needs_ballast(shape), action != "to_states"
    return ffi.custom_call(
        platform,
        TARGET,
        [(shape, np.uint32)],
        arguments,
        1,
        ballast,
        in_place,
        op=layout.op,
        action=action,
    )[0]


def add(platform: str, layout: RecordLayout, kind: str, records: Array, *addends: Array) -> Array:
    """Adds "terms" (perhaps with a mask), "states" or "records". Their first axis has the parts."""
    return _call(platform, layout, f"add_{kind}", layout.words, records, *addends)


def to_states(platform: str, layout: RecordLayout, records: Array, kernel: Kernel) -> Array:
    """The states of the kernel's slow path, or of its only one, as `combine` takes them."""
    words = (kernel.slow_state_bytes or kernel.state_bytes) // 4
    return _call(platform, layout, "to_states", words, records.reshape(1, -1, layout.words))
