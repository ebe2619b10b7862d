"""Products."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _arguments, _dtypes, _logical
from jaxreduce._arguments import Axes, Axis
from jaxreduce._call import Call, Operands
from jaxreduce._cofactors import Product, cofactor_tangents, cofactors, split, times_cofactor
from jaxreduce._dtypes import DType
from jaxreduce._elementwise import keep, live, widen
from jaxreduce._extremes import extreme
from jaxreduce._linear import broadcast_like, count, total
from jaxreduce._primitive import Reduction, squeeze
from jaxreduce._sums import without_nan


def product_kernel(dtype: DType) -> tuple[str, str]:
    if _dtypes.is_complex(dtype):
        return "complex_prod", "f64"
    return "prod", _dtypes.term_type(dtype)


def join(parts: Sequence[Array]) -> Array:
    return lax.complex(*parts) if len(parts) == 2 else parts[0]


def part_dtypes(dtype: DType) -> tuple[DType, ...]:
    """The kernels give a complex number as two real ones."""
    return (_dtypes.real_of(dtype),) * (2 if _dtypes.is_complex(dtype) else 1)


# From here on, `factors` is x, with ones where it is masked, and then any `initial`.
def _product(factors: Sequence[Array], axes: Axes) -> Product:
    x, *initial = factors
    parts = part_dtypes(x.dtype)
    call = Call(*product_kernel(x.dtype), axes, (*parts, *parts, parts[0]))
    start = keep(initial[0] != 0, initial[0], 1) if initial else None
    *values, exponent = product_p.bind(call, Operands(x, mask=x != 0, initial=start))
    zeros = count(x == 0, x.shape, axes, parts[0]) + sum((v == 0).astype(parts[0]) for v in initial)
    return Product(zeros, join(values[len(parts) :]), exponent)


def _sum_over(terms: Sequence[Array], axes: Axes) -> Array:
    return sum(terms[1:], total(terms[0], axes))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _cofactors(factors: Sequence[Array], axes: Axes) -> list[Array]:
    product = _product(factors, axes)
    return [cofactors(x, product) for x in factors]


@_cofactors.defjvp
def _cofactors_jvp(axes: Axes, primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    def pool(terms: list[Array]) -> list[Array]:
        return [broadcast_like(_sum_over(terms, axes), own) for own in terms]

    def least(values: list[Array]) -> Array:
        initial = values[1] if len(values) > 1 else None
        return extreme("min", axes, Operands(values[0], initial=initial))

    (factors,) = primals
    return _cofactors(factors, axes), cofactor_tangents(
        factors, tangents[0], _product(factors, axes), pool, least
    )


def _jvp(call: Call, operands: Operands, tangents: Operands) -> Any:
    results = product_p.bind(call, operands)
    is_complex = call.op == "complex_prod"
    dtype = _dtypes.working(call.dtypes[0])
    dtype = _dtypes.complex_of(dtype) if is_complex else dtype

    factors, moves = [], []
    for x, dx, mask in (
        (operands.x, tangents.x, live(call, operands)),
        (operands.initial, tangents.initial, None),
    ):
        if x is not None:
            factors.append(keep(mask, x.astype(dtype), 1))
            moves.append(
                jnp.zeros_like(factors[-1]) if dx is None else keep(mask, dx.astype(dtype))
            )

    def parts_of(terms: list[Array], scale: Any = 1) -> list[Array]:
        tangent = _sum_over(terms, call.axes) * scale
        return [tangent.real, tangent.imag] if is_complex else [tangent]

    found: list[Any] = parts_of(
        [times_cofactor(c, dx) for c, dx in zip(_cofactors(factors, call.axes), moves, strict=True)]
    )
    if len(results) > len(found):  # only `_product` asks for the mantissa, and it leaves out zeros
        growth = [dx / x for x, dx in zip(factors, moves, strict=True)]
        found += [*parts_of(growth, join(results[len(found) : -1])), None]
    return results, found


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
    if dtype.kind == "b":
        truth = _logical.truth("all", x, axes, mask)
        return squeeze(truth if start is None else truth & start, axes, keepdims)
    call = Call(*product_kernel(dtype), axes, part_dtypes(dtype), skip_nan)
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
    default = _dtypes.promote_integers(source) if promote_integers or source.kind == "b" else source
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
