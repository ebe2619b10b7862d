"""A primitive for an operation with labelled dimensions: its types, batching and lowering."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching

from jaxreduce import _compat
from jaxreduce._kernels.call import Shape
from jaxreduce._kernels.labels import Result, Signature
from jaxreduce._lowering import operations, platforms, specs
from jaxreduce._lowering.operations import Operation
from jaxreduce._primitives.base import new_primitive

Specs = tuple[tuple[Any, ...], ...]  # the explicit mesh axes of each result


def bind(
    primitive: Primitive,
    operation: Operation,
    signature: Signature,
    values: Sequence[Array],
    result_specs: Specs | None = None,
) -> list[Array]:
    """By default, the results are sharded as the operands are."""
    avals = [jax.typeof(x) for x in values]
    if result_specs is None:
        found = [*(a.sharding.spec for a in avals), *[()] * len(signature.results)]
        shapes = [x.shape for x in (*avals, *signature.results)]
        mesh = specs.with_spec(avals, ()).mesh
        split = operations.choose_split(operation, signature, shapes, found, mesh)
        result_specs = tuple(
            map(tuple, operations.split_specs(signature, shapes, split)[len(avals) :])
        )
    values = specs.vary_alike(values, signature.devices)
    return primitive.bind(
        *values, operation=operation, signature=signature, result_specs=result_specs
    )


def _result_avals(
    *avals: Any, operation: Operation, signature: Signature, result_specs: Specs
) -> list[Any]:
    like = _compat.invariant_over(avals[0], signature.devices)
    meshes = [*(a.sharding.mesh for a in avals), jax.sharding.get_abstract_mesh()]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    return [
        _compat.changed(
            like,
            shape=result.shape,
            dtype=jnp.dtype(result.dtype),
            weak_type=False,
            sharding=jax.NamedSharding(mesh, jax.P(*spec)),
        )
        for result, spec in zip(signature.results, result_specs, strict=True)
    ]


def _batch(
    primitive: Primitive,
    axis: Any,
    values: Sequence[Array],
    dims: Sequence[int | None],
    *,
    operation: Operation,
    signature: Signature,
    result_specs: Specs,
) -> tuple[list[Array], list[int | None]]:
    """The mapped axis is one more label, so nothing moves."""
    named, unmapped = axis.name in signature.devices, [None] * len(result_specs)
    if all(dim is None for dim in dims):
        if not named:
            return bind(primitive, operation, signature, values, result_specs), [*unmapped]
        values, dims = [*values[:-1], lax.broadcast(values[-1], (axis.size,))], [*dims[:-1], 0]
    new = signature.new_label()
    operands = tuple(
        labels if dim is None else (*labels[:dim], new, *labels[dim:])
        for labels, dim in zip(signature.operands, dims, strict=True)
    )
    devices = tuple(name for name in signature.devices if name != axis.name)
    signature = signature._replace(operands=operands, devices=devices)
    if named:
        return bind(primitive, operation, signature, values, result_specs), [*unmapped]
    results = tuple(
        r._replace(labels=(new, *r.labels), shape=(axis.size, *r.shape)) for r in signature.results
    )
    result_specs = tuple((axis.explicit_mesh_axis, *spec) for spec in result_specs)
    found = bind(primitive, operation, signature._replace(results=results), values, result_specs)
    return found, [0] * len(found)


def _lower(
    platform: str | None,
    ctx: Any,
    *values: Any,
    operation: Operation,
    signature: Signature,
    result_specs: Specs,
) -> Any:
    def stand_in(*arrays: Array) -> list[Array]:
        found = operation.stand_in(signature, *map(specs.replicated, arrays))
        return [
            specs.shard_leading(x, spec, ctx.avals_out)
            for x, spec in zip(found, result_specs, strict=True)
        ]

    if not platform:
        return _compat.lower_unchecked(stand_in, ctx, values)
    run = functools.partial(platforms.run_operation, platform, ctx, operation, signature)
    return _compat.lower_unchecked(run, ctx, values)


def new_labelled(name: str) -> Primitive:
    """It has no derivative yet."""
    primitive = without_lowering(name)
    platforms.on_each_platform(primitive, _lower)
    return primitive


def without_lowering(name: str) -> Primitive:
    primitive = new_primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(_result_avals)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


def along(shape: Shape, axes: Sequence[int], dtype: Any) -> Result:
    """A result without these axes, for an operand whose labels are the numbers of its axes."""
    kept = tuple(d for d in range(len(shape)) if d not in axes)
    return Result(kept, tuple(shape[d] for d in kept), jnp.dtype(dtype).name)
