"""Reductions of whether elements are nonzero."""

from jax import Array
from jax.typing import ArrayLike

from jaxreduce._families import logical
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis, squeeze
from jaxreduce._functions.boundary import public


@public()
def all(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.all`. A subnormal is not zero.

    >>> print(jr.all(jnp.array([1.0, 1e-40])))
    True
    """
    groups, x = arguments.terms("all", a, axis, where, out)
    return squeeze(logical.all_of(groups, x), groups, keepdims)


@public()
def any(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.any`. A subnormal is not zero.

    >>> print(jr.any(jnp.array([0.0, 1e-40])))
    True
    """
    groups, x = arguments.terms("any", a, axis, where, out)
    return squeeze(logical.any_of(groups, x), groups, keepdims)


@public()
def count_nonzero(a: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """`jax.numpy.count_nonzero`. A subnormal is not zero.

    >>> print(jr.count_nonzero(jnp.array([0.0, 1e-40, 2.0])))
    2
    """
    groups, x = arguments.terms("count_nonzero", a, axis, None)
    return squeeze(logical.count_nonzero(groups, x), groups, keepdims)
