"""Operations on an automatic mesh, where the compiler finds the shardings.

The lowered module holds a placeholder with a full description of the call, and nothing of this
process. XLA's partitioner hands it back with the shardings, and gets the program for one device.
"""

import dataclasses
import functools
import json
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding

from jaxreduce import _compat
from jaxreduce._kernels.labels import Result, Signature
from jaxreduce._lowering import operations, tilings
from jaxreduce._lowering.operations import Operation

PLACEHOLDER = "jaxreduce_partitioned"
# The compilation cache keys on the description. Raise this when the program for a device changes.
REVISION = 5


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _plan(
    task: dict[str, Any],
    operands: Sequence[Any],
    found: Sequence[Any],
    result: Any,
    hint: Any = None,
) -> tuple[Callable[..., Any], AbstractMesh, list[Any], Any]:
    """What a device runs, the mesh, and the tilings of the operands and of the result.

    `hint` is the tiling that XLA would like the result to have.
    """
    assert _hook
    results = result.tuple_shapes() if result.is_tuple() else [result]
    shapes = [shape.dimensions() for shape in (*operands, *results)]
    found = [*found, *([] if hint is None else hint.tuple_elements() or [hint])]
    operation = Operation.kinds[task["kind"]](*_as_tuples(task["settings"]))
    signature = Signature(*_as_tuples(task["signature"]))
    signature = signature._replace(results=tuple(Result(*r) for r in signature.results))
    mesh, given = tilings.as_specs(found, [*map(len, shapes[: len(found)])])
    given += [[]] * (len(shapes) - len(given))
    split = operations.choose_split(operation, signature, shapes, given, mesh)
    sizes = signature.sizes([jax.ShapeDtypeStruct(s, bool) for s in shapes[: len(operands)]])
    run = functools.partial(
        operations.on_shards, operation, task["platform"], signature, split, sizes
    )
    each = [
        _hook.tiling(NamedSharding(mesh, spec), len(shape))
        for spec, shape in zip(
            operations.split_specs(signature, shapes, split), shapes, strict=True
        )
    ]
    return run, mesh, each[: len(operands)], _hook.together(result, each[len(operands) :])


def _infer(operands: Sequence[Any], found: Sequence[Any], result: Any, description: bytes) -> Any:
    """The tiling of the results."""
    return _plan(json.loads(description), operands, found, result)[3]


def _partition(
    operands: Sequence[Any], found: Sequence[Any], result: Any, hint: Any, description: bytes
) -> Any:
    """The program for one device, and the tilings of its operands and results."""
    assert _hook
    task = json.loads(description)
    run, mesh, wanted, result_tiling = _plan(task, operands, found, result, hint)
    shards = [
        jax.ShapeDtypeStruct(tiling.tile(shape).dimensions(), shape.numpy_dtype())
        for tiling, shape in zip(wanted, operands, strict=True)
    ]
    with jax.enable_x64(task["x64"]):  # the partitioner may call from outside the caller's context
        module = _hook.shard_module(run, shards, mesh, task["platform"])
    return module, wanted, result_tiling


try:
    _hook: _compat.Partitioning | None = _compat.Partitioning()
except ImportError:
    _hook = None
if _hook:
    _hook.register(PLACEHOLDER, _partition, _infer)


def applies(ctx: Any, least_size: int = 2) -> bool:
    # The description is no stable format, so an exported function must not hold it.
    if not _compat.is_on_automatic_mesh(ctx) or _compat.is_exporting(ctx):
        return False
    if not _hook:
        warnings.warn(
            "jaxreduce cannot partition a reduction on an automatic mesh with jax "
            f"{jax.__version__}, so its input is gathered. The results are right. An explicit "
            "mesh (jax.make_mesh) or shard_map avoids the cost.",
            RuntimeWarning,
            stacklevel=2,
        )
    sizes = [aval.size for aval in ctx.avals_in]
    return bool(_hook) and min(sizes) > 0 and max(sizes) >= least_size


def _sharding_rule(signature: Signature, avals: Sequence[Any]) -> Any:
    """For Shardy: a factor for each label, and another wherever an array has size 1."""
    labelled = {n: size for n, size in signature.sizes(avals).items() if size != 1}
    factor_of, sizes = {n: at for at, n in enumerate(labelled)}, list(labelled.values())

    def mapping(labels: Sequence[int], x: Any) -> Any:
        factors = []
        for label, size in zip(labels, x.shape, strict=True):
            factors.append(len(sizes) if size == 1 else factor_of[label])
            sizes.extend([1] * (size == 1))
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([factor]) for factor in factors])

    def factors(labels: Iterable[int]) -> list[int]:
        return sorted(factor_of[label] for label in labels if label in factor_of)

    mappings = [*map(mapping, signature.all_labels(), (*avals, *signature.results))]
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=sizes,
        operand_mappings=mappings[: len(avals)],
        result_mappings=mappings[len(avals) :],
        reduction_factors=factors(set(signature.reduced()) - set(signature.whole)),
        need_replication_factors=factors(signature.whole),
        is_custom=True,
    )


def _lower(ctx: Any, *values: Any, signature: Signature, text: str) -> Any:
    types = [
        ir.RankedTensorType.get(a.shape, mlir.dtype_to_ir_type(a.dtype)) for a in ctx.avals_out
    ]
    placeholder = stablehlo.CustomCallOp(
        types,
        values,
        call_target_name=ir.StringAttr.get(PLACEHOLDER),
        api_version=mlir.i32_attr(2),
        backend_config=ir.StringAttr.get(text),
    )
    placeholder.attributes["sdy.sharding_rule"] = _sharding_rule(signature, ctx.avals_in)
    return placeholder.results


_placeholder_p = Primitive(PLACEHOLDER)
_placeholder_p.multiple_results = True
_placeholder_p.def_abstract_eval(
    lambda *avals, signature, text: [
        jax.core.ShapedArray(r.shape, jnp.dtype(r.dtype)) for r in signature.results
    ]
)
mlir.register_lowering(_placeholder_p, _lower)


def run(operation: Operation, platform: str, signature: Signature, *values: Array) -> list[Array]:
    task = {"kind": type(operation).__name__, "settings": dataclasses.astuple(operation)}
    context = {"revision": REVISION, "platform": platform, "x64": jax.enable_x64.value}
    text = json.dumps(task | context | {"signature": signature})
    return _placeholder_p.bind(*values, signature=signature, text=text)
