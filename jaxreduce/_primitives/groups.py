"""Which elements make up each output: those along some axes, or the rows with one id.

Reductions and their derivatives are written once, over these groups. An array has either a value
for each element or one for each group. `total` goes from the first to the second, `spread` goes
back, and each is the transpose of the other.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Axes, Call, Operands, Outputs, Shape
from jaxreduce._kernels.catalogue import Kernel
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._lowering.ids import as_index
from jaxreduce._primitives import linear, segments
from jaxreduce._primitives.elementwise import both, keep
from jaxreduce._primitives.reduce import reduce

# The elements as a matrix in which each group is a run of rows, the rows' ids, and the way back.
Rows = tuple[Array, Array, Callable[[Array], Array]]


def _static(**options: Any) -> Any:
    return dataclasses.field(metadata={"static": True}, **options)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Along:
    """The elements along some axes. A group's value keeps those axes, with size 1."""

    axes: Axes = _static()
    mask: Array | None = None
    skip_nan: bool = _static(default=False)
    devices: tuple[Any, ...] = _static(default=())  # named axes, along which a group goes on

    may_be_empty: ClassVar = False  # by its nature, and not by a mask or a shape

    def reduce(
        self,
        kernel: Kernel,
        outputs: Mapping[str, DType],
        x: Array,
        y: Array | None = None,
        *,
        initial: Any = None,
        ddof: float | None = 0.0,
    ) -> Outputs:
        """The named outputs of a kernel, in the dtypes that are given for them."""
        call = Call(kernel, self.axes, (), self.skip_nan, ddof, self.devices).giving(**outputs)
        return reduce(call, Operands(x, y, self.mask, initial))

    def live(self, x: Array) -> Array | None:
        """The elements that are neither masked, skipped nor dropped. None means all."""
        return both(self.mask, ~jnp.isnan(x) if self.skip_nan else None)

    def only(self, mask: Array | None) -> "Along":
        return dataclasses.replace(self, mask=both(self.mask, mask))

    def whole(self) -> "Along":
        """With nothing masked or skipped."""
        return Along(self.axes, devices=self.devices)

    def total(self, x: Array, mask: Array | None = None) -> Array:
        return linear.total(x, self.axes, mask, self.devices)

    def dot(self, x: Array, y: Array) -> Array:
        return linear.dot(x, y, self.axes, x.dtype, devices=self.devices)

    def count(self, mask: Array | None, shape: Shape, dtype: DType) -> Array:
        return linear.count(mask, shape, self.axes, dtypes.real_of(dtype), self.devices)

    def spread(self, value: Array, like: Array | None = None) -> Array:
        """Each group's value for its elements. Without `like`, it only broadcasts against them."""
        return value if like is None else linear.broadcast_with(value, like)

    def as_rows(self, x: Array) -> Rows:
        front = range(len(self.axes))
        moved = jnp.moveaxis(specs.replicated(x), self.axes, front)
        rows, columns = math.prod(moved.shape[: len(front)]), math.prod(moved.shape[len(front) :])

        def restore(matrix: Array) -> Array:
            return linear.broadcast_with(
                jnp.moveaxis(matrix.reshape(moved.shape), front, self.axes), x
            )

        return moved.reshape(rows, columns), jnp.zeros(rows, np.int32), restore


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ById:
    """In each column of a matrix, the rows with one id. The groups' values are a matrix too."""

    ids: Array
    segments: Any = _static()
    said_sorted: bool = _static(default=False)  # by the caller, who may be wrong

    may_be_empty: ClassVar = True
    devices: ClassVar = ()

    def reduce(
        self,
        kernel: Kernel,
        outputs: Mapping[str, DType],
        x: Array,
        *,
        initial: Any = None,
        ddof: float | None = 0.0,
    ) -> Outputs:
        call = Call(
            kernel, (0,), (), ddof=ddof, segments=self.segments, said_sorted=self.said_sorted
        )
        return segments.reduce_rows(call.giving(**outputs), x, self.ids, initial)

    def sum_rows(self, x: Array, dtype: DType | None = None) -> Array:
        return segments.sum_rows(x, self.ids, self.segments, dtype, self.said_sorted)

    def live(self, x: Array) -> Array:
        return as_index(self.ids, self.segments)[:, None] >= 0

    def whole(self) -> "ById":
        return self

    def total(self, x: Array, mask: Array | None = None) -> Array:
        return self.sum_rows(keep(mask, x))

    def dot(self, x: Array, y: Array) -> Array:
        return self.total(x * y)

    def count(self, mask: Array | None, shape: Shape, dtype: DType) -> Array:
        assert mask is not None
        return self.sum_rows(mask, dtypes.real_of(dtype))

    def spread(self, value: Array, like: Array | None = None) -> Array:
        """A dropped row gets zeros."""
        return segments.look_up(value, self.ids)

    def as_rows(self, x: Array) -> Rows:
        index = as_index(specs.replicated(self.ids), self.segments)
        order = jnp.argsort(index)

        def restore(matrix: Array) -> Array:
            return linear.broadcast_with(matrix[jnp.argsort(order)], x)

        return specs.replicated(x)[order], index[order], restore


Groups = Along | ById
