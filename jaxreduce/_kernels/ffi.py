"""The custom calls themselves. They give a kernel's buffers. cpp/ffi/README.md has their format."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Call, Operands, Shape
from jaxreduce._kernels.dtypes import DType

REDUCE, PARTIAL = "jaxreduce_reduce_v1", "jaxreduce_partial_v1"
COMBINE, SEGMENT = "jaxreduce_combine_v1", "jaxreduce_segment_v1"
SEGMENT_PARTIAL = "jaxreduce_segment_partial_v1"
MATMUL, MATMUL_PARTIAL = "jaxreduce_contract_v1", "jaxreduce_contract_partial_v1"
HAS_MASK, HAS_INITIAL, SKIP_NAN, USE_SLOW_PATH, HAS_DDOF = 1, 2, 4, 8, 16


def is_static(shape: Shape) -> bool:
    return all(isinstance(size, int) for size in shape)


def scratch_bytes(x: Array) -> int:
    """What a CUDA handler gets. It fits its split of the work to this."""
    if not is_static(x.shape):
        return 1 << 20
    return min(x.size * x.dtype.itemsize // 128, 1 << 24) + (1 << 19)


def needs_ballast(shape: Shape) -> bool:
    """Whether a call on the CPU takes so long that it should not hold up the Python thread."""
    return is_static(shape) and math.prod(shape) >= 1 << 22


def _ballast() -> Array:
    """XLA counts a custom call as free, and waits for any program of under 1000 operations."""
    return lax.iota(np.float32, 1024) + lax.optimization_barrier(np.float32(1))


def custom_call(
    platform: str,
    target: str,
    results: Sequence[tuple[Shape, Any]],
    arguments: Sequence[Array],
    scratch: Any,
    ballast: bool = False,
    in_place: bool = False,
    **attributes: Any,
) -> list[Array]:
    """Calls a target for results of the given shapes and dtypes.

    `in_place` lets the first result take the memory of the first argument.
    """
    wanted = [*results, ((scratch,), np.uint8)] if platform == "cuda" else results
    if ballast and platform == "cpu":
        arguments, attributes = [*arguments, _ballast()], attributes | {"ballast": True}
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in wanted]
    call = jax.ffi.ffi_call(target, types, input_output_aliases={0: 0} if in_place else None)
    return list(call(*arguments, **attributes))[: len(results)]


def _stretch_small(call: Call, operands: Operands[Array]) -> Operands[Array]:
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


def rounding(dtype: DType) -> dict[str, Any]:
    """The attribute for a narrow result, whose buffer is float32."""
    if dtype not in dtypes.WIDENED or not dtypes.is_inexact(dtype):
        return {}
    return {"rounding": np.array([jnp.finfo(dtype).nmant + 1, jnp.finfo(dtype).minexp], np.int64)}


def _kernel_attributes(call: Call) -> dict[str, Any]:
    return {"op": call.kernel.name} | rounding(call.dtype)


def attributes(call: Call, operands: Operands[Any], slow: bool = False) -> dict[str, Any]:
    flags = (
        HAS_MASK * (operands.mask is not None)
        + (HAS_DDOF if call.ddof is None else HAS_INITIAL) * (operands.initial is not None)
        + SKIP_NAN * call.skip_nan
        + USE_SLOW_PATH * slow
    )
    return _kernel_attributes(call) | dict(
        axes=np.array(call.axes, np.int64),
        orders=np.array([np.argsort(order) for order in call.orders], np.int64).ravel(),
        flags=np.int32(flags),
        ddof=np.float64(call.ddof or 0),
    )


def _reduction(
    platform: str,
    target: str,
    call: Call,
    operands: Operands[Array],
    results: Sequence[tuple[Shape, Any]],
    slow: bool = False,
    page: Sequence[Array] = (),
    ballast: bool = False,
) -> list[Array]:
    if call.ddof is None and operands.initial is not None:
        with jax.enable_x64(True):
            operands = operands._replace(initial=operands.initial.ravel()[:1].astype(np.float64))
    # XLA cancels these transposes against those of the batching rule.
    orders = dict(enumerate(call.orders))
    arguments = [
        lax.transpose(x, orders[role]) if role in orders else x
        for role, x in enumerate(operands)
        if x is not None
    ]
    scratch, options = scratch_bytes(operands.x), attributes(call, operands, slow)
    return custom_call(platform, target, results, [*arguments, *page], scratch, ballast, **options)


def reduce(platform: str, call: Call, operands: Operands[Array], slow: bool = False) -> list[Array]:
    """Terms to results. `slow` runs the slow path of an exact sum alone."""
    shape = call.result_shape(operands)
    results = [(shape, dtype) for dtype in call.buffer_dtypes()]
    if call.segments is not None:
        return _by_segment(platform, SEGMENT, call, operands, results)
    if operands.initial is not None and math.prod(operands.initial.shape) != 1:
        operands = operands._replace(initial=jnp.broadcast_to(operands.initial, shape))
    operands, ballast = _stretch_small(call, operands), needs_ballast(operands.shape())
    return _reduction(platform, REDUCE, call, operands, results, slow, ballast=ballast)


def _by_segment(
    platform: str,
    target: str,
    call: Call,
    operands: Operands[Array],
    results: Sequence[tuple[Shape, Any]],
    **attributes: Any,
) -> list[Array]:
    (rows, width), arguments = operands.x.shape, operands.present()
    # Keys and rows twice over for the sort, its temporaries, the starts, and states of pieces.
    scratch = 20 * rows + 4 * call.segments + 4096 * width + (1 << 20)
    ballast = needs_ballast((rows + call.segments, width))
    attributes |= _kernel_attributes(call) | ({"sorted": True} if call.said_sorted else {})
    attributes |= {"ddof": np.float64(call.ddof)} if call.ddof else {}
    return custom_call(platform, target, results, arguments, scratch, ballast, **attributes)


def _states(call: Call, count: Any, slow: bool) -> list[tuple[Shape, Any]]:
    state_bytes = call.kernel.slow_state_bytes if slow else call.kernel.state_bytes
    return [((1, count, (state_bytes + 7) // 8 * 2), np.uint32)]


def _page(listed: Array | None) -> Array:
    return jnp.zeros((), np.int32) if listed is None else listed


def partial(
    platform: str,
    call: Call,
    operands: Operands[Array],
    count: Any,
    listed: Array | None,
    slow: bool,
) -> Array:
    """The unfinished states of the first `count` outputs, or the listed ones: [1, count, words].

    With segments, `count` is that of the states of them all, and there is no list.
    """
    states = _states(call, count, slow)
    operands = operands._replace(initial=None)
    if call.segments is not None:
        return _by_segment(platform, SEGMENT_PARTIAL, call, operands, states, slow=slow)[0]
    return _reduction(platform, PARTIAL, call, operands, states, slow, [_page(listed)])[0]


def combine(
    platform: str, call: Call, states: Array, initial: Array | None, outputs: Any, slow: bool
) -> tuple[list[Array], Array]:
    """Merges states [parts, count, words] to flat results, and flags those left undecided."""
    call = call._replace(axes=(), orders=())
    results: list[tuple[Shape, Any]] = [((outputs,), dtype) for dtype in call.buffer_dtypes()]
    results.append((states.shape[1:2], np.dtype(bool)))
    operands = Operands(states, initial=initial)
    *values, undecided = _reduction(platform, COMBINE, call, operands, results, slow)
    return values, undecided


def matmul(
    platform: str, call: Call, indices: np.ndarray, shape: Shape, products: Any, *arguments: Array
) -> Array:
    results, ballast = [(shape, call.buffer_dtypes()[0])], needs_ballast((products,))
    options: Any = _kernel_attributes(call) | {"indices": indices}
    return custom_call(
        platform, MATMUL, results, arguments, scratch_bytes(arguments[0]), ballast, **options
    )[0]


def matmul_partly(
    platform: str,
    call: Call,
    indices: np.ndarray,
    shape: Shape,
    count: int,
    listed: Array | None,
    operands: Sequence[Array],
    estimates: Sequence[Array],
) -> Array:
    """As `partial`. The states of listed outputs are those of the slow path."""
    slow, arguments = listed is not None, [*operands, _page(listed), *estimates]
    options: Any = dict(
        op=call.kernel.name, indices=indices, shape=np.array(shape, np.int64), slow=slow
    )
    states, scratch = _states(call, count, slow), scratch_bytes(operands[0])
    return custom_call(platform, MATMUL_PARTIAL, states, arguments, scratch, False, **options)[0]


def on_sequences(
    platform: str,
    target: str,
    results: Sequence[tuple[Shape, DType]],
    arguments: Sequence[Array | None],
    scratch: int = 1,
    **attributes: Any,
) -> list[Array]:
    """Calls a target whose sequences run along the middle axis of [outer, length, inner]."""
    given = [x for x in arguments if x is not None]
    buffers = [(shape, dtypes.of_buffer(dtype)) for shape, dtype in results]
    ballast = needs_ballast(given[0].shape)
    found = custom_call(
        platform, f"jaxreduce_{target}_v1", buffers, given, scratch, ballast, **attributes
    )
    return [x.astype(dtype) for x, (_, dtype) in zip(found, results, strict=True)]
