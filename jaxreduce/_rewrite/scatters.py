"""Updates by index, with a result that does not depend on the order in which XLA makes them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families import logical
from jaxreduce._lowering import specs
from jaxreduce._lowering.bits import as_integers
from jaxreduce._primitives import segments
from jaxreduce._primitives.elementwise import keep
from jaxreduce._primitives.groups import ById
from jaxreduce._rewrite.reductions import Names


def scatters_once(indices: Any, *, dimension_numbers: Any, unique_indices: bool, **_: Any) -> bool:
    """Whether no element gets two updates."""
    batch = dimension_numbers.scatter_indices_batching_dims
    return unique_indices or all(n == 1 or d in batch for d, n in enumerate(indices.shape[:-1]))


def scatter_add(
    out: Any,
    devices: Names,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: Any,
    mode: Any,
    onto_zeros: bool,
    **_: Any,
) -> Array:
    """A segment sum with the operand as a term. The dimensions that an update fills are a row."""
    numbers, index_rank = dimension_numbers, indices.ndim - 1
    bare = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = dict(
        zip((d for d in range(x.ndim) if d not in bare), numbers.update_window_dims, strict=True)
    )
    starts = {d: at for at, d in enumerate(numbers.scatter_dims_to_operand_dims)}
    batches = dict(
        zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    )
    filled = [d for d, u in windows.items() if d not in starts and updates.shape[u] == x.shape[d]]
    placed = [d for d in range(x.ndim) if d not in filled]
    partial = [d for d in placed if d in windows]
    scattered = [u for u in range(updates.ndim) if u not in windows.values()]
    updates = lax.transpose(updates, [*scattered, *(windows[d] for d in (*partial, *filled))])
    rows = updates.shape[: index_rank + len(partial)]

    def counting(axis: int) -> Array:
        return lax.broadcasted_iota(
            np.int32, [n if d == axis else 1 for d, n in enumerate(rows)], axis
        )

    ids, inside = jnp.zeros(rows, np.int32), jnp.ones(rows, bool)
    for d in placed:
        place = (
            counting(batches[d])
            if d in batches
            else counting(index_rank + partial.index(d))
            if d in partial
            else 0
        )
        if d in starts:
            start = lax.expand_dims(indices[..., starts[d]], range(index_rank, len(rows)))
            last = x.shape[d] - (rows[index_rank + partial.index(d)] if d in partial else 1)
            clipped = jnp.clip(start, 0, min(last, jnp.iinfo(start.dtype).max))
            inside &= True if mode == lax.GatherScatterMode.CLIP else start == clipped
            place += clipped.astype(np.int32)
        ids = ids * x.shape[d] + place

    updates, ids = specs.shard_rows_alike(updates, jnp.where(inside, ids, -1))
    count, width = (math.prod(x.shape[d] for d in dims) for dims in (placed, filled))
    order, terms, ids = [*placed, *filled], updates.reshape(ids.size, width), ids.ravel()
    if onto_zeros:
        total = segments.sum_rows(terms, ids, count, devices=devices)
    else:
        own = as_integers(lambda v: specs.replicated(v).transpose(order).reshape(count, width), x)
        own, terms, ids = specs.vary_alike([own, specs.replicated(terms), specs.replicated(ids)])
        terms = as_integers(lambda *parts: jnp.concatenate(parts), own, terms)
        every = jnp.concatenate([lax.iota(np.int32, count), ids])
        total = segments.sum_rows(terms, every, count, devices=devices)
        if not devices:  # a sum would make +0 of a -0 that gets no update
            total = as_integers(lambda *v: keep(_hit(ids, count), *v), total, own)
    return total.reshape([x.shape[d] for d in order]).transpose(np.argsort(order).tolist())


def _hit(ids: Array, count: int) -> Array:
    return logical.any_of(ById(ids, count), ids[:, None] >= 0)


def scatter_subtract(
    out: Any, devices: Names, x: Array, indices: Array, updates: Array, **params: Any
) -> Array:
    return scatter_add(out, devices, x, indices, -updates, **params)


def scatter_last(
    x: Array, indices: Array, updates: Array, *, dimension_numbers: Any, mode: Any, **_: Any
) -> Array:
    """Where several updates meet, the last one stays."""
    x, indices, updates = specs.vary_alike([*map(specs.replicated, (x, indices, updates))])
    windows = dimension_numbers.update_window_dims
    order = [*(d for d in range(updates.ndim) if d not in windows), *windows]
    updates = updates.transpose(order)
    turns = jnp.arange(updates.size).reshape(updates.shape).transpose(np.argsort(order).tolist())
    none, indices, turns = specs.vary_alike([jnp.full(x.shape, -1, turns.dtype), indices, turns])
    last = lax.scatter_max(none, indices, turns, dimension_numbers, mode=mode)
    return as_integers(lambda old, new: jnp.where(last < 0, old, new.ravel()[last]), x, updates)


def positions(ref: Any, indexers: Sequence[Any]) -> Array:
    """The flat position of each element that the indexers pick from a mutable array."""
    view = jax.new_ref(jnp.arange(math.prod(ref.shape)).reshape(ref.shape))
    for indexer in indexers:
        view = view.at[indexer.indices]
    return view[...]
