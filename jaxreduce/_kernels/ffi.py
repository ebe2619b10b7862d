"""The custom calls themselves. docs/export.md describes their format."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._call import Call, Operands

REDUCE = "jaxreduce_reduce_v1"
HAS_MASK, HAS_INITIAL, SKIP_NAN, USE_FALLBACK = 1, 2, 4, 8


def is_static(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in shape)


def scratch_bytes(x: Array) -> int:
    """What a CUDA handler gets. It fits its split of the work to this."""
    if not is_static(x.shape):
        return 1 << 20
    return min(x.size * x.dtype.itemsize // 128, 1 << 24) + (1 << 19)


def custom_call(
    platform: str,
    target: str,
    results: Sequence[tuple[Sequence[Any], Any]],
    arguments: Sequence[Array],
    scratch: Any,
    **attributes: Any,
) -> list[Array]:
    """Calls a target for results of the given shapes and dtypes."""
    wanted = [*results, ((scratch,), np.uint8)] if platform == "cuda" else results
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in wanted]
    return list(jax.ffi.ffi_call(target, types)(*arguments, **attributes))[: len(results)]


def _stretch_small(call: Call, operands: Operands) -> Operands:
    """Broadcasts a tiny operand over x's innermost axes, where that lets the plan merge them."""
    shape = operands.x.shape
    if call.orders or not is_static(operands.shape()) or not shape:
        return operands
    kinds = [d in call.axes for d in range(len(shape))]
    inner = max((d + 1 for d, kind in enumerate(kinds) if kind != kinds[-1]), default=0)

    def stretch(x: Array | None) -> Array | None:
        if x is None or math.prod(x.shape[inner:]) == 1:
            return x
        full = (*x.shape[:inner], *operands.shape()[inner:])
        return jnp.broadcast_to(x, full) if math.prod(full) * 1024 <= math.prod(shape) else x

    return operands._replace(y=stretch(operands.y), mask=stretch(operands.mask))


def attributes(call: Call, operands: Operands, slow: bool = False) -> dict[str, Any]:
    flags = (
        HAS_MASK * (operands.mask is not None)
        + HAS_INITIAL * (operands.initial is not None)
        + SKIP_NAN * call.skip_nan
        + USE_FALLBACK * slow
    )
    return dict(
        op=call.kernel,
        axes=np.array(call.axes, np.int64),
        orders=np.array([np.argsort(order) for order in call.orders], np.int64).ravel(),
        flags=np.int32(flags),
        ddof=np.float64(call.ddof),
    )


def _reduction(
    platform: str,
    target: str,
    call: Call,
    operands: Operands,
    results: Sequence[tuple[Sequence[Any], Any]],
    slow: bool = False,
    window: Sequence[Array] = (),
) -> list[Array]:
    if call.orders:
        # XLA cancels these transposes against those of the batching rule.
        pairs = zip(operands, call.orders, strict=False)
        stored = [x if x is None else lax.transpose(x, order) for x, order in pairs]
        operands = Operands(*stored)._replace(initial=operands.initial)
    return custom_call(
        platform,
        target,
        results,
        [*operands.present(), *window],
        scratch_bytes(operands.x),
        **attributes(call, operands, slow),
    )


def reduce(platform: str, call: Call, operands: Operands, slow: bool = False) -> list[Array]:
    """Terms to results. `slow` runs the slow path of an exact sum alone."""
    shape = call.result_shape(operands)
    if operands.initial is not None and math.prod(operands.initial.shape) != 1:
        operands = operands._replace(initial=jnp.broadcast_to(operands.initial, shape))
    results = [(shape, dtype) for dtype in call.dtypes]
    return _reduction(platform, REDUCE, call, _stretch_small(call, operands), results, slow)


def segment(
    platform: str, call: Call, data: Array, ids: Array, initial: Array | None, segments: Any
) -> list[Array]:
    """Data [rows, width] and ids [rows] to results [segments, width]."""
    rows, width = data.shape
    # Keys and rows twice over for the sort, its temporaries, the starts, and states of pieces.
    scratch = 20 * rows + 4 * segments + 4096 * width + (1 << 20)
    results = [((segments, width), dtype) for dtype in call.dtypes]
    arguments = Operands(data, ids, initial=initial).present()
    return custom_call(
        platform, "jaxreduce_segment_v1", results, arguments, scratch, op=call.kernel
    )


def partial(
    platform: str, call: Call, operands: Operands, count: Any, words: int, window: Any, slow: bool
) -> Array:
    """The unfinished states of `count` outputs, from `count * window` on: [1, count, words]."""
    run = functools.partial(_reduction, platform, "jaxreduce_partial_v1", call)
    states = [((1, count, words), np.uint32)]
    return run(operands._replace(initial=None), states, slow, [jnp.asarray(window, np.int32)])[0]


def combine(
    platform: str, call: Call, states: Array, initial: Array | None, outputs: Any, slow: bool
) -> tuple[list[Array], Array]:
    """Merges states [parts, count, words] to flat results, and flags those left undecided."""
    call = call._replace(axes=(), orders=())
    results = [*(((outputs,), dtype) for dtype in call.dtypes), (states.shape[1:2], np.bool_)]
    operands = Operands(states, initial=initial)
    *values, undecided = _reduction(platform, "jaxreduce_combine_v1", call, operands, results, slow)
    return values, undecided
