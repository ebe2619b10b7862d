"""Quantile, and their derivative: it goes to the elements that equal the two chosen ones."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.quantile.unweighted import Quantile
from jaxreduce._families.quantile.weighted import WeightedQuantile
from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Operands, Outputs
from jaxreduce._kernels.labels import Result, Signature
from jaxreduce._lowering import specs
from jaxreduce._primitives import labelled, linear
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import add_all, keep, nan_where, ordinal, same, widen
from jaxreduce._primitives.groups import Along, ById
from jaxreduce._primitives.ieee import divided
from jaxreduce._primitives.slopes import sloped

QUANTILE, WORD = -1, -2  # the labels of q
# Up to so many quantiles, a mask for each takes no more memory than a search, and less time.
MOST_MASKS = 8


def _select(
    groups: Along, x: Array, q: Array, w: Array | None, method: str, scale: float, detailed: bool
) -> list[Array]:
    """The values, and perhaps the two elements and the fraction between them."""
    mask = jnp.ones((1,) * x.ndim, bool) if groups.mask is None and w is not None else groups.mask
    dtype = dtypes.inexact_of(x.dtype)
    each = labelled.along(Operands(x, w, mask).shape(), groups.axes, dtype)
    result = Result((QUANTILE, *each.labels), (len(q), *each.shape), each.dtype)
    details = [result, result, result._replace(dtype=dtypes.working(dtype).name)]
    operands, labels = Operands(x, q, mask, w).present(), tuple(range(x.ndim))
    signature = Signature(
        (labels, (QUANTILE, WORD)[: q.ndim], labels, labels)[: len(operands)],
        (result, *details * detailed),
        (*groups.axes, QUANTILE, WORD),
    )
    kind = Quantile if w is None else WeightedQuantile
    found = labelled.bind(kind(groups.axes, method, scale, groups.skip_nan), signature, operands)
    return [lax.expand_dims(v, [d + 1 for d in groups.axes]) for v in found]


def _means_by_masks(groups: Along, x: Array, dx: Array, elements: list[Array]) -> list[Array]:
    """For each of the elements, the mean of dx over the terms that equal it."""
    each, live = Along(tuple(d + 1 for d in groups.axes)), groups.live(x)

    def mean_at(element: Array) -> Array:
        chosen = same(x[None], element) | jnp.isnan(x)[None]
        chosen = chosen if live is None else chosen & live[None]
        ties = each.count(chosen, chosen.shape, x.dtype)
        return divided(each.total(dx[None], chosen), jnp.maximum(ties, 1))

    return [*map(mean_at, elements)]


def _means_by_search(groups: Along, x: Array, dx: Array, elements: list[Array]) -> list[Array]:
    """The same with no mask for each: the terms that equal an element are a segment."""
    live, wanted = groups.live(x), specs.replicated(jnp.concatenate(elements))
    shape = [x.shape[d] if d in groups.axes else n for d, n in enumerate(wanted.shape[1:])]
    shape = [*jnp.broadcast_shapes(tuple(shape), () if live is None else live.shape)]

    def in_rows(v: Array) -> Array:
        return groups.as_rows(linear.broadcast_with(v, jnp.zeros(shape, v.dtype)))[0]

    def keys_of(v: Array) -> Array:
        keys = ordinal(v)
        return keep(~jnp.isnan(v), keys, np.array(jnp.iinfo(keys.dtype).max, keys.dtype))

    wanted_keys = keys_of(wanted).reshape(len(wanted), -1)
    ordered = jnp.sort(wanted_keys, 0)

    def segments_of(keys: Array) -> Array:
        places = jax.vmap(jnp.searchsorted, 1, 1)(ordered, keys)
        is_there = jnp.take_along_axis(ordered, places, 0, "clip") == keys
        columns = lax.broadcasted_iota(places.dtype, keys.shape, 1)
        return keep(is_there, places * keys.shape[1] + columns, -1).ravel()

    ids = segments_of(keys_of(in_rows(specs.replicated(x))))
    terms = ById(
        keep(None if live is None else in_rows(specs.replicated(live)).ravel(), ids, -1),
        ordered.size,
    )
    ties = terms.count(terms.live(x), (), x.dtype)
    means = divided(terms.total(in_rows(specs.replicated(dx)).reshape(-1, 1)), jnp.maximum(ties, 1))
    found = ById(segments_of(wanted_keys), ordered.size).spread(means).reshape(wanted.shape)
    return [*map(linear.broadcast_with, jnp.split(found, len(elements)), elements)]


@differentiable
def _interval(
    groups: Along, x: Array, q: Array, w: Array | None, *, method: str, scale: float
) -> Outputs:
    if w is None:
        _, lower, upper, fraction = _select(groups, x, q, w, method, scale, detailed=True)
    else:
        lower = upper = _select(groups, x, q, w, method, scale, detailed=False)[0]
        fraction = nan_where(jnp.isnan(lower), jnp.zeros_like(widen(lower)))
    return {"lower": widen(lower), "upper": widen(upper), "fraction": fraction}


@_interval.derivative
def _(
    groups: Along, x: Array, q: Array, w: Array | None, dx: Any, dq: Any, dw: Any, **options: Any
) -> tuple[Outputs, Outputs]:
    """Equal elements share evenly, so the gradient does not depend on their order."""
    found, live = _interval(groups, x, q, w, **options), groups.live(x)
    ends, working = ("lower", "upper"), found["fraction"].dtype
    tangents = {}
    if dx is not None:
        few = not ffi.is_static((len(q), *x.shape)) or len(q) <= MOST_MASKS
        # A quantile that is NaN stands for the terms that are.
        elements = [nan_where(jnp.isnan(found["fraction"]), found[end]) for end in ends]
        means = (_means_by_masks if few else _means_by_search)(
            groups, widen(x), widen(dx), elements
        )
        tangents = dict(zip(ends, means, strict=True))
    if dq is not None and options["method"] == "interval":
        steps = groups.count(live, Operands(x, live).shape(), working) - 1
        change = keep((q >= 0) & (q <= options["scale"]), dq).astype(working)
        speed = lax.expand_dims(change / options["scale"], range(1, x.ndim + 1))
        tangents["fraction"] = speed * lax.expand_dims(steps, range(x.ndim + 1 - steps.ndim))
    return found, tangents


@differentiable
def quantiles(
    groups: Along, x: Array, q: Array, w: Array | None, *, method: str, scale: float
) -> Array:
    """The result has an axis for q, and then those of `x`."""
    return _select(groups, x, q, w, method, scale, detailed=False)[0]


@quantiles.derivative
def _(
    groups: Along,
    x: Array,
    q: Array,
    w: Array | None,
    dx: Array | None,
    dq: Array | None,
    dw: object,
    *,
    method: str,
    scale: float,
) -> tuple[Array, Array | None]:
    """d value = (1 - fraction) d lower + fraction d upper + (upper - lower) d fraction."""
    options: Any = {"method": "interval" if method == "linear" else method, "scale": scale}
    found, changes = _interval.with_tangents(groups, x, q, w, dx, dq, None, **options)
    slopes = {"lower": 1 - found["fraction"], "upper": found["fraction"]}
    if "fraction" in changes:
        slopes["fraction"] = found["upper"] - found["lower"]
    shares = [sloped(slopes[name], change) for name, change in changes.items()]
    value = quantiles(groups, x, q, w, method=method, scale=scale)
    return value, add_all(shares) if shares else None
