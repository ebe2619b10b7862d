"""Lowers a reduction to our kernels where there are any, and to XLA's operations elsewhere."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxreduce import _backend, _compat, _exchange, _ffi, _partition
from jaxreduce._call import Call, Operands, common_spec

StandIn = Callable[[Call, Operands], Sequence[Array]]


def on_each_platform(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(platform, ctx, ...)`. The platform is None where there are no kernels."""

    def lower(platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
        # An exported function may well be run by another build than this one.
        if platform not in _backend.platforms and not (platform and _compat.is_exporting(ctx)):
            _backend.warn_of_fallback(platform or _compat.lowering_platform(ctx))
            platform = None
        return rule(platform, ctx, *values, **params)

    for platform in ("cpu", "cuda", None):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)


def _stand_in_results(stand_in: StandIn, call: Call, *values: Array) -> list[Array]:
    operands = call.operands(values)
    shape = operands.shape()
    operands = operands._replace(x=jnp.broadcast_to(operands.x, shape))
    return [
        jnp.broadcast_to(result, call.result_shape(operands)).astype(dtype)
        for result, dtype in zip(stand_in(call, operands), call.dtypes, strict=False)
    ]


def _kernel_results(platform: str, call: Call, *values: Array) -> list[Array]:
    operands = call.operands(values)
    if call.devices:
        return _exchange.reduce(platform, call._replace(orders=()), operands, {}, operands.shape())
    return _ffi.reduce(platform, call, operands)


def lower_reduction(
    stand_in: StandIn, platform: str | None, ctx: Any, *values: Any, call: Call
) -> Any:
    # A dot product along no axis is a plain product, which XLA can fuse.
    if platform is None or (call.op == "dot" and not call.axes):
        run = functools.partial(_stand_in_results, stand_in, call)
    elif any(common_spec(ctx.avals_in)):
        mesh = ctx.avals_out[0].sharding.mesh
        run = functools.partial(_partition.explicitly, platform, call, mesh)
    elif _compat.can_partition_automatically(ctx):
        run = functools.partial(_partition.automatically, platform, call)
    elif platform == "cpu" and len(values) == 1 and not (call.devices or call.orders):
        # Nothing surrounds the call, and not tracing it halves the cost for a large pytree.
        attributes = _ffi.attributes(call, call.operands(values))
        return jax.ffi.ffi_lowering(_ffi.REDUCE)(ctx, *values, **attributes)
    else:
        run = functools.partial(_kernel_results, platform, call)
    return _compat.lower_unchecked(run, ctx, values)


def register(primitive: Primitive, stand_in: StandIn) -> None:
    _compat.allow_custom_partitioning(primitive)
    on_each_platform(primitive, lambda *args, **params: lower_reduction(stand_in, *args, **params))
