"""Keeps XLA from computing an array again in the code that uses it."""

from typing import Any

import jax
from jax import Array
from jax.extend.mlir.dialects import stablehlo

from jaxreduce import _compat
from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Call
from jaxreduce._kernels.catalogue import find
from jaxreduce._lowering import automatic, platforms, specs
from jaxreduce._lowering.pin import pin_p


def lower(ctx: Any, x: Any) -> Any:
    return stablehlo.OptimizationBarrierOp([x]).results


def lower_on_cpu(ctx: Any, x: Any) -> Any:
    """An old XLA drops barriers before it fuses. They have kept narrow types rounded by then, but
    a multiplication of wide ones could still merge with an addition that follows.
    """
    (aval,) = ctx.avals_in
    wide = dtypes.is_inexact(aval.dtype) and aval.dtype.itemsize >= 4
    if not (_compat.CPU_DROPS_BARRIERS and wide):
        return lower(ctx, x)
    if _compat.is_exporting(ctx):  # which only takes StableHLO, so a kernel makes a copy
        if aval.sharding.mesh.manual_axes and not ffi.is_static(aval.shape):
            return lower(ctx, x)  # there, JAX cannot give a kernel's result a symbolic size
        kernel = find("sum" if dtypes.is_complex(aval.dtype) else "max", aval.dtype)
        return platforms.lower_reduction(
            "cpu", ctx, [x], Call(kernel, (), (("value", aval.dtype),))
        )

    def pin(value: Array) -> list[Array]:
        # XLA would gather the operand of a dependency, so each device pins its own shard.
        if any(spec := specs.spec_of(value)):
            mesh, whole = aval.sharding.mesh, jax.P(*spec)
            options: Any = {"in_specs": whole, "out_specs": whole, "check_vma": False}
            axes = set(mesh.explicit_axes)
            return [jax.shard_map(pin_p.bind, mesh=mesh, axis_names=axes, **options)(value)]
        return [automatic.pin(value) if automatic.applies(ctx) else pin_p.bind(value)]

    return _compat.lower_unchecked(pin, ctx, [x])
