"""Turns the windows of a convolution into steps through a padded operand."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxreduce._kernels.labels import Labels, Signature
from jaxreduce._lowering.bits import as_bits, from_bits


class Window(NamedTuple):
    """Ties three labels: image * spacing + low == output * stride + filter * dilation.

    Each of the two operands and the result has one of them. Transposing changes only which.
    """

    image: int
    output: int
    filter: int
    stride: int
    dilation: int
    spacing: int
    low: int


class Strided(NamedTuple):
    """Two operands in which every label takes fixed steps along one dimension."""

    lhs: Array
    rhs: Array
    in_lhs: dict[int, tuple[int, int]]  # each label's dimension and step
    rhs_labels: Labels
    filters: Labels  # those that share their dimension of `lhs` with another
    is_element: Callable[[], Array] | None = None  # where `lhs` has padding, a mask of the rest

    def indices(self, kept: Labels) -> np.ndarray:
        """The attribute of the contraction targets."""
        labels = dict.fromkeys((*kept, *self.in_lhs, *self.rhs_labels))
        in_rhs = {label: d for d, label in enumerate(self.rhs_labels)}
        rows = [(*self.in_lhs.get(label, (-1, 1)), in_rhs.get(label, -1)) for label in labels]
        return np.array(rows, np.int64).ravel()

    def slices(self, sizes: Mapping[int, Any]) -> Iterator[tuple[Array, Labels, Array, Labels]]:
        """For each position in the filter, the operands and labels of a product with no windows."""
        moving = {d: (n, step) for n, (d, step) in self.in_lhs.items() if n not in self.filters}
        labels, steps = (tuple(moving[d][i] for d in sorted(moving)) for i in (0, 1))
        others = tuple(label for label in self.rhs_labels if label not in self.filters)
        for position in np.ndindex(*(sizes[label] for label in self.filters)):
            at = dict(zip(self.filters, position, strict=True))
            starts = [0] * self.lhs.ndim
            for label, index in at.items():
                starts[self.in_lhs[label][0]] = index * self.in_lhs[label][1]
            ends = [
                s + (sizes[n] - 1) * k + 1 for s, n, k in zip(starts, labels, steps, strict=True)
            ]
            rhs = self.rhs[tuple(at.get(label, slice(None)) for label in self.rhs_labels)]
            yield lax.slice(self.lhs, starts, ends, steps), labels, rhs, others


def facing_forward(
    signature: Signature, windows: Sequence[Window], lhs: Array, rhs: Array
) -> tuple[Signature, list[Window], Array, Array]:
    """The same sums, with windows that slide over `lhs` as their image."""
    sizes, (lhs_labels, rhs_labels) = signature.sizes([lhs, rhs]), signature.operands
    # If the result is the image, they slide over the output with the filter reversed.
    backwards = any(w.image in signature.results[0].labels for w in windows)
    if any((w.output if backwards else w.image) in rhs_labels for w in windows):
        lhs, rhs, lhs_labels, rhs_labels = rhs, lhs, rhs_labels, lhs_labels

    def turned(w: Window) -> Window:
        span = (sizes[w.filter] - 1) * w.dilation
        return Window(w.output, w.image, w.filter, w.spacing, w.dilation, w.stride, span - w.low)

    if backwards:
        dimensions = [rhs_labels.index(w.filter) for w in windows]
        rhs, windows = (
            from_bits(lax.rev(as_bits(rhs), dimensions), rhs.dtype),
            [*map(turned, windows)],
        )
    return signature._replace(operands=(lhs_labels, rhs_labels)), list(windows), lhs, rhs


def strided(signature: Signature, windows: Sequence[Window], lhs: Array, rhs: Array) -> Strided:
    """For windows that face forward. No dimension may be empty."""
    sizes, (lhs_labels, rhs_labels) = signature.sizes([lhs, rhs]), signature.operands
    in_lhs = {label: (d, 1) for d, label in enumerate(lhs_labels)}
    widths: list[tuple[Any, Any, int]] = [(0, 0, 0)] * lhs.ndim
    for w in windows:
        span = (sizes[w.filter] - 1) * w.dilation
        d, _ = in_lhs.pop(w.image)
        in_lhs |= {w.output: (d, w.stride), w.filter: (d, w.dilation)}
        high = (sizes[w.output] - 1) * w.stride + span - w.low - (lhs.shape[d] - 1) * w.spacing
        widths[d] = (w.low, max(high, 0) if isinstance(high, int) else high, w.spacing - 1)
    filters, padded = tuple(w.filter for w in windows), [w != (0, 0, 0) for w in widths]
    if not any(padded):
        return Strided(lhs, rhs, in_lhs, rhs_labels, filters)
    shape = [n if has_padding else 1 for n, has_padding in zip(lhs.shape, padded, strict=True)]

    def is_element() -> Array:
        return lax.pad(lax.full(shape, True), False, widths)

    lhs = from_bits(lax.pad(as_bits(lhs), as_bits(lhs).dtype.type(0), widths), lhs.dtype)
    return Strided(lhs, rhs, in_lhs, rhs_labels, filters, is_element)
