"""Cumulative sums. The operation transposes to itself, in the other direction."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.accumulator.records import add_own_terms
from jaxreduce._kernels import dtypes, ffi, records
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Signature
from jaxreduce._kernels.records import RecordLayout
from jaxreduce._lowering.operations import Operation, Shard, aligned
from jaxreduce._primitives import labelled
from jaxreduce._primitives.elementwise import by_parts, converted, keep


def run_kernel(
    platform: str, x: Array, starts: Array | None, dtype: DType, reverse: bool, skip_nan: bool
) -> Array:
    options = {"reverse": reverse, "skip_nan": skip_nan} | ffi.rounding(dtype)
    return ffi.on_sequences(
        platform, "cumsum", [(x.shape, dtype)], [x, starts], ffi.scratch_bytes(x), **options
    )[0]


@dataclasses.dataclass(frozen=True)
class Cumsum(Operation):
    """Along one label of a real operand."""

    along: int
    reverse: bool
    skip_nan: bool

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        (result,), (labels,) = shard.signature.results, shard.signature.operands
        x, axis = shard.zeroed_padding(values[0], labels, (self.along,)), labels.index(self.along)
        view = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
        starts, dtype = self._starts(shard, view), jnp.dtype(result.dtype)
        found = run_kernel(shard.platform, view, starts, dtype, self.reverse, self.skip_nan)
        return [aligned(found.reshape(x.shape), labels, result.labels)]

    def _starts(self, shard: Shard, x: Array) -> Array | None:
        """The exact sums of what the devices before this one hold."""
        if not (peers := shard.peers((self.along,))):
            return None
        layout = RecordLayout.of("sums", x.dtype)
        nothing = jnp.zeros((x.shape[0], x.shape[2], layout.words), np.uint32)
        terms = Operands(x, None, ~jnp.isnan(x) if self.skip_nan else None)
        totals = lax.all_gather(add_own_terms(shard.platform, layout, nothing, terms, (1,)), peers)
        device, own = lax.broadcasted_iota(np.int32, totals.shape, 0), lax.axis_index(peers)
        before = jnp.where(device > own if self.reverse else device < own, totals, np.uint32(0))
        return records.add(shard.platform, layout, "records", nothing, before)

    def tangent(self, signature: Signature, again: Any, primals: Any, tangents: Any) -> Array:
        dx = keep(~jnp.isnan(primals[0]) if self.skip_nan else None, tangents[0])
        return again(dx, operation=dataclasses.replace(self, skip_nan=False))

    def transpose(self, signature: Signature, cotangent: Array, *values: Any) -> list[Array | None]:
        (labels,), (result,) = signature.operands, signature.results
        cotangent = lax.transpose(cotangent, [result.labels.index(n) for n in labels])
        return [
            cumsum_of(cotangent, labels.index(self.along), values[0].aval.dtype, not self.reverse)
        ]

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        (result,), (labels,) = signature.results, signature.operands
        x = aligned(values[0], labels, result.labels).astype(dtypes.working(values[0].dtype))
        x = jnp.where(jnp.isnan(x), 0, x) if self.skip_nan else x
        return [lax.cumsum(x, result.labels.index(self.along), self.reverse).astype(result.dtype)]


def cumsum_of(x: Array, axis: int, dtype: DType, reverse: bool, skip_nan: bool = False) -> Array:
    """For real or complex floats, each prefix rounded once to `dtype`."""
    if dtypes.is_complex(x.dtype):
        x = keep(~jnp.isnan(x), x) if skip_nan else x
        return by_parts(lambda part: cumsum_of(part, axis, dtypes.real_of(dtype), reverse), x)
    x = converted(x, dtype) if dtype.itemsize == 8 else x
    result = labelled.along(x.shape, (), dtype)
    signature = Signature((result.labels,), (result,))
    return labelled.bind(Cumsum(axis, reverse, skip_nan), signature, [x])[0]
