"""What all reduction primitives share: binding, abstract evaluation, batching and lowering."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxreduce import _lowering
from jaxreduce._call import Call, Operands, result_avals, shard_alike, vary_alike
from jaxreduce._view import new_primitive, view

# Gives the results and their tangents. Tangents that are zero, in and out, are None.
JvpRule = Callable[[Call, Operands, Operands], tuple[Sequence[Array], Sequence[Array | None]]]
# Gives the cotangents of the operands that are ad.UndefinedPrimal.
TransposeRule = Callable[[Call, Operands, Array], Operands]


def define_jvp(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers a rule, for several results, that takes and gives None for a zero tangent."""

    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
        given = [None if isinstance(t, ad.Zero) else t for t in tangents]
        results, derivatives = rule(primals, given, **params)
        return results, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if t is None else t.astype(result.dtype)
            for result, t in zip(results, derivatives, strict=True)
        ]

    ad.primitive_jvps[primitive] = jvp


class Reduction:
    """A primitive that runs kernels of one kind.

    `stand_in` gives all the kernel's outputs from XLA's own operations, for platforms without it.
    """

    def __init__(
        self,
        name: str,
        stand_in: _lowering.StandIn,
        jvp: JvpRule | None = None,
        transpose: TransposeRule | None = None,
    ) -> None:
        self._jvp_rule = jvp
        self._transpose_rule = transpose
        self.primitive = primitive = new_primitive(name)
        primitive.multiple_results = True
        primitive.def_abstract_eval(result_avals)
        batching.fancy_primitive_batchers[primitive] = self._batch
        define_jvp(primitive, self._jvp)
        if transpose:
            ad.primitive_transposes[primitive] = self._transpose
        _lowering.register(primitive, stand_in)

    def bind(self, call: Call, operands: Operands) -> list[Array]:
        values = vary_alike(shard_alike(operands.present()), call.devices)
        return self.primitive.bind(*values, call=call.taking(operands))

    def __call__(self, call: Call, operands: Operands, keepdims: bool | None = True) -> Array:
        """The first result."""
        return squeeze(self.bind(call, operands)[0], call.axes, keepdims)

    def _jvp(self, primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
        operands, wanted = call.operands(primals), len(call.dtypes)
        if self._jvp_rule is None:
            return self.bind(call, operands), [None] * wanted
        results, derivatives = self._jvp_rule(call, operands, call.operands(tangents))
        return results[:wanted], derivatives[:wanted]

    def _transpose(self, cotangents: Sequence[Any], *values: Any, call: Call) -> list[Any]:
        assert self._transpose_rule
        if isinstance(cotangents[0], ad.Zero):
            return [None] * len(values)
        found = self._transpose_rule(call, call.operands(values), cotangents[0])
        return [found[role] for role in call.roles]

    def _batch(
        self, axis: Any, values: Sequence[Array], dims: Sequence[int | None], *, call: Call
    ) -> tuple[list[Array], list[int | None]]:
        operands, mapped = call.operands(values), call.operands(dims)
        named = axis.name in call.devices
        if not named and all(dim is None for dim in dims):
            return self.bind(call, operands), [None] * len(call.dtypes)

        if all(dim is None for dim in mapped[:3]):
            # A kernel takes the shape from its terms, so one of them needs the new axis.
            mask = (
                jnp.ones((1,) * operands.x.ndim, bool) if operands.mask is None else operands.mask
            )
            operands = operands._replace(mask=lax.broadcast(mask, (axis.size,)))
            mapped = mapped._replace(mask=0)
        at = next(dim for dim in mapped if dim is not None)
        moved = Operands(*(_move(x, dim, at) for x, dim in zip(operands, mapped, strict=True)))
        axes = tuple(d + (d >= at) for d in call.axes)
        call = call._replace(axes=axes, orders=_orders(call, mapped, at, moved.x.ndim))
        if not named:
            return self.bind(call, moved), [at] * len(call.dtypes)
        devices = tuple(name for name in call.devices if name != axis.name)
        results = self.bind(call._replace(axes=tuple(sorted((*axes, at))), devices=devices), moved)
        return [lax.squeeze(result, (at,)) for result in results], [None] * len(results)


def _move(x: Array | None, dim: int | None, at: int) -> Array | None:
    if x is None:
        return None
    sources: list[int | None] = [d for d in range(x.ndim) if d != dim]
    sources.insert(at, dim)
    return view(x, sources)


def _orders(call: Call, mapped: Operands, at: int, rank: int) -> tuple[tuple[int, ...], ...]:
    orders = []
    for role, dim in enumerate(mapped[:3]):
        order = [d + (d >= at) for d in (call.orders[role] if call.orders else range(rank - 1))]
        order.insert(at if dim is None else dim, at)
        orders.append(tuple(order))
    return () if all(order == tuple(range(rank)) for order in orders) else tuple(orders)


def squeeze(result: Array, axes: Sequence[int], keepdims: bool | None) -> Array:
    return result if keepdims or not axes else lax.squeeze(result, axes)
