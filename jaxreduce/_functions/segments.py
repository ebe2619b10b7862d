"""Reductions of rows by segment id."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreduce._functions import arguments
from jaxreduce._functions.by_segment import run


def _with_the_common_arguments(name: str, docstring: str) -> Callable[..., Array]:
    def function(
        data: ArrayLike,
        segment_ids: ArrayLike,
        num_segments: int | None = None,
        indices_are_sorted: bool = False,
        unique_indices: bool = False,
        bucket_size: int | None = None,
        mode: Any = None,
        out_sharding: Any = None,
        *,
        axis: int = 0,
        where: ArrayLike | None = None,
        skip_nan: bool = False,
        fill_value: ArrayLike | None = None,
    ) -> Array:
        options = indices_are_sorted, mode, out_sharding, where, skip_nan, fill_value
        return run(name, data, segment_ids, num_segments, *options, axis=axis)

    function.__name__, function.__qualname__, function.__doc__ = name, name, docstring
    return function


def segment_sum(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    where: ArrayLike | None = None,
    skip_nan: bool = False,
    fill_value: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """`jax.ops.segment_sum`, rounded once, so its bits do not depend on the order of the rows.

    Booleans are counted. With `weights`, the products are exact too. A mask or weights with the
    shape of the ids apply to whole rows, and any others must have the rank of the data.

    >>> print(jr.segment_sum(jnp.ones(5000, jnp.bfloat16), jnp.zeros(5000, int), 1))
    [4992]
    """
    options = indices_are_sorted, mode, out_sharding, where, skip_nan, fill_value
    return run("segment_sum", data, segment_ids, num_segments, *options, axis=axis, weights=weights)


def segment_mean(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    where: ArrayLike | None = None,
    skip_nan: bool = False,
    fill_value: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """The exact mean of each segment. An empty one gives 0, or NaN with `skip_nan`.

    >>> print(jr.segment_mean(jnp.array([1.0, 2.0, 6.0]), jnp.array([0, 2, 0])))
    [3.5 0.  2. ]
    """
    options = indices_are_sorted, mode, out_sharding, where, skip_nan, fill_value
    return run(
        "segment_mean", data, segment_ids, num_segments, *options, axis=axis, weights=weights
    )


segment_prod = _with_the_common_arguments(
    "segment_prod",
    """`jax.ops.segment_prod`, with no overflow on the way, and derivatives at zeros and repeats.

    >>> print(jr.segment_prod(jnp.array([2.0, 3.0, 4.0]), jnp.array([0, 0, 1])))
    [6. 4.]
    """,
)


segment_min = _with_the_common_arguments(
    "segment_min",
    """`jax.ops.segment_min`. Tied rows share the gradient evenly.

    >>> print(jr.segment_min(jnp.array([2.0, 3.0]), jnp.array([0, 0]), 2))
    [ 2. inf]
    """,
)


segment_max = _with_the_common_arguments(
    "segment_max",
    """`jax.ops.segment_max`. Tied rows share the gradient evenly.

    >>> print(jr.segment_max(jnp.array([2.0, 3.0]), jnp.array([0, 0]), 2))
    [  3. -inf]
    """,
)


def segment_var(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    where: ArrayLike | None = None,
    skip_nan: bool = False,
    fill_value: ArrayLike | None = None,
    ddof: float = 0,
) -> Array:
    """The variance of each segment, rounded once, or NaN if it is empty.

    >>> print(jr.segment_var(jnp.array([2.0, 6.0, 5.0]), jnp.array([0, 0, 1]), 3))
    [ 4.  0. nan]
    """
    options = indices_are_sorted, mode, out_sharding, where, skip_nan, fill_value
    return run("segment_var", data, segment_ids, num_segments, *options, axis=axis, ddof=ddof)


def segment_std(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    where: ArrayLike | None = None,
    skip_nan: bool = False,
    fill_value: ArrayLike | None = None,
    ddof: float = 0,
) -> Array:
    """The standard deviation of each segment, rounded once, or NaN if it is empty.

    >>> print(jr.segment_std(jnp.array([2.0, 6.0, 5.0]), jnp.array([0, 0, 1]), 3))
    [ 2.  0. nan]
    """
    options = indices_are_sorted, mode, out_sharding, where, skip_nan, fill_value
    return run("segment_std", data, segment_ids, num_segments, *options, axis=axis, ddof=ddof)


segment_argmin = _with_the_common_arguments(
    "segment_argmin",
    """The index of the row with the least element of each segment, or -1 if it is empty.

    Ties and NaNs go to the first such row.

    >>> print(jr.segment_argmin(jnp.array([2.0, 6.0, 5.0]), jnp.array([0, 0, 1]), 3))
    [ 0  2 -1]
    """,
)


segment_argmax = _with_the_common_arguments(
    "segment_argmax",
    """The index of the row with the greatest element of each segment, or -1 if it is empty.

    Ties and NaNs go to the first such row.

    >>> print(jr.segment_argmax(jnp.array([2.0, 6.0, 5.0]), jnp.array([0, 0, 1]), 3))
    [ 1  2 -1]
    """,
)


segment_logsumexp = _with_the_common_arguments(
    "segment_logsumexp",
    """`logsumexp` of each segment, or -inf if it is empty.

    >>> print(jr.segment_logsumexp(jnp.array([1000.0, 0.0]), jnp.array([0, 0]), 2))
    [1000.  -inf]
    """,
)


def segment_quantile(
    data: ArrayLike,
    segment_ids: ArrayLike,
    q: ArrayLike,
    num_segments: int | None = None,
    *,
    method: str = "linear",
    axis: int = 0,
    where: ArrayLike | None = None,
    skip_nan: bool = False,
    fill_value: ArrayLike | None = None,
) -> Array:
    """`quantile` of each segment, or NaN if it is empty. `q` must not be traced.

    >>> print(jr.segment_quantile(jnp.array([1.0, 7.0, 5.0]), jnp.array([0, 1, 0]), 0.25, 3))
    [ 2.  7. nan]
    """
    options, given = (False, None, None, where, skip_nan, fill_value), (q, method)
    return run(
        "segment_quantile", data, segment_ids, num_segments, *options, axis=axis, picks=given
    )


def segment_median(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    *,
    axis: int = 0,
    where: ArrayLike | None = None,
    skip_nan: bool = False,
    fill_value: ArrayLike | None = None,
) -> Array:
    """`median` of each segment, or NaN if it is empty.

    >>> print(jr.segment_median(jnp.array([1.0, 7.0, 4.0]), jnp.array([0, 1, 0]), 3))
    [2.5 7.  nan]
    """
    options, given = (False, None, None, where, skip_nan, fill_value), (0.5, "midpoint")
    return run("segment_median", data, segment_ids, num_segments, *options, axis=axis, picks=given)


def segment_softmax(
    data: ArrayLike,
    segment_ids: ArrayLike,
    num_segments: int | None = None,
    indices_are_sorted: bool = False,
    unique_indices: bool = False,
    bucket_size: int | None = None,
    mode: Any = None,
    out_sharding: Any = None,
    *,
    axis: int = 0,
    where: ArrayLike | None = None,
    skip_nan: bool = False,
) -> Array:
    """`softmax` within each segment, in the shape of `data`. It is 0 for a dropped row, and
    throughout a segment that is all -inf.

    >>> print(jr.segment_softmax(jnp.zeros(4), jnp.array([0, 1, 0, -1])))
    [0.5 1.  0.5 0. ]
    """
    options = indices_are_sorted, mode, out_sharding, where, skip_nan
    return run("segment_softmax", data, segment_ids, num_segments, *options, axis=axis)


def bincount(
    x: ArrayLike,
    weights: ArrayLike | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.numpy.bincount`, with the weights of each bin summed exactly.

    Boolean weights are counted. A negative element counts as 0.
    Under `jit`, pass `length`; elements beyond it are dropped.

    >>> print(jr.bincount(jnp.array([0, 0, 0, 2]), jnp.array([3e8, 1.0, -3e8, 5.0])))
    [1. 0. 5.]
    """
    ids = arguments.array("bincount", x, "x")
    ids = arguments.integers("bincount", ids.astype(np.int32) if ids.dtype == bool else ids, "x")
    terms = np.True_ if weights is None else arguments.array("bincount", weights, "weights")
    if ids.ndim != 1 or (weights is not None and terms.shape != ids.shape):
        raise ValueError(
            f"jr.bincount: `x` has shape {ids.shape} and `weights` has shape {terms.shape}. "
            "Pass a vector, and no weights or one for each element."
        )
    if length is None:
        if isinstance(x, jax.core.Tracer):
            raise jax.errors.ConcretizationTypeError(
                x,
                "jr.bincount: `x` is traced, so the size of the result is unknown. Pass `length`.",
            )
        least = operator.index(arguments.static("bincount", "minlength", minlength))
        length = max(least, int(np.asarray(x).max(initial=0)) + 1 if ids.size else 0)
    found = segment_sum(
        terms, jnp.maximum(ids, ids.dtype.type(0)), length, out_sharding=out_sharding
    )
    return found
