"""One leaf of an accumulator: what it holds for an array of outputs, and how that changes."""

import dataclasses
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._functions import arguments, extremes, norms, sums
from jaxreduce._functions.arguments import Axis, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.records import Layout
from jaxreduce._lowering import specs
from jaxreduce._lowering.bits import as_bits, from_bits
from jaxreduce._primitives import linear, records
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import add_all, converted, times, widen
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.stand_ins import far_end

VERSION = 1
# What each op's records hold, and the operation of the kernel that rounds them.
OPS = {
    "sum": ("sums", "sum"),
    "mean": ("sums", "mean"),
    "sum_squares": ("squares", "sum_squares"),
    "l2_norm": ("squares", "l2_norm"),
    "var": ("moments", "exact_var"),
    "std": ("moments", "exact_std"),
    "min": ("", ""),
    "max": ("", ""),
}
# The records, or the result so far if that is exact, and the carrier of a tangent if there is one.
Held = tuple[Array, Array | None]


class Kind(NamedTuple):
    op: str
    terms: DType

    @property
    def layout(self) -> Layout | None:
        """None if the result so far is all that there is to hold."""
        holds, is_integer = OPS[self.op][0], not dtypes.is_inexact(self.terms)
        if not holds or (is_integer and self.op in ("sum", "sum_squares")):
            return None
        large = is_integer and self.terms.itemsize >= 4 and holds != "squares"
        return Layout.of(holds, dtypes.FLOAT64 if large else dtypes.inexact_of(self.terms))

    @property
    def is_linear(self) -> bool:
        return self.op in ("sum", "mean") and dtypes.is_inexact(self.terms)

    @property
    def has_two_parts(self) -> bool:
        return self.is_linear and dtypes.is_complex(self.terms)

    def outputs_of(self, held: Array) -> tuple[int, ...]:
        return held.shape[: held.ndim - bool(self.layout) - self.has_two_parts]

    def plainly(self, x: Array, axis: Any, **options: Any) -> Array:
        """The one-shot function, for a kind without a layout."""
        if self.op in ("min", "max"):
            return getattr(extremes, self.op)(
                x, axis, initial=far_end(self.op == "min", x.dtype), **options
            )
        return sums.sum(x, axis, **options)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Tally:
    kind: Kind
    held: Held

    def tree_flatten_with_keys(self) -> tuple[Any, tuple[str, str]]:
        op, terms = self.kind.op, self.kind.terms.name
        keys = map(jax.tree_util.DictKey, (f"{op}_{terms}_v{VERSION}", "tangent"))
        return tuple(zip(keys, self.held, strict=True)), (op, terms)

    @classmethod
    def tree_unflatten(cls, names: tuple[str, str], held: Any) -> "Tally":
        return cls(Kind(names[0], jnp.dtype(names[1])), tuple(held))


jax.export.register_pytree_node_serialization(
    Tally,
    serialized_name=f"jaxreduce.Tally.v{VERSION}",
    serialize_auxdata=lambda names: json.dumps(names).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def empty(name: str, op: str, like: Any) -> Tally:
    kind = Kind(op, jax.dtypes.canonicalize_dtype(like.dtype))
    if dtypes.is_complex(kind.terms) and OPS[op][0] not in ("sums", "squares"):
        raise TypeError(
            f"jr.{name}: `op` {op!r} takes no {kind.terms} terms. Pass their two parts."
        )
    if not (layout := kind.layout):
        fill = far_end(op == "min", kind.terms) if op in ("min", "max") else 0
        dtype = kind.terms if op in ("min", "max") else dtypes.promote_integers(kind.terms)
        return Tally(kind, (jnp.full_like(like, fill, dtype), None))
    carrier = jnp.zeros_like(like, dtypes.working(kind.terms)) if kind.is_linear else None
    like = _parts(jnp.zeros_like(like)) if kind.has_two_parts else like
    return Tally(kind, (records.empty(layout, like), carrier))


def _parts(z: Array) -> Array:
    return jnp.stack([z.real, z.imag], -1)


@differentiable
def _carrying(groups: Along, carrier: Array, x: Array) -> Array:
    """`carrier`, whose tangent gains that of the sum of `x`."""
    return carrier


@_carrying.derivative
def _(
    groups: Along, carrier: Array, x: Array, tangent: Array | None, dx: Array | None
) -> tuple[Array, Array]:
    added = (
        None
        if dx is None
        else squeeze(groups.total(widen(dx, carrier.dtype), groups.mask), groups, False)
    )
    own = None if tangent is None else widen(tangent)
    return _carrying(groups, carrier, x), add_all(
        specs.shard_alike([v for v in (own, added) if v is not None])
    )


def _beside(carrier: Array, held: Array) -> Array:
    """`carrier`, mapped and varying as the records are. JAX needs that of it, as of its tangent."""
    nothing = held[..., :0].sum(range(carrier.ndim, held.ndim))
    return carrier + nothing.astype(carrier.dtype)


@differentiable
def _constant(groups: None, x: Array, *, op: str) -> Array:
    return x


@_constant.derivative
def _(groups: None, x: Array, dx: Array, *, op: str) -> tuple[Array, Array]:
    raise NotImplementedError(
        f"jr.Accumulator: `op` {op!r} has no derivative; only 'sum' and 'mean' have. Pass its "
        "terms through jax.lax.stop_gradient, or use jr.map_reduce, which has one for every op."
    )


def _as_terms(kind: Kind, a: ArrayLike) -> Array:
    x = arguments.array("Accumulator.add", a, "terms")
    if x.dtype == kind.terms:
        return x
    with jax.numpy_dtype_promotion("standard"):
        fits = (
            not {x.dtype, kind.terms} & dtypes.NARROW
            and jnp.result_type(x, kind.terms) == kind.terms
        )
    if not fits:
        raise TypeError(
            f"jr.Accumulator.add: `terms` has dtype {x.dtype}, and the accumulator was made for "
            f"{kind.terms}. Convert the terms, or make the accumulator from their dtype."
        )
    return converted(x, kind.terms)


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


def _combined(kind: Kind, a: Array, b: Array) -> Array:
    # Under vmap on an explicit mesh, JAX cannot stack an array that is mapped and one that is not.
    first = lax.broadcasted_iota(np.int32, (2, *[1] * a.ndim), 0) == 0
    left, right = specs.shard_alike([as_bits(a), as_bits(b)])
    pair = jnp.where(first, left[None], right[None])
    return specs.shard_leading(kind.plainly(from_bits(pair, a.dtype), 0), specs.spec_of(a))


@public()
def add(kind: Kind, held: Held, a: ArrayLike, axis: Axis, where: ArrayLike | None) -> Held:
    name, (value, carrier) = "Accumulator.add", held
    groups, x = arguments.terms(name, _as_terms(kind, a), axis, where)
    shape = Operands(x, groups.mask).shape()
    if tuple(n for d, n in enumerate(shape) if d not in groups.axes) != kind.outputs_of(value):
        raise ValueError(
            f"jr.{name}: `terms` has shape {shape} and `axis` is {axis}, but the accumulator has "
            f"outputs of shape {kind.outputs_of(value)}. Name the axes along which the terms lie."
        )
    x = x if kind.is_linear else _constant(None, x, op=kind.op)
    if not (layout := kind.layout):
        if kind.op == "sum_squares":
            return _combined(
                kind, value, norms.sum_squares(x, groups.axes, where=groups.mask)
            ), None
        return _combined(kind, value, kind.plainly(x, groups.axes, where=groups.mask)), None
    value = records.add_terms(layout, value, *_real_terms(kind, groups, x))
    return value, None if carrier is None else _carrying(groups, _beside(carrier, value), x)


@public()
def merge(kind: Kind, held: tuple[Held, Held]) -> Held:
    (a, carrier), (b, other) = held
    if not (layout := kind.layout):
        return _combined(kind, a, b), None
    value = records.merge(layout, a, b)
    if carrier is None or other is None:
        return value, None
    return value, _carrying(Along(()), _beside(carrier, value), other)


@public()
def result(
    kind: Kind, held: Held, dtype: DTypeLike | None, ddof: float, devices: tuple[Any, ...]
) -> Array:
    name, (value, carrier) = "Accumulator.result", held
    if not (layout := kind.layout):
        value = kind.plainly(value, (), axis_name=devices) if devices else value
        return converted(value, arguments.dtype(name, dtype, value.dtype))
    usual = dtypes.inexact_of(kind.terms)
    wanted = arguments.dtype(name, dtype, usual if kind.is_linear else dtypes.real_of(usual))
    if not dtypes.is_inexact(wanted) or dtypes.is_complex(wanted) != kind.has_two_parts:
        sort = "complex" if kind.has_two_parts else "real floating-point"
        raise TypeError(f"jr.{name}: `dtype` is {wanted}. Pass a {sort} type, or None.")

    real, value = dtypes.real_of(wanted), records.over_devices(layout, value, devices)
    kernel = layout._replace(wide=layout.wide or real.itemsize == 8).kernel(OPS[kind.op][1])
    found = records.rounded(layout, value, kernel, real, ddof)
    if kind.has_two_parts:
        found, value = lax.complex(found[..., 0], found[..., 1]), value[..., 0, :]
    if carrier is None:
        return found
    carrier = linear.total(carrier, (), devices=devices)
    if kind.op == "mean":
        carrier = times(
            carrier, 1 / jnp.maximum(records.count(value, dtypes.real_of(carrier.dtype)), 1)
        )
    return _carrying(Along(()), found, carrier)
