"""How an accumulator's leaves change with its terms, and how they give a result."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.accumulator import records, stored_form
from jaxreduce._families.accumulator.stored_form import Held, Kind, as_leaf, as_records
from jaxreduce._families.extremes import real_extreme
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._lowering.bits import as_bits, from_bits
from jaxreduce._primitives import linear
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import add_all, converted, times, widen
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.stand_ins import far_end


def empty(kind: Kind, like: Any) -> Held:
    if not (layout := kind.layout):
        return jnp.full_like(like, far_end(kind.op == "min", kind.terms), kind.terms), None
    tangent_slot = jnp.zeros_like(like, dtypes.working(kind.terms)) if kind.is_linear else None
    like = _parts(jnp.zeros_like(like)) if kind.has_two_parts else like
    return as_leaf(kind, records.empty(layout, like)), tangent_slot


def _parts(z: Array) -> Array:
    return jnp.stack([z.real, z.imag], -1)


@differentiable
def _with_tangent_of(groups: Along, tangent_slot: Array, x: Array) -> Array:
    """`tangent_slot`, whose tangent gains that of the sum of `x`."""
    return tangent_slot


@_with_tangent_of.derivative
def _(
    groups: Along, tangent_slot: Array, x: Array, tangent: Array | None, dx: Array | None
) -> tuple[Array, Array]:
    added = (
        None
        if dx is None
        else lax.squeeze(groups.total(widen(dx, tangent_slot.dtype), groups.mask), groups.axes)
    )
    own = None if tangent is None else widen(tangent)
    return _with_tangent_of(groups, tangent_slot, x), add_all(
        specs.shard_alike([v for v in (own, added) if v is not None])
    )


def _beside(tangent_slot: Array, held: Array) -> Array:
    """The slot, mapped and varying as the records are. JAX needs that of it, as of its tangent."""
    nothing = held[..., :0].sum(range(tangent_slot.ndim, held.ndim))
    return tangent_slot + nothing.astype(tangent_slot.dtype)


@differentiable
def _constant(groups: None, x: Array, *, op: str) -> Array:
    return x


@_constant.derivative
def _(groups: None, x: Array, dx: Array, *, op: str) -> tuple[Array, Array]:
    raise NotImplementedError(
        f"jr.Accumulator: `op` {op!r} has no derivative; only 'sum' and 'mean' have. Pass its "
        "terms through jax.lax.stop_gradient, or use jr.map_reduce, which has one for every op."
    )


def _real_terms(kind: Kind, groups: Along, x: Array) -> tuple[Operands[Array], tuple[int, ...]]:
    """A term that no double holds becomes two, along one more axis."""
    if dtypes.is_complex(x.dtype):
        x = _parts(x)
    elif kind.op == "mean" and x.dtype.itemsize == 8 and not dtypes.is_inexact(x.dtype):
        low = x & 0xFFFFFFFF
        x = jnp.stack([x - low, low], -1).astype(np.float64) * 2  # the count doubles too
    else:
        return Operands(x, None, groups.mask), groups.axes
    axes = groups.axes if kind.has_two_parts else (*groups.axes, x.ndim - 1)
    return Operands(x, None, None if groups.mask is None else groups.mask[..., None]), axes


def _extreme(kind: Kind, groups: Along, x: Array) -> Array:
    start = jnp.full((1,) * x.ndim, far_end(kind.op == "min", x.dtype), x.dtype)
    return lax.squeeze(real_extreme(groups, x, start, lowest=kind.op == "min"), groups.axes)


def _combined(kind: Kind, a: Array, b: Array) -> Array:
    # Under vmap on an explicit mesh, JAX cannot stack an array that is mapped and one that is not.
    first = lax.broadcasted_iota(np.int32, (2, *[1] * a.ndim), 0) == 0
    left, right = specs.shard_alike([as_bits(a), as_bits(b)])
    pair = jnp.where(first, left[None], right[None])
    return specs.shard_leading(
        _extreme(kind, Along((0,)), from_bits(pair, a.dtype)), specs.spec_of(a)
    )


def add(kind: Kind, held: Held, groups: Along, x: Array) -> Held:
    value, tangent_slot = held
    x = x if kind.is_linear else _constant(None, x, op=kind.op)
    if not (layout := kind.layout):
        return _combined(kind, value, _extreme(kind, groups, x)), None
    terms = _real_terms(kind, groups, x)
    value = as_leaf(kind, records.add_terms(layout, as_records(kind, value), *terms))
    return value, None if tangent_slot is None else _with_tangent_of(
        groups, _beside(tangent_slot, value), x
    )


def merge(kind: Kind, first: Held, second: Held) -> Held:
    (a, tangent_slot), (b, other) = first, second
    if not (layout := kind.layout):
        return _combined(kind, a, b), None
    value = as_leaf(kind, records.merge(layout, as_records(kind, a), as_records(kind, b)))
    if tangent_slot is None or other is None:
        return value, None
    return value, _with_tangent_of(Along(()), _beside(tangent_slot, value), other)


def _integer_sum(kind: Kind, words: Array, dtype: DType) -> Array:
    if dtype.kind == "b":
        return words.any(-1)
    if not dtypes.is_inexact(dtype):
        return (stored_form.joined(words) if dtype.itemsize == 8 else words[..., 0]).astype(dtype)
    digits = as_leaf(kind, words).astype(np.float32)
    place = np.arange(stored_form.DIGITS).reshape(*[1] * (digits.ndim - 1), -1)
    if not dtypes.is_unsigned(kind.terms):
        digits -= jnp.where((place == place.max()) & (digits >= 2**15), np.float32(2**16), 0)
    units, real = jnp.asarray(65536.0**place, np.float32), dtypes.real_of(dtype)
    return linear.dot(digits, units, (digits.ndim - 1,), real)[..., 0].astype(dtype)


def result(kind: Kind, held: Held, dtype: DType, ddof: float, devices: tuple[Any, ...]) -> Array:
    value, tangent_slot = held
    if not (layout := kind.layout):
        return converted(
            _extreme(kind, Along((), devices=devices), value) if devices else value, dtype
        )
    value = records.over_devices(layout, as_records(kind, value), devices)
    if kind.adds_integers:
        return _integer_sum(kind, value, dtype)
    real = dtypes.real_of(dtype)
    kernel = layout._replace(wide=layout.wide or real.itemsize == 8).kernel(kind.op)
    found = records.rounded(layout, value, kernel, real, ddof)
    if kind.has_two_parts:
        found, value = lax.complex(found[..., 0], found[..., 1]), value[..., 0, :]
    if tangent_slot is None:
        return found
    tangent_slot = linear.total(tangent_slot, (), devices=devices)
    if kind.op == "mean":
        tangent_slot = times(
            tangent_slot,
            1 / jnp.maximum(records.count(value, dtypes.real_of(tangent_slot.dtype)), 1),
        )
    return _with_tangent_of(Along(()), found, tangent_slot)
