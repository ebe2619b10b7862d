"""Reductions over trailing windows, with the signatures of bottleneck."""

import operator
from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jaxreduce._families.moving import Windows, moving
from jaxreduce._functions import arguments
from jaxreduce._functions.boundary import public
from jaxreduce._functions.variance import checked_ddof
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs

LONGEST_WINDOW = 2**31 - 1


def _count(name: str, argument: str, value: Any, most: int, limit: str) -> int:
    arguments.static(name, argument, value)
    try:
        count = operator.index(value)
    except TypeError as error:
        raise TypeError(f"jr.{name}: `{argument}` is {value!r}. Pass an integer.") from error
    if not 1 <= count <= most:
        raise ValueError(f"jr.{name}: `{argument}` is {count}. Pass from 1 to {most}, {limit}.")
    return count


def _move(op: str, a: ArrayLike, window: Any, min_count: Any, axis: Any, ddof: Any = 0) -> Array:
    name = f"move_{op}"
    x = arguments.array(name, a)
    if dtypes.is_complex(x.dtype) or x.ndim == 0:
        raise TypeError(
            f"jr.{name}: `a` is {x.dtype} of shape {x.shape}. Pass a real array that has an axis."
        )
    axis = arguments.one_axis(name, axis, x.ndim)
    length = x.shape[axis] if isinstance(x.shape[axis], int) else LONGEST_WINDOW
    size = _count(name, "window", window, min(length, LONGEST_WINDOW), "the length along `axis`")
    least = size if min_count is None else _count(name, "min_count", min_count, size, "the window")
    ddof = checked_ddof(name, arguments.static(name, "ddof", ddof), None)
    spec = specs.spec_of(x)
    whole = specs.shard_leading(x, [None if d == axis else entry for d, entry in enumerate(spec)])
    found = moving(None, whole, windows=Windows(axis, size), op=op, min_count=least, ddof=ddof)
    return specs.shard_leading(found, spec)


@public()
def move_sum(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1) -> Array:
    """`nansum` of the window that ends with each element. What has left it leaves no trace.

    >>> print(jr.move_sum(jnp.array([jnp.inf, 3e8, 1.0, 2.0]), 2))
    [   nan    inf 3.e+08 3.e+00]
    """
    return _move("sum", a, window, min_count, axis)


@public()
def move_mean(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1) -> Array:
    """`nanmean` of the window that ends with each element.

    >>> print(jr.move_mean(jnp.array([1.0, 2.0, jnp.nan, 6.0]), 3, min_count=2))
    [nan 1.5 1.5 4. ]
    """
    return _move("mean", a, window, min_count, axis)


@public()
def move_var(
    a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1, ddof: float = 0
) -> Array:
    """`nanvar` of the window that ends with each element. It is right at any offset.

    >>> print(jr.move_var(1e7 + jnp.array([0.0, 2.0, 2.0, 6.0]), 2))
    [nan  1.  0.  4.]
    """
    return _move("var", a, window, min_count, axis, ddof)


@public()
def move_std(
    a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1, ddof: float = 0
) -> Array:
    """`nanstd` of the window that ends with each element. Its gradient on constant data is 0.

    >>> print(jr.move_std(1e7 + jnp.array([0.0, 2.0, 2.0, 6.0]), 2))
    [nan  1.  0.  2.]
    """
    return _move("std", a, window, min_count, axis, ddof)


@public()
def move_min(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1) -> Array:
    """`nanmin` of the window that ends with each element. Ties share the gradient evenly.

    >>> print(jr.move_min(jnp.array([3.0, 1.0, 4.0, 5.0]), 2, min_count=1))
    [3. 1. 1. 4.]
    """
    return _move("min", a, window, min_count, axis)


@public()
def move_max(a: ArrayLike, window: int, min_count: int | None = None, axis: int = -1) -> Array:
    """`nanmax` of the window that ends with each element. Ties share the gradient evenly.

    >>> print(jr.move_max(jnp.array([3.0, 1.0, 4.0, 5.0]), 2, min_count=1))
    [3. 3. 4. 5.]
    """
    return _move("max", a, window, min_count, axis)
