"""logsumexp and the softmax, as one device runs them. reducers/logsumexp.h has the method."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Labels, Signature
from jaxreduce._lowering import exchange
from jaxreduce._lowering.ids import as_index
from jaxreduce._lowering.operations import (
    Operation,
    Shard,
    aligned,
    all_aligned,
    as_sequences,
    common_order,
    stretched,
)
from jaxreduce._primitives import stand_ins
from jaxreduce._primitives.elementwise import keep

LONGEST_CACHED_ROW = 1 << 17


def _suits_row_kernel(platform: str, view: tuple[Any, ...]) -> bool:
    """On a GPU a row has one block at most, so long ones must be many."""
    rows, length, inner = view
    if not ffi.is_static(view) or inner != 1 or not 0 < length <= LONGEST_CACHED_ROW:
        return False
    return platform == "cpu" or length <= 8192 or rows * 1024 >= length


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
    given = [whole.x, stretched(peak, own), stretched(size, own), whole.mask]
    return ffi.on_sequences(platform, "softmax", [(shape, dtype)], given)[0]


def _plain_probabilities(
    x: Array, peak: Array, size: Array, mask: Array | None, dtype: DType
) -> Array:
    return keep(mask, jnp.exp(x.astype(peak.dtype) - peak) / size).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Probabilities(Operation):
    """From x, the peak and the size of each group, and perhaps a mask."""

    def _operands(self, signature: Signature, values: Sequence[Array]) -> Any:
        order = common_order(signature.operands, ())  # that of x, so nothing is copied
        x, peak, size, *mask = all_aligned(values, signature.operands, order)
        return order, (x, *jnp.broadcast_arrays(peak, size), mask[0] if mask else None, peak.dtype)

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        order, operands = self._operands(shard.signature, values)
        found = _probabilities(shard.platform, *operands)
        return [aligned(found, order, shard.signature.results[0].labels)]

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        order, operands = self._operands(signature, values)
        return [aligned(_plain_probabilities(*operands), order, signature.results[0].labels)]


@dataclasses.dataclass(frozen=True)
class SegmentSoftmax(Operation):
    """From x, the peak and the size of each segment, and the ids. A dropped row gets 0."""

    segment: int  # the label that the ids index

    def _for_each_element(self, signature: Signature, values: Sequence[Array]) -> Any:
        order = (self.segment, *signature.results[0].labels)
        x, peak, size, ids = all_aligned(values, signature.operands, order)
        index = as_index(ids, peak.shape[0])
        peak, size = jnp.broadcast_arrays(*(_rows_of(table, index) for table in (peak, size)))
        return x[0], peak[0], size[0], index[0] >= 0, peak.dtype

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        if shard.platform != "cpu" or len(shard.signature.results[0].labels) > 2:
            return [
                _probabilities(shard.platform, *self._for_each_element(shard.signature, values))
            ]
        x, peak, size, ids = values
        given = [(x if dtypes.is_inexact(x.dtype) else x.astype(peak.dtype))[None], peak, size, ids]
        return ffi.on_sequences("cpu", "segment_softmax", [(x.shape, peak.dtype)], given)

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        return [_plain_probabilities(*self._for_each_element(signature, values))]


def _rows_of(table: Array, index: Array) -> Array:
    if table.shape[0] == 0:
        return jnp.zeros((1, *table.shape[1:]), table.dtype)
    return jnp.take_along_axis(table, jnp.maximum(index, 0), 0, "promise_in_bounds")


@dataclasses.dataclass(frozen=True)
class LogSumExp(Operation):
    """From x and perhaps a mask, the first outputs of a kernel, after any probabilities."""

    op: str  # "logsumexp", "parts" or "softmax"
    over: Labels

    def _positional(
        self, signature: Signature, values: Sequence[Array]
    ) -> tuple[Call, Operands[Array], Labels]:
        order = common_order(signature.operands, ())  # that of x, so nothing is copied
        x, *mask = all_aligned(values, signature.operands, order)
        axes = tuple(d for d, n in enumerate(order) if n in (*self.over, *signature.reduced()))
        wanted = [jnp.dtype(result.dtype) for result in signature.results]
        working = dtypes.working(wanted[0])
        kernel = find("logsumexp" if self.op == "logsumexp" else "softmax", working)
        own = [working] * max(len(wanted) - 1, 2) if self.op == "softmax" else wanted
        call = Call(
            kernel, axes, (*zip(kernel.outputs, own, strict=False),), devices=signature.devices
        )
        return call, Operands(x, None, *mask), order

    def _results(self, signature: Signature, order: Labels, found: list[Array]) -> list[Array]:
        results = []
        for x, result in zip(found, signature.results, strict=False):
            own = tuple(label for label in order if label in result.labels)
            x = x.reshape([result.shape[result.labels.index(label)] for label in own])
            results.append(aligned(x, own, result.labels))
        return results

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        call, operands, order = self._positional(shard.signature, values)
        shape, over = operands.shape(), tuple(order[d] for d in call.axes)
        wanted = [jnp.dtype(result.dtype) for result in shard.signature.results]
        view, peers = as_sequences(shape, call.axes), shard.peers(over)
        # A copy of an operand is no larger than the probabilities.
        fits = self.op == "softmax" or all(x.shape == shape for x in operands.present())
        is_local = not peers and dtypes.is_inexact(operands.x.dtype)
        if view and fits and is_local and _suits_row_kernel(shard.platform, view):
            rows = operands.map(lambda x: stretched(x, shape).reshape(view))
            # In the shape of x, a derivative's element-wise code can overwrite the probabilities.
            shapes = [shape] * (self.op == "softmax") + [view[:1]] * len(wanted)
            results = [*zip(shapes, wanted, strict=False)]
            given = [rows.x, rows.mask]
            found = ffi.on_sequences(shard.platform, "row_softmax", results, given, op=self.op)
            return self._results(shard.signature, order, found)
        x, mask = operands.x, shard.without_padding(order, shape, over, operands.mask)
        call = call._replace(devices=peers)
        found = call.results_from(
            exchange.reduce(shard.platform, call, Operands(x, None, mask), {}, shape)
        )
        if self.op == "softmax":
            found.insert(0, _probabilities(shard.platform, x, found[0], found[1], mask, wanted[0]))
        return self._results(shard.signature, order, found)

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        call, operands, order = self._positional(signature, values)
        found, dtype = stand_ins.along_axes(call, operands), jnp.dtype(signature.results[0].dtype)
        if self.op == "softmax":
            found.insert(
                0, _plain_probabilities(operands.x, found[0], found[1], operands.mask, dtype)
            )
        return self._results(signature, order, found)


@stand_ins.stands_in_for("logsumexp", "softmax", "weighted_logsumexp")
def _(xla: stand_ins.XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    b = jnp.ones((), operands.x.dtype) if operands.y is None else operands.y
    x = keep(b != 0, operands.x, -jnp.inf)
    shift = keep(jnp.isfinite(peak := xla.max(x)), peak)
    size = xla.sum(b * jnp.exp(x - xla.spread(shift)))
    if "complement" in call.kernel.outputs:
        size = jnp.where(peak == -jnp.inf, 1, size + (peak - peak))
    found = {"peak": peak, "scaled_sum": size, "log_sum": jnp.log(abs(size))}
    others = {"complement": 1 - 1 / size, "exponent": jnp.zeros_like(peak)}
    return found | others | {"value": shift + found["log_sum"]}
