"""A primitive that runs kernels along axes: binding, abstract evaluation, batching and lowering."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching

from jaxreduce import _compat
from jaxreduce._kernels.call import Axes, Call, Operands, Outputs
from jaxreduce._lowering import platforms, specs
from jaxreduce._primitives import stand_ins
from jaxreduce._primitives.base import new_primitive
from jaxreduce._primitives.stand_ins import StandIn
from jaxreduce._primitives.view import view

# From the operands and their tangents, which are None where zero, to the tangent of the value.
Linearization = Callable[[Call, Operands[Array], Operands[Any]], Array]
# From the cotangent of the value to those of the operands that are ad.UndefinedPrimal.
Transposition = Callable[[Call, Operands[Any], Array], Operands[Any]]


class Reduction:
    """A primitive for the kernels of one kind, which share a stand-in.

    It has no derivative unless it is linear. For all others, see `differentiable`.
    """

    by_name: ClassVar[dict[str, "Reduction"]] = {}  # that of the primitive

    def __init__(self, name: str, stand_in: StandIn) -> None:
        self.stand_in = stand_in
        self.primitive = primitive = new_primitive(name)
        Reduction.by_name[primitive.name] = self
        primitive.multiple_results = True
        primitive.def_abstract_eval(_result_avals)
        batching.fancy_primitive_batchers[primitive] = self._batch
        platforms.on_each_platform(primitive, self._lower)

    def __call__(self, call: Call, operands: Operands[Array]) -> Outputs:
        return call.named(self._bind(call, operands))

    def define_linear(self, linearization: Linearization, transposition: Transposition) -> None:
        def jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> Any:
            operands = call.operands(primals)
            (value,) = self._bind(call, operands)
            given = call.operands([None if isinstance(t, ad.Zero) else t for t in tangents])
            return [value], [linearization(call, operands, given).astype(value.dtype)]

        def transpose(cotangents: Sequence[Any], *values: Any, call: Call) -> list[Any]:
            if isinstance(cotangents[0], ad.Zero):
                return [None] * len(values)
            found = transposition(call, call.operands(values), cotangents[0])
            return [found[role] for role in call.roles]

        ad.primitive_jvps[self.primitive] = jvp
        ad.primitive_transposes[self.primitive] = transpose

    def _bind(self, call: Call, operands: Operands[Array]) -> list[Array]:
        values = specs.vary_alike(specs.shard_alike(operands.present()), call.devices)
        return self.primitive.bind(*values, call=call.taking(operands))

    def _lower(self, platform: str | None, ctx: Any, *values: Any, call: Call) -> Any:
        if platform:
            return platforms.lower_reduction(platform, ctx, values, call)
        run = functools.partial(stand_ins.along_axes, self.stand_in, call)
        return _compat.lower_unchecked(run, ctx, values)

    def _one_by_one(self, call: Call, values: Sequence[Array], dims: Any) -> list[Array]:
        def run(own: dict[int, Array]) -> list[Array]:
            return self._bind(call, call.operands([own.get(at, x) for at, x in enumerate(values)]))

        mapped = {at: dim for at, dim in enumerate(dims) if dim is not None}
        return lax.map(run, {at: jnp.moveaxis(values[at], d, 0) for at, d in mapped.items()})

    def _batch(
        self, axis: Any, values: Sequence[Array], dims: Sequence[int | None], *, call: Call
    ) -> tuple[list[Array], Sequence[int | None]]:
        operands, mapped = call.operands(values), call.operands(dims)
        named = axis.name in call.devices
        if not named and all(dim is None for dim in dims):
            return self._bind(call, operands), [None] * len(call.outputs)

        if call.ddof is None and mapped.initial is not None:  # a kernel takes only one
            return self._one_by_one(call, values, dims), [0] * len(call.outputs)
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
            return self._bind(call, moved), [at] * len(call.outputs)
        devices = tuple(name for name in call.devices if name != axis.name)
        results = self._bind(call._replace(axes=tuple(sorted((*axes, at))), devices=devices), moved)
        return [lax.squeeze(result, (at,)) for result in results], [None] * len(results)


def _result_avals(*avals: Any, call: Call) -> list[Any]:
    shape = call.result_shape(call.operands(avals))
    like = _compat.invariant_over(avals[0], call.devices)
    sharding = specs.with_spec(avals, specs.result_spec(call.axes, specs.common_spec(avals)))
    return [
        _compat.changed(like, shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
        for _, dtype in call.outputs
    ]


def _move(x: Array | None, dim: int | None, at: int) -> Any:
    if x is None:
        return None
    sources: list[int | None] = [d for d in range(x.ndim) if d != dim]
    sources.insert(at, dim)
    return view(x, sources)


def _orders(call: Call, mapped: Operands[int | None], at: int, rank: int) -> tuple[Axes, ...]:
    orders = []
    for role, dim in enumerate(mapped[:3]):
        order = [d + (d >= at) for d in (call.orders[role] if call.orders else range(rank - 1))]
        order.insert(at if dim is None else dim, at)
        orders.append(tuple(order))
    return () if all(order == tuple(range(rank)) for order in orders) else tuple(orders)
