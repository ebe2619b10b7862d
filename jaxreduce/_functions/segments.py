"""Reductions of rows by segment id, and the lookup whose gradient is one."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce import _arguments, _dtypes
from jaxreduce import _segment_rules as rules
from jaxreduce._segment_primitive import as_index, look_up, replicated


def _integers(name: str, value: ArrayLike, argument: str) -> Array:
    if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        value = value.clip(limits.min, limits.max)  # with x64 off, large ids would wrap into range
    ids = _arguments.array(name, value, argument)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"jr.{name}: `{argument}` has dtype {ids.dtype}. Pass integers.")
    return replicated(ids)


def _segment_count(name: str, ids: Any, num_segments: Any) -> Any:
    if num_segments is None:
        if isinstance(ids, jax.core.Tracer):
            raise jax.errors.ConcretizationTypeError(
                ids,
                f"jr.{name}: `num_segments` is None and `segment_ids` is traced, so the size "
                "of the result is unknown. Pass `num_segments`.",
            )
        return max(int(np.max(np.asarray(ids))) + 1, 0) if np.size(ids) else 0
    if jax.export.is_symbolic_dim(_arguments.static(name, "num_segments", num_segments)):
        return num_segments
    if np.ndim(num_segments) or np.asarray(num_segments).dtype.kind not in "iu":
        raise TypeError(f"jr.{name}: `num_segments` is {num_segments!r}. Pass an integer.")
    if num_segments < 0:
        raise ValueError(f"jr.{name}: `num_segments` is {num_segments}. Pass 0 or more.")
    return int(num_segments)


def _run(
    name: str,
    rule: rules.Rule,
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: Any,
    mode: Any,
    out_sharding: Any,
) -> Array:
    x = replicated(_arguments.array(name, data, "data"))
    ids = _integers(name, segment_ids, "segment_ids")
    if ids.ndim == 0 or x.shape[: ids.ndim] != ids.shape:
        raise ValueError(
            f"jr.{name}: `segment_ids` has shape {ids.shape} and `data` has shape {x.shape}. "
            "Pass one id for each row of the data."
        )
    if _dtypes.is_complex(x.dtype) and rule not in (
        rules.sum_rule,
        rules.mean_rule,
        rules.prod_rule,
    ):
        raise TypeError(f"jr.{name}: `data` is {x.dtype}, which has no order. Pass a real array.")
    segments = _segment_count(name, segment_ids, num_segments)
    if _scatter_mode(name, mode) == lax.GatherScatterMode.CLIP:
        ids = _clipped(ids, segments)

    trailing = x.shape[ids.ndim :]
    result = rule(x.reshape(ids.size, math.prod(trailing)), ids.ravel(), segments)
    if rule is rules.softmax_rule:
        result = result.astype(_dtypes.inexact_of(x.dtype)).reshape(x.shape)
    else:
        result = result.reshape(segments, *trailing)
    return result if out_sharding is None else jax.sharding.reshard(result, out_sharding)


def _clipped(ids: Array, size: Any) -> Array:
    index = as_index(ids, size)
    return jnp.where(ids < 0, 0, jnp.where(index < 0, size - 1, index))


def _scatter_mode(name: str, mode: Any) -> lax.GatherScatterMode:
    try:
        return lax.GatherScatterMode.from_any(mode)
    except ValueError as error:
        raise ValueError(f"jr.{name}: `mode` is {mode!r}. Pass None, 'drop' or 'clip'.") from error


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.ops.segment_sum`, rounded once, so its bits do not depend on the order of the rows.

    Rows whose id is negative or too large are dropped, unless `mode` is "clip". The ids are always
    checked, so `indices_are_sorted`, `unique_indices` and `bucket_size` change nothing.

    >>> print(jr.segment_sum(jnp.ones(5000, jnp.bfloat16), jnp.zeros(5000, int), 1))
    [4992]
    """
    return _run("segment_sum", rules.sum_rule, data, segment_ids, num_segments, mode, out_sharding)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
) -> Array:
    """The exact mean of each segment, or 0 if it is empty. See `segment_sum` for the arguments.

    >>> print(jr.segment_mean(jnp.array([1.0, 2.0, 6.0]), jnp.array([0, 2, 0])))
    [3.5 0.  2. ]
    """
    return _run(
        "segment_mean", rules.mean_rule, data, segment_ids, num_segments, mode, out_sharding
    )


def segment_prod(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.ops.segment_prod`, with no overflow on the way, and derivatives at zeros and repeats.

    >>> print(jr.segment_prod(jnp.array([2.0, 3.0, 4.0]), jnp.array([0, 0, 1])))
    [6. 4.]
    """
    return _run(
        "segment_prod", rules.prod_rule, data, segment_ids, num_segments, mode, out_sharding
    )


def segment_min(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.ops.segment_min`. Tied rows share the gradient evenly.

    >>> print(jr.segment_min(jnp.array([2.0, 3.0]), jnp.array([0, 0]), 2))
    [ 2. inf]
    """
    return _run("segment_min", rules.min_rule, data, segment_ids, num_segments, mode, out_sharding)


def segment_max(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.ops.segment_max`. Tied rows share the gradient evenly.

    >>> print(jr.segment_max(jnp.array([2.0, 3.0]), jnp.array([0, 0]), 2))
    [  3. -inf]
    """
    return _run("segment_max", rules.max_rule, data, segment_ids, num_segments, mode, out_sharding)


def segment_logsumexp(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`logsumexp` of each segment, or -inf if it is empty. See `segment_sum` for the arguments.

    >>> print(jr.segment_logsumexp(jnp.array([1000.0, 0.0]), jnp.array([0, 0]), 2))
    [1000.  -inf]
    """
    return _run(
        "segment_logsumexp",
        rules.logsumexp_rule,
        data,
        segment_ids,
        num_segments,
        mode,
        out_sharding,
    )


def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`softmax` within each segment, in the shape of `data`. It is 0 for a dropped row, and
    throughout a segment that is all -inf. See `segment_sum` for the arguments.

    >>> print(jr.segment_softmax(jnp.zeros(4), jnp.array([0, 1, 0, -1])))
    [0.5 1.  0.5 0. ]
    """
    return _run(
        "segment_softmax", rules.softmax_rule, data, segment_ids, num_segments, mode, out_sharding
    )


def _normalized(ids: Array, size: Any, mode: str | None) -> Array:
    """The row that each index means, or -1. Both passes then agree on what wraps and what drops."""
    if mode == "clip":
        return _clipped(ids, size)
    wide = ids if ids.dtype.itemsize >= 4 else ids.astype(np.int32)
    length = jnp.asarray(size, wide.dtype)
    return as_index(
        wide % length if mode == "wrap" else jnp.where(wide < 0, wide + length, wide), size
    )


def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: None = None,
    mode: str | None = None,
    unique_indices: bool = False,
    indices_are_sorted: bool = False,
    fill_value: Any = None,
) -> Array:
    """`jax.numpy.take`, whose gradient is our exact `segment_sum`.

    >>> ids = jnp.zeros(5000, int)
    >>> print(jax.grad(lambda table: jr.sum(jr.take(table, ids)))(jnp.ones(2, jnp.bfloat16)))
    [4992 0]
    """
    _arguments.no_out("take", out)
    if mode not in (None, "fill", "clip", "wrap"):
        error = NotImplementedError if mode == "raise" else ValueError
        raise error(f"jr.take: `mode` is {mode!r}. Pass None, 'fill', 'clip' or 'wrap'.")
    x, ids = replicated(_arguments.array("take", a)), _integers("take", indices, "indices")
    x, at = (x.ravel(), 0) if axis is None else (x, _arguments.one_axis("take", axis, x.ndim))
    size, others = x.shape[at], x.shape[:at] + x.shape[at + 1 :]
    if size == 0 and ids.size != 0:
        raise IndexError(
            f"jr.take: `a` of shape {x.shape} has nothing along `axis` {at}. Pass no indices."
        )

    index = _normalized(ids.ravel(), size, mode)
    rows = look_up(jnp.moveaxis(x, at, 0).reshape(size, math.prod(others)), index)
    if mode in (None, "fill"):
        # What jax.numpy fills with, for this dtype and `fill_value`.
        with jax.debug_nans(False):
            fill = jnp.take(jnp.zeros(1, x.dtype), 1, fill_value=fill_value)
        rows = jnp.where(index[:, None] >= 0, rows, fill)
    return jnp.moveaxis(rows.reshape(ids.shape + others), range(ids.ndim), range(at, at + ids.ndim))
