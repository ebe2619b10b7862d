"""Sums and means."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _arguments, _dtypes, _linear, _logical
from jaxreduce._arguments import Axes, Axis
from jaxreduce._call import Call, Operands
from jaxreduce._dtypes import DType
from jaxreduce._elementwise import both
from jaxreduce._linear import sum_p
from jaxreduce._primitive import squeeze

AxisName = Hashable | Sequence[Hashable]


def device_axes(name: str, axis_name: AxisName | None) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if len(set(names)) < len(names):
        raise ValueError(f"jr.{name}: `axis_name` has a duplicate in {names}. Name each axis once.")
    for entry in names:
        try:
            lax.axis_size(entry)
        except NameError as error:
            raise NameError(
                f"jr.{name}: `axis_name` {entry!r} is unbound. Call this inside a shard_map, pmap "
                "or vmap that names the axis."
            ) from error
    return names


def without_nan(x: Array, dtype: DType, mask: Array | None) -> tuple[Array | None, bool]:
    """The mask and the `skip_nan` with which a kernel skips the NaNs of `x`, read as `dtype`."""
    if not _dtypes.is_inexact(x.dtype):
        return mask, False
    if _dtypes.is_complex(x.dtype) or not jnp.issubdtype(dtype, jnp.floating):
        return both(mask, ~jnp.isnan(x)), False
    return mask, True


def _add_up(
    name: str,
    x: Array,
    axes: Axes,
    mask: Array | None,
    dtype: DType,
    *,
    exact: bool,
    initial: ArrayLike | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """What all four functions share. The result keeps the reduced axes."""
    op = name.removeprefix("nan")
    devices = device_axes(name, axis_name)
    start = _arguments.initial(name, initial, dtype, x.ndim)
    imaginary: ArrayLike | None = None
    if _dtypes.is_complex(dtype) and not _dtypes.is_complex(x.dtype):
        dtype = _dtypes.real_of(dtype)
        start, imaginary = (None, 0) if start is None else (start.real, start.imag)

    mask, skip_nan = (mask, False) if op == name else without_nan(x, dtype, mask)
    if dtype.kind == "b":
        truth = _logical.truth("any", x, axes, mask, devices)
        return truth if start is None else truth | start
    if not _arguments.static(name, "exact", exact) and _dtypes.is_inexact(dtype):
        op = f"cascade_{op}"
    call = Call(op, _dtypes.term_type(dtype), axes, (dtype,), skip_nan, devices=devices)
    result = sum_p(call, Operands(_dtypes.loadable(x, dtype), mask=mask, initial=start))
    if imaginary is None:
        return result
    return lax.complex(result, jnp.zeros_like(result) + jnp.asarray(imaginary, dtype))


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
    exact: bool = True,
    axis_name: AxisName | None = None,
) -> Array:
    """`jax.numpy.sum`, rounded once. Its bits depend on nothing but the terms.

    `exact=False` selects a cascade sum, which repeats from run to run and promises no more.
    `axis_name` names axes of a `shard_map`, `pmap` or `vmap` to sum over in the same rounding.

    >>> print(jr.sum(jnp.array([3e8, 1.0, -3e8])))
    1.0
    """
    x, axes, mask = _arguments.terms("sum", a, axis, where, out)
    default = (
        _dtypes.promote_integers(x.dtype) if promote_integers or x.dtype.kind == "b" else x.dtype
    )
    result_dtype = _arguments.dtype("sum", dtype, default)
    result = _add_up(
        "sum", x, axes, mask, result_dtype, exact=exact, initial=initial, axis_name=axis_name
    )
    return squeeze(result, axes, keepdims)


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
    x, axes, mask = _arguments.terms("nansum", a, axis, where, out)
    result_dtype = _arguments.dtype("nansum", dtype, _dtypes.promote_integers(x.dtype))
    result = _add_up("nansum", x, axes, mask, result_dtype, exact=exact, initial=initial)
    return squeeze(result, axes, keepdims)


def integer_mean_kernel(dtype: DType) -> tuple[str, str]:
    """The `op` and the `terms` that hold every integer of `dtype` exactly."""
    if dtype.itemsize < 8:
        return "mean", "f32" if dtype.itemsize < 4 else "f64"
    return "unsigned_mean" if _dtypes.is_unsigned(dtype) else "mean", "i64"


def _mean(
    name: str,
    terms: tuple[Array, Axes, Array | None],
    dtype: DTypeLike | None,
    keepdims: bool,
    exact: bool = True,
    axis_name: AxisName | None = None,
) -> Array:
    x, axes, mask = terms
    result_dtype = _arguments.dtype(name, dtype, _dtypes.inexact_of(x.dtype))
    devices = device_axes(name, axis_name)
    if dtype is None and not _dtypes.is_inexact(x.dtype):
        call = Call(*integer_mean_kernel(x.dtype), axes, (result_dtype,), devices=devices)
        return sum_p(call, Operands(x, mask=mask), keepdims)
    if _dtypes.is_inexact(result_dtype):
        result = _add_up(name, x, axes, mask, result_dtype, exact=exact, axis_name=axis_name)
        return squeeze(result, axes, keepdims)

    if result_dtype.kind == "b":
        raise TypeError(f"jr.{name}: `dtype` is bool, which cannot be divided. Pass a number type.")
    if name == "nanmean":
        mask, _ = without_nan(x, result_dtype, mask)
    ones = jnp.ones((1,) * x.ndim, bool)
    everything = jnp.broadcast_to(ones if mask is None else mask, Operands(x, mask).shape())
    sums = [
        _add_up("sum", v, axes, mask, result_dtype, exact=True, axis_name=axis_name)
        for v in (x, everything)
    ]
    return squeeze(lax.div(*sums), axes, keepdims)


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
    """`jax.numpy.mean`: the exact sum over the count, rounded once. See `sum` for the options.

    >>> print(jr.mean(jnp.array([3e38, 3e38])))
    3e+38
    """
    terms = _arguments.terms("mean", a, axis, where, out)
    return _mean("mean", terms, dtype, keepdims, exact, axis_name)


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
    return _mean("nanmean", _arguments.terms("nanmean", a, axis, where, out), dtype, keepdims)


def _over_devices(reduce: Callable[..., Array], x: Any, axis_name: AxisName) -> Any:
    return jax.tree.map(lambda leaf: reduce(leaf, axis=(), axis_name=axis_name), x)


def psum(x: Any, axis_name: AxisName) -> Any:
    """`jax.lax.psum` of a pytree, rounded once, whatever the number and order of the devices.

    >>> print(jax.vmap(lambda x: jr.psum(x, "i"), axis_name="i")(jnp.array([3e8, 1.0, -3e8])))
    [1. 1. 1.]
    """

    def add(leaf: ArrayLike, **options: Any) -> Array:
        leaf = _arguments.array("psum", leaf, "x")
        return sum(leaf, dtype=_dtypes.INT32 if leaf.dtype.kind == "b" else leaf.dtype, **options)

    return _over_devices(add, x, device_axes("psum", axis_name))


def pmean(x: Any, axis_name: AxisName) -> Any:
    """`jax.lax.pmean` of a pytree, rounded once.

    >>> print(jax.vmap(lambda x: jr.pmean(x, "i"), axis_name="i")(jnp.array([3e38, 3e38])))
    [3.e+38 3.e+38]
    """
    return _over_devices(mean, x, device_axes("pmean", axis_name))


def broadcast_to(array: ArrayLike, shape: Any, *, out_sharding: Any = None) -> Array:
    """`jax.numpy.broadcast_to`, whose gradient is our exact `sum`.

    >>> weights = jnp.array([3e8, 1.0, -3e8])
    >>> print(jax.grad(lambda b: jnp.sum(weights * jr.broadcast_to(b, (3,))))(0.0))
    1.0
    """
    x = _arguments.array("broadcast_to", array, "array")
    _arguments.static("broadcast_to", "shape", shape)
    try:
        like = jax.eval_shape(lambda v: jnp.broadcast_to(v, shape, out_sharding=out_sharding), x)
    except ValueError as error:
        raise ValueError(
            f"jr.broadcast_to: `array` of shape {x.shape} does not broadcast to `shape` {shape}. "
            "Make its dimensions equal to the trailing ones, or 1."
        ) from error
    spec = getattr(like.sharding, "spec", None)
    return _linear.broadcast(_arguments.with_rank(x, like.ndim), like.shape, spec)
