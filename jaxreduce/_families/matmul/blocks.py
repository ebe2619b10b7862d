"""Cuts a large result into blocks, since its estimates on a GPU take several times its memory."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import ffi
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering.bits import as_bits, from_bits

TEMPORARY_BYTES = 32  # for each output, at most
LEAST_BLOCK_OUTPUTS = 1 << 22  # fewer would leave a card idle


def in_blocks(run: Callable[..., Array], signature: Signature, *operands: Array) -> Array:
    """`run(signature, *operands)`, for one block of the longest kept label after another."""
    (result,), dtype = signature.results, jnp.dtype(signature.results[0].dtype)
    kept = [
        n
        for n in result.labels
        if n not in signature.whole and any(n in own for own in signature.operands)
    ]
    if not kept or not ffi.is_static(result.shape):
        return run(signature, *operands)
    axis = max(map(result.labels.index, kept), key=result.shape.__getitem__)
    label, size = result.labels[axis], result.shape[axis]
    count = min(
        TEMPORARY_BYTES // dtype.itemsize, math.prod(result.shape) // LEAST_BLOCK_OUTPUTS, size
    )
    if count < 2:
        return run(signature, *operands)
    length = -(-size // count)
    shape = (*result.shape[:axis], length, *result.shape[axis + 1 :])

    def fill(index: Array, found: Array) -> Array:
        def part(x: Array, labels: tuple[int, ...]) -> Array:
            if label not in labels:
                return x
            sliced = lax.dynamic_slice_in_dim(
                as_bits(x), index * length, length, labels.index(label)
            )
            return from_bits(sliced, x.dtype)

        # The last block is moved back, to end with the result.
        own = signature._replace(results=(result._replace(shape=shape),))
        block = run(own, *map(part, operands, signature.operands))
        return lax.dynamic_update_slice_in_dim(found, as_bits(block), index * length, axis)

    empty = as_bits(lax.empty(result.shape, dtype))
    return from_bits(lax.fori_loop(0, -(-size // length), fill, empty), dtype)
