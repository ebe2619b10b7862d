"""logsumexp and the softmaxes, from the maximum and the scaled sum of one read."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce import _arguments, _dtypes
from jaxreduce._arguments import Axes, Axis
from jaxreduce._call import Call, Operands, shard_alike
from jaxreduce._elementwise import both, exponent_of, keep, ldexp, power_of_two, ratio, widen
from jaxreduce._extremes import extreme
from jaxreduce._linear import broadcast_like, dot, scale_rows, stretched_axes, total
from jaxreduce._primitive import Reduction, squeeze


class Parts(NamedTuple):
    """The kernel's outputs. `value` is peak + log_sum, and the peak has no derivative."""

    value: Array
    peak: Array
    scaled_sum: Array  # of b * exp(x - peak) / 2^exponent
    log_sum: Array
    exponent: Any = None  # only with weights


def _stand_in(call: Call, operands: Operands) -> Parts:
    dtype = _dtypes.working(call.dtypes[0])
    b = jnp.ones((), dtype) if operands.y is None else keep(operands.mask, widen(operands.y, dtype))
    x = keep(both(operands.mask, b != 0), widen(operands.x, dtype), -jnp.inf)
    peak = jnp.max(x, call.axes, keepdims=True, initial=-jnp.inf)
    shift = keep(jnp.isfinite(peak), peak)
    scaled_sum = jnp.sum(b * jnp.exp(x - shift), call.axes, keepdims=True)
    log_sum = jnp.log(abs(scaled_sum))
    return Parts(shift + log_sum, peak, scaled_sum, log_sum, jnp.zeros_like(peak))


def shifted(x: Array, peak: Array, mask: Array | None) -> Array:
    """x - peak, and -inf where masked, with no NaN from a slice that is masked whole."""
    return keep(mask, keep(mask, x) - keep(mask, peak), -jnp.inf)


def _weighted_tangent(
    axes: Axes, operands: Operands, tangents: Operands, parts: Parts, inverse: Array
) -> Array:
    """Both derivatives are multiples of one slope."""
    x, b = (widen(v, inverse.dtype) for v in operands[:2])
    info, mask = jnp.finfo(x.dtype), operands.mask
    # An element that b masks has a derivative in b, unless it is not a number.
    counts = b != 0 if tangents.y is None else (b != 0) | (x < jnp.inf)
    drop = shifted(x, parts.peak, mask & counts)
    b = keep(jnp.isfinite(b), b)
    own = exponent_of(keep(b != 0, b, 1))
    if tangents.y is not None:
        # The slope is about the larger of the two derivatives, short of overflow where b is tiny.
        own = jnp.where(own > 0, own, jnp.minimum(own + info.maxexp // 2, 0))
    doublings = own - parts.exponent
    # In two halves, since a tiny power of two may meet a huge exponential.
    half = jnp.exp(jnp.minimum(drop / 2, math.log(info.max) - 1))
    first, second = (
        jnp.minimum(ldexp(half, f(doublings / 2)), info.max) for f in (jnp.floor, jnp.ceil)
    )
    slope, unit = inverse * first * second, power_of_two(-own)

    steps, db = [], None if tangents.y is None else widen(tangents.y, x.dtype) * unit
    if tangents.x is not None:
        dx = broadcast_like(widen(tangents.x, x.dtype), slope)
        steps.append(keep(b != 0, dx * (b * unit)))
        if db is not None and (stretched := stretched_axes(b.shape, slope.shape)):
            # No unit is 0, so this adds nothing. Its transpose makes XLA sum the slopes for b
            # before it overwrites them with the gradient of x, which spares a copy of them.
            db += total(dx, stretched, unit == 0)
    if db is not None:
        steps.append(broadcast_like(db, slope))
    return total(slope * sum(steps[1:], steps[0]), axes, mask)


def _jvp(call: Call, operands: Operands, tangents: Operands) -> Any:
    dtype = _dtypes.working(call.dtypes[0])
    dtypes = (call.dtypes[0], *[dtype] * (3 if operands.y is None else 4))
    parts = Parts(*logsumexp_p.bind(call._replace(dtypes=dtypes), operands))
    defined = jnp.isfinite(parts.peak) & (parts.scaled_sum != 0)
    inverse = 1 / keep(defined, parts.scaled_sum, 1)
    mask = both(operands.mask, defined)
    if operands.y is None:
        weights = jnp.exp(shifted(widen(operands.x, dtype), parts.peak, mask)) * inverse
        tangent = total(weights * widen(tangents.x, dtype), call.axes, operands.mask)
    else:
        tangent = _weighted_tangent(
            call.axes, operands._replace(mask=mask), tangents, parts, inverse
        )
    return parts, [tangent, None, keep(defined, parts.scaled_sum) * tangent, tangent, None]


logsumexp_p = Reduction("logsumexp", _stand_in, _jvp)


def _complex_logsumexp(operands: Operands, axes: Axes) -> tuple[Array, Array]:
    """The peak of the real parts, and the scaled sum."""
    x, b, mask, _ = operands
    mask = both(mask, None if b is None else b != 0)
    peak = extreme("max", axes, Operands(lax.stop_gradient(x.real), mask=mask))
    peak = keep(jnp.isfinite(peak), peak).astype(x.dtype)
    terms = jnp.exp(keep(mask, x - peak))
    return peak, total(terms if b is None else terms * keep(mask, b), axes, mask)


def logsumexp(
    a: ArrayLike,
    axis: Axis = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Array | tuple[Array, Array]:
    """`jax.nn.logsumexp`, in one read, with finite gradients where a whole slice is -inf.

    >>> print(f"{jr.logsumexp(jnp.array([0.0, -20.0])):.5e}")
    2.06115e-09
    """
    given = {"a": _arguments.array("logsumexp", a)}
    if b is not None:
        given["b"] = _arguments.array("logsumexp", b, "b")
    dtype = _dtypes.inexact_of(jnp.result_type(*given.values()))
    mask = _arguments.mask("logsumexp", where, **given)
    arrays = [_dtypes.loadable(x, dtype) for x in _arguments.aligned("logsumexp", **given)]
    axes = _arguments.axes("logsumexp", axis, arrays[0].ndim)

    if _dtypes.is_complex(dtype):
        operands = Operands(*(x.astype(dtype) for x in arrays))._replace(mask=mask)
        peak, scaled_sum = _complex_logsumexp(operands, axes)
        nonzero = keep(scaled_sum != 0, scaled_sum, 1)
        value = peak.real + jnp.log(abs(nonzero)) if return_sign else peak + jnp.log(nonzero)
        value = keep(scaled_sum != 0, value, -jnp.inf)
        sign = keep(scaled_sum != 0, ratio(nonzero, abs(nonzero)))  # jnp.sign has no derivative
    else:
        op = "logsumexp" if b is None else "weighted_logsumexp"
        parts = [_dtypes.working(dtype)] * 2 if b is not None else []
        call = Call(op, _dtypes.term_type(dtype), axes, (dtype, *parts))
        value, *rest = logsumexp_p.bind(call, Operands(*arrays)._replace(mask=mask))
        if rest:
            sign = jnp.sign(rest[1])
            value = value if return_sign else keep(~(sign < 0), value, jnp.nan)
        elif return_sign:
            sign = keep(~jnp.isnan(value), (value != -jnp.inf).astype(dtype), jnp.nan)
    if not return_sign:
        return squeeze(value, axes, keepdims)
    return squeeze(value, axes, keepdims), squeeze(sign.astype(dtype), axes, keepdims)


def _drops(x: Array, mask: Array | None, axes: Axes) -> tuple[Array, Parts]:
    dtype = _dtypes.working(x.dtype)
    call = Call("logsumexp", _dtypes.term_type(dtype), axes, (dtype,) * 4)
    parts = Parts(*logsumexp_p.bind(call, Operands(x, mask=mask)))
    return shifted(widen(x, dtype), parts.peak, mask), parts


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _softmax(x: Array, mask: Array | None, axes: Axes) -> Array:
    drops, parts = _drops(x, mask, axes)
    return keep(mask, jnp.exp(drops) / keep(parts.scaled_sum != 0, parts.scaled_sum, 1))


@_softmax.defjvp
def _softmax_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    y = _softmax(*primals, axes)
    dx = keep(primals[1], widen(tangents[0], y.dtype))
    # Transposed, a subtraction would store the negated cotangent for the kernel to read.
    return y, keep(primals[1], y * dx + scale_rows(y, -dot(y, dx, axes, y.dtype)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _log_softmax(x: Array, mask: Array | None, axes: Axes) -> Array:
    drops, parts = _drops(x, mask, axes)
    return keep(mask, drops - keep(parts.scaled_sum != 0, parts.log_sum), -jnp.inf)


@_log_softmax.defjvp
def _log_softmax_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # XLA merges the two reads, which are the same call.
    y, p = _log_softmax(*primals, axes), _softmax(*primals, axes)
    dx = keep(primals[1], widen(tangents[0], y.dtype))
    return y, keep(primals[1], dx + broadcast_like(-dot(p, dx, axes, y.dtype), y))


def _normalize(name: str, x: ArrayLike, axis: Axis, where: ArrayLike | None) -> Array:
    a = _arguments.array(name, x, "x")
    axes, mask = _arguments.axes(name, axis, a.ndim), _arguments.mask(name, where, x=a)
    return _normalized(name, a, mask, axes)


@functools.partial(jax.jit, static_argnums=(0, 3), inline=True)
def _normalized(name: str, a: Array, mask: Array | None, axes: Axes) -> Array:
    if mask is not None:
        a, mask = shard_alike([a, mask])
    dtype = _dtypes.inexact_of(a.dtype)
    if not _dtypes.is_complex(dtype):
        return (_softmax if name == "softmax" else _log_softmax)(a, mask, axes).astype(dtype)
    peak, scaled_sum = _complex_logsumexp(Operands(a, mask=mask), axes)
    if name == "softmax":
        return keep(mask, jnp.exp(keep(mask, a - peak)) / scaled_sum)
    return keep(mask, a - peak - jnp.log(scaled_sum), -jnp.inf)


def softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """`jax.nn.softmax`. Half precision is widened, and rounded once at the end.

    >>> print(jr.softmax(jnp.full(4, -1e9)))
    [0.25 0.25 0.25 0.25]
    """
    return _normalize("softmax", x, axis, where)


def log_softmax(x: ArrayLike, axis: Axis = -1, where: ArrayLike | None = None) -> Array:
    """`jax.nn.log_softmax`, accurate for the greatest element too, whose result is near 0.

    >>> print(f"{jr.log_softmax(jnp.array([0.0, -20.0]))[0]:.5e}")
    -2.06115e-09
    """
    return _normalize("log_softmax", x, axis, where)
