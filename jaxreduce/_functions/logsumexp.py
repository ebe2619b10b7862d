"""logsumexp, the softmaxes and the cross-entropy."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce._families import logical
from jaxreduce._families import logsumexp as rules
from jaxreduce._families.logsumexp.weighted import (
    complex_drops,
    complex_exp,
    complex_peak,
    complex_sum,
    weighted_logsumexp,
)
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis, AxisName, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._primitives.elementwise import converted, direction, keep, loadable, nan_where, widen
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.segments import as_index, wrapped
from jaxreduce._primitives.slopes import with_slopes


def _complex_logsumexp(groups: Along, z: Array, b: Array | None = None) -> tuple[Array, Array]:
    """The logarithm of the sum, and the sum's direction."""
    groups = groups.only(None if b is None else b != 0)
    peak = complex_peak(groups, z).astype(z.dtype)
    terms = complex_exp(groups, z, keep(groups.mask, z - peak))
    whole, log_sum = complex_sum(
        groups, terms if b is None else with_slopes(jnp.multiply, terms, keep(groups.mask, b))
    )
    return peak + log_sum, direction(whole)


@public()
def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
    *,
    axis_name: AxisName | None = None,
) -> Array | tuple[Array, Array]:
    """`jax.nn.logsumexp`, with finite gradients where a whole slice is -inf.

    >>> print(f"{jr.logsumexp(jnp.array([0.0, -20.0])):.5e}")
    2.06115e-09
    """
    given = {"a": arguments.array("logsumexp", a)}
    if b is not None:
        given["b"] = arguments.array("logsumexp", b, "b")
    dtype = dtypes.inexact_of(jnp.result_type(*given.values()))
    groups, arrays = arguments.operands("logsumexp", axis, where, **given)
    groups = arguments.over_devices("logsumexp", groups, axis_name)

    if dtypes.is_complex(dtype):
        value, sign = _complex_logsumexp(groups, *(converted(x, dtype) for x in arrays))
        value = value.real if return_sign else value
    elif b is None:
        value = rules.logsumexp(groups, loadable(arrays[0], dtype), dtype=dtype)["value"]
        sign = jnp.where(jnp.isnan(value), value, (value != -jnp.inf).astype(dtype))
    else:
        found = weighted_logsumexp(groups, *(loadable(x, dtype) for x in arrays), dtype=dtype)
        value, sign = found["value"], jnp.sign(found["scaled_sum"])
        if not return_sign:  # the logarithm of a negative sum is NaN, and so is its gradient
            undefined = with_slopes(jnp.multiply, value, nan_where(sign < 0, jnp.ones_like(value)))
            value = jnp.where(sign < 0, undefined, value)
    if not return_sign:
        return squeeze(value, groups, keepdims)
    return squeeze(value, groups, keepdims), squeeze(sign.astype(dtype), groups, keepdims)


@public()
def logmeanexp(
    x: ArrayLike, axis: Axis = None, where: ArrayLike | None = None, keepdims: bool = False
) -> Array:
    """`jax.nn.logmeanexp`: `logsumexp`, less the logarithm of the number of terms.

    >>> print(f"{jr.logmeanexp(jnp.array([1000.0, 1000.0])):.2f}")
    1000.00
    """
    groups, (a,) = arguments.operands(
        "logmeanexp", axis, where, x=arguments.array("logmeanexp", x, "x")
    )
    total: Any = logsumexp(widen(a), groups.axes, keepdims=True, where=groups.mask)
    count = groups.count(groups.mask, Operands(a, groups.mask).shape(), total.dtype)
    result = total - jnp.log(count).astype(total.dtype)
    return squeeze(result.astype(dtypes.inexact_of(a.dtype)), groups, keepdims)


@public()
def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """`jax.nn.softmax`. Half precision is widened, and rounded once at the end.

    >>> print(jr.softmax(jnp.full(4, -1e9)))
    [0.25 0.25 0.25 0.25]
    """
    groups, (a,) = arguments.operands("softmax", axis, where, x=arguments.array("softmax", x, "x"))
    if dtypes.is_complex(a.dtype):
        terms = complex_exp(groups, a, complex_drops(groups, a))
        whole = keep(groups.mask, groups.total(terms, groups.mask), 1)
        return keep(groups.mask, with_slopes(jnp.divide, terms, whole))
    return rules.softmax_at_once(groups, a, dtype=dtypes.inexact_of(a.dtype))


@public()
def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """`jax.nn.log_softmax`, accurate for the greatest element too, whose result is near 0.

    >>> print(f"{jr.log_softmax(jnp.array([0.0, -20.0]))[0]:.5e}")
    -2.06115e-09
    """
    name = "log_softmax"
    groups, (a,) = arguments.operands(name, axis, where, x=arguments.array(name, x, "x"))
    if dtypes.is_complex(a.dtype):
        drops = complex_drops(groups, a)
        return keep(
            groups.mask, drops - complex_sum(groups, complex_exp(groups, a, drops))[1], -jnp.inf
        )
    parts = rules.parts_of(groups, a, with_log=True)
    return rules.log_softmax(groups, a, parts).astype(dtypes.inexact_of(a.dtype))


def _with_one_class_axis(
    x: Array, mask: Array | None, axes: list[int]
) -> tuple[Array, Array | None, int]:
    """A label is a flat index into several axes, in the order in which they are listed."""
    if len(axes) == 1:
        return x, mask, axes[0]
    rank = x.ndim - len(axes)

    def flattened(v: Array) -> Array:
        v = jnp.broadcast_to(v, [x.shape[d] if d in axes else n for d, n in enumerate(v.shape)])
        v = jnp.moveaxis(v, axes, range(rank, x.ndim))
        return v.reshape(*v.shape[:rank], math.prod(v.shape[rank:]))

    return flattened(x), None if mask is None else flattened(mask), rank


@public()
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
) -> Array:
    """Optax's `softmax_cross_entropy_with_integer_labels`: -log_softmax(logits) at each label.

    The loss and its gradient stay accurate when the label's probability is near 1. `where` has the
    shape of the labels or of the logits, and an example with no class left has a loss of 0. A
    negative label counts from the end, and one that is out of range gives NaN.

    >>> print(f"{jr.cross_entropy(jnp.array([20.0, 3.0, 1.0]), 0):.2e}")
    4.70e-08
    """
    name = "cross_entropy"
    x, ids = arguments.array(name, logits, "logits"), arguments.integers(name, labels, "labels")
    if dtypes.is_complex(x.dtype):
        raise TypeError(f"jr.{name}: `logits` is {x.dtype}. Pass a real array.")
    axes = arguments.listed_axes(name, axis, x.ndim)
    batch = tuple(size for d, size in enumerate(x.shape) if d not in axes)
    if ids.ndim != len(batch) or any(
        1 not in pair and pair[0] != pair[1] for pair in zip(ids.shape, batch, strict=True)
    ):
        raise ValueError(
            f"jr.{name}: `labels` has shape {ids.shape}, `logits` has shape {x.shape} and `axis` "
            f"is {axis}. Pass one label for each example, in the shape {batch}."
        )
    mask = None if where is None else arguments.array(name, where, "where")
    if mask is not None and mask.ndim == len(batch):
        mask = lax.expand_dims(mask, sorted(axes))
    x, mask, at = _with_one_class_axis(x, arguments.mask(name, mask, logits=x), axes)

    ids = as_index(wrapped(ids, x.shape[at]), x.shape[at])
    groups, (x, ids) = arguments.operands(
        name, at, mask, logits=x, labels=lax.expand_dims(ids, [at])
    )
    loss = rules.cross_entropy(groups, x, ids, rules.parts_of(groups, x, with_log=True))
    if groups.mask is not None:
        loss = keep(logical.any_of(groups.whole(), groups.mask), loss)
    return squeeze(loss.astype(dtypes.inexact_of(x.dtype)), groups, False)
