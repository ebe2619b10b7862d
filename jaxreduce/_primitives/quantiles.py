"""Quantiles, and their derivative: it goes to the elements that equal the two chosen ones."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.labels import Result, Signature
from jaxreduce._lowering import specs
from jaxreduce._lowering.platforms import native
from jaxreduce._lowering.quantiles import Quantiles, as_floats, sort_floats
from jaxreduce._primitives import labelled
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import (
    add_all,
    exponent_of,
    keep,
    nan_where,
    power_of_two,
    same,
    scaled,
    widen,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.running_sums import running_sums

QUANTILE, WORD = -1, -2  # the labels of q
quantiles_p = labelled.new_labelled("quantiles")


def _select(
    groups: Along, x: Array, q: Array, method: str, scale: float, detailed: bool
) -> list[Array]:
    each = labelled.along(Operands(x, groups.mask).shape(), groups.axes, x.dtype)
    result = Result((QUANTILE, *each.labels), (len(q), *each.shape), each.dtype)
    details = [result, result, result._replace(dtype=dtypes.working(x.dtype).name)]
    operands, labels = Operands(x, q, groups.mask).present(), tuple(range(x.ndim))
    signature = Signature(
        (labels, (QUANTILE, WORD)[: q.ndim], labels)[: len(operands)],
        (result, *details * detailed),
        (*groups.axes, QUANTILE, WORD),
    )
    return labelled.bind(
        quantiles_p, Quantiles(groups.axes, method, scale, groups.skip_nan), signature, operands
    )


def _select_by_weight(groups: Along, x: Array, q: Array, w: Array, scale: float) -> list[Array]:
    """The least element at which the cumulative weight reaches q of the total."""
    shape, dtype, working = Operands(x, w, groups.mask).shape(), x.dtype, w.dtype
    kept = [size for d, size in enumerate(shape) if d not in groups.axes]

    def as_columns(v: Array) -> Array:
        moved = jnp.moveaxis(
            jnp.broadcast_to(specs.replicated(v), shape), groups.axes, range(len(groups.axes))
        )
        columns = moved.reshape(math.prod(shape[d] for d in groups.axes), *kept)
        return columns if len(columns) else jnp.zeros((1, *kept), v.dtype)

    live = groups.live(x)
    refused = as_columns(keep(live, ~(w >= 0) | jnp.isnan(x), False)).any(0)
    x, w = as_columns(native(x)), as_columns(keep(live, w))
    w = scaled(w, power_of_two(-exponent_of(w.max(0))))
    x, w = sort_floats(x, w == 0, 0, w)
    reached = running_sums(w, 0, working, reverse=False)
    target = lax.expand_dims(jnp.clip(as_floats(q, working), 0, scale), range(1, x.ndim + 1))
    ranks = (reached / reached[-1] < target / scale).sum(1)
    found = jnp.take_along_axis(x, ranks, 0)
    fraction = nan_where(
        refused | jnp.isnan(found) | jnp.isnan(target[:, 0]), jnp.zeros(found.shape, working)
    )
    found = nan_where(jnp.isnan(fraction), found).astype(dtype)
    return [found, found, found, fraction]


def _find(
    groups: Along,
    x: Array,
    q: Array,
    w: Array | None,
    method: str,
    scale: float,
    detailed: bool = False,
) -> list[Array]:
    x, q, w = lax.stop_gradient((x, q, w))
    found = (
        _select(groups, x, q, method, scale, detailed)
        if w is None
        else _select_by_weight(groups, x, q, w, scale)
    )
    return [lax.expand_dims(v, [d + 1 for d in groups.axes]) for v in found]


@differentiable
def quantiles(
    groups: Along, x: Array, q: Array, w: Array | None, *, method: str, scale: float
) -> Array:
    """The result has an axis for q, and then those of `x`."""
    return _find(groups, x, q, w, method, scale)[0]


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
    """Equal elements share evenly, so the gradient does not depend on their order."""
    _, lower, upper, fraction = _find(groups, x, q, w, method, scale, detailed=True)
    live, working = groups.live(x), fraction.dtype
    each = Along(tuple(d + 1 for d in groups.axes))

    def mean_at(element: Array, dx: Array) -> Array:
        chosen = same(x[None], element) | jnp.isnan(x)[None]
        chosen = chosen if live is None else chosen & live[None]
        return each.total(dx[None], chosen) / jnp.maximum(
            each.count(chosen, chosen.shape, working), 1
        )

    shares = []
    if dx is not None:
        shares += [mean_at(lower, widen(dx)) * (1 - fraction), mean_at(upper, widen(dx)) * fraction]
    if dq is not None and method == "linear":
        steps = groups.count(live, Operands(x, live).shape(), working) - 1
        gap = keep(fraction != 0, widen(upper) - widen(lower))
        shares.append(
            gap * (steps / scale) * lax.expand_dims(dq.astype(working), range(1, x.ndim + 1))
        )
    value = quantiles(groups, x, q, w, method=method, scale=scale)
    return value, add_all(shares) if shares else None
