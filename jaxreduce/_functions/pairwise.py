"""Reductions of two operands, which broadcast inside the kernel."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _arguments, _compat, _dtypes, _linear, _logical, _sums
from jaxreduce._arguments import Axes, Axis
from jaxreduce._call import Call, Operands
from jaxreduce._dtypes import DType
from jaxreduce._elementwise import exponent_of, inner, keep, live, power_of_two, ratio, times, widen
from jaxreduce._primitive import Reduction, squeeze


def _conjugate_dot(x: Array, y: Array, axes: Axes, dtype: DType) -> Array:
    """sum(conj(x) y) for operands that load as `dtype`, with the reduced axes kept."""
    if not _dtypes.is_complex(dtype):
        return _linear.dot(x, y, axes, dtype)
    real = _dtypes.real_of(dtype)
    # The imaginary part needs one operand turned by a right angle, which copies it.
    if sum(size != 1 for size in x.shape) <= sum(size != 1 for size in y.shape):
        turned = lax.complex(-x.imag, x.real), y
    else:
        turned = x, lax.complex(y.imag, -y.real)
    return lax.complex(_linear.dot(x, y, axes, real), _linear.dot(*turned, axes, real))


def _integer_dot_stand_in(call: Call, operands: Operands) -> list[Array]:
    x, y = (v.astype(call.dtypes[0]) for v in operands[:2])
    return [jnp.sum(x * y, call.axes, x.dtype, keepdims=True)]


_integer_dot_p = Reduction("integer_dot", _integer_dot_stand_in)


def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """`jax.numpy.linalg.vecdot`: sum(conj(x1) * x2), rounded once, so `precision` has no effect.

    >>> print(jr.vecdot(jnp.array([1e30, 1.0, 1e30]), jnp.array([1e30, 2.0, -1e30])))
    2.0
    """
    x, y = _arguments.array("vecdot", x1, "x1"), _arguments.array("vecdot", x2, "x2")
    x_axis, y_axis = (_arguments.one_axis("vecdot", axis, v.ndim) for v in (x, y))
    if x.shape[x_axis] != y.shape[y_axis]:
        raise ValueError(
            f"jr.vecdot: `x1` of shape {x.shape} and `x2` of shape {y.shape} differ along `axis` "
            f"{axis}. Give them one length there."
        )
    # The axis counts within each operand, so that of the one with fewer dimensions may move.
    from_end = (x_axis - x.ndim) if x.ndim >= y.ndim else (y_axis - y.ndim)
    rank = max(x.ndim, y.ndim)
    x, y = (
        jnp.moveaxis(_arguments.with_rank(v, rank), at - v.ndim, from_end)
        for v, at in ((x, x_axis), (y, y_axis))
    )
    _arguments.broadcast_shape("vecdot", x1=x, x2=y)
    axes = (rank + from_end,)

    common, weak = jax.dtypes.result_type(x, y, return_weak_type_flag=True)
    result = _vecdot(x, y, axes, common, _arguments.dtype("vecdot", preferred_element_type, common))
    return _compat.weakly_typed(result) if weak and preferred_element_type is None else result


def _vecdot(x: Array, y: Array, axes: Axes, common: DType, dtype: DType) -> Array:
    if not _dtypes.is_inexact(dtype) and not _dtypes.is_inexact(common):
        if dtype.kind == "b":
            return _logical.any(x.astype(bool), axes, where=y.astype(bool))
        x, y = (_dtypes.loadable(v, dtype) for v in (x, y))
        call = Call("dot", _dtypes.term_type(dtype), axes, (dtype,))
        return _integer_dot_p(call, Operands(x, y), False)
    if not _dtypes.is_inexact(dtype) or (_dtypes.is_complex(common) and dtype.kind != "c"):
        return _vecdot(x, y, axes, common, common).astype(dtype)
    # A narrower result rounds the sum, not the operands.
    read_as = common if _dtypes.is_inexact(common) else _dtypes.working(dtype)
    if _dtypes.is_complex(dtype):
        read_as = np.result_type(_dtypes.working(read_as), dtype)
    x, y = (_dtypes.loadable(v, read_as) for v in (x, y))
    if _dtypes.is_complex(dtype):
        return squeeze(_conjugate_dot(x, y, axes, read_as).astype(dtype), axes, False)
    terms = max(_dtypes.term_type(read_as), _dtypes.term_type(dtype))
    return _linear.dot_p(Call("dot", terms, axes, (dtype,)), Operands(x, y), False)


def _differences(call: Call, operands: Operands, mask: Array | None, scale: float = 1) -> Array:
    x, y = (keep(mask, widen(v, call.dtypes[0])) for v in operands[:2])
    return x - y if scale == 1 else x * scale - y * scale


def _degrees(call: Call, operands: Operands, mask: Array | None) -> Array:
    dtype = _dtypes.working(call.dtypes[0])
    return _linear.count(mask, operands.shape(), call.axes, dtype) - call.ddof


def _distance_stand_in(call: Call, operands: Operands) -> list[Array]:
    mask = live(call, operands)
    difference = _differences(call, operands, mask)
    result = jnp.sum(inner(difference, difference), call.axes, keepdims=True)
    if call.op != "squared_distance":
        terms = jnp.sum(keep(mask, jnp.ones_like(difference.real)), call.axes, keepdims=True)
        result = keep(terms > call.ddof, result / (terms - call.ddof), jnp.nan)
    return [jnp.sqrt(result) if call.op == "std_about" else result]


def _distance_jvp(call: Call, operands: Operands, tangents: Operands) -> Any:
    dtype, mask = _dtypes.working(call.dtypes[0]), live(call, operands)
    spread = (
        distance_p(call._replace(dtypes=(dtype,)), operands) if call.op == "std_about" else None
    )

    # XLA's fused sum, since ours would store the broadcast product. The checkpoint keeps the two
    # operands' terms from sharing the broadcast difference, which would be stored too.
    @jax.checkpoint
    def share(operands: Operands, mask: Array | None, spread: Any, tangent: Array) -> Array:
        if spread is None:
            slope = _differences(call, operands, mask)
        else:  # a whole difference can overflow where the standard deviation does not
            slope = 2 * ratio(_differences(call, operands, mask, 0.5), spread)
        return jnp.sum(keep(mask, inner(slope, widen(tangent, dtype))), call.axes, keepdims=True)

    shares = [
        sign * share(operands, mask, spread, tangent)
        for sign, tangent in ((1, tangents.x), (-1, tangents.y))
        if tangent is not None
    ]
    tangent = sum(shares[1:], shares[0]) * (1 if call.op == "std_about" else 2)
    if call.op != "squared_distance":
        tangent = ratio(tangent, jnp.maximum(_degrees(call, operands, mask), 0))
    return distance_p.bind(call, operands), [tangent]


distance_p = Reduction("distance", _distance_stand_in, _distance_jvp)


def squared_distance(
    a: ArrayLike,
    b: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """sum(|a - b|^2), with no temporary of the shape that `a` and `b` broadcast to.

    >>> points = jnp.array([[0.0, 0.0], [3.0, 4.0]])
    >>> print(jr.squared_distance(points[:, None], points[None], -1))
    [[ 0. 25.]
     [25.  0.]]
    """
    name = "squared_distance"
    x, y = _arguments.array(name, a), _arguments.array(name, b, "b")
    dtype = _dtypes.inexact_of(jnp.result_type(x, y))
    mask = _arguments.mask(name, where, a=x, b=y)
    x, y = (_dtypes.loadable(v, dtype) for v in _arguments.aligned(name, a=x, b=y))
    axes = _arguments.axes(name, axis, x.ndim)
    call = Call(name, moment_terms(x, y, dtype=dtype), axes, (_dtypes.real_of(dtype),))
    return distance_p(call, Operands(x, y, mask), keepdims)


def moment_terms(*operands: Array, dtype: DType) -> str:
    """The terms for differences. Large integers would lose theirs if they were read as floats."""
    integers = any(not _dtypes.is_inexact(x.dtype) and x.dtype.itemsize >= 4 for x in operands)
    return "f64" if integers else _dtypes.term_type(dtype)


def _align_weights(x: Array, weights: Array, axis: Axis) -> Array:
    if weights.shape == x.shape:
        return weights
    listed = [] if axis is None else [d % x.ndim for d in np.atleast_1d(np.asarray(axis))]
    if axis is None or weights.shape != tuple(x.shape[d] for d in listed):
        raise ValueError(
            f"jr.average: `weights` has shape {weights.shape}, `a` has shape {x.shape} and `axis` "
            f"is {axis}. Give the weights the shape of `a`, or its shape along `axis`."
        )
    others = [d for d in range(x.ndim) if d not in listed]
    return lax.expand_dims(jnp.transpose(weights, np.argsort(listed).tolist()), others)


def average(
    a: ArrayLike,
    axis: Axis = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    keepdims: bool = False,
) -> Array | tuple[Array, Array]:
    """`jax.numpy.average`: the quotient of two exact sums.

    >>> print(jr.average(jnp.array([1.0, 4.0]), weights=jnp.array([2.0, 1.0])))
    2.0
    """
    x, axes, _ = _arguments.terms("average", a, axis, None)
    if weights is None:
        result = _sums.mean(x, axes, keepdims=True)
        weight = _linear.count(None, x.shape, axes, result.dtype)
    else:
        w = _arguments.array("average", weights, "weights")
        dtype = _dtypes.inexact_of(jnp.result_type(x, w))
        wide = _dtypes.working(dtype)
        x, w = (_dtypes.loadable(v, wide) for v in (x, _align_weights(x, w, axis)))
        weight = _sums.sum(w, axes, wide, keepdims=True)
        weighted = _conjugate_dot(w.conj(), x, axes, wide)
        scale = power_of_two(-exponent_of(weight))
        result = (times(weighted, scale) / times(weight, scale)).astype(dtype)
    if not returned:
        return squeeze(result, axes, keepdims)
    weight = jnp.broadcast_to(weight.astype(result.dtype), result.shape)
    return squeeze(result, axes, keepdims), squeeze(weight, axes, keepdims)
