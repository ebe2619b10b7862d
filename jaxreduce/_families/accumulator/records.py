"""Adds to records and rounds them. They are integers, so nothing here has a derivative."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes, ffi, records
from jaxreduce._kernels.call import Axes, Call, Operands
from jaxreduce._kernels.catalogue import KERNELS, Kernel, find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Result, Signature
from jaxreduce._kernels.records import RecordLayout
from jaxreduce._lowering import specs
from jaxreduce._lowering.operations import (
    Operation,
    Shard,
    aligned,
    for_each_output,
    spread_to,
    stretched,
)
from jaxreduce._primitives import labelled
from jaxreduce._primitives.integers import is_long_integer

# Up to this many terms for an output are added one by one. More are first reduced to a state.
MOST_SINGLE_TERMS = 8


def add_own_terms(
    platform: str, layout: RecordLayout, held: Array, operands: Operands[Array], axes: Axes
) -> Array:
    """The operands have the records' dimensions in their order, and the axes among them."""
    shape, outputs = operands.shape(), math.prod(held.shape[:-1])
    terms = math.prod(shape[d] for d in axes)
    if 0 in (terms, outputs):
        return held
    few = ffi.is_static((terms,)) and terms <= MOST_SINGLE_TERMS
    if few and operands.y is None and dtypes.is_inexact(operands.x.dtype):
        labels, order = (
            tuple(range(len(shape))),
            (*axes, *(d for d in range(len(shape)) if d not in axes)),
        )
        parts = (aligned(stretched(x, shape), labels, order) for x in operands.present())
        return records.add(
            platform, layout, "terms", held, *(x.reshape(terms, outputs) for x in parts)
        )
    is_long = layout.holds == "variance" and is_long_integer(operands.x.dtype)
    kernel = find("var", operands.x.dtype) if is_long else layout.kernel()
    call = Call(kernel, axes, (("value", kernel.output_dtype),))
    states = ffi.partial(
        platform, call, operands, outputs, None, slow=bool(kernel.slow_state_bytes)
    )
    return records.add(platform, layout, "states", held, states)


def _merged(platform: str, layout: RecordLayout, parts: Array) -> Array:
    return records.add(platform, layout, "records", parts[0], parts[1:])


def _over_devices(platform: str, layout: RecordLayout, own: Array, names: tuple[Any, ...]) -> Array:
    """The sum of the devices' records. Each merges a share of the outputs, if there are enough."""
    devices, outputs = lax.axis_size(names), math.prod(own.shape[:-1])
    if not ffi.is_static(own.shape) or outputs < devices:
        return _merged(platform, layout, lax.all_gather(own, names))
    padded = lax.pad(
        own.reshape(outputs, -1), np.uint32(0), [(0, -outputs % devices, 0), (0, 0, 0)]
    )
    parts = lax.all_to_all(padded.reshape(devices, -1, layout.words), names, 0, 0, tiled=True)
    whole = lax.all_gather(_merged(platform, layout, parts), names, tiled=True)
    return whole[:outputs].reshape(own.shape)


@dataclasses.dataclass(frozen=True)
class _OnRecords(Operation):
    holds: str
    wide: bool

    @property
    def layout(self) -> RecordLayout:
        return RecordLayout(self.holds, self.wide)

    def add_own(self, shard: Shard, held: Array, *addends: Array) -> Array:
        raise NotImplementedError

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        """The first operand is the records that all the others are added to."""
        (result,), (held, *addends) = shard.signature.results, values
        held = spread_to(held, shard.signature.operands[0], result.labels, result.shape)
        if not (peers := shard.peers()) or 0 in result.shape:
            return [self.add_own(shard, held, *addends)]
        own = self.add_own(shard, jnp.zeros_like(held), *addends)
        total = _over_devices(shard.platform, self.layout, own, peers)
        return [records.add(shard.platform, self.layout, "records", held, total[None])]


@dataclasses.dataclass(frozen=True)
class AddTerms(_OnRecords):
    roles: tuple[int, ...]  # the fields of Operands that follow the records

    def add_own(self, shard: Shard, held: Array, *addends: Array) -> Array:
        kept, given = shard.signature.results[0].labels[:-1], shard.signature.operands[1:]
        order, found = for_each_output(addends, given, kept, held.shape)
        operands, reduced = Operands.of(self.roles, found), shard.signature.reduced()
        shape = operands.shape()
        operands = operands._replace(
            mask=shard.without_padding(order, shape, reduced, operands.mask)
        )
        axes = tuple(d for d, label in enumerate(order) if label in reduced)
        return add_own_terms(shard.platform, self.layout, held, operands, axes)


@dataclasses.dataclass(frozen=True)
class AddRecords(_OnRecords):
    def add_own(self, shard: Shard, held: Array, *addends: Array) -> Array:
        (other,), labels, reduced = addends, shard.signature.operands[1], shard.signature.reduced()
        other = shard.zeroed_padding(other, labels, reduced)
        parts = tuple(other.shape[labels.index(label)] for label in reduced)
        other = spread_to(
            other, labels, (*reduced, *shard.signature.results[0].labels), parts + held.shape
        )
        return records.add(
            shard.platform,
            self.layout,
            "records",
            held,
            other.reshape(math.prod(parts), *held.shape),
        )


@dataclasses.dataclass(frozen=True)
class RoundRecords(Operation):
    holds: str
    wide: bool
    kernel: str
    ddof: float

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        (result,), (labels,), kernel = (
            shard.signature.results,
            shard.signature.operands,
            KERNELS[self.kernel],
        )
        if 0 in result.shape:
            return [jnp.zeros(result.shape, result.dtype)]
        held = aligned(values[0], labels, (*result.labels, *shard.signature.whole))
        states = records.to_states(
            shard.platform, RecordLayout(self.holds, self.wide), held, kernel
        )
        call = Call(kernel, (), (("value", jnp.dtype(result.dtype)),), ddof=self.ddof)
        slow, outputs = bool(kernel.slow_state_bytes), math.prod(result.shape)
        found, _ = ffi.combine(shard.platform, call, states, None, outputs, slow)
        return call.results_from([found[0].reshape(result.shape)])


WORD = -1  # the label of a record's words


def empty(layout: RecordLayout, like: Any) -> Array:
    """Records of no terms, with the shape, the sharding and the varying axes of `like`."""
    zeros = jnp.zeros_like(like, np.uint32)
    return lax.broadcast_in_dim(zeros, (*zeros.shape, layout.words), range(zeros.ndim))


def count(records: Array, dtype: DType) -> Array:
    """The number of terms, as floats."""
    low, high = records[..., 0], records[..., 1] & (1 << 30) - 1
    return low.astype(dtype) + high.astype(dtype) * 2.0**32


def _added(operation: Operation, signature: Signature, records: Array, *addends: Array) -> Array:
    own = (specs.spec_of(records),)
    return labelled.bind(operation, signature, [records, *addends], own)[0]


def add_terms(layout: RecordLayout, records: Array, operands: Operands[Array], axes: Axes) -> Array:
    """The terms of "logsumexp" have a second operand."""
    given, labels = operands.map(lax.stop_gradient).present(), tuple(range(operands.x.ndim))
    held = (*(d for d in labels if d not in axes), WORD)
    signature = Signature(
        (held, *[labels] * len(given)), (Result(held, records.shape, "uint32"),), (WORD,)
    )
    return _added(AddTerms(layout.holds, layout.wide, operands.roles()), signature, records, *given)


def merge(
    layout: RecordLayout, records: Array, other: Array, devices: tuple[Any, ...] = ()
) -> Array:
    """`records` plus the sum of `other` over the named axes."""
    held = (*range(records.ndim - 1), WORD)
    signature = Signature((held, held), (Result(held, records.shape, "uint32"),), (WORD,), devices)
    return _added(AddRecords(*layout), signature, records, other)


def over_devices(layout: RecordLayout, records: Array, devices: tuple[Any, ...]) -> Array:
    if not devices:
        return records
    nothing = specs.shard_leading(
        jnp.zeros(records.shape, np.uint32), specs.spec_of(records), [jax.typeof(records)]
    )
    return merge(layout, nothing, records, devices)


def rounded(
    layout: RecordLayout, records: Array, kernel: Kernel, dtype: DType, ddof: float = 0.0
) -> Array:
    result = labelled.along(records.shape, [records.ndim - 1], dtype)
    signature = Signature(((*result.labels, WORD),), (result,), (WORD,))
    return labelled.bind(
        RoundRecords(layout.holds, layout.wide, kernel.name, ddof), signature, [records]
    )[0]
