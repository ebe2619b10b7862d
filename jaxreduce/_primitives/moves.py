"""Rearranges the elements of an array that may be sharded, and changes none of their bits."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import batching, mlir

from jaxreduce import _compat
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering import automatic
from jaxreduce._lowering.barrier import Unfused
from jaxreduce._lowering.bits import as_integers
from jaxreduce._primitives.base import new_primitive
from jaxreduce._primitives.derivative import differentiable


def by_bits(move: Callable[..., Any], *values: Array) -> Any:
    """`move(*values)`, where that only rearranges the elements of operands of one dtype."""

    def settled(x: Array) -> Array:
        return settle_p.bind(x) if 1 in x.shape else x

    return as_integers(lambda *bits: jax.tree.map(settled, move(*bits)), *values)


@differentiable
def moved(indices: Any, x: Array, *, by: Callable[[Array, Any], Array]) -> Array:
    """`by(x, indices)`."""
    if indices is not None:  # or XLA converts all of `x` before a loop that takes a block at a time
        indices, x = lax.optimization_barrier((indices, x))
    return by_bits(lambda bits: by(bits, indices), x)


@moved.derivative
def _(indices: Any, x: Array, dx: Array, *, by: Callable[[Array, Any], Array]) -> Any:
    return moved(indices, x, by=by), by(dx, indices)


def _settle(ctx: Any, x: Any) -> Any:
    """XLA may leave an axis of size 1 on one device, and later spread it by an all-reduce."""
    if not automatic.applies(ctx, least_size=1):
        return [x]
    run = functools.partial(automatic.run, Unfused(), "cpu", Signature.elementwise(*ctx.avals_in))
    return _compat.lower_unchecked(run, ctx, [x])


settle_p = new_primitive("settle")
settle_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(settle_p, _settle)
batching.defvectorized(settle_p)
