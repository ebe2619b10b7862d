"""Products, and their derivatives at zeros and beyond the range of the format."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _arguments, _dtypes, _logical
from jaxreduce._arguments import Axes, Axis
from jaxreduce._call import Call, Operands
from jaxreduce._dtypes import DType
from jaxreduce._elementwise import both, exponent_of, keep, ldexp, live, power_of_two, times, widen
from jaxreduce._linear import broadcast_like, count, total
from jaxreduce._primitive import Reduction, squeeze
from jaxreduce._sums import without_nan


class Factors(NamedTuple):
    """What derivatives need to know of each element and of the product that it belongs to."""

    is_zero: Array
    zeros: Array  # how many factors are
    mantissa: Array  # of the product of the nonzero factors
    exponent: Array


def split(x: Array) -> tuple[Array, Array]:
    exponent = exponent_of(x)
    return times(x, power_of_two(-exponent)), exponent


def _own(x: Array, factors: Factors) -> tuple[Array, Array]:
    return split(keep(~factors.is_zero, x, 1))


def product_of_others(x: Array, factors: Factors) -> Array:
    """For each element, the product of all the other factors."""
    mantissa, exponent = _own(x, factors)
    no_other_zero = factors.zeros == factors.is_zero.astype(factors.zeros.dtype)
    return ldexp(keep(no_other_zero, factors.mantissa / mantissa), factors.exponent - exponent)


def tangent_of_others(x: Array, factors: Factors, dx: Array, pooled: Any) -> Array:
    """The tangent of `product_of_others`. `pooled` sums over each element's product.

    The product without i and j is mantissa * u_i * u_j, where u is the reciprocal of a factor
    scaled by half of the product's exponent, so that neither u leaves the range for the other.
    """
    mantissa, exponent = _own(x, factors)
    half = jnp.floor(factors.exponent / 2)
    limit = -jnp.finfo(half.dtype).minexp
    u = ldexp(1 / mantissa, jnp.minimum(half - exponent, limit))
    term = u * dx
    zero_term, other_term = keep(factors.is_zero, term), keep(~factors.is_zero, term)
    other_zeros = factors.zeros - factors.is_zero.astype(half.dtype)
    partners = keep(other_zeros == 0, pooled(other_term) - other_term)
    partners += keep(other_zeros == 1, pooled(zero_term) - zero_term)
    return times(factors.mantissa, 1 + factors.exponent - 2 * half) * (u * partners)


def product_kernel(dtype: DType) -> tuple[str, str]:
    if _dtypes.is_complex(dtype):
        return "complex_prod", "f64"
    return "prod", _dtypes.term_type(dtype)


def _factors(x: Array, mask: Array, axes: Axes) -> Factors:
    real = _dtypes.real_of(x.dtype)
    is_zero = (x == 0) & mask
    parts = 2 if _dtypes.is_complex(x.dtype) else 1
    call = Call(*product_kernel(x.dtype), axes, (real,) * (2 * parts + 1))
    *values, exponent = product_p.bind(call, Operands(x, mask=mask & ~is_zero))
    return Factors(is_zero, count(is_zero, x.shape, axes, real), join(values[parts:]), exponent)


def join(parts: list[Array]) -> Array:
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _others(x: Array, mask: Array, axes: Axes) -> Array:
    return product_of_others(x, _factors(x, mask, axes))


@_others.defjvp
def _others_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, mask = primals

    def pooled(terms: Array) -> Array:
        return broadcast_like(total(terms, axes, mask), terms)

    tangent = tangent_of_others(x, _factors(x, mask, axes), tangents[0], pooled)
    return _others(x, mask, axes), tangent


def _jvp(call: Call, operands: Operands, tangents: Operands) -> Any:
    results = product_p.bind(call, operands)
    is_complex = call.op == "complex_prod"
    parts = 2 if is_complex else 1
    dtype = _dtypes.working(call.dtypes[0])
    if is_complex:
        dtype = jnp.dtype(f"complex{16 * dtype.itemsize}")
    mask = both(live(call, operands), jnp.ones((1,) * operands.x.ndim, bool))
    assert mask is not None
    x = keep(mask, operands.x.astype(dtype), 1)
    dx = None if tangents.x is None else tangents.x.astype(dtype)
    axes = call.axes

    if operands.initial is None:
        tangent = total(_others(x, mask, axes) * dx, axes, mask)
    else:
        tangent = _tangent_with_initial(x, dx, mask, operands.initial, tangents.initial, axes)
    found = [tangent.real, tangent.imag] if is_complex else [tangent]
    if len(results) > parts:  # only `_factors` asks for the mantissa, and it leaves out zeros
        growth = join(results[parts:-1]) * total(dx / x, axes, mask)
        found += [growth.real, growth.imag, None] if is_complex else [growth, None]
    return results, found


def _tangent_with_initial(
    x: Array, dx: Array | None, mask: Array, initial: Array, d_initial: Array | None, axes: Axes
) -> Array:
    """`initial` is one more factor, so it joins each output's factors in one row."""
    shape = lax.broadcast_shapes(x.shape, initial.shape)
    kept = tuple(size for d, size in enumerate(shape) if d not in axes)
    result_shape = tuple(1 if d in axes else size for d, size in enumerate(shape))

    def joined(terms: Array | None, extra: Array | None, dtype: DType) -> Array:
        rows = jnp.zeros(shape, dtype) if terms is None else jnp.broadcast_to(terms, shape)
        rows = jnp.moveaxis(rows, axes, range(len(kept), len(shape)))
        rows = rows.reshape(*kept, math.prod(shape[d] for d in axes))
        last = jnp.zeros((), dtype) if extra is None else extra.astype(dtype)
        return jnp.concatenate([rows, jnp.broadcast_to(last, result_shape).reshape(*kept, 1)], -1)

    mask = joined(mask, jnp.ones((), bool), _dtypes.BOOL)
    others = _others(joined(x, initial, x.dtype), mask, (len(kept),))
    return total(others * joined(dx, d_initial, x.dtype), (len(kept),), mask).reshape(result_shape)


def _stand_in(call: Call, operands: Operands) -> list[Array]:
    dtype = call.dtypes[0]
    x = widen(operands.x, dtype) if _dtypes.is_inexact(dtype) else operands.x.astype(dtype)
    result = jnp.prod(keep(live(call, operands), x, 1), call.axes, x.dtype, keepdims=True)
    if operands.initial is not None:
        result *= operands.initial.astype(x.dtype)
    if len(call.dtypes) == 1:
        return [result]
    mantissa, exponent = split(result)
    if call.op == "complex_prod":
        return [result.real, result.imag, mantissa.real, mantissa.imag, exponent]
    return [result, mantissa, exponent]


product_p = Reduction("prod", _stand_in, _jvp)


def _multiply(
    name: str,
    terms: tuple[Array, Axes, Array | None],
    dtype: DType,
    keepdims: bool,
    initial: ArrayLike | None,
) -> Array:
    x, axes, mask = terms
    start = _arguments.initial(name, initial, dtype, x.ndim)
    if _dtypes.is_complex(dtype) and not _dtypes.is_complex(x.dtype) and start is None:
        real = _multiply(name, terms, _dtypes.real_of(dtype), keepdims, None)
        return lax.complex(real, jnp.zeros_like(real))

    mask, skip_nan = without_nan(x, dtype, mask) if name == "nanprod" else (mask, False)
    if dtype == bool:
        truth = _logical.truth("all", x, axes, mask)
        return squeeze(truth if start is None else truth & start, axes, keepdims)
    parts = (_dtypes.real_of(dtype),) * (2 if _dtypes.is_complex(dtype) else 1)
    call = Call(*product_kernel(dtype), axes, parts, skip_nan)
    results = product_p.bind(call, Operands(_dtypes.loadable(x, dtype), mask=mask, initial=start))
    return squeeze(join(results), axes, keepdims)


def prod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
    promote_integers: bool = True,
) -> Array:
    """`jax.numpy.prod`, with no overflow or underflow on the way, and derivatives at zeros.

    >>> print(jr.prod(jnp.array([2.0**100, 2.0**100, 2.0**-100, 2.0**-100])))
    1.0
    """
    terms = _arguments.terms("prod", a, axis, where, out)
    source = terms[0].dtype
    default = _dtypes.promote_integers(source) if promote_integers or source == bool else source
    return _multiply("prod", terms, _arguments.dtype("prod", dtype, default), keepdims, initial)


def nanprod(
    a: ArrayLike,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`prod` of the elements that are not NaN.

    >>> print(jr.nanprod(jnp.array([2.0, jnp.nan, 3.0])))
    6.0
    """
    terms = _arguments.terms("nanprod", a, axis, where, out)
    result_dtype = _arguments.dtype("nanprod", dtype, _dtypes.promote_integers(terms[0].dtype))
    return _multiply("nanprod", terms, result_dtype, keepdims, initial)
