"""Least and greatest elements."""

import dataclasses
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce._families.extremes import extreme
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis, AxisName, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._primitives.elementwise import converted
from jaxreduce._primitives.groups import Along


def require_terms(name: str, groups: Along, x: Array, fix: str) -> None:
    if 0 in [x.shape[d] for d in groups.axes]:
        raise ValueError(
            f"jr.{name}: `a` of shape {x.shape} has no elements along `axis` {groups.axes}, and a "
            f"zero-size reduction has no identity here. {fix}"
        )


def _select(
    name: str,
    terms: tuple[Along, Array],
    keepdims: bool,
    initial: ArrayLike | None,
    *,
    lowest: bool,
    skip_nan: bool = False,
) -> Array:
    groups, x = terms
    start = arguments.initial(name, initial, x.dtype, x.ndim)
    if start is not None:
        start = converted(start, x.dtype)
    elif groups.mask is not None:
        raise ValueError(
            f"jr.{name}: `where` may leave nothing, and {name} has no identity. Pass `initial`."
        )
    else:
        require_terms(name, groups, x, "Pass `initial`.")
    groups = dataclasses.replace(groups, skip_nan=skip_nan and dtypes.is_inexact(x.dtype))
    return squeeze(extreme(groups, x, start, lowest=lowest), groups, keepdims)


@public()
def min(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    *,
    axis_name: AxisName | None = None,
) -> Array:
    """`jax.numpy.min`. NaN always wins, and -0 is less than +0.

    >>> print(jr.min(jnp.array([0.0, -0.0])))
    -0.0
    """
    terms = arguments.terms("min", a, axis, where, out, axis_name)
    return _select("min", terms, keepdims, initial, lowest=True)


@public()
def max(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
    axis_name: AxisName | None = None,
) -> Array:
    """`jax.numpy.max`. NaN always wins, and +0 is greater than -0, in any `reduction_order`.

    >>> print(jr.max(jnp.ones(4096).at[0].set(jnp.nan)))
    nan
    """
    terms = arguments.terms("max", a, axis, where, out, axis_name)
    return _select("max", terms, keepdims, initial, lowest=False)


@public()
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
    terms = arguments.terms("nanmin", a, axis, where, out)
    return _select("nanmin", terms, keepdims, initial, lowest=True, skip_nan=True)


@public()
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
    terms = arguments.terms("nanmax", a, axis, where, out)
    return _select("nanmax", terms, keepdims, initial, lowest=False, skip_nan=True)


def amax(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Another name for `max`.

    >>> print(jr.amax(jnp.array([1.0, 3.0])))
    3.0
    """
    return max(a, axis, out, keepdims, initial, where)


def amin(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Another name for `min`.

    >>> print(jr.amin(jnp.array([1.0, 3.0])))
    1.0
    """
    return min(a, axis, out, keepdims, initial, where)


@public()
def ptp(a: ArrayLike, axis: Axis = None, out: None = None, keepdims: bool = False) -> Array:
    """`jax.numpy.ptp`: `max` less `min`.

    >>> print(jr.ptp(jnp.array([1.0, 3.0])))
    2.0
    """
    groups, x = arguments.terms("ptp", a, axis, None, out)
    if x.dtype == bool:
        raise TypeError("jr.ptp: `a` is bool, which cannot be subtracted. Convert it to integers.")
    return lax.sub(max(x, groups.axes, keepdims=keepdims), min(x, groups.axes, keepdims=keepdims))
