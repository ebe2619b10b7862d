"""Weighted quantiles: the least element at which the cumulative weight reaches q of the total.

Rounded cumulative weights leave a few candidates, mostly one. Exact sums decide among those.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families import cumsum
from jaxreduce._families.quantile.unweighted import Quantile, as_floats, exact_sums, sort_floats
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering.bits import as_doubles, from_order_keys, order_keys
from jaxreduce._lowering.operations import Shard
from jaxreduce._primitives.integers import in_two, is_long_integer

# From the sorted weights [outer, length, inner] and q [1 or sequences, k], to [k, outer, inner].
Ranks = Callable[[Array, Array], Array]


def _for_each_sequence(q: Array, w: Array, dtype: Any) -> Array:
    """As [k, outer, 1, inner]."""
    q = as_floats(q, dtype).T
    return q.reshape(len(q), *((w.shape[0], 1, w.shape[2]) if q.shape[1] != 1 else (1, 1, 1)))


@dataclasses.dataclass(frozen=True)
class WeightedQuantile(Quantile):
    """From x, q, a mask and the weights, the values."""

    def _select(self, ranks: Ranks, operands: Operands[Array], wanted: list[Any]) -> list[Array]:
        x, q, live, w = operands.present()
        is_float = dtypes.is_inexact(w.dtype)
        live &= ~jnp.isnan(x) | (not self.skip_nan)
        keys = order_keys(w) if is_float else w  # that of -0 is -1
        negative = keys < -1 if is_float else w < 0
        refused = (live & (negative | ~jnp.isfinite(w) | jnp.isnan(x))).any(1)
        keys = jnp.where(live & (keys > 0), keys, keys.dtype.type(0))
        x, keys = sort_floats(x, keys == 0, keys)
        if 0 in x.shape:
            return [jnp.full((q.shape[1], *refused.shape), np.nan, wanted[0])]
        found = ranks(from_order_keys(keys, w.dtype) if is_float else keys, q)
        chosen = jnp.take_along_axis(order_keys(x)[None], found[:, :, None], 2, "clip")[:, :, 0]
        value = from_order_keys(chosen, x.dtype)
        no_q = jnp.isnan(_for_each_sequence(q, w, np.float32)[:, :, 0])
        refused = refused[None] | no_q | jnp.isnan(value)
        nan = order_keys(jnp.full((), np.nan, x.dtype))
        return [from_order_keys(jnp.where(refused, nan, chosen), x.dtype).astype(wanted[0])]

    def _exact_ranks(self, platform: str, w: Array, given: Array) -> Array:
        pieces = jnp.stack(in_two(w)) if is_long_integer(w.dtype) else as_doubles(w)[None]
        place, last = lax.broadcasted_iota(np.int32, (1, w.shape[1], 1), 1), w.shape[1] - 1
        reached = cumsum.run_kernel(platform, as_doubles(w), None, dtypes.FLOAT64, False, False)
        total = reached[:, -1:]
        # It covers the roundings and XLA's flushing. If the total overflows, it is NaN.
        slack = 2.0**-50 + 2.0**-1021 / total + total * 0
        own = given.dtype if dtypes.is_inexact(given.dtype) else dtypes.FLOAT64

        def up_to(rank: Array) -> Array:
            return jnp.where(place <= rank[:, None], self.scale, 0.0)[None]

        def rank_of(q: Array) -> Array:
            def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
                low, high = ends
                middle = low + (high - low) // 2
                factors = jnp.stack(jnp.broadcast_arrays(up_to(middle), -q))
                excess = exact_sums(platform, "dot", factors, pieces[None], (0, 1, 3), np.float64)
                short = jnp.signbit(excess) & (low < high)
                return jnp.where(short, middle + 1, low), jnp.where(short, high, middle)

            gap = reached / total - q / self.scale
            ends = (gap < -slack).sum(1, np.int32), w.shape[1] - (gap > slack).sum(1, np.int32)
            ends = jnp.minimum(ends[0], last), jnp.minimum(ends[1], last)
            rank, _ = lax.while_loop(lambda ends: (ends[0] < ends[1]).any(), halve, ends)

            # As without weights, a q that was rounded from the share of one element means it.
            def rounds_to_q(rank: Array) -> Array:
                share = exact_sums(platform, "average", up_to(rank), pieces, (0, 2), own)
                return share == q[:, 0]

            unused_digits = 11 + (jnp.finfo(own).nmant + 1) // 2
            rounded = lax.bitcast_convert_type(q[:, 0], np.int64) << unused_digits != 0
            previous = jnp.take_along_axis(gap, jnp.maximum(rank - 1, 0)[:, None], 1)
            near = rounded & (rank > 0) & ~(previous < -slack - float(jnp.finfo(own).eps))[:, 0]

            def snapped() -> Array:
                one = rounds_to_q(rank - 1) & ~rounds_to_q(rank - 2) & ~rounds_to_q(rank)
                return jnp.where(near & one, rank - 1, rank)

            return lax.cond(near.any(), snapped, lambda: rank)

        return lax.map(rank_of, jnp.clip(_for_each_sequence(given, w, np.float64), 0, self.scale))

    def _rough_ranks(self, w: Array, q: Array) -> Array:
        w = w.astype(dtypes.working(w.dtype))
        reached = jnp.cumsum(w / w.max(1, keepdims=True), 1)
        target = jnp.clip(_for_each_sequence(q, w, w.dtype) / self.scale, 0, 1)
        return (reached[None] < target * reached[None, :, -1:]).sum(2)

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        ranks = jax.enable_x64(True)(functools.partial(self._exact_ranks, shard.platform))
        return self._on_sequences(shard.signature, values, functools.partial(self._select, ranks))

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        select = functools.partial(self._select, self._rough_ranks)
        return self._on_sequences(signature, values, select)
