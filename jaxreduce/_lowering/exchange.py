"""One reduction over the terms that several devices hold. This runs on each of them.

They exchange unfinished states, or the terms themselves where those are smaller. The exchange of
states keeps to operations that lower inline: inside shard_map, JAX cannot refine the symbolic
shapes of a function call.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Call, Operands

Names = tuple[Any, ...]

# Slow-path states are wide, and XLA reserves their memory even if no output needs them.
SLOW_BATCH = 256


def reduce(
    platform: str,
    call: Call,
    operands: Operands[Array],
    split: Mapping[int, Names],
    sizes: Sequence[Any],
) -> list[Array]:
    """`split` has the mesh axes of each reduced dimension, and `sizes` is the unsplit shape."""
    names = (*call.devices, *(name for entry in split.values() for name in entry))
    if math.prod(map(lax.axis_size, names)) == 1:
        return ffi.reduce(platform, call, operands)
    if call.kernel.positional:
        return [_global_position(platform, call, operands, split, sizes, names)]

    shape = call.result_shape(operands)
    count = math.prod(operands.shape()[d] for d in call.axes)
    term_bytes = sum(x.dtype.itemsize for x in operands._replace(initial=None).present())
    state_bytes = call.kernel.state_bytes * _states_per_output(call)
    few = ffi.is_static(operands.shape()) and count * term_bytes < state_bytes
    if 0 in (count, math.prod(shape)):
        return ffi.reduce(platform, call, operands)
    results = (_by_terms if few else _by_states)(platform, call, operands, names)
    return [result[: math.prod(shape)].reshape(shape) for result in results]


def _states_per_output(call: Call) -> int:
    return 2 if dtypes.is_complex(call.buffer_dtypes()[0]) else 1


def _padded(x: Array, multiple: int) -> Array:
    """With the last axis lengthened to a multiple."""
    length = (x.shape[-1] + multiple - 1) // multiple * multiple
    widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1], 0)]
    return lax.pad(x, x.dtype.type(0), widths)


def _flat_initial(call: Call, operands: Operands[Array], multiple: int) -> Array | None:
    if operands.initial is None:
        return None
    return _padded(
        jnp.broadcast_to(operands.initial, call.result_shape(operands)).ravel(), multiple
    )


def _piece(x: Array | None, index: Array, length: int) -> Array | None:
    return None if x is None else lax.dynamic_slice_in_dim(x, index * length, length)


def _as_bits(x: Array) -> Array:
    """XLA would send half precision as float32, and flush its subnormals on the way."""
    return lax.bitcast_convert_type(x, np.uint16) if x.dtype.itemsize == 2 else x


def _from_bits(x: Array, dtype: dtypes.DType) -> Array:
    return lax.bitcast_convert_type(x, dtype) if dtype.itemsize == 2 else x


def _by_terms(platform: str, call: Call, operands: Operands[Array], names: Names) -> list[Array]:
    """Each device receives all the terms of its share of the outputs."""
    shape, devices = operands.shape(), lax.axis_size(names)
    outputs = math.prod(call.result_shape(operands))

    def share_of(x: Array) -> Array:
        rows = jnp.moveaxis(jnp.broadcast_to(_as_bits(x), shape), call.axes, range(len(call.axes)))
        rows = _padded(rows.reshape(-1, outputs), devices)
        return _from_bits(lax.all_to_all(rows, names, 1, 0, tiled=True), x.dtype)

    share = operands._replace(initial=None).map(share_of)
    initial = _piece(
        _flat_initial(call, operands, devices), lax.axis_index(names), share.x.shape[1]
    )
    share = share._replace(initial=None if initial is None else initial[None])
    return [
        _from_bits(lax.all_gather(_as_bits(result[0]), names, tiled=True), result.dtype)
        for result in ffi.reduce(platform, call._replace(axes=(0,)), share)
    ]


def _by_states(platform: str, call: Call, operands: Operands[Array], names: Names) -> list[Array]:
    outputs, parts = math.prod(call.result_shape(operands)), _states_per_output(call)
    initial = _flat_initial(call, operands, SLOW_BATCH)

    def run(count: Any, window: Any, slow: bool) -> tuple[list[Array], Array]:
        states = ffi.partial(platform, call, operands, count * parts, window, slow)
        gathered = lax.all_gather(states, names, tiled=True)
        return ffi.combine(platform, call, gathered, _piece(initial, window, count), count, slow)

    results, undecided = run(outputs, 0, slow=False)
    if not call.kernel.slow_state_bytes:
        return results

    # All the devices merged the same states, so they agree on which batches to redo.
    def redo_one(carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
        pending, results = carry
        batches = lax.iota(np.int32, pending.shape[0])
        batch = lax.reduce_max(batches * pending.astype(np.int32), (0,))
        redone, _ = run(SLOW_BATCH, batch, slow=True)
        return pending & (batches != batch), [
            lax.dynamic_update_slice(result, _as_bits(piece), [batch * SLOW_BATCH])
            for result, piece in zip(results, redone, strict=True)
        ]

    pending = _padded(undecided, SLOW_BATCH * parts).reshape(-1, SLOW_BATCH * parts).any(1)
    start = (pending, [_padded(_as_bits(result), SLOW_BATCH) for result in results])
    _, results = lax.while_loop(lambda carry: carry[0].any(), redo_one, start)
    return [_from_bits(x, dtype) for x, dtype in zip(results, call.buffer_dtypes(), strict=True)]


def _global_position(
    platform: str,
    call: Call,
    operands: Operands[Array],
    split: Mapping[int, Names],
    sizes: Sequence[Any],
    names: Names,
) -> Array:
    """The least global position among the devices that hold the best key."""
    dtype = call.dtype
    keyed = call.giving(value=dtype, key=np.dtype(f"int{8 * call.kernel.term_dtype.itemsize}"))
    local, key = ffi.reduce(platform, keyed, operands)
    position, left, stride = jnp.zeros_like(local), local, 1
    for d in reversed(call.axes):
        extent = operands.shape()[d]
        start = lax.axis_index(split[d]).astype(dtype) * extent if split.get(d) else 0
        position += (left % extent + start) * stride
        left, stride = left // extent, stride * sizes[d]
    nowhere = jnp.iinfo(dtype).max
    first = lax.pmin(
        jnp.where((local >= 0) & (key == lax.pmax(key, names)), position, nowhere), names
    )
    return jnp.where(first == nowhere, -1, first)
