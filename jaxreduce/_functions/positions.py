"""The positions of least and greatest elements."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce import _arguments, _dtypes
from jaxreduce._call import Call, Operands
from jaxreduce._elementwise import keep, same
from jaxreduce._extremes import extreme, kernel_for, require_terms
from jaxreduce._primitive import Reduction


def _stand_in(call: Call, operands: Operands) -> list[Array]:
    shape = call.result_shape(operands)
    x = jnp.moveaxis(operands.x, call.axes, range(len(call.axes)))
    rows = x.reshape(math.prod(x.shape[: len(call.axes)]), *shape)
    name = "nan" * call.skip_nan + call.op.removeprefix("unsigned_")
    return [getattr(jnp, name)(rows, 0)]


position_p = Reduction("position", _stand_in)


def _position(name: str, a: ArrayLike, axis: int | None, out: None, keepdims: bool | None) -> Array:
    _arguments.no_out(name, out)
    x = _arguments.array(name, a)
    axes = tuple(range(x.ndim)) if axis is None else (_arguments.one_axis(name, axis, x.ndim),)
    require_terms(name, x, axes, "Check for an empty array first.")
    dtype = _dtypes.default_int()
    size = math.prod(x.shape[d] for d in axes)
    if isinstance(size, int) and size - 1 > jnp.iinfo(dtype).max:
        raise ValueError(
            f"jr.{name}: `a` has {size} elements along `axis`, more than {dtype} can index. "
            "Enable jax_enable_x64."
        )
    skip_nan = name.startswith("nan") and _dtypes.is_inexact(x.dtype)
    op = name.removeprefix("nan")
    if _dtypes.is_complex(x.dtype):
        x = lax.stop_gradient(x)
        best = extreme(op.removeprefix("arg"), axes, Operands(x), skip_nan)
        hits = same(x.real, best.real) & same(x.imag, best.imag)
        op, x = "argmax", keep(~jnp.isnan(x), hits.astype(jnp.float16), jnp.nan)
    call = Call(*kernel_for(op, x.dtype), axes, (dtype,), skip_nan)
    return position_p(call, Operands(x), keepdims)


def argmin(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """`jax.numpy.argmin`: the first NaN, or else the first least element.

    >>> print(jr.argmin(jnp.array([2.0, 1.0, 1.0])))
    1
    """
    return _position("argmin", a, axis, out, keepdims)


def argmax(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """`jax.numpy.argmax`: the first NaN, or else the first greatest element.

    >>> print(jr.argmax(jnp.array([2.0, jnp.nan, 3.0])))
    1
    """
    return _position("argmax", a, axis, out, keepdims)


def nanargmin(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """`argmin` of the elements that are not NaN, or -1 if there are none.

    >>> print(jr.nanargmin(jnp.array([jnp.nan, 2.0, 1.0])))
    2
    """
    return _position("nanargmin", a, axis, out, keepdims)


def nanargmax(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """`argmax` of the elements that are not NaN, or -1 if there are none.

    >>> print(jr.nanargmax(jnp.array([jnp.nan, 2.0, 1.0])))
    1
    """
    return _position("nanargmax", a, axis, out, keepdims)
