"""Norms."""

import math

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._families import logical, norms
from jaxreduce._families.extremes import extreme
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import Axis, AxisName, squeeze
from jaxreduce._functions.boundary import public
from jaxreduce._functions.extremes import require_terms
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.catalogue import find
from jaxreduce._primitives.elementwise import loadable, widen
from jaxreduce._primitives.groups import Along


def _norm(
    operation: str, terms: tuple[Along, Array], dtype: DTypeLike | None, keepdims: bool
) -> Array:
    groups, x = terms
    has_root = find(operation, dtypes.FLOAT32).root
    default = dtypes.inexact_of(x.dtype) if has_root else dtypes.promote_integers(x.dtype)
    wanted = arguments.dtype(operation, dtype, dtypes.real_of(default))
    if wanted.kind == "b":
        return squeeze(logical.any_of(groups, x), groups, keepdims)

    real = read_as = dtypes.real_of(wanted)
    if dtypes.is_complex(x.dtype):
        # No conversion drops the imaginary part, and there is no complex type of half precision.
        real = real if dtypes.is_inexact(real) else dtypes.real_of(x.dtype)
        read_as = dtypes.complex_of(real)
        x = loadable(x, read_as)
    elif dtypes.is_inexact(real):
        x = loadable(x, real)
    else:
        x = x if jnp.can_cast(x.dtype, real) else x.astype(real)
        if has_root:
            real = read_as = dtypes.inexact_of(real)
        elif norms.DEGREES[operation] == 1 and dtypes.is_unsigned(real):
            found = groups.reduce(find("sum", real), {"value": real}, x)
            return squeeze(found["value"], groups, keepdims)
    found = norms.norm(groups, x, kernel=find(operation, read_as), dtype=real)
    return squeeze(found["value"].astype(wanted), groups, keepdims)


@public()
def l1_norm(
    a: ArrayLike,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """The sum of magnitudes, rounded once for real input. Integers promote as in `sum`.

    >>> print(jr.l1_norm(jnp.array([3.0, -4.0])))
    7.0
    """
    terms = arguments.terms("l1_norm", a, axis, where, axis_name=axis_name)
    return _norm("l1_norm", terms, dtype, keepdims)


@public()
def l2_norm(
    a: ArrayLike,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """The Euclidean norm, rounded once, with no overflow or underflow of the squares.

    >>> print(jr.l2_norm(jnp.array([100, 240], jnp.float16)))
    260.0
    """
    terms = arguments.terms("l2_norm", a, axis, where, axis_name=axis_name)
    return _norm("l2_norm", terms, dtype, keepdims)


@public()
def l3_norm(
    a: ArrayLike,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """The cube root of the sum of cubed magnitudes, with no overflow or underflow of the cubes.

    >>> print(jr.l3_norm(jnp.array([3.0, 4.0, 5.0]) * 2.0**50) / 2.0**50)
    6.0
    """
    terms = arguments.terms("l3_norm", a, axis, where, axis_name=axis_name)
    return _norm("l3_norm", terms, dtype, keepdims)


@public()
def sum_squares(
    a: ArrayLike,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """The sum of squared magnitudes, rounded once. Integers promote as in `sum`.

    >>> print(jr.sum_squares(jnp.array([3.0, 4.0j])))
    25.0
    """
    terms = arguments.terms("sum_squares", a, axis, where, axis_name=axis_name)
    return _norm("sum_squares", terms, dtype, keepdims)


@public()
def vector_norm(
    x: ArrayLike,
    /,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    ord: float | str | None = 2,
    axis_name: AxisName | None = None,
) -> Array:
    """`jax.numpy.linalg.vector_norm`. Powers are taken of scaled elements, so they cannot overflow.

    >>> print(jr.vector_norm(jnp.array([3.0, -4.0]), ord=jnp.inf))
    4.0
    """
    a = arguments.array("vector_norm", x, "x")
    groups = Along(arguments.axes("vector_norm", axis, a.ndim))
    groups = arguments.over_devices("vector_norm", groups, axis_name)
    if isinstance(arguments.static("vector_norm", "ord", ord), str):
        raise ValueError(f"jr.vector_norm: `ord` is {ord!r}. Pass a number, such as 2 or jnp.inf.")
    order = 2.0 if ord is None else float(ord)
    dtype = dtypes.real_of(dtypes.inexact_of(a.dtype))
    if order == 2:  # jax.numpy sums the squares of integers first, which promotes them
        dtype = dtypes.real_of(dtypes.inexact_of(dtypes.promote_integers(a.dtype)))
    if op := {1.0: "l1_norm", 2.0: "l2_norm", 3.0: "l3_norm"}.get(order):
        return _norm(op, (groups, a), dtype if order > 1 else None, keepdims)
    if order == 0:
        result = logical.count_nonzero(groups, a).astype(dtype)
    elif math.isinf(order):
        size = norms.magnitude(a)
        start = jnp.zeros((1,) * a.ndim, size.dtype) if order > 0 else None
        if start is None:
            require_terms("vector_norm", groups, a, "Check for an empty array first.")
        result = extreme(groups, size, start, lowest=order < 0)
    else:
        result = norms.general_norm(groups, norms.magnitude(widen(a)), order=order).astype(dtype)
    return squeeze(result, groups, keepdims)
