"""Cumulative sums."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._families.cumsum import cumsum_of
from jaxreduce._functions import arguments
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._primitives.elementwise import converted, keep


def _cumulative(
    name: str,
    x: Array,
    axis: Any,
    dtype: DTypeLike | None,
    reverse: bool,
    skip_nan: bool = False,
    promote: bool = False,
) -> Array:
    if axis is None or x.ndim == 0:
        x = specs.shard_leading(x, specs.spec_of(x)[:1]).ravel()
    axis = arguments.one_axis(name, 0 if axis is None else axis, x.ndim)
    reverse = bool(arguments.static(name, "reverse", reverse))
    wanted = arguments.accumulator(name, dtype, x.dtype, promote)
    if dtypes.is_inexact(x.dtype) and dtypes.loads_as(x.dtype, wanted):
        return cumsum_of(x, axis, wanted, reverse, skip_nan)
    x = converted(keep(~jnp.isnan(x), x) if skip_nan else x, wanted)
    if dtypes.is_inexact(wanted):
        return cumsum_of(x, axis, wanted, reverse)
    # XLA makes no error in integers, but takes no sharded axis.
    whole = specs.shard_leading(
        x, [None if d == axis else e for d, e in enumerate(specs.spec_of(x))]
    )
    counts = whole.astype(dtypes.INT32 if wanted.kind == "b" else dtypes.native(wanted))
    found = (lax.cummax if wanted.kind == "b" else lax.cumsum)(counts, axis, reverse)
    return specs.shard_leading(found.astype(wanted), specs.spec_of(x))


@public()
def cumsum(
    a: ArrayLike,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    *,
    reverse: bool = False,
) -> Array:
    """`jax.numpy.cumsum`, with every prefix rounded once.

    So it never decreases over terms that are not negative, and its last element equals `sum`.

    >>> print(jr.cumsum(jnp.array([3e8, 1.0, -3e8])))
    [3.e+08 3.e+08 1.e+00]
    """
    arguments.no_out("cumsum", out)
    return _cumulative("cumsum", arguments.array("cumsum", a), axis, dtype, reverse)


@public()
def nancumsum(
    a: ArrayLike,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    *,
    reverse: bool = False,
) -> Array:
    """`cumsum`, with NaN counted as 0.

    >>> print(jr.nancumsum(jnp.array([1.0, jnp.nan, 2.0]), reverse=True))
    [3. 2. 2.]
    """
    arguments.no_out("nancumsum", out)
    return _cumulative(
        "nancumsum", arguments.array("nancumsum", a), axis, dtype, reverse, skip_nan=True
    )


@public()
def cumulative_sum(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
    reverse: bool = False,
) -> Array:
    """`jax.numpy.cumulative_sum`, with every prefix rounded once.

    >>> print(jr.cumulative_sum(jnp.array([1.0, 2.0]), include_initial=True))
    [0. 1. 3.]
    """
    name, a = "cumulative_sum", arguments.array("cumulative_sum", x, "x")
    if a.ndim == 0 or (axis is None and a.ndim > 1):
        raise ValueError(
            f"jr.{name}: `x` has shape {a.shape} and `axis` is {axis}. Pass a vector, or an array "
            "of more dimensions and an axis."
        )
    if arguments.static(name, "include_initial", include_initial):
        at = arguments.one_axis(name, axis or 0, a.ndim)
        widths = [
            (int(d == at and not reverse), int(d == at and reverse), 0) for d in range(a.ndim)
        ]
        a = lax.pad(a, a.dtype.type(0), widths)
    return _cumulative(name, a, axis, dtype, reverse, promote=True)
