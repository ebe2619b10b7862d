"""Reductions of two operands, which broadcast inside the kernel."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _compat
from jaxreduce._families import logical
from jaxreduce._families.variance import distance
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis, AxisName, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives import linear
from jaxreduce._primitives.elementwise import (
    loadable,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.integers import exact_kernel, in_pieces, is_rounded_by


def conjugate_dot(groups: Along, x: Array, y: Array, dtype: DType, read_as: DType) -> Array:
    """sum(conj(x) y), rounded once to `dtype`, for operands that load as `read_as`."""
    real = dtypes.real_of(dtype)
    if not dtypes.is_complex(dtype):
        return linear.dot(x, y, groups.axes, real, read_as, groups.devices)
    # The imaginary part needs one operand turned by a right angle, which copies it.
    if sum(size != 1 for size in x.shape) <= sum(size != 1 for size in y.shape):
        turned = lax.complex(-x.imag, x.real), y
    else:
        turned = x, lax.complex(y.imag, -y.real)
    return lax.complex(
        *(
            linear.dot(*pair, groups.axes, real, read_as, groups.devices)
            for pair in ((x, y), turned)
        )
    )


@public()
def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    axis: int = -1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """`jax.numpy.linalg.vecdot`: sum(conj(x1) * x2), rounded once, so `precision` has no effect.

    >>> print(jr.vecdot(jnp.array([1e30, 1.0, 1e30]), jnp.array([1e30, 2.0, -1e30])))
    2.0
    """
    x, y = arguments.array("vecdot", x1, "x1"), arguments.array("vecdot", x2, "x2")
    x_axis, y_axis = (arguments.one_axis("vecdot", axis, v.ndim) for v in (x, y))
    if x.shape[x_axis] != y.shape[y_axis]:
        raise ValueError(
            f"jr.vecdot: `x1` of shape {x.shape} and `x2` of shape {y.shape} differ along `axis` "
            f"{axis}. Give them one length there."
        )
    # The axis counts within each operand, so that of the one with fewer dimensions may move.
    from_end = (x_axis - x.ndim) if x.ndim >= y.ndim else (y_axis - y.ndim)
    rank = max(x.ndim, y.ndim)
    x, y = (
        jnp.moveaxis(arguments.with_rank(v, rank), at - v.ndim, from_end)
        for v, at in ((x, x_axis), (y, y_axis))
    )
    arguments.broadcast_shape("vecdot", x1=x, x2=y)
    groups = arguments.over_devices("vecdot", Along((rank + from_end,)), axis_name)
    return _typed_dot("vecdot", groups, x, y, preferred_element_type)


@public()
def vdot(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """`jax.numpy.vdot`: sum(conj(a) * b) over all the elements, rounded once.

    >>> print(jr.vdot(jnp.array([[1e30, 1.0, 1e30]]), jnp.array([1e30, 2.0, -1e30])))
    2.0
    """
    x, y = arguments.array("vdot", a), arguments.array("vdot", b, "b")
    if x.size != y.size:
        raise TypeError(
            f"jr.vdot: `a` of shape {x.shape} and `b` of shape {y.shape} differ in size. "
            "Pass as many elements in each."
        )
    x, y = (x, y) if x.shape == y.shape else (x.ravel(), y.ravel())
    groups = arguments.over_devices("vdot", Along(tuple(range(x.ndim))), axis_name)
    return _typed_dot("vdot", groups, x, y, preferred_element_type)


def _typed_dot(
    name: str, groups: Along, x: Array, y: Array, preferred_element_type: DTypeLike | None
) -> Array:
    common, weak = jax.dtypes.result_type(x, y, return_weak_type_flag=True)
    dtype = arguments.dtype(name, preferred_element_type, common)
    result = squeeze(_vecdot(groups, x, y, common, dtype), groups, False)
    return _compat.weakly_typed(result) if weak and preferred_element_type is None else result


def _vecdot(groups: Along, x: Array, y: Array, common: DType, dtype: DType) -> Array:
    if not dtypes.is_inexact(dtype):
        if dtypes.is_inexact(common):
            return _vecdot(groups, x, y, common, common).astype(dtype)
        if dtype.kind == "b":
            return logical.any_of(groups.only(y.astype(bool)), x)
        return linear.dot(x, y, groups.axes, dtype, devices=groups.devices)
    # A narrower result rounds the sum, not the operands.
    read_as = np.result_type(
        dtypes.working(common if dtypes.is_inexact(common) else dtype), dtypes.working(dtype)
    )
    if any(is_rounded_by(read_as, v.dtype) for v in (x, y)):
        x, y, _ = in_pieces(x, y, read_as, -1)
        longer = dataclasses.replace(groups, axes=(*groups.axes, x.ndim - 1))
        wide = np.result_type(*(dtypes.working(v.dtype) for v in (x, y)), read_as)
        return _vecdot(longer, x, y, wide, dtype)[..., 0]
    x, y = (loadable(v, read_as) for v in (x, y))
    return conjugate_dot(groups, x, y, dtype, read_as)


@public()
def squared_distance(
    a: ArrayLike,
    b: ArrayLike,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """sum(|a - b|^2), rounded once, with no temporary of the shape that the two broadcast to.

    >>> points = jnp.array([[0.0, 0.0], [3.0, 4.0]])
    >>> print(jr.squared_distance(points[:, None], points[None], -1))
    [[ 0. 25.]
     [25.  0.]]
    """
    name = "squared_distance"
    x, y = arguments.array(name, a), arguments.array(name, b, "b")
    dtype = dtypes.inexact_of(jnp.result_type(x, y))
    groups, arrays = arguments.operands(name, axis, where, a=x, b=y)
    x, y = (loadable(v, dtype) for v in arrays)
    kernel = exact_kernel("squared_distance", dtype, x, y)
    found = distance(groups, x, y, kernel=kernel, ddof=0.0, dtype=dtypes.real_of(dtype))
    return squeeze(found["value"], groups, keepdims)
