"""Lowers a reduction to our kernels where there are any, and to XLA's operations elsewhere."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxreduce import _compat
from jaxreduce._kernels import backend, dtypes, ffi
from jaxreduce._kernels.call import Call
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering import automatic, exchange, operations, partition, specs
from jaxreduce._lowering.operations import Operation


def kernel_platform(platform: str | None, ctx: Any) -> str | None:
    """The platform whose kernels run, or None where XLA's operations stand in."""
    # An exported function may well be run by another build than this one.
    if platform and (_compat.is_exporting(ctx) or not backend.why_no_kernels(platform)):
        return platform
    backend.allow_stand_ins(platform or _compat.lowering_platform(ctx))
    return None


def on_each_platform(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(platform, ctx, ...)`. The platform is None where there are no kernels."""

    def lower(platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
        return rule(kernel_platform(platform, ctx), ctx, *values, **params)

    for platform in ("cpu", "cuda", None):
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform=platform)


def native(x: Array) -> Array:
    return x.astype(dtypes.native(x.dtype))


def _locally(platform: str, call: Call, *values: Array) -> list[Array]:
    operands = call.operands(values)
    call = call._replace(orders=()) if call.devices else call
    return exchange.reduce(platform, call, operands, {}, operands.shape())


def _is_bare(call: Call, avals: Sequence[Any]) -> bool:
    """Whether nothing surrounds the custom call on the CPU."""
    x, *others = avals
    wanted = tuple(zip(call.kernel.outputs, call.buffer_dtypes(), strict=False))
    extras = others or call.devices or call.orders or ffi.needs_ballast(x.shape)
    return not extras and x.dtype in dtypes.NATIVE and call.outputs == wanted


def _placement(ctx: Any) -> Callable[..., list[Array]]:
    if any(specs.common_spec(ctx.avals_in)):
        return functools.partial(partition.explicitly, ctx.avals_out[0].sharding.mesh)
    return automatic.reduce if automatic.applies(ctx) else _locally


def run_kernel(platform: str, ctx: Any, call: Call, *values: Array) -> list[Array]:
    """Traces the call, wherever the operands of the primitive that `ctx` lowers lie."""
    return call.results_from(_placement(ctx)(platform, call, *map(native, values)))


def lower_reduction(platform: str, ctx: Any, values: Sequence[Any], call: Call) -> Any:
    if platform == "cpu" and _is_bare(call, ctx.avals_in) and _placement(ctx) is _locally:
        # Not tracing it halves the cost for a large pytree.
        attributes = ffi.attributes(call, call.operands(values))
        return jax.ffi.ffi_lowering(ffi.REDUCE)(ctx, *values, **attributes)
    return _compat.lower_unchecked(functools.partial(run_kernel, platform, ctx, call), ctx, values)


def run_operation(
    platform: str, ctx: Any, operation: Operation, signature: Signature, *values: Array
) -> list[Array]:
    """Traces the operation, wherever the operands of the primitive that `ctx` lowers lie."""
    if any(any(aval.sharding.spec) for aval in (*ctx.avals_in, *ctx.avals_out)):
        return operations.explicitly(operation, platform, signature, ctx.avals_out, *values)
    if automatic.applies(ctx):
        return automatic.run(operation, platform, signature, *values)
    return operations.on_shards(
        operation, platform, signature, {}, signature.sizes(values), *values
    )
