"""Operands whose types defer a sum over devices.

An *unreduced* array is the sum of the parts that the devices hold. A *reduced* one is the same on
all of them, and its cotangent is unreduced. Functions see neither: these are cast to plain types on
the way in, and the results are cast back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from jaxreduce import _compat
from jaxreduce._primitives.base import new_primitive


def _respecified(x: Array, **deferred: frozenset[Any]) -> Array:
    sharding = jax.typeof(x).sharding
    spec = jax.P(*_compat.partitions(sharding.spec), **deferred)
    return x if spec == sharding.spec else jax.sharding.reshard(x, sharding.update(spec=spec))


def _as_one_part(x: Array, axes: frozenset[Any]) -> Array:
    """Inside shard_map, an unreduced array whose first part is `x`, and whose others are 0."""
    first = lax.axis_index(tuple(axes)) == 0
    return lax.pcast(jnp.where(first, x, jnp.zeros_like(x)), tuple(axes), to="unreduced")


def resolved(x: Array) -> Array:
    """`x` with a plain type. XLA adds up its parts, as it would for any other use of its value."""
    manual = _compat.manual_type(jax.typeof(x))
    if manual.unreduced:
        x = getattr(lax, f"p{_compat.pending_operation(manual)}")(x, tuple(manual.unreduced))
    if manual.reduced:
        x = _invariant_p.bind(x)
    return _respecified(x)


def restorer(operands: Sequence[Any], additive: bool) -> Callable[[Array], Array]:
    """What gives a result the type that `jax.numpy`'s would have."""
    avals = [jax.typeof(x) for x in operands if isinstance(x, Array)]
    specs, manual = [a.sharding.spec for a in avals], [_compat.manual_type(a) for a in avals]

    def axes(types: Sequence[Any], field: str) -> frozenset[Any]:
        return frozenset().union(*(getattr(t, field) for t in types))

    def unreduced(types: Sequence[Any]) -> frozenset[Any]:
        return axes(
            [t for t in types if additive and _compat.pending_operation(t) == "sum"], "unreduced"
        )

    def restore(x: Array) -> Array:
        aval = jax.typeof(x)
        if alike := axes(manual, "reduced") - _compat.varying(aval):
            x = lax.pcast(x, tuple(alike), to="reduced")
        if parts := unreduced(manual):
            x = _as_one_part(x, parts)
        used = set(jax.tree.leaves(tuple(aval.sharding.spec)))
        pending = unreduced(specs) - used
        reduced = axes(specs, "reduced") - used - pending
        return _respecified(x, reduced=reduced, unreduced=pending) if reduced or pending else x

    return restore


def _transpose(cotangent: Array, x: Any) -> list[Array]:
    manual = _compat.manual_type(x.aval)  # of the operand or of its cotangent, by JAX's version
    return [_as_one_part(cotangent, manual.reduced | manual.unreduced)]


# From reduced to invariant, which moves nothing. JAX has this cast only the other way.
_invariant_p = new_primitive("invariant")
_invariant_p.def_abstract_eval(lambda aval: _compat.with_manual_type(aval, reduced=frozenset()))
mlir.register_lowering(_invariant_p, lambda ctx, x: [x])
batching.defvectorized(_invariant_p)
ad.deflinear2(_invariant_p, _transpose)
