"""Reorders axes and adds ones of size 1, like `transpose` and `expand_dims`.

Under vmap those two move the mapped axis to the front, which would hide from a reduction's batching
rule where the axis lies in memory. This leaves it in place.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from jaxreduce._kernels.labels import Labels
from jaxreduce._primitives.base import new_primitive

Sources = tuple[int | None, ...]


def view(x: Array, sources: Sequence[int | None]) -> Array:
    """Axis d of the result is axis `sources[d]` of `x`, or a new one where that is None."""
    return x if list(sources) == list(range(x.ndim)) else view_p.bind(x, sources=tuple(sources))


def _sources(labels: Labels, wanted: Labels) -> Sources:
    kept = [label for label in labels if label in wanted]
    return tuple(kept.index(label) if label in kept else None for label in wanted)


def relabelled(x: Any, labels: Labels, wanted: Labels) -> Any:
    """With the dimensions that are wanted. Those that come or go have size 1.

    `x` may be the unknown operand of a transposition, if none go.
    """
    if len(labels) == len(wanted) and all(
        old == new or (old not in wanted and new not in labels)
        for old, new in zip(labels, wanted, strict=True)
    ):
        return x
    if ad.is_undefined_primal(x):
        return ad.UndefinedPrimal(_aval(x.aval, sources=_sources(labels, wanted)))
    unwanted = [d for d, label in enumerate(labels) if label not in wanted]
    return view(lax.squeeze(x, unwanted), _sources(labels, wanted))


def _new_axes(sources: Sources) -> list[int]:
    return [d for d, source in enumerate(sources) if source is None]


def _apply(x: Array, *, sources: Sources) -> Array:
    return lax.expand_dims(
        lax.transpose(x, [d for d in sources if d is not None]), _new_axes(sources)
    )


def _aval(aval: Any, *, sources: Sources) -> Any:
    spec = [None if d is None else aval.sharding.spec[d] for d in sources]
    return aval.update(
        shape=tuple(1 if d is None else aval.shape[d] for d in sources),
        sharding=aval.sharding.update(spec=jax.sharding.PartitionSpec(*spec)),
    )


def _transpose(cotangent: Array, x: Any, *, sources: Sources) -> list[Array]:
    old = [d for d in sources if d is not None]
    return [view(lax.squeeze(cotangent, _new_axes(sources)), [old.index(d) for d in sorted(old)])]


def _batch(values: Sequence[Array], dims: Any, *, sources: Sources) -> tuple[Array, int]:
    (x,), (dim,) = values, dims
    places = [d for d, source in enumerate(sources) if source is not None]
    at = [*places, len(sources)][dim]
    shifted = [d if d is None else d + (d >= dim) for d in sources]
    return view(x, [*shifted[:at], dim, *shifted[at:]]), at


view_p = new_primitive("view")
view_p.def_abstract_eval(_aval)
mlir.register_lowering(view_p, mlir.lower_fun(_apply, multiple_results=False))
ad.deflinear2(view_p, _transpose)
batching.primitive_batchers[view_p] = _batch
