"""The norm and the inner product of many arrays together. `devices` are named axes."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.norms import over_root, root_with_parts
from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import KERNELS, find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Labels, Result, Signature
from jaxreduce._lowering import exchange, specs
from jaxreduce._lowering.operations import Operation, Shard, for_each_output
from jaxreduce._primitives import labelled, linear
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import widen


@dataclasses.dataclass(frozen=True)
class OverLeaves(Operation):
    """The first outputs of a kernel. Each leaf gives a state, and those are rounded together."""

    kernel: str
    arity: int  # the operands of a leaf, which follow each other

    def independent(self, signature: Signature) -> list[range]:
        return [range(at, at + self.arity) for at in range(0, len(signature.operands), self.arity)]

    def _leaves(
        self, signature: Signature, values: tuple[Array, ...]
    ) -> list[tuple[Labels, Operands[Array]]]:
        kept, leaves = signature.results[0], []
        for places in self.independent(signature):
            given = [values[at] for at in places], [signature.operands[at] for at in places]
            order, operands = for_each_output(*given, kept.labels, kept.shape)
            leaves.append((order, Operands(*operands)))
        return leaves

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        results, kernel, peers = shard.signature.results, KERNELS[self.kernel], shard.peers()
        if not (outputs := math.prod(results[0].shape)):
            return [jnp.zeros(result.shape, result.dtype) for result in results]
        wanted = zip(kernel.outputs, (jnp.dtype(result.dtype) for result in results), strict=False)
        call, leaves = Call(kernel, (), tuple(wanted)), self._leaves(shard.signature, values)

        def states_of(count: int, listed: Array | None) -> Array:
            states = []
            for order, operands in leaves:
                reduced = tuple(label for label in order if label not in results[0].labels)
                mask = shard.without_padding(order, operands.shape(), reduced, None)
                own = listed
                # Of the devices that hold the same part of this leaf, the first counts it.
                if copies := tuple(name for name in peers if name not in shard.peers(reduced)):
                    every = lax.iota(np.int32, count) if listed is None else listed
                    own = jnp.where((lax.axis_index(copies) == 0) & (every < outputs), every, -1)
                along = call._replace(axes=tuple(map(order.index, reduced)))
                terms, slow = operands._replace(mask=mask), listed is not None
                states.append(ffi.partial(shard.platform, along, terms, count, own, slow))
            return jnp.concatenate(states)

        found = exchange.by_states(shard.platform, call, states_of, (outputs, 1), None, peers)
        return call.results_from([x[:outputs].reshape(results[0].shape) for x in found])

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        results, wide = signature.results, dtypes.working(jnp.dtype(signature.results[0].dtype))
        total = jnp.zeros(results[0].shape, wide)
        for order, (x, y, *_) in self._leaves(signature, values):
            x, y = (
                v.astype(np.result_type(dtypes.working(v.dtype), wide))
                for v in (x, x if y is None else y)
            )
            axes = [d for d, label in enumerate(order) if label not in results[0].labels]
            total += jnp.sum((x.conj() * y).real, axes).astype(wide)
        total = lax.psum(total, signature.devices) if signature.devices else total
        value = jnp.sqrt(total) if KERNELS[self.kernel].root else total
        found = value, value, jnp.ones_like(value)
        return [x.astype(result.dtype) for x, result in zip(found, results, strict=False)]


Leaves = Sequence[tuple[Array, ...]]  # the operands of each


def _reduce(operation: str, leaves: Leaves, dtype: DType, count: int, devices: Any) -> list[Array]:
    values, fresh = [x for leaf in leaves for x in leaf], itertools.count()
    wide = any(dtypes.real_of(own).itemsize == 8 for own in (dtype, *(x.dtype for x in values)))
    kernel = find(operation, dtypes.FLOAT64 if wide else dtypes.FLOAT32)
    labels: list[Labels] = []
    for leaf in leaves:
        labels += [tuple(itertools.islice(fresh, leaf[0].ndim))] * len(leaf)
    signature = Signature(tuple(labels), (Result((), (), dtype.name),) * count, devices=devices)
    over = OverLeaves(kernel.name, len(leaves[0]))
    return labelled.bind(over, signature, values, ((),) * count)


def _sum_of_dots(pairs: Leaves, dtype: DType, devices: Any) -> Array:
    """Linear in each operand, for a tangent."""
    shares = [
        linear.dot(x, y, tuple(range(x.ndim)), dtype, devices=devices).reshape(1) for x, y in pairs
    ]
    return linear.total(jnp.concatenate(specs.vary_alike(shares)), (0,))[0]


@differentiable
def norm(
    groups: None, leaves: list[Array], *, dtype: DType, devices: Any, parts: tuple[str, ...] = ()
) -> Outputs:
    found = _reduce("l2_norm", [(x,) for x in leaves], dtype, 1 + len(parts), devices)
    return dict(zip(("value", *parts), found, strict=True))


@norm.derivative
def _(
    groups: None,
    leaves: list[Array],
    tangents: list[Array | None],
    *,
    dtype: DType,
    devices: Any,
    parts: tuple[str, ...] = (),
) -> tuple[Outputs, Outputs]:
    """d norm = the sum over the leaves of dot(x / norm, dx)."""
    run = functools.partial(norm, None, leaves, devices=devices)
    result, found = root_with_parts(run, dtype, parts, ("scaled", "unit"))
    pairs = [
        (over_root(widen(x, dtype), found["scaled"], found["unit"]), widen(dx, dtype))
        for x, dx in zip(leaves, tangents, strict=True)
        if dx is not None
    ]
    tangent = _sum_of_dots(pairs, dtypes.working(dtype), devices)
    return result, {"value": tangent, "scaled": tangent / found["unit"]}


def _conjugate_products(real_part: Any, pairs: Leaves, dtype: DType) -> Array:
    if not dtypes.is_complex(dtype):
        return real_part(pairs)
    turned = [(lax.complex(-x.imag, x.real), y) for x, y in pairs]
    return lax.complex(real_part(pairs), real_part(turned))


@differentiable
def inner(groups: None, pairs: Leaves, *, dtype: DType, devices: Any) -> Array:
    """sum(conj(x) y). The operands are complex if `dtype` is."""
    real = dtypes.real_of(dtype)
    return _conjugate_products(lambda each: _reduce("dot", each, real, 1, devices)[0], pairs, dtype)


@inner.derivative
def _(groups: None, pairs: Leaves, tangents: Any, *, dtype: DType, devices: Any) -> Any:
    moved = [
        (widen(x, dtype), widen(y, dtype))
        for (x, y), (dx, dy) in zip(pairs, tangents, strict=True)
        for x, y in ((dx, y), (x, dy))
        if x is not None and y is not None
    ]
    real = dtypes.real_of(dtypes.working(dtype))
    tangent = _conjugate_products(lambda each: _sum_of_dots(each, real, devices), moved, dtype)
    return inner(None, pairs, dtype=dtype, devices=devices), tangent
