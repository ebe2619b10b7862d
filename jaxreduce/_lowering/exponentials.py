"""logsumexp and the softmax, as one device runs them. reducers/exponentials.h has the method."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import dtypes, ffi, sequences
from jaxreduce._kernels.call import Axes, Call, Operands
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Labels, Signature
from jaxreduce._lowering import exchange
from jaxreduce._lowering.ids import as_index
from jaxreduce._lowering.operations import (
    Operation,
    Shard,
    aligned,
    as_sequences,
    common_order,
    stretched,
)
from jaxreduce._lowering.platforms import native

LONGEST_CACHED_ROW = 1 << 17


def _probabilities(
    platform: str, x: Array, peak: Array, size: Array, mask: Array | None, dtype: DType
) -> Array:
    shape = Operands(x, peak, mask).shape()
    axes = [d for d in range(len(shape)) if peak.shape[d] == 1]
    while not (view := as_sequences(shape, axes)):
        axes.pop(0)
    own = tuple(1 if d in axes else n for d, n in enumerate(shape))
    x = x if dtypes.is_inexact(x.dtype) else x.astype(peak.dtype)
    whole = Operands(x, None, mask).map(lambda v: stretched(v, shape).reshape(view))
    found = sequences.softmax(
        platform, whole.x, stretched(peak, own), stretched(size, own), whole.mask, dtype
    )
    return found.reshape(shape)


def _plain_probabilities(x: Array, peak: Array, size: Array, mask: Array | None) -> Array:
    y = jnp.exp(x.astype(peak.dtype) - peak) / size
    return y if mask is None else jnp.where(mask, y, 0)


@dataclasses.dataclass(frozen=True)
class Probabilities(Operation):
    """exp(x - peak) / size, from those three operands and perhaps a mask."""

    def _operands(self, signature: Signature, values: Sequence[Array]) -> Any:
        order = signature.results[0].labels
        found = [
            aligned(native(x), labels, order)
            for x, labels in zip(values, signature.operands, strict=True)
        ]
        return (*found, None)[:4]

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        dtype = jnp.dtype(shard.signature.results[0].dtype)
        x, peak, size, mask = self._operands(shard.signature, values)
        peak, size = jnp.broadcast_arrays(peak, size)
        return [_probabilities(shard.platform, x, peak, size, mask, dtype)]

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        return [
            _plain_probabilities(*self._operands(signature, values)).astype(
                signature.results[0].dtype
            )
        ]


@dataclasses.dataclass(frozen=True)
class SegmentProbabilities(Probabilities):
    """From x, the peak and the size of each segment, and the ids. A dropped row gets 0."""

    segment: int  # the label that the ids index

    def _operands(self, signature: Signature, values: Sequence[Array]) -> Any:
        order = signature.results[0].labels
        x, peak, size, ids = (
            aligned(native(v), labels, (self.segment, *order))
            for v, labels in zip(values, signature.operands, strict=True)
        )
        index = as_index(ids, peak.shape[0])
        peak, size = (_rows_of(table, index) for table in (peak, size))
        return x[0], peak[0], size[0], index[0] >= 0

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        x, peak, size, ids = map(native, values)
        if shard.platform != "cpu" or len(shard.signature.results[0].labels) > 2:
            return super().run(shard, *values)
        x = x if dtypes.is_inexact(x.dtype) else x.astype(peak.dtype)
        return [sequences.segment_softmax(x, peak, size, ids)]


def _rows_of(table: Array, index: Array) -> Array:
    if table.shape[0] == 0:
        return jnp.zeros((1, *table.shape[1:]), table.dtype)
    return jnp.take_along_axis(table, jnp.maximum(index, 0), 0, "promise_in_bounds")


@dataclasses.dataclass(frozen=True)
class Exponentials(Operation):
    """From x and perhaps a mask, the first outputs of a kernel, after any probabilities."""

    op: str  # "logsumexp", "parts" or "softmax"
    over: Labels

    def _operands(
        self, signature: Signature, values: Sequence[Array]
    ) -> tuple[Labels, Axes, Operands[Array]]:
        order = common_order(signature.operands, signature.results[0].labels)
        x, *mask = (
            aligned(native(v), labels, order)
            for v, labels in zip(values, signature.operands, strict=True)
        )
        reduced = (*self.over, *signature.reduced())
        return (
            order,
            tuple(d for d, n in enumerate(order) if n in reduced),
            Operands(x, None, *mask),
        )

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        order, axes, operands = self._operands(shard.signature, values)
        results, shape, over = (
            shard.signature.results,
            operands.shape(),
            tuple(order[d] for d in axes),
        )
        wanted = [jnp.dtype(result.dtype) for result in results]
        view, peers = as_sequences(shape, axes), shard.peers(over)
        in_rows = (
            view and ffi.is_static(view) and view[2] == 1 and 0 < view[1] <= LONGEST_CACHED_ROW
        )
        # A copy of an operand is no larger than the probabilities.
        fits = self.op == "softmax" or all(x.shape == shape for x in operands.present())
        if (
            shard.platform == "cpu"
            and view
            and in_rows
            and fits
            and not peers
            and dtypes.is_inexact(operands.x.dtype)
        ):
            rows = operands.map(lambda x: stretched(x, shape).reshape(view))
            found = sequences.row_softmax(self.op, rows.x, rows.mask, wanted)
        else:
            masked = operands._replace(
                mask=shard.without_padding(order, shape, over, operands.mask)
            )
            found = self._in_two_reads(shard.platform, masked, axes, peers, wanted)
        return [x.reshape(result.shape) for x, result in zip(found, results, strict=True)]

    def _in_two_reads(
        self, platform: str, operands: Operands[Array], axes: Axes, peers: Any, wanted: list[DType]
    ) -> list[Array]:
        working = dtypes.working(wanted[0])

        def reduce(
            operation: str, given: Operands[Array], result_dtypes: Sequence[DType]
        ) -> list[Array]:
            kernel = find(operation, working)
            call = Call(
                kernel, axes, (*zip(kernel.outputs, result_dtypes, strict=False),), devices=peers
            )
            return call.results_from(exchange.reduce(platform, call, given, {}, given.shape()))

        (runner_up,) = reduce("top_two", operands, [working])
        both = operands._replace(y=runner_up)
        if self.op != "softmax":
            return reduce(
                "grid_logsumexp" if self.op == "logsumexp" else "grid_softmax", both, wanted
            )
        parts = reduce("grid_softmax", both, [working] * max(len(wanted) - 1, 2))
        y = _probabilities(platform, operands.x, parts[0], parts[1], operands.mask, wanted[0])
        return [y, *parts[: len(wanted) - 1]]

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        _, axes, (x, _, mask, _) = self._operands(signature, values)
        x = x.astype(dtypes.working(jnp.dtype(signature.results[0].dtype)))
        x = x if mask is None else jnp.where(mask, x, -jnp.inf)

        def pooled(
            local: Callable[..., Array], collective: Callable[..., Array], v: Array
        ) -> Array:
            v = local(v, axes, keepdims=True)
            return collective(v, signature.devices) if signature.devices else v

        peak = pooled(functools.partial(jnp.max, initial=-jnp.inf), lax.pmax, x)
        size = pooled(jnp.sum, lax.psum, jnp.exp(x - jnp.where(jnp.isfinite(peak), peak, 0)))
        found = plain_outputs(peak, size, for_softmax=self.op != "logsumexp")
        found = [_plain_probabilities(x, found[0], found[1], mask)] * (self.op == "softmax") + found
        return [
            v.astype(r.dtype).reshape(r.shape)
            for v, r in zip(found, signature.results, strict=False)
        ]


def plain_outputs(peak: Array, size: Array, for_softmax: bool) -> list[Array]:
    """A kernel's outputs, from XLA's own operations."""
    if not for_softmax:
        return [jnp.where(jnp.isfinite(peak), peak, 0) + jnp.log(size), peak, size, jnp.log(size)]
    size = jnp.where(peak == -jnp.inf, 1, size + (peak - peak))
    return [peak, size, 1 - 1 / size, jnp.log(size)]
