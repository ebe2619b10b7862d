"""One call of a kernel: its operands, its options and the outputs that are wanted."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.catalogue import Kernel
from jaxreduce._kernels.dtypes import DType

T = TypeVar("T")
U = TypeVar("U")
Axes = tuple[int, ...]
Shape = tuple[Any, ...]  # a size may be symbolic
Outputs = dict[str, Array]


class Operands(NamedTuple, Generic[T]):
    """Arrays of one rank that broadcast together, or something for each of them."""

    x: T
    y: T | None = None
    mask: T | None = None
    initial: T | None = None

    def present(self) -> list[T]:
        return [operand for operand in self if operand is not None]

    def roles(self) -> tuple[int, ...]:
        """The places of those that are present."""
        return tuple(role for role, operand in enumerate(self) if operand is not None)

    @staticmethod
    def of(roles: Sequence[int], values: Sequence[U]) -> "Operands[U]":
        given = dict(zip(roles, values, strict=True))
        return Operands(given[0], given.get(1), given.get(2), given.get(3))

    def map(self, function: Callable[[T], U]) -> "Operands[U]":
        y, mask, initial = (None if v is None else function(v) for v in self[1:])
        return Operands(function(self.x), y, mask, initial)

    def shape(self: "Operands[Any]") -> Shape:
        return lax.broadcast_shapes(*(operand.shape for operand in self.present()))


class Call(NamedTuple):
    """What a kernel is asked for. Results keep the reduced axes, with size 1."""

    kernel: Kernel
    axes: Axes
    outputs: tuple[tuple[str, DType], ...]  # the names that are wanted, with their dtypes
    skip_nan: bool = False
    ddof: float | None = 0.0  # None if it is traced. It then comes in the place of `initial`.
    devices: tuple[Any, ...] = ()  # named axes that are reduced too
    # For x, y and the mask, its axes from the outermost in memory. With this, an operand that vmap
    # maps along another axis than the others is read where it lies.
    orders: tuple[Axes, ...] = ()
    # If given, x is a matrix whose rows go to so many segments, and y is the column of their ids.
    segments: Any = None
    said_sorted: bool = False  # the ids ascend, unless the caller is wrong

    @property
    def dtype(self) -> DType:
        """Of the first output that is wanted."""
        return self.outputs[0][1]

    def giving(self, **outputs: DType) -> "Call":
        if unknown := outputs.keys() - set(self.kernel.outputs):
            raise ValueError(f"{self.kernel} has no output {unknown}, only {self.kernel.outputs}.")
        return self._replace(outputs=tuple(outputs.items()))

    def result_shape(self, operands: Operands[Any]) -> Shape:
        reduced = 1 if self.segments is None else self.segments
        return tuple(reduced if d in self.axes else size for d, size in enumerate(operands.shape()))

    def _slots(self, name: str) -> list[int]:
        return [slot for slot, output in enumerate(self.kernel.outputs) if output == name]

    def buffer_dtypes(self) -> list[DType]:
        """Of the buffers that the kernel fills. It gives every output up to the last one wanted."""
        wanted: dict[int, DType] = {}
        for name, dtype in self.outputs:
            slots = self._slots(name)
            dtype = dtypes.of_buffer(dtype)
            wanted |= dict.fromkeys(slots, dtypes.real_of(dtype) if slots[1:] else dtype)
        return [wanted.get(slot, wanted[min(wanted)]) for slot in range(max(wanted) + 1)]

    def results_from(self, buffers: Sequence[Array]) -> list[Array]:
        results = []
        for name, dtype in self.outputs:
            real, *imaginary = (buffers[slot] for slot in self._slots(name))
            results.append((lax.complex(real, *imaginary) if imaginary else real).astype(dtype))
        return results
