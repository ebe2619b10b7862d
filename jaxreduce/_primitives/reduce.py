"""The operation that runs a reducer along axes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import KERNELS
from jaxreduce._kernels.labels import Labels, Result, Signature
from jaxreduce._lowering import exchange, specs
from jaxreduce._lowering.operations import Operation, Shard, aligned, common_order
from jaxreduce._primitives import labelled, stand_ins
from jaxreduce._primitives.view import relabelled

# From the operands and their tangents, which are None where zero, to the tangent of the value.
Linearization = Callable[[Call, Operands[Array], Operands[Any]], Array]
# From the cotangent of the value to those of the operands that are ad.UndefinedPrimal.
Transposition = Callable[[Call, Operands[Any], Array], Operands[Any]]
# For the ops that are linear. All others are differentiated by a `differentiable` function.
LINEAR: dict[str, tuple[Linearization, Transposition]] = {}


@dataclasses.dataclass(frozen=True)
class Reduce(Operation):
    """Its results have a label of size 1 in the place of each that is reduced."""

    kernel: str
    outputs: tuple[str, ...]
    roles: tuple[int, ...]  # the fields of Operands that are given
    skip_nan: bool
    ddof: float | None

    repeated_operand: ClassVar = 0

    def reads_sizes(self, signature: Signature) -> bool:
        return KERNELS[self.kernel].positional

    def call(self, signature: Signature, axes: Sequence[int]) -> Call:
        outputs = zip(self.outputs, (jnp.dtype(r.dtype) for r in signature.results), strict=True)
        options = self.skip_nan, self.ddof, signature.devices
        return Call(KERNELS[self.kernel], tuple(axes), tuple(outputs), *options)

    def positional(self, signature: Signature, values: Sequence[Any]) -> tuple[Call, Any, Labels]:
        """The call and its operands with their dimensions in one order, which is that of x."""
        order, reduced = common_order(signature.operands, ()), signature.reduced()
        given = zip(values, signature.operands, strict=True)
        found = [None if x is None else relabelled(x, labels, order) for x, labels in given]
        call = self.call(signature, [d for d, label in enumerate(order) if label in reduced])
        return call, Operands.of(self.roles, found), order

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        call, operands, order = self.positional(shard.signature, values)
        shape, reduced = operands.shape(), shard.signature.reduced()
        mask = shard.without_padding(order, shape, reduced, operands.mask)
        if (terms := operands._replace(initial=None).shape()) != shape:
            # A kernel takes the shape from its terms, and `vmap` maps only `initial`.
            mapped = jnp.ones([1 if n == m else m for n, m in zip(terms, shape, strict=True)], bool)
            mask = mapped if mask is None else mapped & mask
        if mask is operands.mask and not shard.peers():
            call = call._replace(orders=self._orders(shard.signature, order))
        split = {d: shard.split[order[d]] for d in call.axes if order[d] in shard.split}
        sizes = [shard.sizes[label] for label in order]

        def run(operands: Operands[Array]) -> list[Array]:
            return exchange.reduce(shard.platform, call, operands, split, sizes)

        operands = operands._replace(mask=mask)
        found = call.results_from(
            _for_each_ddof(run, operands) if self.ddof is None else run(operands)
        )
        return [aligned(x, order, shard.signature.results[0].labels) for x in found]

    def bare_call(self, signature: Signature, avals: Sequence[Any]) -> Callable[..., Any] | None:
        (x, *others), labels, kept = avals, signature.operands[0], signature.results[0].labels
        in_order = all(
            old == new or old not in kept for old, new in zip(labels, kept, strict=False)
        )
        if others or signature.devices or not in_order or len(labels) != len(kept):
            return None
        call = self.call(signature, [d for d, label in enumerate(labels) if label not in kept])
        as_given = call.outputs == tuple(
            zip(call.kernel.outputs, call.buffer_dtypes(), strict=False)
        )
        rule = functools.partial(
            jax.ffi.ffi_lowering(ffi.REDUCE), **ffi.attributes(call, Operands(x))
        )
        return (
            rule
            if as_given and x.dtype in dtypes.NATIVE and not ffi.needs_ballast(x.shape)
            else None
        )

    def _orders(self, signature: Signature, order: Labels) -> tuple[tuple[int, ...], ...]:
        """As a Call has them. The kernel then reads each operand where it lies."""
        given = dict(zip(self.roles, signature.operands, strict=True))
        orders = []
        for labels in (given.get(role, order) for role in range(3)):
            own = iter(labels)
            orders.append(tuple(order.index(next(own) if n in labels else n) for n in order))
        return () if set(orders) == {tuple(range(len(order)))} else tuple(orders)

    def tangent(self, signature: Signature, again: Any, primals: Any, tangents: Any) -> Array:
        (call, operands, order), (result,) = self.positional(signature, primals), signature.results
        tangent = LINEAR[call.kernel.op][0](call, operands, self.positional(signature, tangents)[1])
        return relabelled(tangent, order, result.labels).astype(result.dtype)

    def transpose(self, signature: Signature, cotangent: Array, *values: Any) -> list[Array | None]:
        call, operands, order = self.positional(signature, values)
        cotangent = relabelled(cotangent, signature.results[0].labels, order)
        found = LINEAR[call.kernel.op][1](call, operands, cotangent)
        return [
            None if found[role] is None else relabelled(found[role], order, labels)
            for role, labels in zip(self.roles, signature.operands, strict=True)
        ]

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        call, operands, order = self.positional(signature, values)
        found = stand_ins.along_axes(call, operands)
        return [aligned(x, order, signature.results[0].labels) for x in found]


def _for_each_ddof(run: Callable[..., list[Array]], operands: Operands[Array]) -> list[Array]:
    """A kernel takes one `ddof`, and `vmap` may have made several."""
    assert operands.initial is not None
    if (d := next((d for d, n in enumerate(operands.initial.shape) if n != 1), None)) is None:
        return run(operands)

    def at(index: Array) -> list[Array]:
        own = operands.map(
            lambda x: x if x.shape[d] == 1 else lax.dynamic_index_in_dim(x, index, d)
        )
        return [lax.squeeze(x, [d]) for x in _for_each_ddof(run, own)]

    return [jnp.moveaxis(x, 0, d) for x in lax.map(at, jnp.arange(operands.initial.shape[d]))]


def reduce(call: Call, operands: Operands[Array]) -> Outputs:
    values, shape = specs.shard_alike(operands.present()), call.result_shape(operands)
    labels, names = tuple(range(len(shape))), tuple(name for name, _ in call.outputs)
    kept = tuple(d + len(shape) * (d in call.axes) for d in labels)
    results = tuple(Result(kept, shape, dtype.name) for _, dtype in call.outputs)
    signature = Signature((labels,) * len(values), results, devices=call.devices)
    operation = Reduce(call.kernel.name, names, operands.roles(), call.skip_nan, call.ddof)
    spec = specs.common_spec([*map(jax.typeof, values)])
    own = tuple(None if d in call.axes else entry for d, entry in enumerate(spec))
    found = labelled.bind(operation, signature, values, (own,) * len(results))
    return dict(zip(names, found, strict=True))
