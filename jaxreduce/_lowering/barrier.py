"""Keeps XLA from computing an array again in the code that uses it."""

import dataclasses
import functools
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxreduce import _compat
from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Call, Operands
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering import platforms
from jaxreduce._lowering.operations import Operation, Shard


def _lower_dependency(ctx: Any, x: Any) -> Any:
    return ir.Operation.create(
        "mhlo.add_dependency", [x.type], [x, stablehlo.after_all([])]
    ).results


# A dependency on nothing. It is the same buffer, so it costs nothing.
_dependency_p = Primitive("jaxreduce_dependency")
_dependency_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_dependency_p, _lower_dependency)


@dataclasses.dataclass(frozen=True)
class Unfused(Operation):
    """An identity that XLA does not fuse through, even after it has dropped its barriers."""

    by_copying: bool = False  # an export takes only StableHLO, which has no dependencies

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        (x,) = values
        if not self.by_copying:
            return [_dependency_p.bind(x)]
        kernel = find("sum" if dtypes.is_complex(x.dtype) else "max", x.dtype)
        return ffi.reduce(shard.platform, Call(kernel, (), (("value", x.dtype),)), Operands(x))


def lower(ctx: Any, x: Any) -> Any:
    return stablehlo.OptimizationBarrierOp([x]).results


def lower_on_cpu(ctx: Any, x: Any) -> Any:
    """An old XLA drops barriers before it fuses. They have kept half precision rounded by then, but
    a wider multiplication could still merge with an addition that follows.
    """
    (aval,), exporting = ctx.avals_in, _compat.is_exporting(ctx)
    may_merge = dtypes.is_inexact(aval.dtype) and aval.dtype.itemsize >= 4
    # Inside shard_map, JAX cannot give a kernel's result a symbolic size.
    cannot_copy = aval.sharding.mesh.manual_axes and not ffi.is_static(aval.shape)
    if not (_compat.CPU_DROPS_BARRIERS and may_merge) or (exporting and cannot_copy):
        return lower(ctx, x)
    operation, signature = Unfused(exporting), Signature.elementwise(aval)
    run = functools.partial(platforms.run_operation, "cpu", ctx, operation, signature)
    return _compat.lower_unchecked(run, ctx, [x])
