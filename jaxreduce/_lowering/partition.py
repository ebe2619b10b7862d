"""Runs a reduction on shards. A plain custom call would gather its input."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import ffi
from jaxreduce._kernels.call import Call, Operands, Shape
from jaxreduce._lowering import exchange, specs
from jaxreduce._lowering.ids import as_index


def _only(call: Call, operands: Operands[Array], real: Array) -> Operands[Array]:
    if call.segments is None:
        return operands._replace(mask=real if operands.mask is None else real & operands.mask)
    assert operands.y is not None
    return operands._replace(y=jnp.where(real, as_index(operands.y, call.segments), -1))


def on_shards(
    platform: str, call: Call, spec: Sequence[Any], sizes: Shape, *values: Array
) -> list[Array]:
    """The reduction as each device runs it. `spec` splits the shape `sizes`."""
    operands = call.operands(values)
    split = {d: specs.mesh_axes(spec[d]) for d in call.axes if spec[d] is not None}
    shape = operands.shape()
    for d, names in split.items():
        # XLA pads uneven shards, and its padding is no term of ours.
        if shape[d] * lax.axis_size(names) != sizes[d]:
            line = tuple(size if other == d else 1 for other, size in enumerate(shape))
            index = lax.broadcasted_iota("int32", line, d)
            real = index < sizes[d] - lax.axis_index(names) * shape[d]
            operands = _only(call, operands, real)
    # Padding may not be sorted.
    call = call._replace(said_sorted=call.said_sorted and operands.y is values[1])
    return exchange.reduce(platform, call._replace(orders=()), operands, split, sizes)


def _refinable(call: Call, operands: Operands[Array]) -> bool:
    """Inside shard_map, JAX cannot use a symbolic size, as a result's shape or a position would."""
    counts_terms = call.kernel.positional or call.segments is not None
    return ffi.is_static((*call.result_shape(operands), *operands.shape() * counts_terms))


def explicitly(mesh: Any, platform: str, call: Call, *values: Array) -> list[Array]:
    """For operands whose types say how they are sharded."""
    avals = [jax.typeof(x) for x in values]
    spec, operands = specs.common_spec(avals), call.operands(values)
    result_spec = specs.result_spec(call.axes, spec)
    if not _refinable(call, operands):
        whole = operands.map(specs.replicated)
        results = exchange.reduce(platform, call, whole, {}, operands.shape())
        return [jax.sharding.reshard(x, specs.with_spec(avals, result_spec)) for x in results]
    return jax.shard_map(
        functools.partial(on_shards, platform, call, spec, operands.shape()),
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(specs.own_spec(spec, aval.shape) for aval in avals),
        out_specs=result_spec,
        check_vma=False,
    )(*values)
