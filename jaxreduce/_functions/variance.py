"""Variances and standard deviations, from one read."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._families.deviations import weighted_variance, without_offset
from jaxreduce._families.variance import distance, variance
from jaxreduce._functions import arguments, sums
from jaxreduce._functions.arguments import Axis, AxisName, squeeze
from jaxreduce._functions.average import aligned_weights
from jaxreduce._functions.boundary import public, without_negative
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Outputs
from jaxreduce._lowering.specs import shard_alike
from jaxreduce._primitives.elementwise import (
    converted,
    loadable,
    nan_where,
    widen,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.integers import exact_kernel
from jaxreduce._primitives.linear import stretched_axes
from jaxreduce._primitives.slopes import with_slopes


def checked_ddof(name: str, ddof: Any, correction: Any) -> Any:
    ddof = 0 if ddof is None else ddof
    if correction is not None and not (isinstance(ddof, int) and ddof == 0):
        raise ValueError(
            f"jr.{name}: got both `ddof`={ddof} and `correction`={correction}, which are two names "
            "for one thing. Pass only one."
        )
    value = ddof if correction is None else correction
    argument = "ddof" if correction is None else "correction"
    number = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    is_real = number.ndim == 0 and number.dtype.kind in "biufV"
    if not is_real or not (isinstance(number, jax.core.Tracer) or np.isfinite(float(number))):
        raise ValueError(f"jr.{name}: `{argument}` is {value!r}. Pass one finite real number.")
    return value if isinstance(value, jax.core.Tracer) else float(value)


def _given_mean(name: str, x: Array, mean: ArrayLike) -> Array:
    center = arguments.array(name, mean, "mean")
    if len(arguments.broadcast_shape(name, a=x, mean=center)) > x.ndim:
        raise ValueError(
            f"jr.{name}: `mean` of shape {center.shape} has more dimensions than `a` of shape "
            f"{x.shape}. Compute it with keepdims=True."
        )
    return shard_alike([x, arguments.with_rank(center, x.ndim)])[1]


def _spread(
    name: str,
    terms: tuple[Along, Array],
    dtype: DTypeLike | None,
    ddof: Any,
    mean: ArrayLike | None,
    *,
    root: bool = False,
    skip_nan: bool = False,
    parts: tuple[str, ...] = (),
    weights: Array | None = None,
) -> Outputs:
    """The variance or its root as the `value`, and the `mean` if it is given or among the parts."""
    groups, x = terms
    is_complex = dtypes.is_complex(x.dtype)
    wanted = arguments.dtype(name, dtype, dtypes.real_of(dtypes.inexact_of(x.dtype)))
    if dtype is not None and is_complex and not dtypes.is_complex(wanted):
        raise ValueError(f"jr.{name}: `dtype` is {wanted}, but `a` is complex. Pass None.")
    if root and not dtypes.is_inexact(wanted):
        raise ValueError(f"jr.{name}: `dtype` is {wanted}. Pass a floating-point type, or None.")
    real = dtypes.real_of(dtypes.inexact_of(wanted))
    read_as = dtypes.complex_of(real) if is_complex else dtypes.working(real)
    if weights is not None:
        if mean is not None or dtypes.is_complex(weights.dtype):
            raise ValueError(
                f"jr.{name}: `weights` is {weights.dtype}. Pass real ones, and no `mean`."
            )
        x, w = shard_alike([x, widen(weights, read_as)])
        w = nan_where(w < 0, w)  # one that is traced
        x, taken = without_offset(groups, x, w, read_as), jnp.asarray(ddof).astype(w.dtype)
        value = weighted_variance(groups, x, w, arguments.with_rank(taken, x.ndim), root=root)
        return {"value": value.astype(wanted)}
    groups = arguments.without_nan(groups, x, read_as) if skip_nan else groups
    x = loadable(x, read_as)

    traced = arguments.with_rank(ddof, x.ndim) if isinstance(ddof, jax.core.Tracer) else None
    options = {"ddof": ddof if traced is None else None, "dtype": real}
    if mean is None:
        kernel = exact_kernel("std" if root else "var", read_as, x)
        found = variance(groups, x, traced, kernel=kernel, parts=parts, **options)
    else:
        center = loadable(_given_mean(name, x, mean), read_as)
        kernel = exact_kernel("std_about" if root else "var_about", read_as, x, center)
        found = distance(groups, x, center, traced, kernel=kernel, **options) | {"mean": center}
    return found | {"value": found["value"].astype(wanted)}


@without_negative("weights")
@public()
def var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: float | None = None,
    axis_name: AxisName | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.var`, rounded once. So it is right at any offset, and 0 on constant data.

    >>> print(jr.var(jnp.array([1e7, 1e7 + 1, 1e7 + 2]), ddof=1))
    1.0
    """
    terms = arguments.terms("var", a, axis, where, out, axis_name)
    w = None if weights is None else aligned_weights("var", terms[1], weights, axis)
    found = _spread("var", terms, dtype, checked_ddof("var", ddof, correction), mean, weights=w)
    return squeeze(found["value"], terms[0], keepdims)


@without_negative("weights")
@public()
def std(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: float | None = None,
    axis_name: AxisName | None = None,
    weights: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.std`, rounded once. Its gradient on constant data is 0.

    >>> print(jr.std(jnp.array([-3e20, 3e20])))
    3e+20
    """
    terms = arguments.terms("std", a, axis, where, out, axis_name)
    w = None if weights is None else aligned_weights("std", terms[1], weights, axis)
    taken = checked_ddof("std", ddof, correction)
    found = _spread("std", terms, dtype, taken, mean, root=True, weights=w)
    return squeeze(found["value"], terms[0], keepdims)


@public()
def nanvar(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int | None = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    *,
    correction: float | None = None,
) -> Array:
    """`var` of the elements that are not NaN.

    >>> print(jr.nanvar(jnp.array([2.0, jnp.nan, 6.0])))
    4.0
    """
    terms = arguments.terms("nanvar", a, axis, where, out)
    found = _spread(
        "nanvar", terms, dtype, checked_ddof("nanvar", ddof, correction), mean, skip_nan=True
    )
    return squeeze(found["value"], terms[0], keepdims)


@public()
def nanstd(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int | None = 0,
    keepdims: bool = False,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    *,
    correction: float | None = None,
) -> Array:
    """`std` of the elements that are not NaN.

    >>> print(jr.nanstd(jnp.array([2.0, jnp.nan, 6.0])))
    2.0
    """
    terms = arguments.terms("nanstd", a, axis, where, out)
    found = _spread(
        "nanstd",
        terms,
        dtype,
        checked_ddof("nanstd", ddof, correction),
        mean,
        root=True,
        skip_nan=True,
    )
    return squeeze(found["value"], terms[0], keepdims)


@public()
def mean_var(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    correction: float | None = None,
    axis_name: AxisName | None = None,
) -> tuple[Array, Array]:
    """The mean and the `var`, each rounded once, from one read. `mean=` is given back.

    >>> print(*jr.mean_var(jnp.array([2.0, 6.0])))
    4.0 4.0
    """
    terms = arguments.terms("mean_var", a, axis, where, out, axis_name)
    ddof = checked_ddof("mean_var", ddof, correction)
    found = _spread("mean_var", terms, dtype, ddof, mean, parts=("mean",))
    center, result = found["mean"], found["value"]
    if mean is not None:
        if stretched_axes(result.shape, center.shape):
            raise ValueError(
                f"jr.mean_var: `mean` of shape {center.shape} varies along `axis`. "
                "Compute it with keepdims=True."
            )
        center = jnp.broadcast_to(center, result.shape)
    if not dtypes.is_complex(center.dtype):
        center = converted(center, result.dtype)
    return squeeze(center, terms[0], keepdims), squeeze(result, terms[0], keepdims)


@public()
def standardize(
    x: ArrayLike,
    axis: Axis = -1,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: ArrayLike = 1e-5,
    where: ArrayLike | None = None,
    *,
    algorithm: str = "fast",
) -> Array:
    """`jax.nn.standardize`: (x - mean) / sqrt(variance + epsilon), with exact statistics.

    `algorithm` has no effect, since the variance is exact. Half precision is widened on the way.

    >>> print(jr.standardize(jnp.array([1e7, 1e7 + 2]), epsilon=0))
    [-1.  1.]
    """
    if algorithm not in ("fast", "stable"):
        raise ValueError(f"jr.standardize: `algorithm` is {algorithm!r}. Pass 'fast' or 'stable'.")
    a = arguments.array("standardize", x, "x")
    given = [
        arguments.array("standardize", v, name)
        for name, v in (("mean", mean), ("variance", variance))
        if v is not None
    ]
    dtype = jnp.result_type(dtypes.inexact_of(a.dtype), *given, epsilon)
    wide, terms = dtypes.working(dtype), arguments.terms("standardize", a, axis, where)
    a, epsilon = widen(terms[1], wide), jnp.asarray(epsilon).astype(dtypes.real_of(wide))
    if variance is not None:
        center = sums.mean_of("standardize", terms[0], a) if mean is None else jnp.asarray(mean)
        scale = with_slopes(lax.rsqrt, jnp.asarray(variance).astype(wide) + epsilon)
        return with_slopes(jnp.multiply, a - center.astype(wide), scale).astype(dtype)
    found = _spread(
        "standardize", (terms[0], a), None, 0.0, mean, root=True, parts=("mean", "residual")
    )
    # In halves, the deviations cannot overflow.
    deviations = (a / 2 - found["mean"].astype(wide) / 2) - found.get("residual", 0) / 2
    size = with_slopes(jnp.hypot, found["value"] / 2, jnp.sqrt(epsilon) / 2)
    return with_slopes(jnp.divide, deviations, size.astype(wide)).astype(dtype)
