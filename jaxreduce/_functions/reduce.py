"""The core reductions by name, in the form that graph runtimes use."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._families import logsumexp as rules
from jaxreduce._functions import (
    arguments,
    extremes,
    logical,
    logsumexp,
    norms,
    prod,
    sums,
    variance,
)
from jaxreduce._functions.arguments import Axis, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives.elementwise import (
    converted,
    loadable,
)
from jaxreduce._primitives.groups import Along

# These take `dtype`.
_TYPED: tuple[Callable[..., Array], ...] = (
    sums.sum,
    sums.nansum,
    sums.mean,
    prod.prod,
    prod.nanprod,
    norms.l1_norm,
    norms.l2_norm,
    norms.l3_norm,
    norms.sum_squares,
    variance.var,
    variance.std,
)
_UNTYPED: tuple[Callable[..., Any], ...] = (
    extremes.min,
    extremes.max,
    logical.all,
    logical.any,
    logsumexp.logsumexp,
)
BY_NAME = {function.__name__: function for function in _TYPED + _UNTYPED}


@public()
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
    if not isinstance(op, str) or op not in BY_NAME:
        raise ValueError(f"jr.reduce: `op` is {op!r}. Pass one of {', '.join(sorted(BY_NAME))}.")
    x, function = arguments.array("reduce", a), BY_NAME[op]
    axis = None
    if arguments.static("reduce", "axes", axes) is not None:
        listed = axes if isinstance(axes, Sequence) else np.atleast_1d(np.asarray(axes))
        found = {arguments.one_axis("reduce", entry, x.ndim, "axes") for entry in listed}
        axis = tuple(found) if found or noop_with_empty_axes else None
    if function in _TYPED:
        return function(x, axis, dtype=dtype, keepdims=keepdims)
    if dtype is None:
        return function(x, axis, keepdims=keepdims)
    wanted = arguments.dtype("reduce", dtype, x.dtype)
    return _in_dtype(function, loadable(x, wanted), wanted, axis, keepdims)


def _in_dtype(
    function: Callable[..., Any], x: Array, dtype: DType, axis: Axis, keepdims: bool
) -> Array:
    """Converts the input to `dtype` for a function that has no such argument."""
    if function is logsumexp.logsumexp and jnp.issubdtype(dtype, jnp.floating):
        groups = Along(arguments.axes("reduce", axis, x.ndim))
        return squeeze(rules.logsumexp(groups, x, dtype=dtype)["value"], groups, keepdims)
    # A conversion that keeps the order commutes with selection, so it can wait for the result.
    if not dtypes.is_inexact(dtype) and not jnp.can_cast(x.dtype, dtype):
        x = x.astype(dtype)
    return converted(function(x, axis, keepdims=keepdims), dtype)
