"""What an accumulator holds for one array of outputs, and the checks of what was loaded into it.

docs/export.md has the format. No leaf's dtype depends on x64, unless the terms have 64 bits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.records import RecordLayout

VERSION = 1
# What each op's records hold. An extreme needs none.
OPS = {
    **dict.fromkeys(["sum", "mean"], "sums"),
    **dict.fromkeys(["sum_squares", "l2_norm"], "squares"),
    **dict.fromkeys(["var", "std"], "variance"),
    **dict.fromkeys(["min", "max"], ""),
}
# The records, or the extreme so far, and for a linear op zeros whose tangent is the sum's.
Held = tuple[Array, Array | None]
DIGITS = 4  # of 16 bits, in a sum of integers


class Kind(NamedTuple):
    op: str
    terms: DType

    @property
    def adds_integers(self) -> bool:
        return self.op in ("sum", "sum_squares") and not dtypes.is_inexact(self.terms)

    @property
    def layout(self) -> RecordLayout | None:
        """None for an extreme."""
        if not (holds := OPS[self.op]):
            return None
        if self.adds_integers:
            return RecordLayout("integers" if self.op == "sum" else "integer_squares", True)
        large = not dtypes.is_inexact(self.terms) and self.terms.itemsize >= 4
        return RecordLayout.of(
            holds, dtypes.FLOAT64 if large and holds != "squares" else dtypes.inexact_of(self.terms)
        )

    @property
    def is_linear(self) -> bool:
        return self.op in ("sum", "mean") and dtypes.is_inexact(self.terms)

    @property
    def has_two_parts(self) -> bool:
        return self.is_linear and dtypes.is_complex(self.terms)

    def form(self) -> tuple[DType, tuple[int, ...]]:
        """The dtype of the leaf, and its shape for one output."""
        if not (layout := self.layout):
            return self.terms, ()
        if self.adds_integers:
            return np.dtype(np.uint16), (DIGITS,)
        return np.dtype(np.uint32), (*[2] * self.has_two_parts, layout.words)

    def outputs_of(self, held: Array) -> tuple[int, ...]:
        return held.shape[: held.ndim - len(self.form()[1])]


def joined(halves: Array) -> Array:
    """Unsigned integers of twice the width. XLA cannot compile two such bitcasts in a row."""
    bits = 8 * halves.dtype.itemsize
    low, high = (halves[..., at].astype(f"uint{2 * bits}") for at in range(2))
    return low | high << bits


def as_records(kind: Kind, leaf: Array) -> Array:
    if not kind.adds_integers:
        return leaf
    return joined(leaf.reshape(*leaf.shape[:-1], 2, 2))


def as_leaf(kind: Kind, records: Array) -> Array:
    if not kind.adds_integers:
        return records
    halves = jnp.stack([records, records >> 16], -1).astype(np.uint16)
    return halves.reshape(*records.shape[:-1], DIGITS)


def _is_plain_sum(kind: Kind, leaf: Any) -> bool:
    """Whether it is an integer sum as release 0.1 stored it: the result so far."""
    is_integer = isinstance(leaf.dtype, np.dtype) and leaf.dtype.kind in "iu"
    return is_integer and leaf.dtype.itemsize >= 4 and kind.adds_integers


def migrated(kind: Kind, leaf: Any) -> Any:
    """A leaf that was loaded, in today's form. This comes before JAX can narrow its integers."""
    if not isinstance(leaf, np.ndarray | np.generic | Array):
        return leaf
    if leaf.dtype == np.dtype(f"V{kind.terms.itemsize}") and not kind.layout:
        return leaf.view(kind.terms)  # NumPy's files forget the name of bfloat16
    if not _is_plain_sum(kind, leaf) or (leaf.dtype.itemsize == 4 and jax.enable_x64.value):
        return leaf
    return _as_digits(leaf)


def _as_digits(sums: Any) -> Any:
    bits, beyond = 8 * sums.dtype.itemsize, -(sums < 0).astype(np.int32)
    digits = [sums >> shift if shift < bits else beyond for shift in range(0, 16 * DIGITS, 16)]
    stack: Any = jnp.stack if isinstance(sums, Array) else np.stack
    return stack([digit.astype(np.uint16) for digit in digits], -1)


def checked(name: str, kind: Kind, held: Any) -> Held:
    what = f"jr.Accumulator.{name}: this {kind.op} of {kind.terms}"
    if jax.dtypes.canonicalize_dtype(kind.terms) != kind.terms:
        raise ValueError(
            f"{what} was made with x64 on, now off. Set jax_enable_x64, and load it again."
        )
    leaf, tangent_slot = (x if x is None or isinstance(x, Array) else np.asarray(x) for x in held)
    leaf, (dtype, each) = migrated(kind, leaf), kind.form()
    if leaf is not None and _is_plain_sum(kind, leaf):
        raise ValueError(
            f"{what} holds {leaf.dtype}, so it was saved with x64 off and may have wrapped. "
            "Load it with jax_enable_x64 off, as it was saved."
        )
    if leaf is None or leaf.dtype != dtype or leaf.shape[leaf.ndim - len(each) :] != each:
        found = None if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
        raise ValueError(
            f"{what} holds {found}, but needs {dtype}[{', '.join(map(str, ('...', *each)))}]. Load "
            "the leaves of an accumulator with this op and dtype, and with the same x64 setting."
        )
    wanted = kind.outputs_of(leaf) if kind.is_linear else None
    if (found_shape := getattr(tangent_slot, "shape", None)) != wanted:
        raise ValueError(
            f"{what} has a `tangent` of shape {found_shape}, but needs {wanted}. Load all the "
            "leaves of one accumulator."
        )
    return leaf, tangent_slot  # type: ignore[return-value]
