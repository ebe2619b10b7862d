"""Variances and standard deviations, from one read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _arguments, _dtypes
from jaxreduce._arguments import Axes, Axis
from jaxreduce._call import Call, Operands
from jaxreduce._elementwise import inner, keep, live, ratio, times, widen
from jaxreduce._linear import count, stretched_axes, sum_p, total
from jaxreduce._pairwise import distance_p, moment_terms
from jaxreduce._primitive import Reduction, squeeze
from jaxreduce._sums import without_nan


def _interleave(mean: Array, residual: Any) -> list[Any]:
    """As the kernels give them: the mean and its residual, part by part."""
    if _dtypes.is_complex(mean.dtype):
        return [mean.real, residual, mean.imag, residual]
    return [mean, residual]


def _stand_in(call: Call, operands: Operands) -> list[Array]:
    x, mask = widen(operands.x, call.dtypes[0]), live(call, operands)
    terms = jnp.sum(keep(mask, jnp.ones_like(x.real)), call.axes, keepdims=True)
    mean = times(jnp.sum(keep(mask, x), call.axes, keepdims=True), 1 / terms)
    squares = jnp.sum(keep(mask, inner(x - mean, x - mean)), call.axes, keepdims=True)
    degrees = keep(terms > call.ddof, terms - call.ddof, jnp.nan)
    result = jnp.sqrt(squares / degrees) if call.op.endswith("std") else squares / degrees
    return [result, degrees, *_interleave(mean, jnp.zeros_like(result))]


def _jvp(call: Call, operands: Operands, tangents: Operands) -> Any:
    dtype, mask = _dtypes.working(call.dtypes[0]), live(call, operands)
    is_complex = call.op.startswith("complex")
    wide = call._replace(dtypes=(dtype,) * (6 if is_complex else 4))
    result, degrees, *center = results = variance_p.bind(wide, operands)
    mean, residual = (lax.complex(*center[i::2]) if is_complex else center[i] for i in (0, 1))
    x, dx = widen(operands.x, dtype), widen(tangents.x, dtype)

    # Halved, since a deviation can overflow where the standard deviation does not.
    defined = degrees > 0
    counts = defined if mask is None else defined & mask
    half = (keep(counts, x) * 0.5 - keep(counts, mean) * 0.5) - keep(counts, residual) * 0.5
    if call.op.endswith("std"):
        slope = times(ratio(half, keep(defined, result)), 2 / keep(defined, degrees, 1))
    else:
        slope = times(half, 4 / keep(defined, degrees, 1))
    found = [total(inner(slope, dx), call.axes, mask), None]
    if len(call.dtypes) > 2:
        averaged = Call("mean", _dtypes.term_type(dtype), call.axes, (dx.dtype,))
        found += _interleave(sum_p(averaged, Operands(dx, mask=mask)), None)
    same_dtypes = all(wanted == dtype for wanted in call.dtypes)
    return results if same_dtypes else variance_p.bind(call, operands), found


variance_p = Reduction("variance", _stand_in, _jvp)


def _ddof(name: str, ddof: Any, correction: Any) -> Any:
    if correction is not None and not (isinstance(ddof, int) and ddof == 0):
        raise ValueError(
            f"jr.{name}: got both `ddof`={ddof} and `correction`={correction}, which are two names "
            "for one thing. Pass only one."
        )
    value = ddof if correction is None else correction
    argument = "ddof" if correction is None else "correction"
    if isinstance(value, jax.core.Tracer) and value.ndim == 0:
        return value
    if np.ndim(value) or not np.isrealobj(value) or not np.isfinite(value):
        raise ValueError(f"jr.{name}: `{argument}` is {value}. Pass one finite real number.")
    return float(value)


def _spread(
    name: str,
    terms: tuple[Array, Axes, Array | None],
    dtype: DTypeLike | None,
    ddof: Any,
    mean: ArrayLike | None,
) -> tuple[Array, Array | None]:
    """The variance or standard deviation and, for mean_var, the mean. Both keep the axes."""
    x, axes, mask = terms
    op = name[-3:]
    wanted = _arguments.dtype(name, dtype, _dtypes.real_of(_dtypes.inexact_of(x.dtype)))
    if dtype is not None and _dtypes.is_complex(x.dtype) and not _dtypes.is_complex(wanted):
        raise ValueError(f"jr.{name}: `dtype` is {wanted}, but `a` is complex. Pass None.")
    if op == "std" and not _dtypes.is_inexact(wanted):
        raise ValueError(f"jr.{name}: `dtype` is {wanted}. Pass a floating-point type, or None.")
    real = _dtypes.real_of(_dtypes.inexact_of(wanted))
    is_complex = _dtypes.is_complex(x.dtype)
    read_as = _dtypes.complex_of(real) if is_complex else _dtypes.working(real)
    mask, skip_nan = without_nan(x, read_as, mask) if name.startswith("nan") else (mask, False)
    x = _dtypes.loadable(x, read_as)
    traced = isinstance(ddof, jax.core.Tracer)
    call = Call(op, moment_terms(x, dtype=real), axes, (real,), skip_nan, 0.0 if traced else ddof)

    center = None
    if mean is not None:
        center = _arguments.array(name, mean, "mean")
        if len(_arguments.broadcast_shape(name, a=x, mean=center)) > x.ndim:
            raise ValueError(
                f"jr.{name}: `mean` of shape {center.shape} has more dimensions than `a` of shape "
                f"{x.shape}. Compute it with keepdims=True."
            )
        center = _dtypes.loadable(_arguments.with_rank(center, x.ndim), read_as)
        result = distance_p(call._replace(op=f"{op}_about"), Operands(x, center, mask))
    else:
        if is_complex:
            call = call._replace(op=f"complex_{op}", terms="f64")
        if name == "mean_var":
            wide = _dtypes.working(real)
            call = call._replace(dtypes=(real, wide, real, wide, real)[: 5 if is_complex else 3])
        result, *parts = variance_p.bind(call, Operands(x, mask=mask))
        if parts:
            center = lax.complex(parts[1], parts[3]) if is_complex else parts[1]

    if traced:
        wide = _dtypes.working(real)
        size = count(live(call, Operands(x, mask=mask)), Operands(x, mask).shape(), axes, wide)
        degrees = size - ddof.astype(wide)
        factor = keep(degrees > 0, size / keep(degrees > 0, degrees, 1), jnp.nan)
        result = result.astype(wide) * (jnp.sqrt(factor) if op == "std" else factor)
    return result.astype(wanted), center


def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Array:
    """`jax.numpy.var`, right at any offset, and exactly 0 on constant data.

    >>> print(jr.var(jnp.array([1e7, 1e7 + 1, 1e7 + 2]), ddof=1))
    1.0
    """
    terms = _arguments.terms("var", a, axis, where, out)
    result, _ = _spread("var", terms, dtype, _ddof("var", ddof, correction), mean)
    return squeeze(result, terms[1], keepdims)


def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> Array:
    """`jax.numpy.std`, finite wherever the true value is. Its gradient on constant data is 0.

    >>> print(jr.std(jnp.array([-3e20, 3e20])))
    3e+20
    """
    terms = _arguments.terms("std", a, axis, where, out)
    result, _ = _spread("std", terms, dtype, _ddof("std", ddof, correction), mean)
    return squeeze(result, terms[1], keepdims)


def nanvar(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
) -> Array:
    """`var` of the elements that are not NaN.

    >>> print(jr.nanvar(jnp.array([2.0, jnp.nan, 6.0])))
    4.0
    """
    terms = _arguments.terms("nanvar", a, axis, where, out)
    result, _ = _spread("nanvar", terms, dtype, _ddof("nanvar", ddof, None), mean)
    return squeeze(result, terms[1], keepdims)


def nanstd(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
) -> Array:
    """`std` of the elements that are not NaN.

    >>> print(jr.nanstd(jnp.array([2.0, jnp.nan, 6.0])))
    2.0
    """
    terms = _arguments.terms("nanstd", a, axis, where, out)
    result, _ = _spread("nanstd", terms, dtype, _ddof("nanstd", ddof, None), mean)
    return squeeze(result, terms[1], keepdims)


def mean_var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> tuple[Array, Array]:
    """The mean and the `var`, from one read. This mean is close, not exact; `mean=` is given back.

    >>> print(*jr.mean_var(jnp.array([2.0, 6.0])))
    4.0 4.0
    """
    terms = _arguments.terms("mean_var", a, axis, where, out)
    result, center = _spread("mean_var", terms, dtype, _ddof("mean_var", ddof, correction), mean)
    assert center is not None
    if mean is not None:
        if stretched_axes(result.shape, center.shape):
            raise ValueError(
                f"jr.mean_var: `mean` of shape {center.shape} varies along `axis`. "
                "Compute it with keepdims=True."
            )
        center = jnp.broadcast_to(center, result.shape)
    if not _dtypes.is_complex(center.dtype):
        center = center.astype(result.dtype)
    return squeeze(center, terms[1], keepdims), squeeze(result, terms[1], keepdims)
