"""The primitive of every operation with labelled dimensions."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from jaxreduce import _compat
from jaxreduce._kernels.call import Shape
from jaxreduce._kernels.labels import Result, Signature
from jaxreduce._lowering import operations, platforms, specs
from jaxreduce._lowering.operations import Operation
from jaxreduce._primitives.base import new_primitive

Specs = tuple[tuple[Any, ...], ...]  # the explicit mesh axes of each result


def bind(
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
    return (_uncached_p if operation.sees_transposes else _operation_p).bind(
        *values, operation=operation, signature=signature, result_specs=result_specs
    )


def _result_avals(
    *avals: Any, operation: Operation, signature: Signature, result_specs: Specs
) -> list[Any]:
    operation.check(signature, signature.sizes(avals))
    like = _compat.invariant_over(avals[0], signature.devices)
    meshes = [*(a.sharding.mesh for a in avals), jax.sharding.get_abstract_mesh()]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    return [
        like.update(
            shape=result.shape,
            dtype=jnp.dtype(result.dtype),
            weak_type=False,
            sharding=jax.NamedSharding(mesh, jax.P(*spec)),
        )
        for result, spec in zip(signature.results, result_specs, strict=True)
    ]


def _batch(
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
    values, dims = list(values), list(dims)
    for group in operation.independent(signature) if named else ():
        if all(dims[at] is None for at in group):
            at = group[operation.repeated_operand]
            values[at], dims[at] = lax.broadcast(values[at], (axis.size,)), 0
    if all(dim is None for dim in dims):
        return bind(operation, signature, values, result_specs), [*unmapped]
    new = signature.new_label()
    operands = tuple(
        labels if dim is None else (*labels[:dim], new, *labels[dim:])
        for labels, dim in zip(signature.operands, dims, strict=True)
    )
    devices = tuple(name for name in signature.devices if name != axis.name)
    signature = signature._replace(operands=operands, devices=devices)
    if named:
        return bind(operation, signature, values, result_specs), [*unmapped]
    results = tuple(
        r._replace(labels=(new, *r.labels), shape=(axis.size, *r.shape)) for r in signature.results
    )
    result_specs = tuple((axis.explicit_mesh_axis, *spec) for spec in result_specs)
    found = bind(operation, signature._replace(results=results), values, result_specs)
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
        found = operation.stand_in(
            signature, *map(specs.replicated, map(operations.native, arrays))
        )
        return [
            specs.shard_leading(x, spec, ctx.avals_out)
            for x, spec in zip(found, result_specs, strict=True)
        ]

    if not (platform := platforms.kernel_platform(platform, ctx)):
        return _compat.lower_unchecked(stand_in, ctx, values)
    is_local = platform == "cpu" and not _compat.is_partitioned(ctx)
    if is_local and (rule := operation.bare_call(signature, ctx.avals_in)):
        return rule(ctx, *values)
    run = functools.partial(platforms.run_operation, platform, ctx, operation, signature)
    return _compat.lower_unchecked(run, ctx, values)


def _lower_past_transposes(ctx: Any, *values: Any, signature: Signature, **params: Any) -> Any:
    """In `x @ w.T`, the kernel reads `w` where it lies. XLA would copy it for a custom call."""
    sources, avals, operands = [], [], []
    for value, aval, labels in zip(values, ctx.avals_in, signature.operands, strict=True):
        value, order = _compat.before_transposing(value, aval)
        sources.append(value)
        avals.append(aval.update(shape=tuple(aval.shape[d] for d in order)))
        operands.append(tuple(labels[d] for d in order))
    signature = signature._replace(operands=tuple(operands))
    cached = functools.partial(_operation_p.bind, signature=signature, **params)
    return _compat.lower_unchecked(cached, ctx.replace(avals_in=avals), sources)


def _jvp(
    primals: Any, tangents: Any, *, operation: Operation, signature: Signature, **params: Any
) -> Any:
    def again(*values: Array, operation: Operation = operation) -> Array:
        return bind(operation, signature, values, **params)[0]

    given = [None if isinstance(t, ad.Zero) else t for t in tangents]
    return [again(*primals)], [operation.tangent(signature, again, primals, given)]


def _transpose(
    cotangents: Any, *values: Any, operation: Operation, signature: Signature, **_: Any
) -> Any:
    if isinstance(cotangents[0], ad.Zero):
        return [None] * len(values)
    return operation.transpose(signature, cotangents[0], *values)


_operation_p, _uncached_p = new_primitive("operation"), new_primitive("uncached_operation")
for _primitive in (_operation_p, _uncached_p):
    _primitive.multiple_results = True
    _primitive.def_abstract_eval(_result_avals)
    batching.fancy_primitive_batchers[_primitive] = _batch
    ad.primitive_jvps[_primitive], ad.primitive_transposes[_primitive] = _jvp, _transpose
platforms.on_each_platform(_operation_p, _lower)
# JAX lowers a cached rule apart from its program, where it cannot see what made its operands.
mlir.register_lowering(_uncached_p, _lower_past_transposes, cacheable=False)


def along(shape: Shape, axes: Sequence[int], dtype: Any) -> Result:
    """A result without these axes, for an operand whose labels are the numbers of its axes."""
    kept = tuple(d for d in range(len(shape)) if d not in axes)
    return Result(kept, tuple(shape[d] for d in kept), jnp.dtype(dtype).name)
