"""One leaf of an accumulator: what it holds for an array of outputs, and how that changes.

Stored pickles name `Tally` and `Kind` in this module.
"""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._functions import arguments, extremes, stored_form
from jaxreduce._functions.arguments import Axis, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._functions.stored_form import OPS, VERSION, Held, Kind, as_leaf, as_records
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._lowering.bits import as_bits, from_bits
from jaxreduce._primitives import linear, records
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import add_all, converted, times, widen
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.stand_ins import far_end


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
        kind, (leaf, carrier) = Kind(names[0], jnp.dtype(names[1])), held
        is_loaded = not isinstance(leaf, jax.core.Tracer)
        return cls(kind, (stored_form.migrated(kind, leaf) if is_loaded else leaf, carrier))

    def __setstate__(self, state: dict[str, Any]) -> None:
        kind, (leaf, carrier) = state["kind"], state["held"]
        vars(self).update(kind=kind, held=(stored_form.migrated(kind, leaf), carrier))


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
        return Tally(
            kind, (jnp.full_like(like, far_end(op == "min", kind.terms), kind.terms), None)
        )
    carrier = jnp.zeros_like(like, dtypes.working(kind.terms)) if kind.is_linear else None
    like = _parts(jnp.zeros_like(like)) if kind.has_two_parts else like
    return Tally(kind, (as_leaf(kind, records.empty(layout, like)), carrier))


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


def _holds_every(dtype: DType, source: DType) -> bool:
    if source.kind == "b" or dtype.kind == "b":
        return source.kind == "b"
    if dtypes.is_inexact(source):
        sorts_fit = dtypes.is_inexact(dtype) and dtypes.is_complex(dtype) >= dtypes.is_complex(
            source
        )
        return sorts_fit and dtypes.holds(dtypes.real_of(dtype), dtypes.real_of(source))
    given = jnp.iinfo(source)
    if dtypes.is_inexact(dtype):
        return max(given.max, -given.min) <= 2 ** (jnp.finfo(dtype).nmant + 1)
    return jnp.iinfo(dtype).min <= given.min and given.max <= jnp.iinfo(dtype).max


def typed_number(kind: Kind, term: Any) -> Any:
    """A Python integer, in the dtype of the terms. Its value is not known inside `add`."""
    if type(term) is not int:
        return term
    with np.errstate(all="ignore"):
        typed = np.array(term if -(2**63) <= term < 2**64 else float(term)).astype(kind.terms)
    if typed.item() != term:
        raise ValueError(
            f"jr.Accumulator.add: `terms` is {term}, which {kind.terms} does not hold. Make the "
            "accumulator from a wider dtype."
        )
    return typed


def _as_terms(kind: Kind, a: ArrayLike) -> Array:
    x = arguments.array("Accumulator.add", a, "terms")
    # A Python float takes the dtype of what it meets, as everywhere in JAX.
    adapts = jax.typeof(x).weak_type and dtypes.is_inexact(x.dtype)
    source = (dtypes.complex_of if dtypes.is_complex(x.dtype) else dtypes.real_of)(kind.terms)
    source = source if adapts and dtypes.is_inexact(kind.terms) else x.dtype
    if not _holds_every(kind.terms, source):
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


def _extreme(kind: Kind, x: Array, axis: Any, **options: Any) -> Array:
    start = far_end(kind.op == "min", x.dtype)
    return getattr(extremes, kind.op)(x, axis, initial=start, **options)


def _combined(kind: Kind, a: Array, b: Array) -> Array:
    # Under vmap on an explicit mesh, JAX cannot stack an array that is mapped and one that is not.
    first = lax.broadcasted_iota(np.int32, (2, *[1] * a.ndim), 0) == 0
    left, right = specs.shard_alike([as_bits(a), as_bits(b)])
    pair = jnp.where(first, left[None], right[None])
    return specs.shard_leading(_extreme(kind, from_bits(pair, a.dtype), 0), specs.spec_of(a))


@public(owner="Accumulator.")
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
        return _combined(kind, value, _extreme(kind, x, groups.axes, where=groups.mask)), None
    terms = _real_terms(kind, groups, x)
    value = as_leaf(kind, records.add_terms(layout, as_records(kind, value), *terms))
    return value, None if carrier is None else _carrying(groups, _beside(carrier, value), x)


@public(owner="Accumulator.")
def merge(kind: Kind, held: tuple[Held, Held]) -> Held:
    (a, carrier), (b, other) = held
    if not (layout := kind.layout):
        return _combined(kind, a, b), None
    value = as_leaf(kind, records.merge(layout, as_records(kind, a), as_records(kind, b)))
    if carrier is None or other is None:
        return value, None
    return value, _carrying(Along(()), _beside(carrier, value), other)


def _integer_sum(kind: Kind, words: Array, dtype: DType) -> Array:
    if dtype.kind == "b":
        return words.any(-1)
    if not dtypes.is_inexact(dtype):
        return (stored_form.joined(words) if dtype.itemsize == 8 else words[..., 0]).astype(dtype)
    if kind.terms.itemsize * (1 if kind.op == "sum" else 2) >= 8:
        raise TypeError(
            f"jr.Accumulator.result: `dtype` is {dtype}, but a {kind.op} of {kind.terms} wraps "
            "at 64 bits. Convert the integer result, or make the accumulator from floats."
        )
    digits = as_leaf(kind, words).astype(np.float32)
    place = np.arange(stored_form.DIGITS).reshape(*[1] * (digits.ndim - 1), -1)
    if not dtypes.is_unsigned(kind.terms):
        digits -= jnp.where((place == place.max()) & (digits >= 2**15), np.float32(2**16), 0)
    units, real = jnp.asarray(65536.0**place, np.float32), dtypes.real_of(dtype)
    return linear.dot(digits, units, (digits.ndim - 1,), real)[..., 0].astype(dtype)


def check_range(kind: Kind, leaf: Array) -> None:
    """Raises an error if an integer sum is known, and fits its usual dtype only with x64 on."""
    usual = dtypes.promote_integers(kind.terms)
    if not kind.adds_integers or usual.itemsize == 8 or isinstance(leaf, jax.core.Tracer):
        return
    sums = np.ascontiguousarray(leaf).view(f"{usual.kind}8")
    if (beyond := sums[sums != sums.astype(usual)]).size:
        raise OverflowError(
            f"jr.Accumulator.result: the {kind.op} is {beyond[0]}, which {usual} does not hold. "
            f"Set jax_enable_x64 to get it, or pass dtype=jnp.{usual} to let it wrap."
        )


@public(owner="Accumulator.")
def result(
    kind: Kind, held: Held, dtype: DTypeLike | None, ddof: float, devices: tuple[Any, ...]
) -> Array:
    name, (value, carrier) = "Accumulator.result", held
    if not (layout := kind.layout):
        value = _extreme(kind, value, (), axis_name=devices) if devices else value
        return converted(value, arguments.dtype(name, dtype, value.dtype))
    value = records.over_devices(layout, as_records(kind, value), devices)
    if kind.adds_integers:
        wanted = arguments.dtype(name, dtype, dtypes.promote_integers(kind.terms))
        return _integer_sum(kind, value, wanted)
    usual = dtypes.inexact_of(kind.terms)
    wanted = arguments.dtype(name, dtype, usual if kind.is_linear else dtypes.real_of(usual))
    if not dtypes.is_inexact(wanted) or dtypes.is_complex(wanted) != kind.has_two_parts:
        sort = "complex" if kind.has_two_parts else "real floating-point"
        raise TypeError(f"jr.{name}: `dtype` is {wanted}. Pass a {sort} type, or None.")

    real = dtypes.real_of(wanted)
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
