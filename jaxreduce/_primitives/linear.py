"""The primitives that derivative rules are made of: sums, dot products and broadcasts.

Each transposes to the others, so the sums of every order of derivative are exact.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from jaxreduce import _compat
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Axes, Call, Operands, Outputs, Shape
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._primitives.base import new_primitive
from jaxreduce._primitives.elementwise import add_all, both, by_parts, inner, keep, times, widen
from jaxreduce._primitives.ieee import divided
from jaxreduce._primitives.reduce import LINEAR, reduce
from jaxreduce._primitives.slopes import sloped
from jaxreduce._primitives.stand_ins import XlaReductions, stands_in_for


def sum_call(axes: Axes, dtype: DType, devices: tuple[Any, ...] = ()) -> Call:
    return Call(find("sum", dtype), axes, (("value", dtype),), devices=devices)


def total(x: Array, axes: Axes, mask: Array | None = None, devices: tuple[Any, ...] = ()) -> Array:
    """The exact sum, with the reduced axes kept."""
    if not axes and not devices:
        return keep(mask, x)
    return reduce(sum_call(axes, x.dtype, devices), Operands(x, mask=mask))["value"]


def dot(
    x: Array,
    y: Array,
    axes: Axes,
    dtype: DType,
    read_as: DType | None = None,
    devices: tuple[Any, ...] = (),
) -> Array:
    """The exact Re(sum(conj(x) y)), with the reduced axes kept."""
    kernel = find("dot", dtype if read_as is None else read_as)
    return reduce(Call(kernel, axes, (("value", dtype),), devices=devices), Operands(x, y))["value"]


def count(mask: Array | None, shape: Shape, axes: Axes, dtype: DType, devices: Any = ()) -> Array:
    """How many terms each output has, as floats."""
    if mask is None:
        size = math.prod([*(shape[d] for d in axes), *map(lax.axis_size, devices)])
        return _as_float(size, dtype)
    repeats = math.prod(shape[d] for d in axes if mask.shape[d] == 1)
    found = reduce(sum_call(axes, dtype, devices), Operands(mask))["value"]
    return found * _as_float(repeats, dtype)


def _as_float(size: Any, dtype: DType) -> Array:
    """A size, which may be symbolic, or too large for an int32."""
    return jnp.asarray(float(size) if isinstance(size, int) else size).astype(dtype)


def broadcast(x: Array, shape: Shape, spec: Sequence[Any] | None = None) -> Array:
    """Stretches axes of size 1. `spec` gives the explicit mesh axes of the result."""
    spec = specs.spec_of(x) if spec is None else tuple(spec)
    if x.shape == tuple(shape) and spec == specs.spec_of(x):
        return x
    return broadcast_p.bind(x, shape=tuple(shape), spec=spec)


def broadcast_with(x: Array, *others: Array) -> Array:
    """`x` with the shape and the sharding that it and the others broadcast to."""
    avals = [jax.typeof(v) for v in (*others, x)]
    return broadcast(x, lax.broadcast_shapes(*(a.shape for a in avals)), specs.common_spec(avals))


def stretched_axes(shape: Shape, full: Shape) -> Axes:
    return tuple(d for d, size in enumerate(shape) if size == 1 and full[d] != 1)


def ordering_zeros(dx: Array, weights: Array, never: Array) -> Array:
    """Zeros like `weights`, given a mask that is all false in a way that XLA cannot see.

    Transposed, they make the gradient of x wait for the sum that gives the gradient of the weights.
    It can then overwrite the terms of that sum, which spares a copy of them.
    """
    return total(dx, stretched_axes(weights.shape, dx.shape), never)


def _as_cotangent(value: Array, aval: Any) -> Array:
    """`value`, which has no axis that `aval` lacks, with the type of `aval`."""
    return broadcast(value.astype(aval.dtype), aval.shape, aval.sharding.spec)


def _shape_of(operands: Operands[Any]) -> Shape:
    return operands.map(lambda x: getattr(x, "aval", x)).shape()


@stands_in_for("sum", "mean", "mean_or_zero")
def _(xla: XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    if not dtypes.is_inexact(call.dtype):
        operands = operands.map(lambda x: x.astype(dtypes.native(call.dtype)))
    value = add_all([xla.sum(operands.x), operands.initial])
    if call.kernel.divides:
        size = jnp.maximum(xla.size(value.dtype), int(call.kernel.empty_is_zero))
        value /= size.astype(value.dtype)
    return {"value": value}


def _sum_tangent(call: Call, operands: Operands[Array], tangents: Operands[Any]) -> Array:
    """d sum(x) = sum(dx), over the elements that count."""
    if tangents.x is None:
        assert tangents.initial is not None
        return broadcast_with(tangents.initial, reduce(call, operands)["value"])
    mask = both(operands.mask, ~jnp.isnan(operands.x) if call.skip_nan else None)
    return reduce(call._replace(skip_nan=False), tangents._replace(mask=mask))["value"]


def on_each_device(cotangent: Array, aval: Any, devices: tuple[Any, ...]) -> Array:
    """The cotangent of a sum over `devices`, for an operand of type `aval`."""
    if devices and not _compat.varying(aval) & set(devices):
        # Without shard_map's type checks, each device's copy of the result has its own cotangent.
        cotangent = total(cotangent, (), devices=devices)
    return specs.vary_alike([cotangent], _compat.varying(aval))[0]


def _sum_transpose(call: Call, operands: Operands[Any], cotangent: Array) -> Operands[Any]:
    shape, mask = _shape_of(operands), operands.mask
    found: Operands[Any] = Operands(None)
    if isinstance(operands.initial, ad.UndefinedPrimal):
        aval = operands.initial.aval
        share = total(cotangent, stretched_axes(aval.shape, cotangent.shape))
        found = found._replace(initial=_as_cotangent(_once_over(share, aval, call.devices), aval))
    if not ad.is_undefined_primal(operands.x):
        return found

    aval = operands.x.aval
    cotangent = on_each_device(cotangent, aval, call.devices)
    if call.kernel.divides:
        cotangent = widen(cotangent)
        size = count(mask, shape, call.axes, dtypes.real_of(cotangent.dtype), call.devices)
        cotangent = times(cotangent, divided(1, jnp.maximum(size, 1)))
    if stretched := stretched_axes(aval.shape, shape):
        return found._replace(x=_as_cotangent(total(cotangent, stretched, mask), aval))
    return found._replace(x=_as_cotangent(keep(mask, _as_cotangent(cotangent, aval)), aval))


def _once_over(share: Array, aval: Any, devices: tuple[Any, ...]) -> Array:
    """`initial` is cast to vary over the devices but counts once, so one of them gets its share."""
    if not _compat.varying(aval) & set(devices):
        return share
    return keep(lax.axis_index(devices) == 0, share)


LINEAR["sum"] = LINEAR["mean"] = _sum_tangent, _sum_transpose


@stands_in_for("dot")
def _(xla: XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    if not dtypes.is_inexact(call.dtype):
        operands = operands.map(lambda x: x.astype(dtypes.native(call.dtype)))
    return {"value": xla.sum(inner(*operands.present()))}


def _dot_tangent(call: Call, operands: Operands[Array], tangents: Operands[Any]) -> Array:
    """d dot(x, y) = dot(dx, y) + dot(x, dy)."""
    pairs = [(tangents.x, operands.y), (operands.x, tangents.y)]
    shares = [reduce(call, Operands(x, y)) for x, y in pairs if x is not None and y is not None]
    return add_all([share["value"] for share in shares])


def _dot_transpose(call: Call, operands: Operands[Any], cotangent: Array) -> Operands[Any]:
    in_x = ad.is_undefined_primal(operands.x)
    unknown, other = operands.present()[:: 1 if in_x else -1]
    aval, dtype = unknown.aval, call.dtype
    cotangent = on_each_device(cotangent, aval, call.devices)
    if not (stretched := stretched_axes(aval.shape, _shape_of(operands))):
        spread = broadcast(widen(cotangent, dtype), aval.shape, aval.sharding.spec)
        share = by_parts(lambda part: sloped(part, spread), widen(other, dtype).conj())
    else:
        # Straight into a narrower operand's dtype, where a kernel can, so as to round once.
        read_as, own = call.kernel.term_dtype, dtypes.real_of(aval.dtype)
        result = own if own.itemsize <= read_as.itemsize else dtype
        parts = [other.real, -other.imag] if dtypes.is_complex(other.dtype) else [other]
        share, *imaginary = (dot(cotangent, part, stretched, result, read_as) for part in parts)
        share = lax.complex(share, *imaginary) if imaginary else share
    share = _as_cotangent(share, aval)
    return Operands(share) if in_x else Operands(None, share)


LINEAR["dot"] = _dot_tangent, _dot_transpose


def _broadcast_aval(aval: Any, *, shape: Shape, spec: tuple[Any, ...]) -> Any:
    mesh = jax.sharding.get_abstract_mesh() if aval.sharding.mesh.empty else aval.sharding.mesh
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    return aval.update(shape=shape, sharding=sharding)


def _lower_broadcast(ctx: Any, x: Any, *, shape: Shape, spec: tuple[Any, ...]) -> Any:
    sharding = ctx.avals_out[0].sharding
    explicit = sharding if sharding.mesh.explicit_axes else None

    def stretch(value: Array) -> Array:
        return lax.broadcast_in_dim(value, shape, range(len(shape)), out_sharding=explicit)

    return mlir.lower_fun(stretch, multiple_results=False)(ctx, x)


def _broadcast_transpose(cotangent: Any, x: Any, *, shape: Any, spec: Any) -> list[Any]:
    return [_as_cotangent(total(cotangent, stretched_axes(x.aval.shape, shape)), x.aval)]


def _batch_broadcast(values: Any, dims: Any, *, shape: Any, spec: Any) -> tuple[Array, int]:
    (x,), (at,) = values, dims
    shape = (*shape[:at], x.shape[at], *shape[at:])
    return broadcast(x, shape, (*spec[:at], specs.spec_of(x)[at], *spec[at:])), at


broadcast_p = new_primitive("broadcast")
broadcast_p.def_abstract_eval(_broadcast_aval)
mlir.register_lowering(broadcast_p, _lower_broadcast)
ad.deflinear2(broadcast_p, _broadcast_transpose)
batching.primitive_batchers[broadcast_p] = _batch_broadcast
