"""Least and greatest elements."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce import _arguments, _dtypes
from jaxreduce._arguments import Axes, Axis
from jaxreduce._call import Call, Operands
from jaxreduce._dtypes import DType
from jaxreduce._elementwise import both, keep, live, same, widen
from jaxreduce._linear import count, total
from jaxreduce._primitive import Reduction, squeeze


def kernel_for(op: str, dtype: DType) -> tuple[str, str]:
    return f"unsigned_{op}" if _dtypes.is_unsigned(dtype) else op, _dtypes.term_type(dtype)


def far_end(op: str, dtype: DType) -> Array:
    """The value that every other beats."""
    if dtype.kind == "b":
        ends: tuple[Any, Any] = (False, True)
    elif _dtypes.is_inexact(dtype):
        ends = (-math.inf, math.inf)
    else:
        ends = (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return jnp.asarray(ends[op.endswith("min")], dtype)


def _stand_in(call: Call, operands: Operands) -> list[Array]:
    x, mask = operands.x, live(call, operands)
    reduce, pick = (jnp.min, jnp.minimum) if call.op.endswith("min") else (jnp.max, jnp.maximum)
    result = reduce(x, call.axes, keepdims=True, initial=far_end(call.op, x.dtype), where=mask)
    if operands.initial is not None:
        result = pick(result, operands.initial)
    if not _dtypes.is_inexact(x.dtype):
        return [result]
    is_number = ~jnp.any(jnp.isnan(x), call.axes, keepdims=True, where=mask)
    if mask is not None and operands.initial is None:
        is_number &= jnp.any(jnp.broadcast_to(mask, x.shape), call.axes, keepdims=True)
    return [keep(is_number, result, jnp.nan)]


def _jvp(call: Call, operands: Operands, tangents: Operands) -> Any:
    """Tied extremes share evenly."""
    (result,) = extreme_p.bind(call, operands)
    dtype = _dtypes.working(result.dtype)
    hits = both(operands.mask, same(operands.x, result))
    assert hits is not None
    ties = count(hits, hits.shape, call.axes, dtype)
    shares = [] if tangents.x is None else [total(widen(tangents.x, dtype), call.axes, hits)]
    if operands.initial is not None:
        starts = same(operands.initial, result)
        ties += starts.astype(dtype)
        if tangents.initial is not None:
            shares.append(keep(starts, widen(tangents.initial, dtype)))
    return [result], [sum(shares[1:], shares[0]) / jnp.maximum(ties, 1)]


extreme_p = Reduction("extreme", _stand_in, _jvp)


def extreme(op: str, axes: Axes, operands: Operands, skip_nan: bool = False) -> Array:
    """`min` or `max`, with the reduced axes kept. With no terms, floats give NaN."""
    x, _, mask, initial = operands
    if not _dtypes.is_complex(x.dtype):
        skip_nan = skip_nan and _dtypes.is_inexact(x.dtype)
        return extreme_p(Call(*kernel_for(op, x.dtype), axes, (x.dtype,), skip_nan), operands)

    # The real part decides, then the imaginary part. NaN in either makes an element NaN.
    def leading(z: Array) -> Array:
        return keep(~jnp.isnan(z), z.real, jnp.nan)

    start = None if initial is None else leading(initial)
    real = extreme(op, axes, Operands(leading(x), mask=mask, initial=start), skip_nan)
    if initial is not None:
        start = keep(same(leading(initial), real), initial.imag, far_end(op, real.dtype))
    finalists = both(mask, same(leading(x), real))
    imaginary = extreme(op, axes, Operands(x.imag, mask=finalists, initial=start))
    return lax.complex(real, keep(~jnp.isnan(real), imaginary, jnp.nan))


def require_terms(name: str, x: Array, axes: Axes, fix: str) -> None:
    if any(x.shape[d] == 0 for d in axes):
        raise ValueError(
            f"jr.{name}: `a` of shape {x.shape} has no elements along `axis` {axes}, and a "
            f"zero-size reduction has no identity here. {fix}"
        )


def _select(
    name: str, terms: tuple[Array, Axes, Array | None], keepdims: bool, initial: ArrayLike | None
) -> Array:
    x, axes, mask = terms
    start = _arguments.initial(name, initial, x.dtype, x.ndim)
    if start is not None:
        start = start.astype(x.dtype)
    elif mask is not None:
        raise ValueError(
            f"jr.{name}: `where` may leave nothing, and {name} has no identity. Pass `initial`."
        )
    else:
        require_terms(name, x, axes, "Pass `initial`.")
    operands = Operands(x, mask=mask, initial=start)
    return squeeze(extreme(name[-3:], axes, operands, name.startswith("nan")), axes, keepdims)


def min(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.min`. NaN always wins, and -0 is less than +0.

    >>> print(jr.min(jnp.array([0.0, -0.0])))
    -0.0
    """
    return _select("min", _arguments.terms("min", a, axis, where, out), keepdims, initial)


def max(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.max`. NaN always wins, and +0 is greater than -0.

    >>> print(jr.max(jnp.ones(4096).at[0].set(jnp.nan)))
    nan
    """
    return _select("max", _arguments.terms("max", a, axis, where, out), keepdims, initial)


def nanmin(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`min` of the elements that are not NaN, or NaN if there are none and no `initial`.

    >>> print(jr.nanmin(jnp.array([2.0, jnp.nan, 1.0])))
    1.0
    """
    return _select("nanmin", _arguments.terms("nanmin", a, axis, where, out), keepdims, initial)


def nanmax(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`max` of the elements that are not NaN, or NaN if there are none and no `initial`.

    >>> print(jr.nanmax(jnp.array([2.0, jnp.nan, 1.0])))
    2.0
    """
    return _select("nanmax", _arguments.terms("nanmax", a, axis, where, out), keepdims, initial)
