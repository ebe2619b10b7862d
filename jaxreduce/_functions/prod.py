"""Products."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._families import logical
from jaxreduce._families.prod import product
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives.elementwise import loadable
from jaxreduce._primitives.groups import Along


def _multiply(name: str, groups: Along, x: Array, dtype: DType, initial: ArrayLike | None) -> Array:
    start = arguments.initial(name, initial, dtype, x.ndim)
    if dtype.kind == "b":
        truth = logical.all_of(groups, x)
        return truth if start is None else truth & start
    if dtypes.is_complex(dtype) and not dtypes.is_complex(x.dtype) and start is None:
        real = _multiply(name, groups, x, dtypes.real_of(dtype), None)
        return lax.complex(real, jnp.zeros_like(real))
    return product(groups, loadable(x, dtype), start, dtype=dtype)


@public()
def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """`jax.numpy.prod`, with no overflow or underflow on the way, and derivatives at zeros.

    >>> print(jr.prod(jnp.array([2.0**100, 2.0**100, 2.0**-100, 2.0**-100])))
    1.0
    """
    groups, x = arguments.terms("prod", a, axis, where, out)
    result_dtype = arguments.accumulator("prod", dtype, x.dtype, promote_integers)
    return squeeze(_multiply("prod", groups, x, result_dtype, initial), groups, keepdims)


@public()
def nanprod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`prod` of the elements that are not NaN.

    >>> print(jr.nanprod(jnp.array([2.0, jnp.nan, 3.0])))
    6.0
    """
    groups, x = arguments.terms("nanprod", a, axis, where, out)
    result_dtype = arguments.accumulator("nanprod", dtype, x.dtype)
    groups = arguments.without_nan(groups, x, result_dtype)
    return squeeze(_multiply("nanprod", groups, x, result_dtype, initial), groups, keepdims)
