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

from jaxreduce import _compat
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import platforms, specs
from jaxreduce._lowering.bits import as_integers
from jaxreduce._lowering.ids import as_index
from jaxreduce._lowering.specs import replicated, vary_alike
from jaxreduce._primitives import stand_ins
from jaxreduce._primitives.base import new_primitive
from jaxreduce._primitives.elementwise import keep
from jaxreduce._primitives.linear import sum_call, sum_p
from jaxreduce._primitives.reduction import Reduction

MAX_ROWS = 2**31 - 2


def _bind(data: Array, ids: Array, segments: Any, **params: Any) -> list[Array]:
    if any(isinstance(size, int) and size > MAX_ROWS for size in (data.shape[0], segments)):
        raise ValueError(
            f"jaxreduce: {data.shape[0]} rows into `num_segments`={segments}, counting any "
            f"vmap, are more than the {MAX_ROWS} allowed. Reduce them in pieces."
        )
    operands = vary_alike(specs.shard_rows_alike(data, ids), params["call"].devices)
    return segment_p.bind(*operands, segments=segments, **params)


def reduce_rows(
    reduction: Reduction,
    call: Call,
    data: Array,
    ids: Array,
    segments: Any,
    initial: Any = None,
    said_sorted: bool = False,
) -> Outputs:
    """A kernel's outputs for each segment. `initial` is a NumPy scalar."""
    params = {
        "call": call,
        "stand_in": reduction.stand_in,
        "initial": initial,
        "said_sorted": said_sorted,
    }
    return call.named(_bind(data, ids, segments, **params))


def sum_rows(
    data: Array,
    ids: Array,
    segments: Any,
    dtype: DType | None = None,
    said_sorted: bool = False,
    devices: tuple[Any, ...] = (),
) -> Array:
    """A sum that goes on over `devices` has no derivative."""
    call = sum_call((0,), data.dtype if dtype is None else dtype, devices)
    return reduce_rows(sum_p, call, data, ids, segments, None, said_sorted)["value"]


def look_up(table: Array, ids: Array) -> Array:
    return look_up_p.bind(*vary_alike([replicated(table), ids]))


def wrapped(ids: Array, size: Any) -> Array:
    """Negative ids count from the end."""
    wide = ids if ids.dtype.itemsize >= 4 else ids.astype(np.int32)
    return jnp.where(wide < 0, wide + jnp.asarray(size, wide.dtype), wide)


def _like(aval: Any, rows: Any, dtype: Any, ids: Any = None) -> Any:
    """Its rows are sharded as `ids` are, or not at all."""
    entry, avals = (None, [aval]) if ids is None else (ids.sharding.spec[0], [ids, aval])
    sharding = specs.with_spec(avals, (entry, None))
    return _compat.changed(
        aval, shape=(rows, aval.shape[1]), dtype=dtype, weak_type=False, sharding=sharding
    )


def _lower(
    platform: str | None,
    ctx: Any,
    *values: Any,
    call: Call,
    segments: Any,
    stand_in: stand_ins.StandIn,
    initial: Any,
    said_sorted: bool,
) -> Any:
    def run(data: Array, ids: Array) -> list[Array]:
        start = None if initial is None else jnp.asarray(initial)
        if platform is None:
            index = as_index(replicated(ids), segments)
            found = stand_ins.by_index(stand_in, call, replicated(data), index, start, segments)
            return lax.psum(found, call.devices) if call.devices else found
        operands = Operands(
            data, ids[:, None], initial=None if start is None else start[None, None]
        )
        by_id = call._replace(segments=segments, said_sorted=said_sorted).taking(operands)
        return platforms.run_kernel(platform, ctx, by_id, *operands.present())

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


def _batch_reduction(axis: Any, values: Any, dims: Any, *, segments: Any, **params: Any) -> Any:
    run: Any = functools.partial(_bind, **params)
    if axis.name in (call := params["call"]).devices:
        data, ids = (_stacked(x, dim, axis.size) for x, dim in zip(values, dims, strict=True))
        call = call._replace(devices=tuple(name for name in call.devices if name != axis.name))
        results = run(data.reshape(ids.size, data.shape[2]), ids.ravel(), segments, call=call)
        return results, [None] * len(results)
    if dims[0] is None and dims[1] is None:
        return run(*values, segments), [None] * len(params["call"].outputs)
    width = [size for d, size in enumerate(values[0].shape) if d != dims[0]][1]
    if dims[1] is None:
        results = run(_side_by_side(values[0], dims[0]), values[1], segments)
        return [x.reshape(segments, axis.size, width) for x in results], [1] * len(results)
    # The dropped rows of each problem stand between the others.
    joined = _end_to_end(axis, values, dims, segments)
    results = run(*joined, axis.size * segments, said_sorted=False)
    return [x.reshape(axis.size, segments, width) for x in results], [0] * len(results)


def _sum_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    """Only sums are differentiated here. The others are inside a `differentiable` function."""
    call = params["call"]
    assert call == sum_call((0,), call.dtype), f"{call.kernel} has no derivative of its own"
    return _bind(*primals, **params), _bind(tangents[0], primals[1], **params)


def _transpose_sum(cotangents: Any, data: Any, ids: Array, **_: Any) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangents[0])
    return [look_up(cotangent, ids).astype(data.aval.dtype), None]


segment_p = new_primitive("segment")
segment_p.multiple_results = True
segment_p.def_abstract_eval(
    lambda data, ids, *, call, segments, **_: [
        _like(_compat.invariant_over(data, call.devices), segments, d) for _, d in call.outputs
    ]
)
platforms.on_each_platform(segment_p, _lower)
batching.fancy_primitive_batchers[segment_p] = _batch_reduction
ad.primitive_jvps[segment_p] = _sum_jvp
ad.primitive_transposes[segment_p] = _transpose_sum


def _gather(table: Array, ids: Array) -> Array:
    if table.shape[0] == 0:
        return jnp.zeros((ids.shape[0], table.shape[1]), table.dtype)
    index = as_index(ids, table.shape[0])
    sharding = (
        specs.with_spec([jax.typeof(ids)], (*specs.spec_of(ids), None))
        if any(specs.spec_of(ids))
        else None
    )
    rows = table.at[jnp.maximum(index, 0)].get(mode="promise_in_bounds", out_sharding=sharding)
    return keep(index[:, None] >= 0, rows, table.dtype.type(0))


def _lower_look_up(ctx: Any, *values: Any) -> Any:
    def run(table: Array, ids: Array) -> list[Array]:
        gather = functools.partial(_gather, ids=ids)
        return [as_integers(gather, table) if _compat.is_partitioned(ctx) else gather(table)]

    return mlir.lower_fun(run)(ctx, *values)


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
        own = [None if d == ids_dim else entry for d, entry in enumerate(specs.spec_of(ids))]
        found = look_up(table, replicated(ids).ravel()).reshape(*ids.shape, width)
        return specs.shard_leading(found, own, [jax.typeof(ids)]), ids_dim
    found = look_up(*_end_to_end(axis, values, dims, size))
    found = found.reshape(axis.size, ids.shape[1 - ids_dim], width)
    return specs.shard_leading(found, (None, specs.spec_of(ids)[1 - ids_dim]), [jax.typeof(ids)]), 0


def _transpose_look_up(cotangent: Any, table: Any, ids: Array) -> list[Any]:
    return [sum_rows(ad.instantiate_zeros(cotangent), ids, table.aval.shape[0]), None]


look_up_p = new_primitive("look_up")
look_up_p.def_abstract_eval(lambda table, ids: _like(table, ids.shape[0], table.dtype, ids))
mlir.register_lowering(look_up_p, _lower_look_up)
batching.fancy_primitive_batchers[look_up_p] = _batch_look_up
ad.defjvp(look_up_p, lambda tangent, table, ids: look_up(tangent, ids), None)
ad.primitive_transposes[look_up_p] = _transpose_look_up
