"""Reductions of rows by segment id."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce._functions import arguments
from jaxreduce._functions.boundary import public
from jaxreduce._functions.indices import clipped, show_to_checkify
from jaxreduce._kernels import dtypes
from jaxreduce._lowering.specs import shard_rows_alike
from jaxreduce._primitives import logical, softmax
from jaxreduce._primitives.extremes import real_extreme
from jaxreduce._primitives.groups import ById
from jaxreduce._primitives.linear import broadcast
from jaxreduce._primitives.products import product
from jaxreduce._primitives.segments import MAX_ROWS
from jaxreduce._primitives.sums import mean_or_zero


def _enough_for(name: str, ids: Any) -> int:
    if isinstance(ids, jax.core.Tracer):
        raise jax.errors.ConcretizationTypeError(
            ids,
            f"jr.{name}: `num_segments` is None and `segment_ids` is traced, so the size "
            "of the result is unknown. Pass `num_segments`.",
        )
    known = np.asarray(ids)  # ids that are no integers are refused later
    return max(int(known.max()) + 1, 0) if known.size and known.dtype.kind in "iuV" else 0


def _segment_count(name: str, num_segments: Any) -> Any:
    if jax.export.is_symbolic_dim(arguments.static(name, "num_segments", num_segments)):
        return num_segments
    if np.ndim(num_segments) or np.asarray(num_segments).dtype.kind not in "iu":
        raise TypeError(f"jr.{name}: `num_segments` is {num_segments!r}. Pass an integer.")
    if num_segments < 0:
        raise ValueError(f"jr.{name}: `num_segments` is {num_segments}. Pass 0 or more.")
    if num_segments > MAX_ROWS:
        raise ValueError(f"jr.{name}: `num_segments`={num_segments}. Pass at most {MAX_ROWS}.")
    return int(num_segments)


def _sum(groups: ById, x: Array) -> Array:
    return groups.sum_rows(x, dtypes.default_int() if x.dtype.kind == "b" else None)


def _prod(groups: ById, x: Array) -> Array:
    return _min(groups, x) if x.dtype.kind == "b" else product(groups, x, None, dtype=x.dtype)


def _min(groups: ById, x: Array) -> Array:
    return (
        logical.all_of(groups, x)
        if x.dtype.kind == "b"
        else real_extreme(groups, x, None, lowest=True)
    )


def _max(groups: ById, x: Array) -> Array:
    return (
        logical.any_of(groups, x)
        if x.dtype.kind == "b"
        else real_extreme(groups, x, None, lowest=False)
    )


def _logsumexp(groups: ById, x: Array) -> Array:
    return softmax.logsumexp(groups, x, dtype=dtypes.inexact_of(x.dtype))["value"]


def _softmax(groups: ById, x: Array) -> Array:
    y = softmax.softmax(groups, x, softmax.parts_of(groups, x), empty_is_zero=True)
    return y.astype(dtypes.inexact_of(x.dtype))


class _Operation(NamedTuple):
    on_matrix: Callable[[ById, Array], Array]
    takes_complex: bool = False
    keeps_rows: bool = False  # its result has a row for each of the data's, not for each segment


_OPERATIONS = {
    "segment_sum": _Operation(_sum, takes_complex=True),
    "segment_mean": _Operation(mean_or_zero, takes_complex=True),
    "segment_prod": _Operation(_prod, takes_complex=True),
    "segment_min": _Operation(_min),
    "segment_max": _Operation(_max),
    "segment_logsumexp": _Operation(_logsumexp),
    "segment_softmax": _Operation(_softmax, keeps_rows=True),
}


def _run(
    name: str, data: ArrayLike, ids: ArrayLike, num_segments: Any, hint: Any, *options: Any
) -> Array:
    # Outside the boundary, ids that are not traced can still give the number of segments.
    segments = _enough_for(name, ids) if num_segments is None else num_segments
    said_sorted = not isinstance(hint, jax.core.Tracer) and bool(hint)
    return _reduce(name, data, ids, segments, said_sorted, *options)


@public()
def _reduce(
    name: str,
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: Any,
    indices_are_sorted: bool,
    mode: Any,
    out_sharding: Any,
) -> Array:
    operation, segments = _OPERATIONS[name], _segment_count(name, num_segments)
    x = arguments.array(name, data, "data")
    ids = arguments.integers(name, segment_ids, "segment_ids")
    trailing = x.shape[ids.ndim :]
    if ids.ndim == 0 or x.shape[: ids.ndim] not in (ids.shape, (), (1,) * ids.ndim):
        raise ValueError(
            f"jr.{name}: `segment_ids` has shape {ids.shape} and `data` has shape {x.shape}. "
            "Pass one id for each row of the data."
        )
    if dtypes.is_complex(x.dtype) and not operation.takes_complex:
        raise TypeError(f"jr.{name}: `data` is {x.dtype}, which has no order. Pass a real array.")
    x = broadcast(arguments.with_rank(x, ids.ndim + len(trailing)), ids.shape + trailing)
    x, ids = shard_rows_alike(x, ids)
    show_to_checkify(ids, segments)
    if _scatter_mode(name, mode) == lax.GatherScatterMode.CLIP:
        ids = clipped(ids, segments)

    matrix = x.reshape(ids.size, math.prod(trailing))
    result = operation.on_matrix(ById(ids.ravel(), segments, indices_are_sorted), matrix)
    return result.reshape(x.shape if operation.keeps_rows else (segments, *trailing))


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
    checked, so `indices_are_sorted`, `unique_indices` and `bucket_size` change no result. On a GPU,
    `indices_are_sorted=True` saves a sort if it is true, and is slow if not. Booleans are counted.

    >>> print(jr.segment_sum(jnp.ones(5000, jnp.bfloat16), jnp.zeros(5000, int), 1))
    [4992]
    """
    return _run(
        "segment_sum", data, segment_ids, num_segments, indices_are_sorted, mode, out_sharding
    )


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
        "segment_mean", data, segment_ids, num_segments, indices_are_sorted, mode, out_sharding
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
        "segment_prod", data, segment_ids, num_segments, indices_are_sorted, mode, out_sharding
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
    return _run(
        "segment_min", data, segment_ids, num_segments, indices_are_sorted, mode, out_sharding
    )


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
    return _run(
        "segment_max", data, segment_ids, num_segments, indices_are_sorted, mode, out_sharding
    )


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
        "segment_logsumexp", data, segment_ids, num_segments, indices_are_sorted, mode, out_sharding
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
        "segment_softmax", data, segment_ids, num_segments, indices_are_sorted, mode, out_sharding
    )
