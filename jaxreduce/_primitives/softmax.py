"""logsumexp, the softmaxes and the cross-entropy, from the peak and the scaled sum of one read.

A class is sure if its probability is near 1. Then 1 - p is lost to rounding, and derivatives use
the *doubt* instead: the sum of all the other probabilities, which the kernel keeps in `log_sum`.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import both, keep, nan_where, widen
from jaxreduce._primitives.groups import Along, Groups
from jaxreduce._primitives.reduction import Reduction
from jaxreduce._primitives.stand_ins import Pool
from jaxreduce._primitives.symmetric import Symmetric

SURE = 0.75  # kSure in reducers/softmax.h
# The value is peak + log_sum, and log_sum is the logarithm of the scaled sum of exp(x - peak).
PARTS = ("peak", "scaled_sum", "log_sum")


def _stand_in(pool: Pool, call: Call, operands: Operands[Array]) -> Outputs:
    b = jnp.ones((), operands.x.dtype) if operands.y is None else operands.y
    x = keep(b != 0, operands.x, -jnp.inf)
    peak = pool.max(x)
    shift = keep(jnp.isfinite(peak), peak)
    scaled_sum = pool.sum(b * jnp.exp(x - pool.spread(shift)))
    log_sum = jnp.log(abs(scaled_sum))
    parts = {"peak": peak, "scaled_sum": scaled_sum, "log_sum": log_sum}
    return parts | {"value": shift + log_sum, "exponent": jnp.zeros_like(peak)}


logsumexp_p = Reduction("logsumexp", _stand_in)


@differentiable
def logsumexp(groups: Groups, x: Array, *, dtype: DType, parts: tuple[str, ...] = ()) -> Outputs:
    """The parts are in working precision. They have no derivative: their users account for it."""
    outputs = {"value": dtype} | dict.fromkeys(parts, dtypes.working(dtype))
    return groups.reduce(logsumexp_p, find("logsumexp", dtype), outputs, x)


@logsumexp.derivative
def _(
    groups: Groups, x: Array, dx: Array, *, dtype: DType, parts: tuple[str, ...] = ()
) -> tuple[Outputs, Outputs]:
    """d logsumexp = sum(softmax dx). It is 0 where all the elements are -inf."""
    found = logsumexp(groups, x, dtype=dtype, parts=PARTS)
    y = softmax(groups, x, {name: found[name] for name in PARTS}, empty_is_zero=True)
    tangent = groups.total(y * widen(dx, dtype), groups.live(x))
    return {name: found[name] for name in ("value", *parts)}, {"value": tangent}


def parts_of(groups: Groups, x: Array) -> Outputs:
    found = logsumexp(groups, lax.stop_gradient(x), dtype=dtypes.working(x.dtype), parts=PARTS)
    return {name: found[name] for name in PARTS}


def shifted(x: Array, peak: Array, mask: Array | None) -> Array:
    """x - peak, and -inf where masked, with no NaN from a group that is masked whole."""
    return keep(mask, keep(mask, x) - keep(mask, peak), -jnp.inf)


def _drops(groups: Groups, x: Array, parts: Outputs, live: Array | None) -> Array:
    """x - peak. Beside an element of +inf no probability is defined."""
    peak = nan_where(parts["peak"] == jnp.inf, parts["peak"])
    return shifted(widen(x, peak.dtype), groups.spread(peak), live)


def _doubt(parts: Outputs) -> Array:
    return -jnp.expm1(-keep(parts["scaled_sum"] != 0, parts["log_sum"]))


@differentiable
def softmax(groups: Groups, x: Array, parts: Outputs, *, empty_is_zero: bool = False) -> Array:
    """In working precision. A group that is all -inf gives NaN, or 0 with `empty_is_zero`."""
    live = groups.live(x)
    if empty_is_zero:
        live = both(live, groups.spread(parts["peak"]) != -jnp.inf)
    size = groups.spread(parts["scaled_sum"])
    return keep(live, jnp.exp(_drops(groups, x, parts, live)) / keep(size != 0, size, 1))


@softmax.derivative
def _(
    groups: Groups, x: Array, parts: Outputs, dx: Array, _: object, **options: bool
) -> tuple[Array, Array]:
    """dy = y (dx - sum(y dx))."""
    y = softmax(groups, x, parts, **options)
    return y, _jacobian((groups, _doubt(parts)), y, [widen(dx, y.dtype)])


def _sure_apart(total: Callable[[Array], Array], y: Array, v: Array) -> Outputs:
    """sum(y v) over the classes that are not sure, and v at the one that is."""
    return {"others": total(keep(~(y > SURE), y) * v), "sure": total(keep(y > SURE, v))}


softmax_dot_p = Reduction(
    "softmax_dot", lambda pool, call, operands: _sure_apart(pool.sum, *operands.present())
)


def _apply_jacobian(context: tuple[Groups, Array], y: Array, directions: list[Array]) -> Array:
    """y (v - sum(y v)). For the sure class that is y (doubt v - the others' share of the sum)."""
    (groups, doubt), (v,) = context, directions
    if isinstance(groups, Along):
        kernel = find("softmax_dot", y.dtype)
        found = groups.reduce(softmax_dot_p, kernel, {"others": y.dtype, "sure": y.dtype}, y, v)
    else:
        found = _sure_apart(groups.total, y, v)
    others, sure, doubt = map(groups.spread, (found["others"], found["sure"], doubt))
    live = groups.live(y)
    v = keep(live, v)
    return keep(live, y * (jnp.where(y > SURE, doubt * v, v - (1 - doubt) * sure) - others))


def _jacobian_tangent(
    context: tuple[Groups, Array], y: Array, directions: list[Array], dy: Array
) -> Array:
    """dy (v - sum(y v)) - y sum(dy v)."""
    groups, live = context[0], context[0].live(y)
    v = keep(live, directions[0])
    mean, shift = (groups.spread(groups.dot(weights, v), y) for weights in (y, dy))
    return keep(live, dy * (v - mean) - y * shift)


_jacobian = Symmetric(_apply_jacobian, _jacobian_tangent)


def _less_sure(y: Array, parts: Outputs) -> tuple[Array, Array]:
    """1 for the sure class and 0 for the others, and y less that, without cancellation."""
    exact = (y - lax.stop_gradient(y)) - _doubt(parts)
    return (y > SURE).astype(y.dtype), jnp.where(y > SURE, exact, y)


@differentiable
def log_softmax(groups: Along, x: Array, parts: Outputs) -> Array:
    """In working precision."""
    log_sum = keep(parts["scaled_sum"] != 0, parts["log_sum"])
    return keep(groups.mask, _drops(groups, x, parts, groups.mask) - log_sum, -jnp.inf)


@log_softmax.derivative
def _(groups: Along, x: Array, parts: Outputs, dx: Array, _: object) -> tuple[Array, Array]:
    """d log y = (dx - dx at the sure class) - sum((y - sure) dx)."""
    sure, rest = _less_sure(softmax(groups, x, parts), parts)
    dx = keep(groups.mask, widen(dx, rest.dtype))
    # In this order the large terms meet first, in the transpose too. The sums are negated, since a
    # subtraction would transpose to a negated copy of the whole cotangent.
    small, large = (groups.spread(-groups.dot(weights, dx), rest) for weights in (rest, sure))
    return log_softmax(groups, x, parts), keep(groups.mask, (dx + large) + small)


def _is_label(x: Array, labels: Array, axis: int) -> Array:
    line = tuple(size if d == axis else 1 for d, size in enumerate(x.shape))
    return lax.broadcasted_iota(np.int32, line, axis) == labels


@differentiable
def cross_entropy(groups: Along, x: Array, labels: Array, parts: Outputs) -> Array:
    """-log_softmax at the labels, along one axis. A label of -1 gives NaN."""
    (axis,) = groups.axes
    if any(specs.spec_of(x)) or x.shape[axis] == 0:  # a gather would need its result's sharding
        chosen = keep(_is_label(x, labels, axis), widen(x)).sum(axis, keepdims=True)
    else:
        chosen = widen(jnp.take_along_axis(x, jnp.maximum(labels, 0), axis, "promise_in_bounds"))
    log_sum = keep(jnp.isfinite(parts["peak"]), parts["log_sum"])
    return nan_where(labels < 0, (parts["peak"] - chosen) + log_sum)


@cross_entropy.derivative
def _(
    groups: Along, x: Array, labels: Array, parts: Outputs, dx: Array, *_: object
) -> tuple[Array, Array]:
    """d loss = sum((softmax - one-hot label) dx)."""
    sure, rest = _less_sure(softmax(groups, x, parts), parts)
    is_label = _is_label(x, labels, *groups.axes)
    slope = rest + (sure - is_label.astype(sure.dtype))
    counts = None if groups.mask is None else groups.mask | is_label
    return cross_entropy(groups, x, labels, parts), groups.total(slope * widen(dx), counts)
