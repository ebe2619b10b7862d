"""All that depends on the version of JAX, or on what is private in it."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from jax import Array, lax
from jax._src import config, dispatch, sharding_impls
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_NEEDS_DEVICES: set[Primitive] | None = getattr(
    dispatch, "prim_requires_devices_during_lowering", None
)


def varying(aval: Any) -> frozenset[Any]:
    """The manual mesh axes over which a value differs."""
    return aval.mat.varying


def invariant_over(aval: Any, names: Sequence[Any]) -> Any:
    if not varying(aval) & set(names):
        return aval
    return aval.update(manual_axis_type=aval.mat.update(varying=varying(aval) - set(names)))


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def lowering_platform(ctx: Any) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def lower_unchecked(function: Callable[..., Any], ctx: Any, values: Sequence[Any]) -> Any:
    """Lowers a function of several results, without shard_map's checks of which values vary."""
    plain = ctx.replace(
        avals_in=[invariant_over(aval, tuple(varying(aval))) for aval in ctx.avals_in],
        avals_out=[invariant_over(aval, tuple(varying(aval))) for aval in ctx.avals_out],
    )
    with getattr(config, "_check_vma", contextlib.nullcontext)(False):
        return mlir.lower_fun(function, multiple_results=True)(plain, *values)


def allow_custom_partitioning(primitive: Primitive) -> None:
    """Lets the primitive's lowering use custom_partitioning, which must know the devices."""
    if _NEEDS_DEVICES is not None:
        _NEEDS_DEVICES.add(primitive)


def can_partition_automatically(ctx: Any) -> bool:
    """Whether the program runs on a mesh of several devices that custom_partitioning can handle."""
    context = ctx.module_context.axis_context
    if getattr(context, "num_devices", 1) == 1 or is_exporting(ctx):
        return False
    mesh = getattr(context, "abstract_mesh", None)
    if mesh is None or not mesh.are_all_axes_auto:
        return False
    if _NEEDS_DEVICES is None or getattr(context, "device_assignment", None) is None:
        _warn_of_gather()
        return False
    return True


def on_mesh(argument: Any, mesh: Mesh) -> NamedSharding:
    """The compiler's sharding of an argument, or replication if the mesh cannot express it."""
    try:
        tiling = argument.sharding._to_xla_hlo_sharding(argument.ndim)
        (spec,) = sharding_impls.parse_flatten_op_sharding(tiling, mesh)
    except Exception:  # JAX raises several types, of which some are private
        _warn_of_gather()
        spec = PartitionSpec()
    return NamedSharding(mesh, spec)


@functools.cache
def _warn_of_gather() -> None:
    warnings.warn(
        "jaxreduce cannot partition a reduction on this automatic mesh, so its input is gathered. "
        "The results are right. An explicit mesh (jax.make_mesh) or shard_map avoids the cost.",
        RuntimeWarning,
        stacklevel=2,
    )


def weakly_typed(x: Array) -> Array:
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
