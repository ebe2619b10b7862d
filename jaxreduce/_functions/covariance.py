"""Covariance and correlation matrices."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._families.covariance import SAMPLES, correlation, covariance, weights_and_degrees
from jaxreduce._families.deviations import without_offset
from jaxreduce._functions import arguments
from jaxreduce._functions.boundary import public, without_negative
from jaxreduce._functions.variance import checked_ddof
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._primitives.elementwise import nan_where, widen


def _variables(name: str, rowvar: bool, dtype: Any, **given: Any) -> tuple[list[Array], DType]:
    """Matrices with a row for each variable, and the dtype of the result."""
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
    spec, avals = (None, specs.spec_of(rows[0])[1]), [*map(jax.typeof, rows)]
    return [specs.shard_leading(x, spec, avals) for x in rows], wanted


def _joined(rows: list[Array], w: Array | None, dtype: DType) -> Array:
    return jnp.concatenate([without_offset(SAMPLES, x, w, dtypes.working(dtype)) for x in rows])


def _weights(argument: str, value: ArrayLike | None, x: Array, dtype: DType) -> Array | None:
    if value is None:
        return None
    w = (arguments.integers if argument == "fweights" else arguments.array)("cov", value, argument)
    if w.shape != x.shape[1:] or dtypes.is_complex(w.dtype):
        raise ValueError(
            f"jr.cov: `{argument}` is {w.dtype} of shape {w.shape}. Pass a real weight for each of "
            f"the {x.shape[1]} observations."
        )
    return specs.shard_alike([x, abs(widen(w, dtype))[None]])[1]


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
    rows, wanted = _variables("cov", rowvar, dtype, m=m, y=y)
    w = _weights("fweights", fweights, rows[0], wanted)
    a = _weights("aweights", aweights, rows[0], wanted)
    taken = checked_ddof("cov", int(not bias) if ddof is None else ddof, None)
    if a is not None:
        w, degrees = weights_and_degrees(w, a, taken)
    else:
        working = dtypes.working(wanted)
        count = SAMPLES.count(None, rows[0].shape, working) if w is None else SAMPLES.total(w)
        degrees = (count.reshape(1, 1) - taken).astype(count.dtype)
    x = _joined(rows, w, wanted)
    return covariance(None, x, w, nan_where(degrees <= 0, degrees)).astype(wanted).squeeze()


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
    return correlation(_joined(rows, None, wanted)).astype(wanted).squeeze()
