"""Medians, quantiles and percentiles."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce._families.quantile import quantiles
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis
from jaxreduce._functions.average import aligned_weights
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._primitives.elementwise import converted
from jaxreduce._primitives.integers import is_rounded_by

METHODS = ("linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf")


def checked_method(name: str, method: str) -> str:
    if method not in METHODS:
        raise ValueError(f"jr.{name}: `method` is {method!r}. Pass one of {', '.join(METHODS)}.")
    return method


def checked_q(name: str, q: Any, scale: int) -> Any:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(q)):
        q = jnp.asarray(q)
    else:
        q = np.asarray(q)
        if q.dtype.kind not in "biufV" or not ((q >= 0) & (q <= scale)).all():
            raise ValueError(f"jr.{name}: `q` is {q}. Pass numbers from 0 to {scale}.")
    if q.ndim > 1 or dtypes.is_complex(q.dtype):
        raise ValueError(
            f"jr.{name}: `q` is {q.dtype} of shape {q.shape}. Pass a real number or vector."
        )
    return q


def _as_given(q: Any) -> tuple[Any, int]:
    """q as a vector, and the rank that it had. Doubles become pairs of words, which JAX keeps."""
    is_float = dtypes.is_inexact(q.dtype)
    if isinstance(q, np.ndarray) and (q.dtype == np.float64 or not is_float):
        return abs(q.astype(np.float64)).reshape(-1, 1).view(np.uint32), q.ndim
    return q.reshape(-1).astype(dtypes.native(q.dtype) if is_float else np.float32), q.ndim


def _run(name: str, a: ArrayLike, q: Any, out: None, overwrite_input: bool, *options: Any) -> Array:
    arguments.no_out(name, out)
    if overwrite_input:
        raise ValueError(
            f"jr.{name}: `overwrite_input` is True, but JAX arrays are immutable. Leave it out."
        )
    scale = 100 if name.endswith("percentile") else 1
    return _quantile(name, scale, a, *_as_given(checked_q(name, q, scale)), *options)


@public()
def _quantile(
    name: str,
    scale: int,
    a: ArrayLike,
    q: Array,
    q_rank: int,
    axis: Axis,
    method: str,
    keepdims: bool,
    where: ArrayLike | None,
    weights: ArrayLike | None = None,
    out_sharding: Any = None,
) -> Array:
    x, method = arguments.array(name, a), checked_method(name, method)
    if weights is not None and method != "inverted_cdf":
        raise NotImplementedError(
            f"jr.{name}: `method` is {method!r}, which takes no `weights`. Pass 'inverted_cdf'."
        )
    given = {} if weights is None else {"weights": aligned_weights(name, x, weights, axis)}
    dtype = dtypes.inexact_of(jnp.result_type(x, *given.values()))
    if dtypes.is_complex(dtype):
        raise ValueError(
            f"jr.{name}: `a` or `weights` is complex, which has no order. Pass real arrays."
        )
    groups, (x, *w) = arguments.operands(name, axis, where, a=x, **given)
    groups = dataclasses.replace(groups, skip_nan=name.startswith("nan"))
    if not groups.skip_nan and any(x.shape[d] == 0 for d in groups.axes):
        raise ValueError(
            f"jr.{name}: `a` of shape {x.shape} is empty along `axis` {axis}. "
            "Pass at least one element."
        )
    # Large integers are rounded only after the interpolation.
    x = x if is_rounded_by(dtype, x.dtype) and not w else converted(x, dtype)
    by = w[0].astype(np.int8 if w[0].dtype == bool else w[0].dtype) if w else None
    found = quantiles(groups, x, specs.replicated(q), by, method=method, scale=float(scale))
    dropped = [0] * (q_rank == 0) + [d + 1 for d in groups.axes if not keepdims]
    return lax.squeeze(found, dropped)


def median(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.median`, by selection. The mean of the middle two is rounded once.

    >>> print(jr.median(jnp.array([5e4, 5e4], jnp.float16)) == jnp.float16(5e4))
    True
    """
    return _run("median", a, 0.5, out, overwrite_input, axis, "midpoint", keepdims, where)


def nanmedian(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """`median` of the elements that are not NaN.

    >>> print(jr.nanmedian(jnp.array([1.0, jnp.nan, 4.0])))
    2.5
    """
    return _run("nanmedian", a, 0.5, out, overwrite_input, axis, "midpoint", keepdims, where)


def quantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
    out_sharding: Any = None,
    where: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.quantile`, by selection. The interpolation is rounded once.

    The position is computed in double precision. A `q` that is the nearest of its dtype to the
    quantile of an element means that element.

    >>> print(jr.quantile(jnp.array([1.0, 3.0, jnp.inf]), [0.25, 0.5]))
    [2. 3.]
    """
    options = axis, method, keepdims, where, weights, out_sharding
    return _run("quantile", a, q, out, overwrite_input, *options)


def nanquantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
    out_sharding: Any = None,
    where: ArrayLike | None = None,
) -> Array:
    """`quantile` of the elements that are not NaN.

    >>> print(jr.nanquantile(jnp.array([1.0, jnp.nan, 5.0]), 0.25))
    2.0
    """
    options = axis, method, keepdims, where, weights, out_sharding
    return _run("nanquantile", a, q, out, overwrite_input, *options)


def percentile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
    out_sharding: Any = None,
    where: ArrayLike | None = None,
) -> Array:
    """`quantile`, for a `q` from 0 to 100.

    >>> print(jr.percentile(jnp.arange(11.0), 30))
    3.0
    """
    options = axis, method, keepdims, where, weights, out_sharding
    return _run("percentile", a, q, out, overwrite_input, *options)


def nanpercentile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axis = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: ArrayLike | None = None,
    out_sharding: Any = None,
    where: ArrayLike | None = None,
) -> Array:
    """`percentile` of the elements that are not NaN.

    >>> print(jr.nanpercentile(jnp.array([1.0, jnp.nan, 5.0]), 25))
    2.0
    """
    options = axis, method, keepdims, where, weights, out_sharding
    return _run("nanpercentile", a, q, out, overwrite_input, *options)
