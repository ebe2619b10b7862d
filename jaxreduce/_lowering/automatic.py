"""Reductions on an automatic mesh, where the compiler finds the shardings.

The lowered module holds a placeholder with a full description of the call, and nothing of this
process. XLA's partitioner hands it back with the shardings, and gets the program for one device.
"""

import functools
import json
import warnings
from collections.abc import Sequence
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
from jaxreduce._kernels.call import Axes, Call, Shape
from jaxreduce._kernels.catalogue import KERNELS
from jaxreduce._lowering import partition, specs, tilings
from jaxreduce._lowering.pin import pin_p

PLACEHOLDER = "jaxreduce_partitioned"
# The compilation cache keys on the description. Raise this when the program for a device changes.
REVISION = 2


def _describe(platform: str, axes: Axes, call: Call | None) -> str:
    """Without a call, it stands for `pin`."""
    fields = None
    if call:
        outputs = [(name, dtype.name) for name, dtype in call.outputs]
        fields = call._asdict() | {"kernel": call.kernel.name, "outputs": outputs, "orders": ()}
    x64 = jax.enable_x64.value
    return json.dumps(dict(revision=REVISION, platform=platform, x64=x64, axes=axes, call=fields))


def _parse_call(fields: dict[str, Any]) -> Call:
    fields["kernel"] = KERNELS[fields["kernel"]]
    fields["outputs"] = [(name, jnp.dtype(dtype)) for name, dtype in fields["outputs"]]
    fields |= {key: tuple(value) for key, value in fields.items() if isinstance(value, list)}
    return Call(**fields)


def _layout(shapes: Sequence[Any], found: Sequence[Any]) -> tuple[AbstractMesh, tuple[Any, ...]]:
    sizes = [shape.dimensions() for shape in shapes]
    mesh, each = tilings.as_specs(found, len(sizes[0]))
    return mesh, specs.merge_specs(sizes, each)


def _infer(shapes: Sequence[Any], found: Sequence[Any], result: Any, description: bytes) -> Any:
    """The tiling of the results."""
    assert _hook
    mesh, spec = _layout(shapes, found)
    return _hook.tiling(
        NamedSharding(mesh, specs.result_spec(json.loads(description)["axes"], spec)), result
    )


def _partition(
    shapes: Sequence[Any], found: Sequence[Any], result: Any, _: Any, description: bytes
) -> Any:
    """The program for one device, and the tilings of its operands and results."""
    assert _hook
    task = json.loads(description)
    mesh, spec = _layout(shapes, found)
    wanted = [
        _hook.tiling(NamedSharding(mesh, specs.own_spec(spec, shape.dimensions())), shape)
        for shape in shapes
    ]
    sizes = jnp.broadcast_shapes(*(shape.dimensions() for shape in shapes))
    shards = [
        jax.ShapeDtypeStruct(tiling.tile(shape).dimensions(), shape.numpy_dtype())
        for tiling, shape in zip(wanted, shapes, strict=True)
    ]
    run: Any = pin_p.bind
    if task["call"]:
        run = functools.partial(
            partition.on_shards, task["platform"], _parse_call(task["call"]), spec, sizes
        )
    with jax.enable_x64(task["x64"]):  # the partitioner may call from outside the caller's context
        module = _hook.shard_module(run, shards, mesh, task["platform"])
    return module, wanted, _infer(shapes, found, result, description)


try:
    _hook: _compat.Partitioning | None = _compat.Partitioning()
except ImportError:
    _hook = None
if _hook:
    _hook.register(PLACEHOLDER, _partition, _infer)


def applies(ctx: Any) -> bool:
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
    return bool(_hook) and min(sizes) > 0 and max(sizes) > 1


def _sharding_rule(axes: Axes, operands: Sequence[Shape], results: Sequence[Shape]) -> Any:
    """For Shardy: a factor for each dimension, and another wherever an array has its own size."""
    whole = jnp.broadcast_shapes(*operands)
    sizes = [size for size in whole if size != 1]
    shared = {d: factor for factor, d in enumerate(d for d, n in enumerate(whole) if n != 1)}

    def mapping(shape: Shape, reduced: Axes = ()) -> Any:
        factors = []
        for d, size in enumerate(shape):
            own = size == 1 or d in reduced
            factors.append(len(sizes) if own else shared[d])
            sizes.extend([size] * own)
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([factor]) for factor in factors])

    operand_mappings, result_mappings = (
        [*map(mapping, operands)],
        [mapping(x, axes) for x in results],
    )
    return sdy.OpShardingRuleAttr.get(
        factor_sizes=sizes,
        operand_mappings=operand_mappings,
        result_mappings=result_mappings,
        reduction_factors=[shared[d] for d in axes if d in shared],
        is_custom=True,
    )


def _lower(ctx: Any, *values: Any, axes: Axes, text: str, **_: Any) -> Any:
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
    shapes = ([aval.shape for aval in avals] for avals in (ctx.avals_in, ctx.avals_out))
    placeholder.attributes["sdy.sharding_rule"] = _sharding_rule(axes, *shapes)
    return placeholder.results


_placeholder_p = Primitive(PLACEHOLDER)
_placeholder_p.multiple_results = True
_placeholder_p.def_abstract_eval(lambda *avals, results, **_: results)
mlir.register_lowering(_placeholder_p, _lower)


def reduce(platform: str, call: Call, *values: Array) -> list[Array]:
    shape = call.result_shape(call.operands(values))
    results = tuple(jax.core.ShapedArray(shape, dtype) for dtype in call.buffer_dtypes())
    text = _describe(platform, call.axes, call)
    return _placeholder_p.bind(*values, axes=call.axes, results=results, text=text)


def pin(x: Array) -> Array:
    text = _describe("cpu", (), None)
    return _placeholder_p.bind(x, axes=(), results=(jax.typeof(x),), text=text)[0]
