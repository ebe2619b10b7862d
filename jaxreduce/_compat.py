"""All that depends on the version of JAX, or on what is private in it.

A private name is imported where it is used, so that losing it costs one feature and not the import.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.extend import core
from jax.extend.mlir.passmanager import PassManager
from jax.interpreters import ad, mlir
from jax.sharding import AbstractMesh, PartitionSpec

CPU_DROPS_BARRIERS = jax.__version_info__ < (0, 11, 2)
# For `jit`, to leave no trace of itself. Before jax 0.12, that is what True meant.
INLINE_EARLY: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True


def cpu_flushes() -> bool:
    """Whether XLA's arithmetic on the CPU takes subnormals for 0. Only a new JAX lets it not."""
    return getattr(jax.config, "jax_cpu_flush_subnormals", True)


def tangent_type(x: Array) -> Any:
    return jax.typeof(x).to_tangent_aval()


def zero_tangent(x: Array) -> Any:
    return ad.Zero(tangent_type(x))


def weakly_typed(x: Array) -> Array:
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def varying(aval: Any) -> frozenset[Any]:
    """The manual mesh axes over which a value differs."""
    return aval.mat.varying


def manual_type(aval: Any) -> Any:
    """A value's `varying`, `reduced` and `unreduced` axes inside shard_map."""
    return aval.mat


def with_manual_type(aval: Any, **axes: frozenset[Any]) -> Any:
    fields = {field: getattr(aval.mat, field) for field in ("varying", "reduced", "unreduced")}
    return aval.update(manual_axis_type=type(aval.mat)(**fields | axes))


def invariant_over(aval: Any, names: Sequence[Any]) -> Any:
    if not varying(aval) & set(names):
        return aval
    return with_manual_type(aval, varying=varying(aval) - set(names))


def pending_operation(spec_or_manual_type: Any) -> str:
    """What the parts of an unreduced value wait for. Before jax 0.11 it could only be a sum."""
    kind = getattr(spec_or_manual_type, "unreduced_kind", None)
    return "sum" if kind is None else kind.name


def partitions(spec: PartitionSpec) -> tuple[Any, ...]:
    """The entries of a spec, even if it has reduced or unreduced axes."""
    return spec.partitions if hasattr(spec, "partitions") else tuple(spec)


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def lowering_platform(ctx: Any) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def is_on_automatic_mesh(ctx: Any) -> bool:
    """Whether the program runs on several devices, and the compiler chooses these shardings."""
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)  # shard_map's has none
    meshes = (jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in ctx.avals_in))
    return devices > 1 and not any(mesh.explicit_axes for mesh in meshes)


def is_partitioned(ctx: Any) -> bool:
    """Whether XLA's partitioner may spread this operation over several devices."""
    context = ctx.module_context.axis_context
    if hasattr(context, "num_devices"):
        return context.num_devices > 1
    return hasattr(context, "mesh") and bool(set(context.mesh.axis_names) - context.manual_axes)


def lower_unchecked(function: Callable[..., Any], ctx: Any, values: Sequence[Any]) -> Any:
    """Lowers a function of several results, without shard_map's checks of which values vary."""
    # x64 may have been on only while this part of the program was traced.
    avals = (*ctx.avals_in, *ctx.avals_out)
    wide = any(aval.dtype != jax.dtypes.canonicalize_dtype(aval.dtype) for aval in avals)
    lower = jax.enable_x64(jax.enable_x64.value or wide)(mlir.lower_fun(function))
    if not any(varying(aval) for aval in ctx.avals_in):
        return lower(ctx, *values)
    try:
        from jax._src.config import _check_vma
    except ImportError as error:
        raise NotImplementedError(
            f"jaxreduce cannot run under shard_map's type checks with jax {jax.__version__}. Pass "
            "check_vma=False to shard_map, or upgrade jaxreduce."
        ) from error

    plain = ctx.replace(
        avals_in=[invariant_over(aval, tuple(varying(aval))) for aval in ctx.avals_in],
        avals_out=[invariant_over(aval, tuple(varying(aval))) for aval in ctx.avals_out],
    )
    with _check_vma(False):
        return lower(plain, *values)


def with_constants_as_arguments(traced: Any) -> tuple[Any, list[Any]]:
    """A program that closes over nothing, and the constants that come first among its arguments."""
    jaxpr, constants = traced.jaxpr, list(traced.consts)
    names = [*jaxpr.constvars, *jaxpr.invars]
    info = jaxpr.debug_info.with_unknown_names()
    return core.Jaxpr([], names, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info), constants


def _closed(jaxpr: Any) -> Any:
    return jaxpr if hasattr(jaxpr, "consts") else core.ClosedJaxpr(jaxpr, ())


def batched(jaxpr: Any, axis: Any, dims: Sequence[int | None]) -> tuple[Any, Sequence[int | None]]:
    """A program under `vmap`, and the mapped axis of each result that has one."""
    from jax._src.interpreters.batching import batch_jaxpr2

    return batch_jaxpr2(_closed(jaxpr), axis, tuple(dims))


def define_checkify(primitive: core.Primitive, call: Callable[..., Any]) -> None:
    """For a primitive with a `jaxpr`. `call(function, arguments, **params)` binds it again."""
    try:
        from jax._src import checkify
    except ImportError:
        return

    def rule(*arguments: Any, jaxpr: Any, **params: Any) -> Any:
        first = len(arguments) - len(jaxpr.invars)
        *context, error, enabled = arguments[:first]  # there is no context before jax 0.11

        def checked(*values: Any) -> Any:
            check: Any = checkify.checkify_jaxpr
            error, found = check(*context, _closed(jaxpr), enabled, *values)
            return error, list(found)

        return call(checked, (error, *arguments[first:]), **params)

    checkify.error_checks[primitive] = rule


def expand_high_level(*values: Any, **params: Any) -> Any:
    """The operations that JAX would put in the place of one of its high-level primitives."""
    primitive = params["_prim"]
    return jax.tree.leaves(primitive.expand(*jax.tree.unflatten(primitive.in_tree, values)))


def definition_of(primitive: core.Primitive) -> Callable[..., Any] | None:
    """The JAX code that a primitive is lowered to by default, if it is lowered to such code."""
    from jax._src.interpreters.mlir import _lowerings

    rule = getattr(_lowerings.get(primitive), "rule", None)
    if getattr(rule, "__code__", None) is not mlir.lower_fun(abs).__code__:
        return None
    return inspect.getclosurevars(rule).nonlocals["fun"]  # type: ignore[arg-type]


def _private(module: str, names: str) -> Callable[..., Any]:
    """The first of these functions that this version of JAX has. JAX has imported the module."""
    found = (getattr(sys.modules[f"jax._src.{module}"], name, None) for name in names.split())
    return next(filter(None, found))


def sample_gamma(key: Array, shape: Array, *, log_space: bool, **_: Any) -> Array:
    sample = _private("random.core", "_gamma_impl_local _gamma_impl")
    return sample(key, shape, log_space=log_space, use_vmap=True)


def sample_poisson(key: Array, rate: Array, *, dtype: Any, **_: Any) -> Array:
    return _private("random.core", "_poisson_impl_local")(key, rate, dtype=dtype)


def ragged_dot(*values: Array, **params: Any) -> Array:
    """As a product with masks."""
    return _private("lax.lax", "_ragged_dot_general_impl")(*values, **params)


def called_back(params: dict[str, Any]) -> Any:
    """The Python function of a callback with these parameters."""
    return getattr(params["callback"], "callback_func", None)


def has_refs(jaxpr: Any) -> bool:
    names = (*jaxpr.invars, *(name for equation in jaxpr.eqns for name in equation.outvars))
    inner = (each for equation in jaxpr.eqns for each in jaxprs_in(equation))
    return any(isinstance(name.aval, jax.ref.AbstractRef) for name in names) or any(
        map(has_refs, inner)
    )


def is_plain_jit(params: dict[str, Any]) -> bool:
    """Whether a nested `jit` asks for nothing but to be run."""
    shardings = (*params["in_shardings"], *params["out_shardings"])
    placed = any(isinstance(s, jax.sharding.Sharding) for s in shardings)
    return not (
        placed or any((*params["donated_invars"], *params["in_layouts"], *params["out_layouts"]))
    )


def shard_map_like(params: dict[str, Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, mapped as the `shard_map` with these parameters is."""
    return jax.shard_map(
        function,
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=set(params.get("newly_manual_axes") or params.get("manual_axes") or ()),
        check_vma=params["check_vma"],
    )


def jaxprs_in(equation: Any) -> list[Any]:
    found = [v for p in equation.params.values() for v in (p if isinstance(p, tuple) else [p])]
    return [getattr(v, "jaxpr", v) for v in found if hasattr(v, "eqns")]


def before_transposing(value: Any, aval: Any) -> tuple[Any, list[int]]:
    """The lowered array that an unsharded `value` transposes, and where each of its axes went."""
    if getattr(value.owner, "name", None) != "stablehlo.transpose" or any(aval.sharding.spec):
        return value, list(range(aval.ndim))
    permutation = list(value.owner.attributes["permutation"])
    return value.owner.operands[0], [permutation.index(d) for d in range(aval.ndim)]


class Partitioning:
    """XLA's hook for splitting a custom call. Creating this raises ImportError if JAX lacks it."""

    def __init__(self) -> None:
        from jax._src.core import extend_axis_env_nd
        from jax._src.interpreters.mlir import build_mlir_module_helper, module_to_bytecode
        from jax._src.sharding_impls import SPMDAxisContext
        from jax._src.xla_bridge import register_plugin_callbacks
        from jaxlib.xla_client import HloSharding, register_custom_call_partitioner

        self._axes_bound, self._manual_context = extend_axis_env_nd, SPMDAxisContext
        self._build_module, self._bytecode = build_mlir_module_helper, module_to_bytecode
        self._register, self._for_plugins = (
            register_custom_call_partitioner,
            register_plugin_callbacks,
        )
        self._tuple_sharding = HloSharding.tuple_sharding

    def register(
        self, target: str, partition: Callable[..., Any], infer: Callable[..., Any]
    ) -> None:
        register = functools.partial(
            self._register,
            name=target,
            prop_user_sharding=lambda sharding, shape, description: sharding,
            partition=partition,
            infer_sharding_from_operands=infer,
            can_side_effecting_have_replicated_sharding=True,
        )
        register()
        self._for_plugins(register)

    def tiling(self, sharding: jax.NamedSharding, rank: int) -> Any:
        """The sharding in XLA's form."""
        return sharding._to_xla_hlo_sharding(rank)

    def together(self, shape: Any, tilings: Sequence[Any]) -> Any:
        """The tiling of a tuple of arrays, or of one."""
        return self._tuple_sharding(shape, tilings) if shape.is_tuple() else tilings[0]

    def shard_module(
        self, function: Callable[..., Any], shards: Sequence[Any], mesh: AbstractMesh, platform: str
    ) -> bytes:
        """The program that each device of `mesh` runs on its shards."""
        axes = list(mesh.shape.items())
        jaxpr = jax.make_jaxpr(function, axis_env=axes)(*shards)
        context = self._manual_context(mesh, frozenset(mesh.axis_names))  # type: ignore[arg-type]
        with self._axes_bound(axes):
            module = self._build_module(
                jaxpr, name="jaxreduce", platforms=[platform], backend=None, axis_context=context
            )
        # Its locations would point into a table of stack frames that the whole program lacks.
        PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
        return self._bytecode(module)
