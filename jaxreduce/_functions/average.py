"""The weighted mean."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce._families.extremes import real_extreme
from jaxreduce._families.mean import weighted_mean
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._functions.pairwise import conjugate_dot
from jaxreduce._functions.sums import mean_of
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands, Outputs
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives.elementwise import exponent_of, keep, loadable, power_of_two, scaled
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.integers import in_pieces, is_long_integer
from jaxreduce._primitives.linear import broadcast_with
from jaxreduce._primitives.slopes import with_slopes


def aligned_weights(name: str, x: Array, weights: ArrayLike, axis: Axis) -> Array:
    """At the rank of `x`. Weights with the shape of `x` along the axes lie along those."""
    w = arguments.array(name, weights, "weights")
    listed = [] if axis is None else arguments.listed_axes(name, axis, x.ndim)
    if w.shape != x.shape and listed and w.shape == tuple(x.shape[d] for d in listed):
        others = [d for d in range(x.ndim) if d not in listed]
        return lax.expand_dims(jnp.transpose(w, np.argsort(listed).tolist()), others)
    sizes = (*[1] * (x.ndim - w.ndim), *w.shape)
    broadcasts = len(sizes) == x.ndim and all(
        n in (1, size) for n, size in zip(sizes, x.shape, strict=True)
    )
    # Weights that do not vary along the axes were meant for other axes.
    misplaced = w.ndim < x.ndim and w.size != 1 and listed and all(sizes[d] == 1 for d in listed)
    if misplaced or not broadcasts:
        raise ValueError(
            f"jr.{name}: `weights` has shape {w.shape}, `a` has shape {x.shape} and `axis` is "
            f"{axis}. Give the weights the shape of `a` along `axis`, or one that broadcasts to it."
        )
    return arguments.with_rank(w, x.ndim)


def _with_complex_weights(groups: Along, x: Array, w: Array, dtype: DType) -> tuple[Array, Array]:
    """The quotient of two exact sums, with weights so small that neither overflows."""
    live, real = groups.live(x), dtypes.real_of(dtype)
    x, w = (keep(live, broadcast_with(loadable(v, dtype), x)) for v in (x, w))
    start = jnp.full((1,) * x.ndim, -jnp.inf, real)
    largest = real_extreme(groups.whole(), exponent_of(w), start, lowest=False)
    count = groups.count(None, x.shape, real)
    limit = -jnp.finfo(real).minexp
    small = scaled(w, power_of_two(-jnp.clip(largest + exponent_of(count) + 4, -limit, limit)))
    weight = groups.total(small)
    scale = power_of_two(-exponent_of(weight))
    total = scaled(conjugate_dot(groups, small.conj(), x, dtype, dtype), scale)
    return with_slopes(jnp.divide, total, scaled(weight, scale)), groups.total(w)


def _with_real_weights(groups: Along, x: Array, w: Array, dtype: DType, returned: bool) -> Outputs:
    x, w = (loadable(v, dtypes.working(dtype)) for v in (x, w))
    if not (is_long_integer(x.dtype) or is_long_integer(w.dtype)):
        return weighted_mean(groups, x, w, dtype=dtype, with_weight=returned)
    groups = groups.only(groups.live(x))
    mask = None if groups.mask is None else groups.mask[..., None]
    longer = Along((*groups.axes, x.ndim), mask)

    def run(x: Array) -> Outputs:
        terms, weights, pieces = in_pieces(x, w, dtypes.FLOAT64, -1)
        terms = terms * pieces if pieces > 1 else terms  # each piece brings the whole weight
        return weighted_mean(longer, terms, weights, dtype=dtype, with_weight=returned)

    found = run(x) | ({"weight": run(jnp.zeros_like(x, dtype))["weight"]} if returned else {})
    return {name: v[..., 0] for name, v in found.items()}


def _weighted(groups: Along, x: Array, w: Array, returned: bool) -> tuple[Array, Array | None]:
    dtype = dtypes.inexact_of(jnp.result_type(x, w))
    if dtypes.is_complex(w.dtype):
        return _with_complex_weights(groups, x, w, dtype)
    first, *second = (
        _with_real_weights(groups, part, w, dtypes.real_of(dtype), returned)
        for part in ((x.real, x.imag) if dtypes.is_complex(x.dtype) else (x,))
    )
    value = lax.complex(first["value"], second[0]["value"]) if second else first["value"]
    return value, first.get("weight")


@public()
def average(
    a: ArrayLike,
    axis: Axis = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    skip_nan: bool = False,
) -> Array | tuple[Array, Array]:
    """`jax.numpy.average`: sum(a * weights) / sum(weights), rounded once.

    So constant data gives that constant, and the scale of the weights does not matter.

    >>> x, weights = jnp.array([1.0, jnp.nan, 4.0]), jnp.array([2e38, 1.0, 1e38])
    >>> print(jr.average(x, weights=weights, skip_nan=True))
    2.0
    """
    x = arguments.array("average", a)
    given = {} if weights is None else {"weights": aligned_weights("average", x, weights, axis)}
    groups, (x, *w) = arguments.operands("average", axis, where, a=x, **given)
    if arguments.static("average", "skip_nan", skip_nan):
        groups = arguments.without_nan(groups, x, dtypes.working(x.dtype))
    if w:
        result, weight = _weighted(groups, x, w[0], returned)
    else:
        result = mean_of("average", groups, x)
        weight = groups.count(
            groups.live(x), Operands(x, groups.mask).shape(), dtypes.working(result.dtype)
        )
    if not returned or weight is None:
        return squeeze(result, groups, keepdims)
    weight = jnp.broadcast_to(weight.astype(result.dtype), result.shape)
    return squeeze(result, groups, keepdims), squeeze(weight, groups, keepdims)
