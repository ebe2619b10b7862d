"""The core reductions by name, in the form that graph runtimes use."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _arguments, _dtypes, _extremes, _logical, _logsumexp, _norms, _products, _sums
from jaxreduce._arguments import Axis
from jaxreduce._call import Call, Operands
from jaxreduce._dtypes import DType

# These take `dtype`.
_TYPED: tuple[Callable[..., Array], ...] = (
    _sums.sum,
    _sums.nansum,
    _sums.mean,
    _products.prod,
    _products.nanprod,
    _norms.l1_norm,
    _norms.l2_norm,
    _norms.l3_norm,
    _norms.sum_squares,
)
_UNTYPED: tuple[Callable[..., Any], ...] = (
    _extremes.min,
    _extremes.max,
    _logical.all,
    _logical.any,
    _logsumexp.logsumexp,
)
_BY_NAME = {function.__name__: function for function in _TYPED + _UNTYPED}


def reduce(
    a: ArrayLike,
    op: str,
    axes: Sequence[int] | ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    noop_with_empty_axes: bool = True,
) -> Array:
    """The core reduction named `op`, over a list or a concrete integer array of axes.

    Negative axes count from the end, and repeated ones count once. None reduces everything. An
    empty `axes` reduces nothing, as `axis=()` does, or everything if `noop_with_empty_axes` is off.

    >>> print(jr.reduce(jnp.ones((2, 3)), "sum", [-1, 1]))
    [3. 3.]
    """
    if not isinstance(op, str) or op not in _BY_NAME:
        raise ValueError(f"jr.reduce: `op` is {op!r}. Pass one of {', '.join(sorted(_BY_NAME))}.")
    x, function = _arguments.array("reduce", a), _BY_NAME[op]
    axis = None
    if _arguments.static("reduce", "axes", axes) is not None:
        listed = axes if isinstance(axes, Sequence) else np.atleast_1d(np.asarray(axes))
        found = {_arguments.one_axis("reduce", entry, x.ndim, "axes") for entry in listed}
        axis = tuple(found) if found or noop_with_empty_axes else None
    if function in _TYPED:
        return function(x, axis, dtype=dtype, keepdims=keepdims)
    if dtype is None:
        return function(x, axis, keepdims=keepdims)
    wanted = _arguments.dtype("reduce", dtype, x.dtype)
    return _in_dtype(op, _dtypes.loadable(x, wanted), wanted, axis, keepdims)


def _in_dtype(op: str, x: Array, dtype: DType, axis: Axis, keepdims: bool) -> Array:
    """Converts the input to `dtype` for a function that has no such argument."""
    if op == "logsumexp" and jnp.issubdtype(dtype, jnp.floating):
        axes = _arguments.axes("reduce", axis, x.ndim)
        call = Call(op, _dtypes.term_type(dtype), axes, (dtype,))
        return _logsumexp.logsumexp_p(call, Operands(x), keepdims)
    # A conversion that keeps the order commutes with selection, so it can wait for the result.
    if not _dtypes.is_inexact(dtype) and not jnp.can_cast(x.dtype, dtype):
        x = x.astype(dtype)
    return _BY_NAME[op](x, axis, keepdims=keepdims).astype(dtype)
