"""Tells JAX's partitioners how a reduction splits. A plain custom call would gather its input."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreduce import _compat, _exchange, _ffi
from jaxreduce._call import Call, Operands, common_spec, mesh_axes, own_spec, with_spec
from jaxreduce._elementwise import both


def _result_spec(call: Call, spec: Sequence[Any]) -> PartitionSpec:
    return PartitionSpec(*(None if d in call.axes else entry for d, entry in enumerate(spec)))


def on_shards(
    platform: str, call: Call, spec: Sequence[Any], sizes: Sequence[Any], *values: Array
) -> list[Array]:
    """The reduction as each device runs it. `spec` splits the shape `sizes`."""
    operands = call.operands(values)
    split = {d: mesh_axes(spec[d]) for d in call.axes if spec[d] is not None}
    shape = operands.shape()
    for d, names in split.items():
        # XLA pads uneven shards, and its padding is no term of ours.
        if shape[d] * lax.axis_size(names) != sizes[d]:
            line = tuple(size if other == d else 1 for other, size in enumerate(shape))
            index = lax.broadcasted_iota("int32", line, d)
            real = index < sizes[d] - lax.axis_index(names) * shape[d]
            operands = operands._replace(mask=both(operands.mask, real))
    return _exchange.reduce(platform, call._replace(orders=()), operands, split, sizes)


def _refinable(call: Call, operands: Operands) -> bool:
    """Inside shard_map, JAX cannot use a symbolic size, as a result's shape or a position would."""
    known = operands.shape() if "arg" in call.op else call.result_shape(operands)
    return _ffi.is_static(known)


def explicitly(platform: str, call: Call, mesh: Any, *values: Array) -> list[Array]:
    """For operands whose types say how they are sharded."""
    avals = [jax.typeof(x) for x in values]
    spec, operands = common_spec(avals), call.operands(values)
    if not _refinable(call, operands):
        whole = [jax.sharding.reshard(x, with_spec(avals, [None] * x.ndim)) for x in values]
        results = _exchange.reduce(platform, call, call.operands(whole), {}, operands.shape())
        return [
            jax.sharding.reshard(x, with_spec(avals, _result_spec(call, spec))) for x in results
        ]
    return jax.shard_map(
        functools.partial(on_shards, platform, call, spec, call.operands(values).shape()),
        mesh=mesh,
        axis_names=set(mesh.explicit_axes),
        in_specs=tuple(own_spec(spec, aval.shape) for aval in avals),
        out_specs=[_result_spec(call, spec)] * len(call.dtypes),
        check_vma=False,
    )(*values)


def _sharding_rule(call: Call, values: Sequence[Array]) -> dict[str, Any]:
    """In Shardy's notation: a factor for each dimension, and another wherever one has size 1."""
    shape = call.result_shape(call.operands(values))
    shapes = [*(x.shape for x in values), *[shape] * len(call.dtypes)]
    factors = [
        " ".join(f"one{i}_{d}" if size == 1 else f"d{d}" for d, size in enumerate(dims))
        for i, dims in enumerate(shapes)
    ]
    sizes = call.operands(values).shape()
    return {
        "sharding_rule": " -> ".join(
            map(", ".join, (factors[: len(values)], factors[len(values) :]))
        ),
        "reduction_factors": tuple(f"d{d}" for d in call.axes if sizes[d] != 1),
    }


def _prime_mesh(mesh: Mesh) -> Mesh:
    """The mesh with each axis split into primes, since a reshape can shard over part of an axis."""
    sizes = []
    for size in mesh.devices.shape:
        for factor in range(2, size + 1):
            while size % factor == 0:
                sizes.append(factor)
                size //= factor
    return Mesh(mesh.devices.reshape(sizes), [f"jaxreduce_{i}" for i in range(len(sizes))])


def automatically(platform: str, call: Call, *values: Array) -> list[Array]:
    """For operands whose sharding the compiler finds."""
    sizes = call.operands(values).shape()
    if math.prod(sizes) in (0, 1):
        return _ffi.reduce(platform, call, call.operands(values))

    x64 = jax.enable_x64.value  # the partitioner may call back from outside this context

    def run_shard(spec: Sequence[Any], *shards: Array) -> list[Array]:
        with jax.enable_x64(x64):
            return on_shards(platform, call, spec, sizes, *shards)

    def partition(mesh: Any, arguments: Sequence[Any], results: Any) -> Any:
        mesh = _prime_mesh(mesh)
        typed = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_compat.on_mesh(x, mesh))
            for x in arguments
        ]
        spec = common_spec(typed)
        return (
            mesh,
            functools.partial(run_shard, spec),
            [NamedSharding(mesh, _result_spec(call, spec))] * len(call.dtypes),
            tuple(NamedSharding(mesh, own_spec(spec, x.shape)) for x in arguments),
        )

    whole = custom_partitioning(lambda *v: _ffi.reduce(platform, call, call.operands(v)))
    whole.def_partition(partition, decode_shardings=False, **_sharding_rule(call, values))
    return whole(*values)
