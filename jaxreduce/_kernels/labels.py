"""Operations whose dimensions have labels, as in `einsum`. Equal labels are one index."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxreduce._kernels.call import Shape

Labels = tuple[int, ...]


class Result(NamedTuple):
    labels: Labels
    shape: Shape
    dtype: str


class Signature(NamedTuple):
    """A label that no result has is reduced. An operand may have size 1 under any label."""

    operands: tuple[Labels, ...]
    results: tuple[Result, ...]
    whole: Labels = ()  # those that cannot be split over devices
    devices: tuple[Any, ...] = ()  # named axes that are reduced too

    def all_labels(self) -> list[Labels]:
        return [*self.operands, *(result.labels for result in self.results)]

    @staticmethod
    def elementwise(x: Any) -> "Signature":
        labels = tuple(range(x.ndim))
        return Signature((labels,), (Result(labels, x.shape, x.dtype.name),))

    def reduced(self) -> Labels:
        kept = {label for result in self.results for label in result.labels}
        return tuple(dict.fromkeys(n for labels in self.operands for n in labels if n not in kept))

    def new_label(self) -> int:
        return 1 + max((n for labels in self.all_labels() for n in labels), default=-1)

    def sizes(self, operands: Sequence[Any]) -> dict[int, Any]:
        found: dict[int, Any] = {}
        for labels, x in zip(self.all_labels(), (*operands, *self.results), strict=True):
            found |= {n: s for n, s in zip(labels, x.shape, strict=True) if found.get(n, 1) == 1}
        return found
