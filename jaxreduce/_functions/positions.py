"""The positions of least and greatest elements."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxreduce._families.extremes import position
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._functions.extremes import require_terms
from jaxreduce._kernels import dtypes
from jaxreduce._primitives.groups import Along


def _position(
    name: str,
    a: ArrayLike,
    axis: int | None,
    out: None,
    keepdims: bool | None,
    *,
    lowest: bool,
    skip_nan: bool = False,
) -> Array:
    arguments.no_out(name, out)
    x = arguments.array(name, a)
    axes = tuple(range(x.ndim)) if axis is None else (arguments.one_axis(name, axis, x.ndim),)
    groups = Along(axes, skip_nan=skip_nan and dtypes.is_inexact(x.dtype))
    require_terms(name, groups, x, "Check for an empty array first.")
    dtype = dtypes.default_int()
    size = math.prod(x.shape[d] for d in axes)
    if isinstance(size, int) and size - 1 > jnp.iinfo(dtype).max:
        raise ValueError(
            f"jr.{name}: `a` has {size} elements along `axis`, more than {dtype} can index. "
            "Enable jax_enable_x64."
        )
    return squeeze(position(groups, x, lowest=lowest), groups, keepdims)


@public()
def argmin(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """`jax.numpy.argmin`: the first NaN, or else the first least element.

    >>> print(jr.argmin(jnp.array([2.0, 1.0, 1.0])))
    1
    """
    return _position("argmin", a, axis, out, keepdims, lowest=True)


@public()
def argmax(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """`jax.numpy.argmax`: the first NaN, or else the first greatest element.

    >>> print(jr.argmax(jnp.array([2.0, jnp.nan, 3.0])))
    1
    """
    return _position("argmax", a, axis, out, keepdims, lowest=False)


@public()
def nanargmin(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """`argmin` of the elements that are not NaN, or -1 if there are none.

    >>> print(jr.nanargmin(jnp.array([jnp.nan, 2.0, 1.0])))
    2
    """
    return _position("nanargmin", a, axis, out, keepdims, lowest=True, skip_nan=True)


@public()
def nanargmax(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """`argmax` of the elements that are not NaN, or -1 if there are none.

    >>> print(jr.nanargmax(jnp.array([jnp.nan, 2.0, 1.0])))
    1
    """
    return _position("nanargmax", a, axis, out, keepdims, lowest=False, skip_nan=True)
