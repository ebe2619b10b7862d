"""What the segment functions share: their checks, their masks, and the work of each on a matrix."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce._families import logical, logsumexp
from jaxreduce._families.extremes import real_extreme
from jaxreduce._families.mean import mean_or_zero, weighted_mean, weighted_sum
from jaxreduce._families.prod import product
from jaxreduce._families.quantile.by_id import quantiles_by_id
from jaxreduce._families.variance import variance
from jaxreduce._functions import arguments
from jaxreduce._functions.boundary import public
from jaxreduce._functions.indices import clipped, show_to_checkify
from jaxreduce._functions.quantile import checked_method, checked_q
from jaxreduce._functions.variance import checked_ddof
from jaxreduce._kernels import dtypes
from jaxreduce._lowering.ids import as_index
from jaxreduce._lowering.specs import replicated, shard_rows_alike
from jaxreduce._primitives.elementwise import both, by_parts, keep, nan_where, same
from jaxreduce._primitives.groups import ById
from jaxreduce._primitives.integers import exact_kernel, in_pieces, is_rounded_by
from jaxreduce._primitives.linear import broadcast, broadcast_with
from jaxreduce._primitives.segments import MAX_ROWS
from jaxreduce._primitives.view import view

NOWHERE = 2**31 - 1  # beyond every row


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
    return logsumexp.logsumexp(groups, x, dtype=dtypes.inexact_of(x.dtype))["value"]


def _softmax(groups: ById, x: Array) -> Array:
    y = logsumexp.softmax(groups, x, logsumexp.parts_of(groups, x), empty_is_zero=True)
    return y.astype(dtypes.inexact_of(x.dtype))


def _weighted(groups: ById, x: Array, w: Array, *, mean: bool) -> Array:
    dtype = jnp.result_type(x, w)
    if not mean and not dtypes.is_inexact(dtype):
        return _sum(groups, x.astype(dtype) * w.astype(dtype))
    dtype = dtypes.real_of(dtypes.inexact_of(dtype))
    if any(is_rounded_by(dtype, v.dtype) for v in (x, w)):  # each row becomes several
        x, w, pieces = in_pieces(x, w, dtype, 1)
        x, copies = x * pieces if mean and pieces > 1 else x, max(x.shape[1], w.shape[1])
        x, w, ids = (
            broadcast(v, (len(v), copies, v.shape[2])).reshape(len(v) * copies, v.shape[2])
            for v in (x, w, groups.ids[:, None, None])
        )
        groups = dataclasses.replace(groups, ids=ids[:, 0])
    if not mean:
        return by_parts(lambda part: weighted_sum(groups, part, w, dtype=dtype), x)
    return by_parts(lambda part: weighted_mean(groups, part, w, dtype=dtype)["value"], x)


def _spread(operation: str, groups: ById, x: Array, ddof: float) -> Array:
    dtype = dtypes.inexact_of(x.dtype)
    kernel, real = exact_kernel(operation, dtype, x), dtypes.real_of(dtype)
    return variance(groups, x, None, kernel=kernel, ddof=ddof, dtype=real)["value"]


def _position(
    extreme: Callable[[ById, Array], Array], groups: ById, x: Array, rows: Array
) -> Array:
    """The first of the rows that hold the extreme, or a NaN."""
    x = lax.stop_gradient(x)
    best = groups.spread(extreme(groups, x))
    holds = same(x, best) | jnp.isnan(x) if dtypes.is_inexact(x.dtype) else x == best
    first = _min(groups, keep(holds, rows, NOWHERE))
    return keep(first != NOWHERE, first, -1).astype(dtypes.default_int())


def _quantile(name: str, q: Any, method: str, groups: ById, x: Array) -> Array:
    q = checked_q(name, arguments.static(name, "q", q), 1)
    sizes = x.size, 2 * q.size * groups.segments * x.shape[1]
    if any(isinstance(size, int) and size > MAX_ROWS for size in sizes):
        raise ValueError(
            f"jr.{name}: `data` or the result is too large. Reduce some columns at a time."
        )
    shares = abs(q.reshape(-1) if dtypes.is_inexact(q.dtype) else q.reshape(-1).astype(float))
    found = quantiles_by_id(groups, x, shares, checked_method(name, method))
    return nan_where(~_has_terms(groups, x), found if q.ndim else found[0])


class _Operation(NamedTuple):
    on_matrix: Callable[..., Array]
    takes_complex: bool = False
    keeps_rows: bool = False  # its result has a row for each of the data's, not for each segment
    takes: str = ""  # one more argument
    nan_if_skipped: bool = False  # with `skip_nan`, an empty segment gives NaN, as in `nanmean`


_OPERATIONS = {
    "segment_sum": _Operation(_sum, takes_complex=True),
    "segment_mean": _Operation(mean_or_zero, takes_complex=True, nan_if_skipped=True),
    "segment_prod": _Operation(_prod, takes_complex=True),
    "segment_min": _Operation(_min, nan_if_skipped=True),
    "segment_max": _Operation(_max, nan_if_skipped=True),
    "segment_var": _Operation(functools.partial(_spread, "var"), takes_complex=True, takes="ddof"),
    "segment_std": _Operation(functools.partial(_spread, "std"), takes_complex=True, takes="ddof"),
    "segment_argmin": _Operation(functools.partial(_position, _min), takes="rows"),
    "segment_argmax": _Operation(functools.partial(_position, _max), takes="rows"),
    "segment_median": _Operation(_quantile, takes="picks"),
    "segment_quantile": _Operation(_quantile, takes="picks"),
    "segment_logsumexp": _Operation(_logsumexp),
    "segment_softmax": _Operation(_softmax, keeps_rows=True),
}


def run(
    name: str,
    data: ArrayLike,
    ids: ArrayLike,
    num_segments: Any,
    hint: Any,
    *options: Any,
    **others: Any,
) -> Array:
    # Outside the boundary, ids that are not traced can still give the number of segments.
    segments = _enough_for(name, ids) if num_segments is None else num_segments
    said_sorted = not isinstance(hint, jax.core.Tracer) and bool(hint)
    return _reduce(name, data, ids, segments, said_sorted, *options, **others)


def _as_matrix(
    name: str, argument: str, value: ArrayLike, x: Array, ids: Array, order: list[int]
) -> Array:
    """A mask or weights, as one column if they are the same along each row."""
    given = arguments.array(name, value, argument)
    if given.shape == ids.shape:
        given = lax.expand_dims(given, range(ids.ndim, x.ndim))
    elif given.ndim == len(order):
        given = view(given, order)
    if given.ndim != x.ndim or any(
        n not in (1, size) for n, size in zip(given.shape, x.shape, strict=True)
    ):
        raise ValueError(
            f"jr.{name}: `{argument}` has shape {given.shape} and `data` has shape {x.shape}. Pass "
            f"one for each row, in the shape {ids.shape}, or an array with the rank of the data."
        )
    trailing = (
        given.shape[ids.ndim :] if math.prod(given.shape[ids.ndim :]) == 1 else x.shape[ids.ndim :]
    )
    _, given = shard_rows_alike(
        ids, broadcast(replicated(given) if given.shape[0] == 1 else given, ids.shape + trailing)
    )
    return given.reshape(ids.size, math.prod(trailing))


def _only(mask: Array, groups: ById, matrices: list[Array]) -> tuple[ById, list[Array]]:
    """Drops what is masked. If that is part of a row, each element becomes a row of its own."""
    index, width = as_index(groups.ids, groups.segments)[:, None], mask.shape[1]
    ids = keep(mask & (index >= 0), index * width + lax.iota(np.int32, width)[None], -1)
    if width != 1:
        matrices = [broadcast_with(v, mask).reshape(mask.size, 1) for v in matrices]
    return ById(ids.ravel(), groups.segments * width), matrices


def _has_terms(groups: ById, result: Array) -> Array:
    return logical.any_of(groups, groups.live(result))


def _filled(name: str, groups: ById, result: Array, fill_value: ArrayLike) -> Array:
    fill = arguments.array(name, fill_value, "fill_value")
    if fill.ndim or (dtypes.is_inexact(fill.dtype) and not dtypes.is_inexact(result.dtype)):
        raise ValueError(
            f"jr.{name}: `fill_value` is {fill.dtype} of shape {fill.shape}. Pass one number that "
            f"fits the result's dtype, {result.dtype}."
        )
    return keep(_has_terms(groups, result), result, fill.astype(result.dtype))


@public()
def _reduce(
    name: str,
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: Any,
    indices_are_sorted: bool,
    mode: Any,
    out_sharding: Any,
    where: ArrayLike | None = None,
    skip_nan: bool = False,
    initial: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ddof: float = 0,
    axis: int = 0,
    picks: Any = None,
) -> Array:
    """`initial` is the fill value, and `picks` has the q and the method of a quantile."""
    operation, segments = _OPERATIONS[name], _segment_count(name, num_segments)
    x = arguments.array(name, data, "data")
    ids = arguments.integers(name, segment_ids, "segment_ids")
    first = arguments.one_axis(name, axis, max(x.ndim, 1))
    along = range(first, min(first + ids.ndim, x.ndim))
    order = [*along, *(d for d in range(x.ndim) if d not in along)]
    shape, x = x.shape, view(x, order)
    trailing = x.shape[ids.ndim :]
    if ids.ndim == 0 or shape[first : first + ids.ndim] not in (ids.shape, (), (1,) * ids.ndim):
        raise ValueError(
            f"jr.{name}: `segment_ids` has shape {ids.shape} and `data` has shape {shape}. "
            f"Pass one id for each row of the data, along `axis` {axis}."
        )
    if dtypes.is_complex(x.dtype) and not operation.takes_complex:
        raise TypeError(f"jr.{name}: `data` is {x.dtype}, which has no order. Pass a real array.")
    x = broadcast(arguments.with_rank(x, ids.ndim + len(trailing)), ids.shape + trailing)
    x, ids = shard_rows_alike(x, ids)
    show_to_checkify(ids, segments)
    if _scatter_mode(name, mode) == lax.GatherScatterMode.CLIP:
        ids = clipped(ids, segments)

    groups, matrices = (
        ById(ids.ravel(), segments, indices_are_sorted),
        [x.reshape(ids.size, math.prod(trailing))],
    )
    on_matrix = operation.on_matrix
    if weights is not None:
        matrices.append(_as_matrix(name, "weights", weights, x, ids, order))
        if dtypes.is_complex(matrices[1].dtype):
            raise TypeError(f"jr.{name}: `weights` is {matrices[1].dtype}. Pass real weights.")
        on_matrix = functools.partial(_weighted, mean=name == "segment_mean")
    if operation.takes == "rows":
        matrices.append(shard_rows_alike(lax.iota(np.int32, ids.size)[:, None], groups.ids)[0])
    if operation.takes == "picks":
        on_matrix = functools.partial(on_matrix, name, *picks)
    if operation.takes == "ddof":
        on_matrix = functools.partial(
            on_matrix, ddof=checked_ddof(name, arguments.static(name, "ddof", ddof), None)
        )

    mask = None if where is None else _as_matrix(name, "where", where, x, ids, order)
    mask = arguments.mask(name, mask, data=matrices[0])
    if skip_nan := arguments.static(name, "skip_nan", skip_nan) and dtypes.is_inexact(x.dtype):
        mask = both(mask, ~jnp.isnan(matrices[0]))
    if mask is not None:
        groups, matrices = _only(mask, groups, matrices)
    result = on_matrix(groups, *matrices)
    if initial is None and skip_nan and operation.nan_if_skipped:
        result = nan_where(~_has_terms(groups, result), result)
    elif initial is not None or (weights is not None and name == "segment_mean"):
        result = _filled(name, groups, result, 0 if initial is None else initial)
    lead, rows = result.shape[:-2], ids.shape if operation.keeps_rows else (segments,)
    result = result.reshape((*lead, *rows, *trailing))
    dims = [*range(result.ndim)]
    own, before = len(lead) + len(rows), len(lead) + len(rows) + first
    return view(
        result, [*dims[: len(lead)], *dims[own:before], *dims[len(lead) : own], *dims[before:]]
    )


def _scatter_mode(name: str, mode: Any) -> lax.GatherScatterMode:
    try:
        return lax.GatherScatterMode.from_any(mode)
    except ValueError as error:
        raise ValueError(f"jr.{name}: `mode` is {mode!r}. Pass None, 'drop' or 'clip'.") from error
