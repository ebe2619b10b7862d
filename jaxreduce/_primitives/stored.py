"""Gives an array one value.

A kernel reads its operand from memory, rounded to its dtype. For the element-wise code beside the
kernel, XLA would compute that operand again and not round it: in a fused multiply-add, or in
float32 for bfloat16. `x - max(x)` would then not be 0 at the maximum. A barrier makes both read
the stored array, and costs nothing, since the kernel needs it stored anyway.
"""

import functools
from typing import Any

from jax import Array
from jax.interpreters import ad, batching, mlir

from jaxreduce._lowering.barrier import lower, lower_on_cpu
from jaxreduce._primitives.base import new_primitive


def stored(x: Array) -> Array:
    """`x`, and its tangent, as they are in memory. Its cotangent may still be fused."""
    return stored_p.bind(x, barrier=True)


def with_stored_cotangent(x: Array) -> Array:
    """The transpose of `stored`."""
    return stored_p.bind(x, barrier=False)


def _lower(rule: Any, ctx: Any, x: Any, *, barrier: bool) -> Any:
    return rule(ctx, x) if barrier else [x]


stored_p = new_primitive("stored")
stored_p.def_abstract_eval(lambda aval, *, barrier: aval)
mlir.register_lowering(stored_p, functools.partial(_lower, lower))
mlir.register_lowering(stored_p, functools.partial(_lower, lower_on_cpu), platform="cpu")
batching.defvectorized(stored_p)
ad.deflinear2(
    stored_p, lambda cotangent, x, *, barrier: [stored_p.bind(cotangent, barrier=not barrier)]
)
