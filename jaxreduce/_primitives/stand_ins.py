"""What stand-ins are made of. On a platform without our kernels, they give a kernel's outputs from
XLA's own operations. Each is written once, over a XlaReductions.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Call, Operands, Outputs, Shape
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering.operations import NO_STAND_IN
from jaxreduce._primitives.elementwise import both, keep, widen


class XlaReductions(NamedTuple):
    """XLA's reductions over the elements that count, and the way back from a result to them."""

    sum: Callable[[Array], Array]
    prod: Callable[[Array], Array]
    min: Callable[[Array], Array]
    max: Callable[[Array], Array]
    spread: Callable[[Array], Array]
    shape: Shape  # of the elements

    def size(self, dtype: DType) -> Array:
        return self.sum(jnp.ones(self.shape, dtypes.real_of(dtype)))


# Its operands are in the dtype to compute in, which for floats is the working precision.
StandIn = Callable[[XlaReductions, Call, Operands[Array]], Outputs]
_BY_OP: dict[str, StandIn] = {}


def stands_in_for(*ops: str) -> Callable[[StandIn], None]:
    return lambda stand_in: _BY_OP.update(dict.fromkeys(ops, stand_in))


def far_end(lowest: bool, dtype: DType) -> Any:
    """The value that every other beats, as the least or as the greatest."""
    if dtype.kind == "b":
        return np.bool_(lowest)
    if dtypes.is_inexact(dtype):
        info = jnp.finfo(dtype)
        has_infinity = np.isinf(np.array(np.inf).astype(dtype))
        ends = (np.inf, -np.inf) if has_infinity else (info.max, info.min)
        return dtypes.native(dtype).type(ends[not lowest])
    return dtypes.native(dtype).type(jnp.iinfo(dtype).max if lowest else jnp.iinfo(dtype).min)


def _run(xla: XlaReductions, call: Call, operands: Operands[Array]) -> list[Array]:
    operands = operands._replace(mask=None)
    if call.kernel.variant == "packed":
        operands = Operands(operands.x.real, operands.x.imag)
    if dtypes.is_inexact(call.dtype):
        operands = operands.map(lambda x: widen(x, call.dtype))
    if call.kernel.op not in _BY_OP:
        raise NotImplementedError(NO_STAND_IN)
    found = _BY_OP[call.kernel.op](xla, call, operands)
    return [found[name].astype(dtype) for name, dtype in call.outputs]


def along_axes(call: Call, operands: Operands[Array]) -> list[Array]:
    shape = operands.shape()
    counts = both(operands.mask, ~jnp.isnan(operands.x) if call.skip_nan else None)

    def reduce(function: Callable[..., Array], identity: Callable[[DType], Any], x: Array) -> Array:
        fill = x.dtype.type(identity(x.dtype))
        terms = jnp.broadcast_to(keep(counts, x, fill), shape)
        return function(terms, call.axes, keepdims=True, initial=fill).astype(x.dtype)

    def across(
        collective: Callable[..., Array], function: Any, identity: Any
    ) -> Callable[[Array], Array]:
        local = functools.partial(reduce, function, identity)
        return (lambda x: collective(local(x), call.devices)) if call.devices else local

    xla = XlaReductions(
        across(lax.psum, jnp.sum, lambda _: 0),
        functools.partial(reduce, jnp.prod, lambda _: 1),
        across(lax.pmin, jnp.min, functools.partial(far_end, True)),
        across(lax.pmax, jnp.max, functools.partial(far_end, False)),
        lambda x: x,
        shape,
    )
    results = _run(xla, call, operands)
    return [jnp.broadcast_to(x, call.result_shape(operands)) for x in results]


def by_index(call: Call, data: Array, index: Array, initial: Array | None) -> list[Array]:
    """`index` is -1 for a row that is dropped."""
    segments = call.segments
    reductions = (
        jax.ops.segment_sum,
        jax.ops.segment_prod,
        jax.ops.segment_min,
        jax.ops.segment_max,
    )
    add, multiply, least, greatest = (
        functools.partial(function, segment_ids=index, num_segments=segments)
        for function in reductions
    )
    xla = XlaReductions(add, multiply, least, greatest, lambda x: x[index], data.shape)
    if 0 in (segments, data.shape[1]):
        return [jnp.zeros((segments, data.shape[1]), dtype) for _, dtype in call.outputs]
    return _run(xla, call, Operands(data, initial=initial))
