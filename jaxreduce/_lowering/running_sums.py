"""A cumulative sum, as one device runs it."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes, records, sequences
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.labels import Signature
from jaxreduce._kernels.records import Layout
from jaxreduce._lowering.bits import as_bits, from_bits
from jaxreduce._lowering.operations import Operation, Shard, aligned
from jaxreduce._lowering.platforms import native
from jaxreduce._lowering.records import add_terms


@dataclasses.dataclass(frozen=True)
class RunningSums(Operation):
    """Along one label of a real operand."""

    along: int
    reverse: bool
    skip_nan: bool

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        (result,), (labels,) = shard.signature.results, shard.signature.operands
        x, axis = native(values[0]), labels.index(self.along)
        if (real := shard.is_real(labels, x.shape, (self.along,))) is not None:
            x = from_bits(jnp.where(real, as_bits(x), 0), x.dtype)
        view = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
        options = {"reverse": self.reverse, "skip_nan": self.skip_nan}
        found = sequences.cumsum(
            shard.platform, view, self._starts(shard, view), jnp.dtype(result.dtype), **options
        )
        return [aligned(found.reshape(x.shape), labels, result.labels)]

    def _starts(self, shard: Shard, x: Array) -> Array | None:
        """The exact sums of what the devices before this one hold."""
        if not (peers := shard.peers((self.along,))):
            return None
        layout = Layout.of("sums", x.dtype)
        nothing = jnp.zeros((x.shape[0], x.shape[2], layout.words), np.uint32)
        terms = Operands(x, None, ~jnp.isnan(x) if self.skip_nan else None)
        totals = lax.all_gather(add_terms(shard.platform, layout, nothing, terms, (1,)), peers)
        device, own = lax.broadcasted_iota(np.int32, totals.shape, 0), lax.axis_index(peers)
        before = jnp.where(device > own if self.reverse else device < own, totals, np.uint32(0))
        return records.add(shard.platform, layout, "records", nothing, before)

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        (result,), (labels,) = signature.results, signature.operands
        x = aligned(values[0], labels, result.labels).astype(dtypes.working(values[0].dtype))
        x = jnp.where(jnp.isnan(x), 0, x) if self.skip_nan else x
        return [lax.cumsum(x, result.labels.index(self.along), self.reverse).astype(result.dtype)]
