"""One reduction over the terms of many arrays, as one device runs it."""

import dataclasses
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Call, Operands
from jaxreduce._kernels.catalogue import KERNELS
from jaxreduce._kernels.labels import Labels, Signature
from jaxreduce._lowering import exchange
from jaxreduce._lowering.operations import Operation, Shard, aligned, common_order, stretched
from jaxreduce._lowering.platforms import native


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
            order = common_order([signature.operands[at] for at in places], kept.labels)
            operands = Operands(
                *(aligned(native(values[at]), signature.operands[at], order) for at in places)
            )
            sizes = dict(zip(order, operands.shape(), strict=True))
            shape = tuple((sizes | dict(zip(kept.labels, kept.shape, strict=True))).values())
            if shape != operands.shape():  # vmap maps only other leaves
                operands = operands._replace(x=stretched(operands.x, shape))
            leaves.append((order, operands))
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
