"""logsumexp, the softmaxes and the cross-entropy, from the peak and the scaled sum.

A class is dominant if its probability is near 1. Then 1 - p is lost to rounding, and derivatives
use the *complement* instead: the sum of all the other probabilities.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.logsumexp.operations import LogSumExp, Probabilities, SegmentSoftmax
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands, Outputs
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering import specs
from jaxreduce._primitives import labelled
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import keep, nan_where, widen
from jaxreduce._primitives.groups import Along, ById, Groups
from jaxreduce._primitives.ieee import divided
from jaxreduce._primitives.slopes import sloped
from jaxreduce._primitives.stand_ins import stands_in_for
from jaxreduce._primitives.symmetric import Symmetric

DOMINANT = 0.75  # kDominant in reducers/softmax.h


def _for_softmax(found: Outputs) -> Outputs:
    """The parts that a softmax needs, from those of a logsumexp."""
    peak = found["peak"]
    size = nan_where(peak == jnp.inf, keep(peak != -jnp.inf, found["scaled_sum"], 1))
    return {
        "peak": peak,
        "scaled_sum": size,
        "complement": -jnp.expm1(-keep(peak != -jnp.inf, found["log_sum"])),
    }


def _kernel_outputs(groups: Groups, x: Array, op: str, outputs: dict[str, DType]) -> Outputs:
    """The first outputs of a kernel. For the op "softmax", the probabilities come before them."""
    x, dtype = lax.stop_gradient(x), dtypes.working(next(iter(outputs.values())))
    if not isinstance(groups, Along):
        kernel = find("logsumexp" if op == "logsumexp" else "softmax", dtype)
        return groups.reduce(kernel, outputs, x)
    operands = Operands(x, groups.mask)
    results = tuple(
        labelled.along(operands.shape(), () if name == "probabilities" else groups.axes, own)
        for name, own in outputs.items()
    )
    labels = (tuple(range(x.ndim)),) * len(operands.present())
    signature = Signature(labels, results, devices=groups.devices)
    found = labelled.bind(LogSumExp(op, groups.axes), signature, operands.present())
    return {
        name: v if name == "probabilities" else lax.expand_dims(v, groups.axes)
        for name, v in zip(outputs, found, strict=True)
    }


@differentiable
def logsumexp(groups: Groups, x: Array, *, dtype: DType, parts: tuple[str, ...] = ()) -> Outputs:
    """The parts are in working precision. They have no derivative: their users account for it."""
    outputs = {"value": dtype} | dict.fromkeys(parts, dtypes.working(dtype))
    return _kernel_outputs(groups, x, "logsumexp", outputs)


@logsumexp.derivative
def _(
    groups: Groups, x: Array, dx: Array, *, dtype: DType, parts: tuple[str, ...] = ()
) -> tuple[Outputs, Outputs]:
    """d logsumexp = sum(softmax dx). It is 0 where all the elements are -inf."""
    found = logsumexp(groups, x, dtype=dtype, parts=("peak", "scaled_sum", "log_sum"))
    y = softmax(groups, x, _for_softmax(found), empty_is_zero=True, quickly=True)
    tangent = groups.total(sloped(y, widen(dx, dtype)), groups.live(x))
    return {name: found[name] for name in ("value", *parts)}, {"value": tangent}


def parts_of(
    groups: Groups, x: Array, with_log: bool = False, probabilities: bool = False
) -> Outputs:
    """The peak, the sum of exp(x - peak), the complement, and perhaps the logarithm of that sum."""
    names = [
        *["probabilities"] * probabilities,
        "peak",
        "scaled_sum",
        "complement",
        *["log_sum"] * with_log,
    ]
    outputs = dict.fromkeys(names, dtypes.working(x.dtype))
    return _kernel_outputs(groups, x, "softmax" if probabilities else "parts", outputs)


def shifted(x: Array, peak: Array, mask: Array | None) -> Array:
    """x - peak, and -inf where masked, with no NaN from a group that is masked whole."""
    return keep(mask, keep(mask, x) - keep(mask, peak), -jnp.inf)


def lost_in_shifting(x: Array, peak: Array, mask: Array | None) -> Array:
    """What rounding takes from x - peak. It is the relative error of the exponential of that."""
    x, peak = (keep(mask, lax.stop_gradient(v)) for v in (x, peak))
    x, peak = (keep(abs(x - peak) < 2**12, v) for v in (x, peak))
    low, high = jnp.minimum(x, -peak), jnp.maximum(x, -peak)
    return high - ((low + high) - low)


def shifted_exp(x: Array, peak: Array, mask: Array | None = None) -> Array:
    """exp(x - peak), for x up to the peak, by XLA's `exp`."""
    return jnp.exp(shifted(x, peak, mask)) * (1 + lost_in_shifting(x, peak, mask))


def _looked_up(groups: ById, x: Array, peak: Array, size: Array) -> Array:
    row, column, segment = range(3)
    operands = (row, column), (segment, column), (segment, column), (row,)
    signature = Signature(operands, (labelled.along(x.shape, (), peak.dtype),), whole=(segment,))
    values = x, peak, size, groups.ids
    return labelled.bind(SegmentSoftmax(segment), signature, values)[0]


@differentiable
def softmax(
    groups: Groups, x: Array, parts: Outputs, *, empty_is_zero: bool = False, quickly: bool = False
) -> Array:
    """In working precision. A group that is all -inf gives NaN, or 0 with `empty_is_zero`.

    A derivative takes it `quickly`. Its result can overwrite the kernel's probabilities if it has
    their dtype. If not, they come from XLA's `exp`, which it fuses with the code that follows.
    """
    if "probabilities" in parts:
        return parts["probabilities"]
    live, peak, size = groups.live(x), parts["peak"], parts["scaled_sum"]
    peak = keep(peak != -jnp.inf, peak) if empty_is_zero else peak
    if isinstance(groups, Along) and x.dtype == peak.dtype:
        given, labels = Operands(x, peak, size, live).present(), tuple(range(x.ndim))
        result = labelled.along(Operands(x, live).shape(), (), peak.dtype)
        signature = Signature((labels,) * len(given), (result,))
        return labelled.bind(Probabilities(), signature, given)[0]
    if quickly:
        terms = shifted_exp(widen(x, peak.dtype), groups.spread(peak), live)
        return keep(live, terms * groups.spread(divided(1, size)))
    assert isinstance(groups, ById), "along axes, the kernel gives them with the parts"
    return _looked_up(groups, x, peak, size)


@softmax.derivative
def _(
    groups: Groups, x: Array, parts: Outputs, dx: Array, _: object, **options: bool
) -> tuple[Array, Array]:
    """dy = y (dx - sum(y dx))."""
    y = softmax(groups, x, parts, **options)
    return y, _through_softmax(groups, parts, y, dx)


@differentiable
def softmax_at_once(groups: Along, x: Array, *, dtype: DType) -> Array:
    """A row that stays in cache is read from memory once."""
    return _kernel_outputs(groups, x, "softmax", {"probabilities": dtype})["probabilities"]


@softmax_at_once.derivative
def _(groups: Along, x: Array, dx: Array, *, dtype: DType) -> tuple[Array, Array]:
    parts = parts_of(groups, x, probabilities=True)
    y = softmax(groups, x, parts)
    return y.astype(dtype), _through_softmax(groups, parts, y, dx)


def _dominant_apart(total: Callable[[Array], Array], y: Array, v: Array) -> Outputs:
    """sum(y v) over the classes that are not dominant, and v at the one that is."""
    return {
        "others": total(sloped(keep(~(y > DOMINANT), y), v)),
        "dominant": total(keep(y > DOMINANT, v)),
    }


stands_in_for("softmax_dot")(lambda xla, _, operands: _dominant_apart(xla.sum, *operands.present()))


def _apply_jacobian(context: tuple[Groups, Array], y: Array, directions: list[Array]) -> Array:
    """y (v - sum(y v)). For the dominant class, y (complement v - the others' share of the sum)."""
    (groups, complement), (v,) = context, directions
    if isinstance(groups, Along):
        kernel = find("softmax_dot", y.dtype)
        found = groups.reduce(kernel, {"others": y.dtype, "dominant": y.dtype}, y, v)
    else:
        found = _dominant_apart(groups.total, y, v)
    complement = keep(~jnp.isnan(complement), complement)  # y has that NaN too
    others, dominant, complement = map(
        groups.spread, (found["others"], found["dominant"], complement)
    )
    live = groups.live(y)
    v = keep(live, v)
    return keep(
        live,
        sloped(
            y, jnp.where(y > DOMINANT, complement * v, v - (1 - complement) * dominant) - others
        ),
    )


def _jacobian_tangent(
    context: tuple[Groups, Array], y: Array, directions: list[Array], dy: Array
) -> Array:
    """dy (v - sum(y v)) - y sum(dy v)."""
    groups, live = context[0], context[0].live(y)
    v = keep(live, directions[0])
    mean, shift = (groups.spread(groups.dot(weights, v), y) for weights in (y, dy))
    return keep(live, dy * (v - mean) - y * shift)


_jacobian = Symmetric(_apply_jacobian, _jacobian_tangent)


def _through_softmax(groups: Groups, parts: Outputs, y: Array, dx: Array) -> Array:
    return _jacobian((groups, parts["complement"]), y, [widen(dx, y.dtype)], groups.devices)


@differentiable
def _less_dominant(groups: None, y: Array, complement: Array) -> Array:
    """The probabilities, less 1 for the dominant class."""
    return keep(y > DOMINANT, -complement, y)


@_less_dominant.derivative
def _(groups: None, y: Array, complement: Array, dy: Array, _: object) -> tuple[Array, Array]:
    """It is y less a constant."""
    return _less_dominant(None, y, complement), dy


@differentiable
def log_softmax(groups: Along, x: Array, parts: Outputs) -> Array:
    """In working precision."""
    drops = shifted(widen(x), parts["peak"], groups.mask)
    return keep(groups.mask, drops - parts["log_sum"], -jnp.inf)


@log_softmax.derivative
def _(groups: Along, x: Array, parts: Outputs, dx: Array, _: object) -> tuple[Array, Array]:
    """d log y = (dx - dx at the dominant class) - sum((y - dominant) dx)."""
    y = softmax(groups, x, parts, quickly=True)
    rest = _less_dominant(None, y, parts["complement"])
    dx = keep(groups.mask, widen(dx, rest.dtype))
    # In this order the large terms meet first, in the transpose too. The sums are negated, since a
    # subtraction would transpose to a negated copy of the whole cotangent.
    small = groups.spread(-groups.dot(rest, dx), y)
    large = groups.spread(-groups.total(dx, y > DOMINANT), y)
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
    y, is_label = softmax(groups, x, parts, quickly=True), _is_label(x, labels, *groups.axes)
    slope = keep(
        is_label, keep(y > DOMINANT, _less_dominant(None, y, parts["complement"]), y - 1), y
    )
    counts = None if groups.mask is None else groups.mask | is_label
    tangent = groups.total(sloped(slope, widen(dx)), counts)
    defined = nan_where(labels < 0, jnp.ones_like(tangent))
    return cross_entropy(groups, x, labels, parts), sloped(defined, tangent)
