"""Matrix products and convolutions. The operation transposes to itself."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxreduce._families.matmul import estimates
from jaxreduce._families.matmul.blocks import in_blocks
from jaxreduce._families.matmul.phases import by_phases
from jaxreduce._families.matmul.windows import Window, facing_forward, strided
from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Call
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.labels import Labels, Result, Signature
from jaxreduce._lowering import exchange
from jaxreduce._lowering.bits import as_bits, from_bits
from jaxreduce._lowering.operations import Operation, Shard
from jaxreduce._primitives import labelled
from jaxreduce._primitives.elementwise import add_all
from jaxreduce._primitives.integers import as_factors, is_rounded_by
from jaxreduce._primitives.linear import on_each_device

# With fewer rows or columns than this, a GPU reads the operands as fast as it could widen them.
LEAST_ESTIMATED_REUSE = 4


def _as_floats(shard: Shard, at: int, x: Array) -> tuple[Shard, Array]:
    """A large integer becomes two floats, under one more reduced label."""
    x = shard.zeroed_padding(x, shard.signature.operands[at], shard.signature.reduced())
    if not is_rounded_by(dtypes.FLOAT32, x.dtype):
        return shard, x if dtypes.is_inexact(x.dtype) else x.astype(np.float32)
    operands = list(shard.signature.operands)
    operands[at] = (shard.signature.new_label(), *operands[at])
    signature = shard.signature._replace(operands=tuple(operands))
    return shard._replace(signature=signature), as_factors(x, 0)


@dataclasses.dataclass(frozen=True)
class Matmul(Operation):
    """Sums the products of two operands over the reduced labels."""

    windows: tuple[Any, ...] = ()

    sees_transposes: ClassVar = True

    def _facing_forward(self, signature: Signature, lhs: Array, rhs: Array) -> Any:
        return facing_forward(signature, [Window(*w) for w in self.windows], lhs, rhs)

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        (result,), (lhs, rhs) = shard.signature.results, values
        if 0 in (*lhs.shape, *rhs.shape, *result.shape):
            return [jnp.zeros(result.shape, result.dtype)]
        shard, lhs = _as_floats(shard, 0, lhs)
        shard, rhs = _as_floats(shard, 1, rhs)
        if not dtypes.is_complex(jnp.dtype(result.dtype)):
            return [self._run_real(shard, lhs, rhs)]
        # The two parts are one more reduced label.
        part, real = shard.signature.new_label(), dtypes.real_of(jnp.dtype(result.dtype))
        signature = shard.signature._replace(
            operands=tuple((part, *labels) for labels in shard.signature.operands),
            results=(result._replace(dtype=real.name),),
        )
        shard, lhs = shard._replace(signature=signature), jnp.stack([lhs.real, lhs.imag])
        pairs = [rhs.real, -rhs.imag], [rhs.imag, rhs.real]
        return [lax.complex(*(self._run_real(shard, lhs, jnp.stack(pair)) for pair in pairs))]

    def _run_real(self, shard: Shard, lhs: Array, rhs: Array) -> Array:
        def run(signature: Signature, *pair: Array) -> Array:
            call = functools.partial(self._call, shard)
            return by_phases(call, *self._facing_forward(signature, *pair))

        has_estimates = shard.platform == "cuda" and lhs.dtype.itemsize < 8 and not shard.peers()
        return (
            in_blocks(run, shard.signature, lhs, rhs)
            if has_estimates
            else run(shard.signature, lhs, rhs)
        )

    @staticmethod
    def _call(
        shard: Shard, signature: Signature, windows: Sequence[Window], lhs: Array, rhs: Array
    ) -> Array:
        (result,), platform = signature.results, shard.platform
        dtype, sizes = jnp.dtype(result.dtype), signature.sizes([lhs, rhs])
        widest = max(lhs.dtype, rhs.dtype, dtype, key=lambda candidate: candidate.itemsize)
        call = Call(find("dot", widest), (), (("value", dtype),))
        operands = strided(signature, windows, lhs, rhs)
        indices, outputs = operands.indices(result.labels), math.prod(result.shape)
        labels = {*result.labels, *operands.in_lhs, *operands.rhs_labels}
        products, elements = math.prod(sizes[n] for n in labels), lhs.size + rhs.size
        reuses = (
            not ffi.is_static((products, elements)) or products > LEAST_ESTIMATED_REUSE * elements
        )
        estimated = platform == "cuda" and widest.itemsize < 8 and reuses
        hints = estimates.estimate(operands, sizes, result) if estimated else []
        pair, peers = (operands.lhs, operands.rhs), shard.peers()

        def run(mask: list[Array], hints: list[Array]) -> Array:
            if not peers:
                return ffi.matmul(
                    platform, call, indices, result.shape, products, *pair, *mask, *hints
                )

            def states_of(count: int, listed: Array | None) -> Array:
                extras = [*mask, *(hints if listed is None else [])]
                return ffi.matmul_partly(
                    platform, call, indices, result.shape, count, listed, pair, extras
                )

            (found,) = exchange.by_states(platform, call, states_of, (outputs, 1), None, peers)
            return found[:outputs].reshape(result.shape)

        if operands.is_element is None:
            return call.results_from([run([], hints)])[0]
        # Zeros stand for no terms, unless they meet an infinity or a NaN.
        finite = jnp.isfinite(operands.rhs).all().astype(np.int32)
        finite = lax.pmin(finite, peers) if peers else finite
        ways = (
            (lambda: as_bits(run([], hints))),
            (lambda: as_bits(run([operands.is_element()], []))),
        )
        return call.results_from([from_bits(lax.cond(finite > 0, *ways), call.buffer_dtypes()[0])])[
            0
        ]

    def tangent(self, signature: Signature, again: Any, primals: Any, tangents: Any) -> Array:
        pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
        return add_all([again(x, y) for x, y in pairs if x is not None and y is not None])

    def transpose(self, signature: Signature, cotangent: Array, *values: Any) -> list[Array | None]:
        """The result and the unknown operand change places."""
        at = int(ad.is_undefined_primal(values[1]))
        aval = values[at].aval
        share = contract(
            on_each_device(cotangent, aval, signature.devices),
            signature.results[0].labels,
            values[1 - at],
            signature.operands[1 - at],
            Result(signature.operands[at], aval.shape, aval.dtype.name),
            aval.sharding.spec,
            self.windows,
        )
        return [None, share] if at else [share, None]

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        (result,) = signature.results
        if 0 in (*result.shape, *(x.size for x in values)):
            return [jnp.zeros(result.shape, result.dtype)]
        given = (*(x.dtype for x in values), jnp.dtype(result.dtype))
        wide = np.result_type(*map(dtypes.working, given))
        operands = strided(*self._facing_forward(signature, *(x.astype(wide) for x in values)))
        local = estimates.product(operands, signature.sizes(values), result)
        return [
            (lax.psum(local, signature.devices) if signature.devices else local).astype(
                result.dtype
            )
        ]


def contract(
    lhs: Array,
    left: Labels,
    rhs: Array,
    right: Labels,
    result: Result,
    spec: Sequence[Any] | None = None,
    windows: Sequence[Window] = (),
    devices: tuple[Any, ...] = (),
) -> Array:
    """The exact sums of lhs * rhs. Under one label, both operands have one size."""
    whole = tuple(label for w in windows for label in (w.image, w.output, w.filter))
    signature = Signature((left, right), (result,), whole, devices)
    specs = None if spec is None else (tuple(spec),)
    return labelled.bind(Matmul(tuple(windows)), signature, [lhs, rhs], specs)[0]
