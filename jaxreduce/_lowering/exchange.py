"""One reduction over the terms that several devices hold. This runs on each of them.

They exchange unfinished states, or the terms themselves where those are smaller. Each device
finishes a share of the outputs, so what it receives does not grow with the number of devices. The
exchange of states along axes broadcasts no constant, so that it can be exported: see ids.py.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Call, Operands
from jaxreduce._kernels.catalogue import find
from jaxreduce._lowering.bits import as_bits, from_bits
from jaxreduce._lowering.ids import as_index, filled, first_set, rows_at, with_rows

Names = tuple[Any, ...]

# Up to this many bytes of states, every device gets them all. That takes one collective, not three.
FEW_STATE_BYTES = 8192
# Slow-path states are wide, and XLA reserves their memory even if no output needs them. So they are
# made for some outputs at a time: for an eighth of them, and for at least this many.
SLOW_ROUNDS, LEAST_SLOW_BATCH = 8, 256


def reduce(
    platform: str,
    call: Call,
    operands: Operands[Array],
    split: Mapping[int, Names],
    sizes: Sequence[Any],
) -> list[Array]:
    """`split` has the mesh axes of each reduced dimension, and `sizes` is the unsplit shape."""
    names = (*call.devices, *(name for entry in split.values() for name in entry))
    alone = math.prod(map(lax.axis_size, names)) == 1
    # The CPU does both reads in one call, if it holds all the terms.
    if call.kernel.first_read and not (alone and platform == "cpu"):
        first = call._replace(kernel=call.kernel.first_read)
        first = first.giving(**{first.kernel.outputs[0]: first.kernel.term_dtype})
        call, operands = _second_read(
            call, operands, reduce(platform, first, operands, split, sizes)[0]
        )
    if alone:
        return ffi.reduce(platform, call, operands)
    if call.kernel.positional:
        return [_global_position(platform, call, operands, split, sizes, names)]

    if call.segments is not None:
        return _by_segment(platform, call, operands, names)

    shape = call.result_shape(operands)
    count = math.prod(operands.shape()[d] for d in call.axes)
    term_bytes = sum(x.dtype.itemsize for x in operands._replace(initial=None).present())
    state_bytes = call.kernel.state_bytes * _states_per_output(call)
    few = ffi.is_static(operands.shape()) and count * term_bytes < state_bytes
    if 0 in (count, math.prod(shape)):
        return ffi.reduce(platform, call, operands)
    results = (_by_terms if few else _along_axes)(platform, call, operands, names)
    return [result[: math.prod(shape)].reshape(shape) for result in results]


def _second_read(
    call: Call, operands: Operands[Array], found: Array
) -> tuple[Call, Operands[Array]]:
    """What the first read found is its second operand. A segment's goes beside each element."""
    if call.segments is None:
        return call, operands._replace(y=found)
    assert operands.y is not None
    x, index = operands.x.astype(found.dtype), as_index(operands.y[:, 0], call.segments)
    pairs = lax.complex(x, x if 0 in found.shape else rows_at(found, index))
    packed = find(call.kernel.op, pairs.dtype, "packed")
    return call._replace(kernel=packed), operands._replace(x=pairs)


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


def _by_terms(platform: str, call: Call, operands: Operands[Array], names: Names) -> list[Array]:
    """Each device receives all the terms of its share of the outputs."""
    shape, devices = operands.shape(), lax.axis_size(names)
    outputs = math.prod(call.result_shape(operands))

    def share_of(x: Array) -> Array:
        rows = jnp.moveaxis(jnp.broadcast_to(as_bits(x), shape), call.axes, range(len(call.axes)))
        rows = _padded(rows.reshape(-1, outputs), devices)
        return from_bits(lax.all_to_all(rows, names, 1, 0, tiled=True), x.dtype)

    share = operands._replace(initial=None).map(share_of)
    initial = _piece(
        _flat_initial(call, operands, devices), lax.axis_index(names), share.x.shape[1]
    )
    share = share._replace(initial=None if initial is None else initial[None])
    return [
        from_bits(lax.all_gather(as_bits(result[0]), names, tiled=True), result.dtype)
        for result in ffi.reduce(platform, call._replace(axes=(0,)), share)
    ]


def _along_axes(platform: str, call: Call, operands: Operands[Array], names: Names) -> list[Array]:
    parts = _states_per_output(call)

    def states_of(count: int, listed: Array | None) -> Array:
        slow = listed is not None
        if listed is not None and parts == 2:
            listed = ((listed + listed)[:, None] + lax.iota(np.int32, 2)[None]).ravel()
        return ffi.partial(platform, call, operands, count * parts, listed, slow)

    outputs = math.prod(call.result_shape(operands))
    return by_states(
        platform, call, states_of, (outputs, 1), _flat_initial(call, operands, 1), names
    )


def _by_segment(platform: str, call: Call, operands: Operands[Array], names: Names) -> list[Array]:
    data, ids = operands.x, operands.y
    assert ids is not None
    (rows, width), parts = data.shape, _states_per_output(call)
    row_bytes = (width * data.dtype.itemsize + ids.dtype.itemsize) * rows * lax.axis_size(names)
    if not 0 < call.segments * width * parts * call.kernel.state_bytes < row_bytes:
        data, ids = (
            from_bits(lax.all_gather(as_bits(x), names, tiled=True), x.dtype) for x in (data, ids)
        )
        return ffi.reduce(platform, call, operands._replace(x=data, y=ids))

    def states_of(count: int, listed: Array | None) -> Array:
        index = as_index(ids, call.segments)
        if listed is not None:
            # The listed segments get new ids, and the rows of all the others are dropped.
            places = with_rows(filled(call.segments, -1), listed, lax.iota(np.int32, count))
            index = jnp.where(index < 0, -1, places[index])
        # Dropped rows would stand between sorted ones.
        chosen, slow = call._replace(segments=count, said_sorted=False), listed is not None
        return ffi.partial(
            platform, chosen, Operands(data, index), count * width * parts, None, slow
        )

    shape = (call.segments, width)
    results = by_states(platform, call, states_of, shape, _flat_initial(call, operands, 1), names)
    return [result[: math.prod(shape)].reshape(shape) for result in results]


def by_states(
    platform: str,
    call: Call,
    states_of: Callable[[int, Array | None], Array],
    shape: tuple[int, int],
    initial: Array | None,
    names: Names,
) -> list[Array]:
    """The flat results, with padding. Outputs are dealt and redone by whole rows of `shape`.

    `states_of(count, None)` gives this device's parts of the first rows as fast states, and
    `states_of(count, listed)` those of the listed rows as slow ones, where -1 stands for none.
    """
    (rows, width), devices = shape, math.prod(map(lax.axis_size, names))
    state_bytes = call.kernel.state_bytes * _states_per_output(call)
    alike = not names or rows < devices or devices * rows * width * state_bytes <= FEW_STATE_BYTES
    owners, own_index = (1, 0) if alike else (devices, lax.axis_index(names))
    share = -(-rows // owners)
    first_own = lax.optimization_barrier(own_index * np.int32(share))

    def finish(
        states: Array, count: int, initial: Array | None, slow: bool
    ) -> tuple[list[Array], Array]:
        if alike:
            parts = lax.all_gather(states, names, tiled=True) if names else states
        else:
            parts = lax.all_to_all(states, names, 1, 0, tiled=True)
        results, undecided = ffi.combine(platform, call, parts, initial, count * width, slow)
        return [as_bits(x).reshape(count, width) for x in results], undecided

    def from_all(x: Array) -> Array:
        return x if alike else lax.all_gather(x, names, tiled=True)

    def anywhere(pending: Array) -> Array:
        return pending.any() if alike else lax.pmax(pending.any().astype(np.int32), names) > 0

    if initial is not None:
        initial = lax.dynamic_slice_in_dim(
            _padded(initial, owners * share * width), first_own * width, share * width
        )
    results, undecided = finish(states_of(owners * share, None), share, initial, slow=False)
    batch = min(share, max(-(-share // SLOW_ROUNDS), -(-LEAST_SLOW_BATCH // (owners * width))))

    def redo_some(carry: tuple[Array, Array, list[Array]]) -> tuple[Array, Array, list[Array]]:
        _, pending, results = carry
        picked, pending = first_set(pending, batch)
        listed = from_all(
            lax.select(picked < filled(batch, share), picked + first_own, filled(batch, -1))
        )
        start = None if initial is None else rows_at(initial.reshape(share, width), picked)
        redone, _ = finish(states_of(owners * batch, listed), batch, start, slow=True)
        results = [with_rows(old, picked, new) for old, new in zip(results, redone, strict=True)]
        return anywhere(pending), pending, results

    if call.kernel.slow_state_bytes:
        pending = undecided.reshape(share, -1).any(1)
        _, _, results = lax.while_loop(
            lambda carry: carry[0], redo_some, (anywhere(pending), pending, results)
        )
    return [
        from_bits(from_all(x.ravel()), dtype)
        for x, dtype in zip(results, call.buffer_dtypes(), strict=True)
    ]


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
