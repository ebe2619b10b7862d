"""The lookup whose gradient is a segment sum, and what indices out of range mean."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce import _compat
from jaxreduce._functions import arguments
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._lowering.ids import as_index
from jaxreduce._lowering.specs import replicated, shard_rows_alike
from jaxreduce._primitives.elementwise import (
    nan_where,
)
from jaxreduce._primitives.segments import look_up, wrapped
from jaxreduce._primitives.stand_ins import far_end


def clipped(ids: Array, size: Any) -> Array:
    index = as_index(ids, size)
    return jnp.where(ids < 0, 0, jnp.where(index < 0, size - 1, index))


def show_to_checkify(ids: Array, size: Any) -> None:
    """`checkify` finds bad indices only in JAX's own gathers. XLA drops this unused one."""
    if size != 0:
        own = jax.typeof(ids).sharding  # under vmap, JAX asks how the result is sharded
        options: Any = {"out_sharding": own if own.mesh.explicit_axes else None}
        jnp.zeros(size, bool).at[ids].get(mode="clip", wrap_negative_indices=False, **options)


def _filled(rows: Array, missing: Array, fill_value: Any) -> Array:
    """With what `jax.numpy` puts where an index is out of range."""
    if dtypes.is_inexact(rows.dtype) and (fill_value is None or fill_value != fill_value):
        return nan_where(missing, rows)
    if fill_value is None:
        fill_value = far_end(rows.dtype.kind == "b" or dtypes.is_unsigned(rows.dtype), rows.dtype)
    return jnp.where(missing, lax.convert_element_type(fill_value, rows.dtype), rows)


@public(stores=False)
def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: Any = None,
    *,
    out_sharding: Any = None,
) -> Array:
    """`jax.numpy.take`, whose gradient is our exact `segment_sum`.

    >>> ids = jnp.zeros(5000, int)
    >>> print(jax.grad(lambda table: jr.sum(jr.take(table, ids)))(jnp.ones(2, jnp.bfloat16)))
    [4992 0]
    """
    arguments.no_out("take", out)
    if mode not in (None, "fill", "clip", "wrap"):
        error = NotImplementedError if mode == "raise" else ValueError
        raise error(f"jr.take: `mode` is {mode!r}. Pass None, 'fill', 'clip' or 'wrap'.")
    x = replicated(arguments.array("take", a))
    (ids,) = shard_rows_alike(arguments.integers("take", indices, "indices"))
    x, at = (x.ravel(), 0) if axis is None else (x, arguments.one_axis("take", axis, x.ndim))
    size, others = x.shape[at], x.shape[:at] + x.shape[at + 1 :]
    if size == 0 and ids.size != 0:
        raise IndexError(
            f"jr.take: `a` of shape {x.shape} has nothing along `axis` {at}. Pass no indices."
        )

    # The row that each index means, or -1. Both passes then agree on what wraps and what drops.
    index = ids.ravel() if mode == "clip" else wrapped(ids.ravel(), size)
    index = index % jnp.asarray(size, index.dtype) if mode == "wrap" else index
    show_to_checkify(index, size)
    index = (clipped if mode == "clip" else as_index)(index, size)
    rows = look_up(jnp.moveaxis(x, at, 0).reshape(size, math.prod(others)), index)
    if mode in (None, "fill"):
        rows = _filled(rows, index[:, None] < 0, fill_value)
    result = jnp.moveaxis(
        rows.reshape(ids.shape + others), range(ids.ndim), range(at, at + ids.ndim)
    )
    return _compat.weakly_typed(result) if jax.typeof(x).weak_type else result
