"""Covariance and correlation matrices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._families.covariance import SAMPLES, correlation, covariance
from jaxreduce._functions import arguments
from jaxreduce._functions.boundary import public, without_negative
from jaxreduce._functions.variance import checked_ddof
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._primitives import ieee
from jaxreduce._primitives.elementwise import nan_where, widen
from jaxreduce._primitives.integers import without_offset
from jaxreduce._primitives.stored import stored


def _variables(name: str, rowvar: bool, dtype: Any, **given: Any) -> tuple[Array, DType]:
    """A row for each variable, in working precision, and the dtype of the result."""
    arrays = {key: arguments.array(name, v, key) for key, v in given.items() if v is not None}
    for key, x in arrays.items():
        if x.ndim > 2:
            raise ValueError(f"jr.{name}: `{key}` has shape {x.shape}. Pass a vector or a matrix.")
    wanted = arguments.dtype(name, dtype, dtypes.inexact_of(jnp.result_type(*arrays.values())))
    is_complex = any(dtypes.is_complex(x.dtype) for x in arrays.values())
    if not dtypes.is_inexact(wanted) or is_complex and not dtypes.is_complex(wanted):
        raise ValueError(f"jr.{name}: `dtype` is {wanted}. Pass one that holds the data, or None.")
    rows = [jnp.atleast_2d(x) for x in arrays.values()]
    if not rowvar:  # as in NumPy, a `y` of one row is one variable
        is_one = [
            arrays[key].ndim < 2 or key == "y" and len(x) == 1
            for key, x in zip(arrays, rows, strict=True)
        ]
        rows = [x if one else x.T for x, one in zip(rows, is_one, strict=True)]
    if rows[0].shape[1] != rows[-1].shape[1]:
        raise ValueError(
            f"jr.{name}: `y` has {rows[1].shape[1]} observations, and the first array has "
            f"{rows[0].shape[1]}. Pass as many of each, and check `rowvar`."
        )
    working, spec = dtypes.working(wanted), (None, specs.spec_of(rows[0])[1])
    rows = [widen(without_offset(x, (1,), working), working).astype(working) for x in rows]
    return jnp.concatenate(
        [specs.shard_leading(x, spec, [*map(jax.typeof, rows)]) for x in rows]
    ), wanted


def _weights(argument: str, value: ArrayLike | None, x: Array) -> Array | None:
    if value is None:
        return None
    w = (arguments.integers if argument == "fweights" else arguments.array)("cov", value, argument)
    if w.shape != x.shape[1:] or dtypes.is_complex(w.dtype):
        raise ValueError(
            f"jr.cov: `{argument}` is {w.dtype} of shape {w.shape}. Pass a real weight for each of "
            f"the {x.shape[1]} observations."
        )
    return specs.shard_alike([x, abs(widen(w, x.dtype))[None]])[1]


@without_negative("fweights", "aweights")
@public()
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """`jax.numpy.cov`, symmetric to the bit, and as accurate at any offset of the data.

    Without weights, entry (i, j) is within 2 ulps of sqrt(var_i var_j). With them, within a few.

    >>> print(jr.cov(1e7 + jnp.array([[0.0, 1.0, 2.0], [4.0, 2.0, 0.0]])))
    [[ 1. -2.]
     [-2.  4.]]
    """
    x, wanted = _variables("cov", rowvar, dtype, m=m, y=y)
    f, a = _weights("fweights", fweights, x), _weights("aweights", aweights, x)
    w = a if f is None else f if a is None else stored(f * a)
    taken = checked_ddof("cov", int(not bias) if ddof is None else ddof, None)
    count = SAMPLES.count(None, x.shape, x.dtype).reshape(1, 1) if w is None else SAMPLES.total(w)
    if w is not None and a is not None:
        taken = stored(taken * ieee.divided(SAMPLES.dot(w, a), count))
    degrees = nan_where(count <= taken, count - taken).astype(count.dtype)
    return covariance(None, x, w, degrees).astype(wanted).squeeze()


@public()
def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, dtype: DTypeLike | None = None
) -> Array:
    """`jax.numpy.corrcoef`, within 2 ulps of 1 at any offset or scale, and never beyond ±1.

    >>> print(jr.corrcoef(1e7 + jnp.array([0.0, 1.0, 2.0]), jnp.array([4e30, 2e30, 0.0])))
    [[ 1. -1.]
     [-1.  1.]]
    """
    rows, wanted = _variables("corrcoef", rowvar, dtype, x=x, y=y)
    return correlation(rows).astype(wanted).squeeze()
