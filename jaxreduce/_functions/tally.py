"""The checks of an accumulator's arguments, for one of its arrays of outputs.

Stored pickles name `Tally` and `Kind` in this module, and stored key paths begin with `tallies`. So
those names stay. A tally is what an accumulator holds for one array.
"""

import dataclasses
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._families import accumulator
from jaxreduce._families.accumulator import stored_form
from jaxreduce._families.accumulator.stored_form import (
    OPS,
    VERSION,
    Held,
    Kind,
)
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives.elementwise import converted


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
        kind, (leaf, tangent_slot) = Kind(names[0], jnp.dtype(names[1])), held
        is_loaded = not isinstance(leaf, jax.core.Tracer)
        return cls(kind, (stored_form.migrated(kind, leaf) if is_loaded else leaf, tangent_slot))

    def __reduce__(self) -> Any:
        return Tally.tree_unflatten, (self.tree_flatten_with_keys()[1], self.held)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For a pickle of release 0.1."""
        kind, (leaf, tangent_slot) = state["kind"], state["held"]
        vars(self).update(kind=kind, held=(stored_form.migrated(kind, leaf), tangent_slot))


jax.export.register_pytree_node_serialization(
    Tally,
    serialized_name=f"jaxreduce.Tally.v{VERSION}",
    serialize_auxdata=lambda names: json.dumps(names).encode(),
    deserialize_auxdata=lambda text: tuple(json.loads(text)),
)


def empty(name: str, op: str, like: Any) -> Tally:
    kind = Kind(op, jax.dtypes.canonicalize_dtype(like.dtype))
    if dtypes.is_complex(kind.terms) and OPS[op] not in ("sums", "squares"):
        raise TypeError(
            f"jr.{name}: `op` {op!r} takes no {kind.terms} terms. Pass their two parts."
        )
    return Tally(kind, accumulator.empty(kind, like))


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


@public(owner="Accumulator.")
def add(kind: Kind, held: Held, a: ArrayLike, axis: Axis, where: ArrayLike | None) -> Held:
    name, value = "Accumulator.add", held[0]
    groups, x = arguments.terms(name, _as_terms(kind, a), axis, where)
    shape = Operands(x, groups.mask).shape()
    if tuple(n for d, n in enumerate(shape) if d not in groups.axes) != kind.outputs_of(value):
        raise ValueError(
            f"jr.{name}: `terms` has shape {shape} and `axis` is {axis}, but the accumulator has "
            f"outputs of shape {kind.outputs_of(value)}. Name the axes along which the terms lie."
        )
    return accumulator.add(kind, held, groups, x)


@public(owner="Accumulator.")
def merge(kind: Kind, held: tuple[Held, Held]) -> Held:
    return accumulator.merge(kind, *held)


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
    name, inexact = "Accumulator.result", dtypes.inexact_of(kind.terms)
    if not kind.layout:
        usual = kind.terms
    elif kind.adds_integers:
        usual = dtypes.promote_integers(kind.terms)
    else:
        usual = inexact if kind.is_linear else dtypes.real_of(inexact)
    wanted = arguments.dtype(name, dtype, usual)
    is_float = dtypes.is_inexact(wanted)
    if (
        kind.adds_integers
        and is_float
        and kind.terms.itemsize * (1 if kind.op == "sum" else 2) >= 8
    ):
        raise TypeError(
            f"jr.{name}: `dtype` is {wanted}, but a {kind.op} of {kind.terms} wraps at 64 bits. "
            "Convert the integer result, or make the accumulator from floats."
        )
    rounds = kind.layout and not kind.adds_integers
    if rounds and (not is_float or dtypes.is_complex(wanted) != kind.has_two_parts):
        sort = "complex" if kind.has_two_parts else "real floating-point"
        raise TypeError(f"jr.{name}: `dtype` is {wanted}. Pass a {sort} type, or None.")
    return accumulator.result(kind, held, wanted, ddof, devices)
