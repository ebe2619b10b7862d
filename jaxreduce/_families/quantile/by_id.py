"""Quantiles of segments. A sort finds the two elements, and the kernel interpolates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.quantile import quantiles
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._lowering.bits import order_keys
from jaxreduce._lowering.ids import as_index
from jaxreduce._primitives.elementwise import keep
from jaxreduce._primitives.groups import Along, ById
from jaxreduce._primitives.segments import look_up
from jaxreduce._primitives.stored import stored


@jax.enable_x64(True)
def _positions(q: np.ndarray, counts: Array, method: str) -> tuple[Array, Array]:
    """The ranks, and the fractions as pairs of words. It follows `position_of` in quantile.h."""
    wide, info = stored(jnp.asarray(q, np.float64))[:, None], jnp.finfo(q.dtype)
    steps = jnp.maximum(counts - int(method != "inverted_cdf"), 0).astype(np.float64)[None]
    place = stored(wide * steps)
    nearest, divisor = jnp.floor(place + 0.5), stored(jnp.maximum(steps, 1) + 0 * wide)

    def gives_q(rank: Array) -> Array:
        return stored((rank / divisor).astype(q.dtype)).astype(np.float64) == wide

    is_element = gives_q(nearest)
    if q.dtype != np.float64:
        is_short = (
            q.astype(np.float64).view(np.uint64) << np.uint64(11 + (info.nmant + 1) // 2) == 0
        )
        is_element &= ~is_short[:, None] & ~gives_q(nearest - 1) & ~gives_q(nearest + 1)
    place = keep(is_element, nearest, place)
    below, above = jnp.floor(place), jnp.ceil(place)
    place = {
        "linear": place,
        "lower": below,
        "higher": above,
        "midpoint": (below + above) / 2,
        "nearest": keep(place - below > 0.5, above, below),
        "inverted_cdf": jnp.maximum(above - 1, 0),
    }[method]
    ranks = jnp.stack([jnp.floor(place), jnp.ceil(place)], -1).astype(np.int32)
    return ranks, lax.bitcast_convert_type(place - jnp.floor(place), np.uint32)


def quantiles_by_id(groups: ById, x: Array, q: np.ndarray, method: str) -> Array:
    """The result is [q, segments, columns]. An empty segment has zeros."""
    x, ids = specs.replicated(x), specs.replicated(groups.ids)
    groups, width = ById(ids, groups.segments), x.shape[1]
    counts = groups.sum_rows(groups.live(x), dtypes.INT32)
    keys, is_nan = lax.stop_gradient(x).astype(dtypes.native(x.dtype)), jnp.isnan(x)
    if dtypes.is_inexact(x.dtype):
        keys = order_keys(keys)
        keys = keep(~is_nan, keys, keys.dtype.type(jnp.iinfo(keys.dtype).max))
    index = as_index(ids, groups.segments).astype(np.uint32)  # so dropped rows come last
    unsorted = (
        jnp.broadcast_to(index[:, None], x.shape),
        keys,
        lax.iota(np.int32, x.size).reshape(x.shape),
    )
    places = lax.sort(specs.vary_alike(unsorted), 0, num_keys=2)[2]

    ranks, fractions = _positions(q, counts[:, 0], method)
    has_nan = groups.sum_rows(is_nan, dtypes.INT32) > 0
    ranks = keep(~has_nan[None, ..., None], ranks[:, :, None], counts[None, ..., None] - 1)
    ranks += (jnp.cumsum(counts, 0, np.int32) - counts)[None, ..., None]
    chosen = ranks * width + lax.broadcasted_iota(np.int32, ranks.shape, 2)
    chosen = look_up(places.reshape(-1, 1), chosen.ravel()).reshape(ranks.shape)
    pairs = look_up(x.reshape(-1, 1), keep(counts[None, ..., None] > 0, chosen, -1).ravel())

    def between(pair: Array, fraction: Array) -> Array:
        return quantiles(Along((1,)), pair, fraction[None], None, method="linear", scale=1.0)

    count = len(q) * groups.segments
    found = jax.vmap(between)(pairs.reshape(count, width, 2), fractions.reshape(count, 2))
    return found.reshape(len(q), groups.segments, width)
