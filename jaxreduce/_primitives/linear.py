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

from jaxreduce import _compat, _dtypes
from jaxreduce._arguments import Axes
from jaxreduce._call import Call, Operands, vary_alike, with_spec
from jaxreduce._dtypes import DType
from jaxreduce._elementwise import inner, keep, live, times, widen
from jaxreduce._primitive import Reduction
from jaxreduce._view import new_primitive


def total(x: Array, axes: Axes, mask: Array | None = None, devices: tuple[Any, ...] = ()) -> Array:
    """The exact sum, with the reduced axes kept."""
    if not axes and not devices:
        return keep(mask, x)
    call = Call("sum", _dtypes.term_type(x.dtype), axes, (x.dtype,), devices=devices)
    return sum_p(call, Operands(x, mask=mask))


def dot(x: Array, y: Array, axes: Axes, dtype: DType) -> Array:
    """The exact Re(sum(conj(x) y)), with the reduced axes kept."""
    return dot_p(Call("dot", _dtypes.term_type(dtype), axes, (dtype,)), Operands(x, y))


def scale_rows(x: Array, factors: Array) -> Array:
    """x * factors, whose transpose in the factors is an exact dot product with no temporary."""
    return dot(x, factors, (), x.dtype)


def count(
    mask: Array | None, shape: Sequence[Any], axes: Axes, dtype: DType, devices: Any = ()
) -> Array:
    """How many terms each output has, as floats."""
    if mask is None:
        size = math.prod([*(shape[d] for d in axes), *map(lax.axis_size, devices)])
        return _as_float(size, dtype)
    repeats = math.prod(shape[d] for d in axes if mask.shape[d] == 1)
    call = Call("sum", _dtypes.term_type(dtype), axes, (dtype,), devices=devices)
    return sum_p(call, Operands(mask)) * _as_float(repeats, dtype)


def _as_float(size: Any, dtype: DType) -> Array:
    """A size, which may be symbolic, or too large for an int32."""
    return jnp.asarray(float(size) if isinstance(size, int) else size).astype(dtype)


def broadcast(x: Array, shape: Sequence[Any], spec: Sequence[Any] | None = None) -> Array:
    """Stretches axes of size 1. `spec` gives the explicit mesh axes of the result."""
    own = tuple(jax.typeof(x).sharding.spec)
    spec = own if spec is None else tuple(spec)
    if x.shape == tuple(shape) and spec == own:
        return x
    return broadcast_p.bind(x, shape=tuple(shape), spec=spec)


def broadcast_like(x: Array, like: Array) -> Array:
    return broadcast(x, like.shape, jax.typeof(like).sharding.spec)


def stretched_axes(shape: Sequence[Any], full: Sequence[Any]) -> Axes:
    return tuple(d for d, size in enumerate(shape) if size == 1 and full[d] != 1)


def as_cotangent(value: Array, aval: Any) -> Array:
    """`value`, which has no axis that `aval` lacks, with the type of `aval`."""
    return broadcast(value.astype(aval.dtype), aval.shape, aval.sharding.spec)


def _shape_of(operands: Operands) -> tuple[int, ...]:
    avals = (getattr(x, "aval", x) for x in operands.present())
    return lax.broadcast_shapes(*(aval.shape for aval in avals))


def _sum_stand_in(call: Call, operands: Operands) -> list[Array]:
    dtype, mask = call.dtypes[0], live(call, operands)
    wide = _dtypes.working(dtype) if _dtypes.is_inexact(dtype) else dtype
    x = operands.x.astype(wide)
    terms = jnp.ones_like(x, _dtypes.real_of(wide))
    sums = [jnp.sum(keep(mask, v), call.axes, v.dtype, keepdims=True) for v in (x, terms)]
    result, size = lax.psum(sums, call.devices) if call.devices else sums
    if operands.initial is not None:
        result += operands.initial.astype(wide)
    return [result / size.astype(wide) if call.op.endswith("mean") else result]


def _sum_jvp(call: Call, operands: Operands, tangents: Operands) -> Any:
    (result,) = sum_p.bind(call, operands)
    if tangents.x is None:
        return [result], [broadcast_like(tangents.initial, result)]
    linear = Operands(tangents.x, mask=live(call, operands), initial=tangents.initial)
    return [result], sum_p.bind(call._replace(skip_nan=False), linear)


def _sum_transpose(call: Call, operands: Operands, cotangent: Array) -> Operands:
    shape, mask = _shape_of(operands), operands.mask
    found = Operands(None)
    if ad.is_undefined_primal(operands.initial):
        aval = operands.initial.aval
        share = total(cotangent, stretched_axes(aval.shape, cotangent.shape))
        found = found._replace(initial=as_cotangent(_once_over(share, aval, call.devices), aval))
    if not ad.is_undefined_primal(operands.x):
        return found

    aval = operands.x.aval
    if call.devices and not _compat.varying(aval) & set(call.devices):
        # Without shard_map's type checks, each device's copy of the result has its own cotangent.
        cotangent = total(cotangent, (), devices=call.devices)
    if call.op.endswith("mean"):
        cotangent = widen(cotangent, cotangent.dtype)
        terms = count(mask, shape, call.axes, _dtypes.real_of(cotangent.dtype), call.devices)
        cotangent = times(cotangent, 1 / jnp.maximum(terms, 1))
    (cotangent,) = vary_alike([cotangent], _compat.varying(aval))
    if stretched := stretched_axes(aval.shape, shape):
        return found._replace(x=as_cotangent(total(cotangent, stretched, mask), aval))
    return found._replace(x=as_cotangent(keep(mask, as_cotangent(cotangent, aval)), aval))


def _once_over(share: Array, aval: Any, devices: tuple[Any, ...]) -> Array:
    """`initial` is cast to vary over the devices but counts once, so one of them gets its share."""
    if not _compat.varying(aval) & set(devices):
        return share
    return keep(lax.axis_index(devices) == 0, share)


sum_p = Reduction("sum", _sum_stand_in, _sum_jvp, _sum_transpose)


def _dot_stand_in(call: Call, operands: Operands) -> list[Array]:
    x, y = (widen(v, call.dtypes[0]) for v in operands[:2])
    return [jnp.sum(inner(x, y), call.axes, keepdims=True)]


def _dot_jvp(call: Call, operands: Operands, tangents: Operands) -> Any:
    pairs = [(tangents.x, operands.y), (operands.x, tangents.y)]
    terms = [dot_p(call, Operands(x, y)) for x, y in pairs if x is not None and y is not None]
    return dot_p.bind(call, operands), [sum(terms[1:], terms[0])]


def _dot_transpose(call: Call, operands: Operands, cotangent: Array) -> Operands:
    role = 0 if ad.is_undefined_primal(operands.x) else 1
    aval, other = operands[role].aval, operands[1 - role]
    dtype = call.dtypes[0]
    if not (stretched := stretched_axes(aval.shape, _shape_of(operands))):
        spread = broadcast(widen(cotangent, dtype), aval.shape, aval.sharding.spec)
        share = times(widen(other, dtype).conj(), spread)
    elif _dtypes.is_complex(other.dtype):
        real, imag = (dot(cotangent, part, stretched, dtype) for part in (other.real, other.imag))
        share = lax.complex(real, -imag)
    else:
        # Straight into a narrower operand's dtype, where a kernel can, so as to round once.
        narrower = _dtypes.term_type(dtype) == "f64" or aval.dtype.itemsize <= 4
        result = aval.dtype if narrower else dtype
        share = dot_p(Call("dot", call.terms, stretched, (result,)), Operands(cotangent, other))
    share = as_cotangent(share, aval)
    return Operands(None, share) if role else Operands(share)


dot_p = Reduction("dot", _dot_stand_in, _dot_jvp, _dot_transpose)


def _broadcast_aval(aval: Any, *, shape: tuple[Any, ...], spec: tuple[Any, ...]) -> Any:
    return aval.update(shape=shape, sharding=with_spec([aval], spec))


def _lower_broadcast(ctx: Any, x: Any, *, shape: tuple[Any, ...], spec: tuple[Any, ...]) -> Any:
    sharding = ctx.avals_out[0].sharding
    explicit = sharding if sharding.mesh.explicit_axes else None

    def stretch(value: Array) -> Array:
        return lax.broadcast_in_dim(value, shape, range(len(shape)), out_sharding=explicit)

    return mlir.lower_fun(stretch, multiple_results=False)(ctx, x)


def _broadcast_transpose(cotangent: Any, x: Any, *, shape: Any, spec: Any) -> list[Any]:
    return [as_cotangent(total(cotangent, stretched_axes(x.aval.shape, shape)), x.aval)]


def _batch_broadcast(values: Any, dims: Any, *, shape: Any, spec: Any) -> tuple[Array, int]:
    (x,), (at,) = values, dims
    entry = jax.typeof(x).sharding.spec[at]
    return broadcast(
        x, (*shape[:at], x.shape[at], *shape[at:]), (*spec[:at], entry, *spec[at:])
    ), at


broadcast_p = new_primitive("broadcast")
broadcast_p.def_abstract_eval(_broadcast_aval)
mlir.register_lowering(broadcast_p, _lower_broadcast)
ad.deflinear2(broadcast_p, _broadcast_transpose)
batching.primitive_batchers[broadcast_p] = _batch_broadcast
