"""Adds to records and rounds them. They are integers, so nothing here has a derivative."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels.call import Axes, Operands
from jaxreduce._kernels.catalogue import Kernel
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Result, Signature
from jaxreduce._kernels.records import Layout
from jaxreduce._lowering import specs
from jaxreduce._lowering.operations import Operation
from jaxreduce._lowering.records import AddRecords, AddTerms, RoundRecords
from jaxreduce._primitives import labelled

WORD = -1  # the label of a record's words
records_p = labelled.new_labelled("records")


def empty(layout: Layout, like: Any) -> Array:
    """Records of no terms, with the shape, the sharding and the varying axes of `like`."""
    zeros = jnp.zeros_like(like, np.uint32)
    return lax.broadcast_in_dim(zeros, (*zeros.shape, layout.words), range(zeros.ndim))


def count(records: Array, dtype: DType) -> Array:
    """The number of terms, as floats."""
    low, high = records[..., 0], records[..., 1] & (1 << 30) - 1
    return low.astype(dtype) + high.astype(dtype) * 2.0**32


def _added(operation: Operation, signature: Signature, records: Array, *addends: Array) -> Array:
    own = (specs.spec_of(records),)
    return labelled.bind(records_p, operation, signature, [records, *addends], own)[0]


def add_terms(layout: Layout, records: Array, operands: Operands[Array], axes: Axes) -> Array:
    """The terms of "exponentials" have a second operand."""
    given, labels = operands.map(lax.stop_gradient).present(), tuple(range(operands.x.ndim))
    held = (*(d for d in labels if d not in axes), WORD)
    signature = Signature(
        (held, *[labels] * len(given)), (Result(held, records.shape, "uint32"),), (WORD,)
    )
    roles = tuple(role for role, x in enumerate(operands) if x is not None)
    return _added(AddTerms(layout.holds, layout.wide, roles), signature, records, *given)


def merge(layout: Layout, records: Array, other: Array, devices: tuple[Any, ...] = ()) -> Array:
    """`records` plus the sum of `other` over the named axes."""
    held = (*range(records.ndim - 1), WORD)
    signature = Signature((held, held), (Result(held, records.shape, "uint32"),), (WORD,), devices)
    return _added(AddRecords(*layout), signature, records, other)


def over_devices(layout: Layout, records: Array, devices: tuple[Any, ...]) -> Array:
    if not devices:
        return records
    nothing = specs.shard_leading(
        jnp.zeros(records.shape, np.uint32), specs.spec_of(records), [jax.typeof(records)]
    )
    return merge(layout, nothing, records, devices)


def rounded(
    layout: Layout, records: Array, kernel: Kernel, dtype: DType, ddof: float = 0.0
) -> Array:
    result = labelled.along(records.shape, [records.ndim - 1], dtype)
    signature = Signature(((*result.labels, WORD),), (result,), (WORD,))
    return labelled.bind(
        records_p, RoundRecords(layout.holds, layout.wide, kernel.name, ddof), signature, [records]
    )[0]
