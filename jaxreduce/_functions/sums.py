"""Sums and means."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _compat
from jaxreduce._families import logical
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis, AxisName, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives import linear
from jaxreduce._primitives.elementwise import (
    converted,
    loadable,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.integers import exact_kernel


def _add_up(
    name: str,
    operation: str,
    groups: Along,
    x: Array,
    dtype: DType,
    *,
    exact: bool = True,
    initial: ArrayLike | None = None,
) -> Array:
    """A `sum` or a `mean`. The result keeps the reduced axes."""
    start = arguments.initial(name, initial, dtype, x.ndim)
    imaginary: ArrayLike | None = None
    if dtypes.is_complex(dtype) and not dtypes.is_complex(x.dtype):
        dtype = dtypes.real_of(dtype)
        start, imaginary = (None, 0) if start is None else (start.real, start.imag)

    if dtype.kind == "b":
        truth = logical.any_of(groups, x)
        return truth if start is None else truth | start
    is_exact = arguments.static(name, "exact", exact) or not dtypes.is_inexact(dtype)
    kernel = find(operation, dtype, "usual" if is_exact else "inexact")
    result = groups.reduce(kernel, {"value": dtype}, loadable(x, dtype), initial=start)["value"]
    if imaginary is None:
        return result
    return lax.complex(result, jnp.zeros_like(result) + converted(jnp.asarray(imaginary), dtype))


@public(additive=True)
def sum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
    exact: bool = True,
    axis_name: AxisName | None = None,
) -> Array:
    """`jax.numpy.sum`, rounded once. Its bits depend on nothing but the terms.

    >>> print(jr.sum(jnp.array([3e8, 1.0, -3e8])))
    1.0
    """
    groups, x = arguments.terms("sum", a, axis, where, out, axis_name)
    result_dtype = arguments.accumulator("sum", dtype, x.dtype, promote_integers)
    result = _add_up("sum", "sum", groups, x, result_dtype, exact=exact, initial=initial)
    return squeeze(result, groups, keepdims)


@public()
def nansum(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    *,
    exact: bool = True,
) -> Array:
    """`sum` of the elements that are not NaN.

    >>> print(jr.nansum(jnp.array([3e8, jnp.nan, 1.0, -3e8])))
    1.0
    """
    groups, x = arguments.terms("nansum", a, axis, where, out)
    result_dtype = arguments.accumulator("nansum", dtype, x.dtype)
    groups = arguments.without_nan(groups, x, result_dtype)
    result = _add_up("nansum", "sum", groups, x, result_dtype, exact=exact, initial=initial)
    return squeeze(result, groups, keepdims)


def mean_of(
    name: str, groups: Along, x: Array, dtype: DTypeLike | None = None, exact: bool = True
) -> Array:
    """The result keeps the reduced axes."""
    result_dtype = arguments.dtype(name, dtype, dtypes.inexact_of(x.dtype))
    if dtype is None and not dtypes.is_inexact(x.dtype):
        return groups.reduce(exact_kernel("mean", result_dtype, x), {"value": result_dtype}, x)[
            "value"
        ]
    if dtypes.is_inexact(result_dtype):
        return _add_up(name, "mean", groups, x, result_dtype, exact=exact)

    if result_dtype.kind == "b":
        raise TypeError(f"jr.{name}: `dtype` is bool, which cannot be divided. Pass a number type.")
    ones = jnp.ones((1,) * x.ndim, bool) if groups.mask is None else groups.mask
    everything = jnp.broadcast_to(ones, Operands(x, ones).shape())
    return lax.div(*(_add_up(name, "sum", groups, v, result_dtype) for v in (x, everything)))


@public()
def mean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    exact: bool = True,
    axis_name: AxisName | None = None,
) -> Array:
    """`jax.numpy.mean`: the exact sum over the count, rounded once.

    >>> print(jr.mean(jnp.array([3e38, 3e38])))
    3e+38
    """
    groups, x = arguments.terms("mean", a, axis, where, out, axis_name)
    result = mean_of("mean", groups, x, dtype, exact)
    return squeeze(result, groups, keepdims)


@public()
def nanmean(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """`mean` of the elements that are not NaN.

    >>> print(jr.nanmean(jnp.full(100_000, 2, jnp.float16).at[7].set(jnp.nan)))
    2.0
    """
    groups, x = arguments.terms("nanmean", a, axis, where, out)
    groups = arguments.without_nan(groups, x, arguments.dtype("nanmean", dtype, x.dtype))
    return squeeze(mean_of("nanmean", groups, x, dtype), groups, keepdims)


def _each_leaf(reduce: Callable[..., Array], x: Any, axis_name: AxisName) -> Any:
    return jax.tree.map(lambda leaf: reduce(leaf, axis=(), axis_name=axis_name), x)


def psum(x: Any, axis_name: AxisName) -> Any:
    """`jax.lax.psum` of a pytree, rounded once, whatever the number and order of the devices.

    >>> print(jax.vmap(lambda x: jr.psum(x, "i"), axis_name="i")(jnp.array([3e8, 1.0, -3e8])))
    [1. 1. 1.]
    """

    def add(leaf: ArrayLike, **options: Any) -> Array:
        leaf = arguments.array("psum", leaf, "x")
        return sum(leaf, dtype=dtypes.INT32 if leaf.dtype.kind == "b" else leaf.dtype, **options)

    return _each_leaf(add, x, arguments.device_axes("psum", axis_name))


def pmean(x: Any, axis_name: AxisName) -> Any:
    """`jax.lax.pmean` of a pytree, rounded once.

    >>> print(jax.vmap(lambda x: jr.pmean(x, "i"), axis_name="i")(jnp.array([3e38, 3e38])))
    [3.e+38 3.e+38]
    """
    return _each_leaf(mean, x, arguments.device_axes("pmean", axis_name))


@public(stores=False, additive=True)
def broadcast_to(array: ArrayLike, shape: Any, *, out_sharding: Any = None) -> Array:
    """`jax.numpy.broadcast_to`, whose gradient is our exact `sum`.

    >>> weights = jnp.array([3e8, 1.0, -3e8])
    >>> print(jax.grad(lambda b: jnp.sum(weights * jr.broadcast_to(b, (3,))))(0.0))
    1.0
    """
    x = arguments.array("broadcast_to", array, "array")
    arguments.static("broadcast_to", "shape", shape)
    try:
        like = jax.eval_shape(lambda v: jnp.broadcast_to(v, shape, out_sharding=out_sharding), x)
    except ValueError as error:
        raise ValueError(
            f"jr.broadcast_to: `array` of shape {x.shape} does not broadcast to `shape` {shape}. "
            "Make its dimensions equal to the trailing ones, or 1."
        ) from error
    spec = _compat.partitions(like.sharding.spec) if like.sharding else None
    return linear.broadcast(arguments.with_rank(x, like.ndim), like.shape, spec)
