"""The primitives behind segment reductions: one reduces rows by id, and one looks rows up.

For sums, each is the transpose of the other. Both take a matrix and a vector of ids, and neither
wraps: an id that is negative or too large drops its row, or looks up zeros.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from jaxreduce import _compat, _dtypes, _ffi, _lowering
from jaxreduce._call import Call, vary_alike, with_spec
from jaxreduce._cofactors import split
from jaxreduce._elementwise import keep, widen
from jaxreduce._extremes import far_end
from jaxreduce._logsumexp import Parts
from jaxreduce._primitive import define_jvp
from jaxreduce._view import new_primitive

MAX_ROWS = 2**31 - 2


def replicated(x: Array) -> Array:
    """On an explicit mesh, `x` whole on every device: the kernels are not partitioned."""
    aval = jax.typeof(x)
    return (
        jax.sharding.reshard(x, with_spec([aval], [None] * x.ndim))
        if any(aval.sharding.spec)
        else x
    )


def reduce_rows(
    op: str, terms: str, dtypes: Sequence[Any], data: Array, ids: Array, segments: Any
) -> list[Array]:
    """A kernel's outputs for each segment. It has no derivative, unless it is a sum."""
    if any(isinstance(size, int) and size > MAX_ROWS for size in (data.shape[0], segments)):
        raise ValueError(
            f"jaxreduce: {data.shape[0]} rows into `num_segments`={segments}, counting any "
            f"vmap, are more than the {MAX_ROWS} allowed. Reduce them in pieces."
        )
    call = Call(op, terms, (0,), tuple(dtypes))
    return segment_p.bind(
        *vary_alike([replicated(data), replicated(ids)]), call=call, segments=segments
    )


def sum_rows(data: Array, ids: Array, segments: Any) -> Array:
    return reduce_rows("sum", _dtypes.term_type(data.dtype), [data.dtype], data, ids, segments)[0]


def look_up(table: Array, ids: Array) -> Array:
    return look_up_p.bind(*vary_alike([replicated(table), replicated(ids)]))


def as_index(ids: Array, size: Any) -> Array:
    """The ids as int32, with -1 for those out of range. No conversion wraps one into range."""
    wide = ids if ids.dtype.itemsize >= 4 else ids.astype(np.int32)
    return jnp.where(
        (wide >= 0) & (wide < jnp.asarray(size, wide.dtype)), wide.astype(np.int32), -1
    )


def _like(aval: Any, rows: Any, dtype: Any) -> Any:
    return aval.update(shape=(rows, aval.shape[1]), dtype=dtype, weak_type=False)


def _stand_in(call: Call, segments: Any, data: Array, ids: Array) -> Sequence[Array]:
    ids, dtype = as_index(ids, segments), call.dtypes[0]
    x = widen(data, dtype) if _dtypes.is_inexact(dtype) else data.astype(dtype)
    add_up = functools.partial(jax.ops.segment_sum, segment_ids=ids, num_segments=segments)
    if call.op.endswith(("min", "max")):
        pick = jax.ops.segment_min if call.op.endswith("min") else jax.ops.segment_max
        return [pick(x, ids, segments)]
    if call.op.endswith("prod"):
        product = jax.ops.segment_prod(x, ids, segments)
        if len(call.dtypes) == 1:
            return [product]
        mantissa, exponent = split(product)
        parts = [
            [v.real, v.imag] if call.op == "complex_prod" else [v] for v in (product, mantissa)
        ]
        return [*parts[0], *parts[1], exponent]
    if call.op == "logsumexp":
        peak = jax.ops.segment_max(x, ids, segments)
        shift = keep(jnp.isfinite(peak), peak)
        scaled_sum = add_up(jnp.exp(x - _gather(shift, ids)))
        return Parts(shift + jnp.log(scaled_sum), peak, scaled_sum, jnp.log(scaled_sum))
    if call.op == "sum":
        return [add_up(x)]
    return [add_up(x) / jnp.maximum(add_up(jnp.ones_like(x.real)), 1).astype(x.dtype)]


def _lower(platform: str | None, ctx: Any, *values: Any, call: Call, segments: Any) -> Any:
    def run(data: Array, ids: Array) -> list[Array]:
        if platform is None:
            results = _stand_in(call, segments, data, ids)
            return [x.astype(dtype) for x, dtype in zip(results, call.dtypes, strict=False)]
        selects = call.op.endswith(("min", "max")) and _dtypes.is_inexact(data.dtype)
        initial = far_end(call.op, data.dtype) if selects else None
        return _ffi.segment(platform, call, data, ids, initial, segments)

    return _compat.lower_unchecked(run, ctx, values)


def _stacked(x: Array, dim: int | None, size: Any) -> Array:
    return lax.broadcast(x, (size,)) if dim is None else jnp.moveaxis(x, dim, 0)


def _side_by_side(matrix: Array, dim: int) -> Array:
    """Matrices that share their ids, as one wider matrix."""
    moved = jnp.moveaxis(replicated(matrix), dim, 1)
    return moved.reshape(moved.shape[0], moved.shape[1] * moved.shape[2])


def _end_to_end(
    axis: Any, values: Sequence[Array], dims: Sequence[Any], size: Any
) -> tuple[Array, Array]:
    """Problems with their own ids, as one: each gets its own `size` ids."""
    matrix, ids = (
        _stacked(replicated(x), dim, axis.size) for x, dim in zip(values, dims, strict=True)
    )
    index = as_index(ids, size)
    index = jnp.where(index < 0, -1, index + lax.broadcasted_iota(np.int32, index.shape, 0) * size)
    return matrix.reshape(axis.size * matrix.shape[1], matrix.shape[2]), index.ravel()


def _batch_reduction(axis: Any, values: Any, dims: Any, *, call: Call, segments: Any) -> Any:
    run: Any = functools.partial(reduce_rows, call.op, call.terms, call.dtypes)
    if dims[0] is None and dims[1] is None:
        return run(*values, segments), [None] * len(call.dtypes)
    width = [size for d, size in enumerate(values[0].shape) if d != dims[0]][1]
    if dims[1] is None:
        results = run(_side_by_side(values[0], dims[0]), values[1], segments)
        return [x.reshape(segments, axis.size, width) for x in results], [1] * len(results)
    results = run(*_end_to_end(axis, values, dims, segments), axis.size * segments)
    return [x.reshape(axis.size, segments, width) for x in results], [0] * len(results)


def _reduction_jvp(primals: Any, tangents: Any, *, call: Call, segments: Any) -> Any:
    results = segment_p.bind(*primals, call=call, segments=segments)
    if call.op != "sum":
        return results, [None] * len(results)
    return results, segment_p.bind(tangents[0], primals[1], call=call, segments=segments)


def _transpose_reduction(cotangents: Any, data: Any, ids: Array, **_: Any) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangents[0])
    return [look_up(cotangent, ids).astype(data.aval.dtype), None]


segment_p = new_primitive("segment")
segment_p.multiple_results = True
segment_p.def_abstract_eval(
    lambda data, ids, *, call, segments: [_like(data, segments, d) for d in call.dtypes]
)
_lowering.on_each_platform(segment_p, _lower)
batching.fancy_primitive_batchers[segment_p] = _batch_reduction
define_jvp(segment_p, _reduction_jvp)
ad.primitive_transposes[segment_p] = _transpose_reduction


def _gather(table: Array, ids: Array) -> Array:
    if table.shape[0] == 0:
        return jnp.zeros((ids.shape[0], table.shape[1]), table.dtype)
    index = as_index(ids, table.shape[0])
    return keep(
        index[:, None] >= 0,
        table.at[jnp.maximum(index, 0)].get(mode="promise_in_bounds"),
        table.dtype.type(0),
    )


def _batch_look_up(axis: Any, values: Any, dims: Any) -> tuple[Array, int | None]:
    (table, ids), (table_dim, ids_dim) = values, dims
    size, width = (size for d, size in enumerate(table.shape) if d != table_dim)
    if ids_dim is None:
        if table_dim is None:
            return look_up(table, ids), None
        return look_up(_side_by_side(table, table_dim), ids).reshape(
            ids.shape[0], axis.size, width
        ), 1
    if table_dim is None:
        return look_up(table, replicated(ids).ravel()).reshape(*ids.shape, width), ids_dim
    rows = ids.shape[1 - ids_dim]
    return look_up(*_end_to_end(axis, values, dims, size)).reshape(axis.size, rows, width), 0


def _transpose_look_up(cotangent: Any, table: Any, ids: Array) -> list[Any]:
    return [sum_rows(ad.instantiate_zeros(cotangent), ids, table.aval.shape[0]), None]


look_up_p = new_primitive("look_up")
look_up_p.def_abstract_eval(lambda table, ids: _like(table, ids.shape[0], table.dtype))
mlir.register_lowering(look_up_p, mlir.lower_fun(_gather, multiple_results=False))
batching.fancy_primitive_batchers[look_up_p] = _batch_look_up
ad.defjvp(look_up_p, lambda tangent, table, ids: look_up(tangent, ids), None)
ad.primitive_transposes[look_up_p] = _transpose_look_up
