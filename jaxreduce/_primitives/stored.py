"""Gives an array one value.

A kernel reads its operand from memory, rounded to its dtype. For the element-wise code beside the
kernel, XLA would compute that operand again and not round it: in a fused multiply-add, or in
float32 for bfloat16. `x - max(x)` would then not be 0 at the maximum. A barrier makes both read
the stored array, and costs nothing, since the kernel needs it stored anyway.
"""

import functools
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxreduce._kernels import dtypes
from jaxreduce._lowering.barrier import lower, lower_on_cpu
from jaxreduce._primitives.base import new_primitive


def stored(x: Array) -> Array:
    """`x`, and its tangent, as they are in memory. Its cotangent may still be fused."""
    return stored_p.bind(x, barrier=True)


def opaque(x: Any) -> Any:
    """Any value. If it is an array of floats, XLA then knows nothing of it."""
    aval = jax.typeof(x)
    return (
        stored(x) if isinstance(aval, jax.core.ShapedArray) and dtypes.is_inexact(aval.dtype) else x
    )


def with_stored_cotangent(x: Array) -> Array:
    """The transpose of `stored`."""
    return stored_p.bind(x, barrier=False)


def entering(function: str, x: Array, barrier: bool) -> Array:
    """`x`, perhaps stored, by a primitive that is named after a public function.

    A transformation with no rule for our primitives meets this one first, and its error names it.
    """
    return _identity(f"jr.{function}").bind(x, barrier=barrier or None)


def _lower(rule: Any, ctx: Any, x: Any, *, barrier: bool | None) -> Any:
    return rule(ctx, x) if barrier else [x]


def _transpose(cotangent: Array, x: Any, *, barrier: bool | None) -> list[Array]:
    return [cotangent if barrier is None else stored_p.bind(cotangent, barrier=not barrier)]


@functools.cache
def _identity(name: str) -> Primitive:
    primitive = new_primitive(name, prefix="")
    primitive.def_abstract_eval(lambda aval, *, barrier: aval)
    mlir.register_lowering(primitive, functools.partial(_lower, lower))
    mlir.register_lowering(primitive, functools.partial(_lower, lower_on_cpu), platform="cpu")
    batching.defvectorized(primitive)
    ad.deflinear2(primitive, _transpose)
    return primitive


stored_p = _identity("jaxreduce_stored")
