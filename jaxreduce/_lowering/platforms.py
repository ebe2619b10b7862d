"""Lowers an operation to our kernels where there are any, and to XLA's operations elsewhere."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxreduce import _compat
from jaxreduce._kernels import backend
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering import automatic, operations
from jaxreduce._lowering.operations import Operation


def has_kernels(platform: str | None, ctx: Any) -> bool:
    # An exported function may well be run by another build than this one.
    return bool(platform and (_compat.is_exporting(ctx) or not backend.why_no_kernels(platform)))


def kernel_platform(platform: str | None, ctx: Any) -> str | None:
    """The platform whose kernels run, or None where XLA's operations stand in."""
    if has_kernels(platform, ctx):
        return platform
    backend.allow_stand_ins(platform or _compat.lowering_platform(ctx))
    return None


def on_each_platform(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule(platform, ctx, ...)`. The platform is None for any but our back ends'."""
    for platform in ("cpu", "cuda", None):
        mlir.register_lowering(primitive, functools.partial(rule, platform), platform=platform)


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
