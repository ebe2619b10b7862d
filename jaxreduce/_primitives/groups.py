"""Each segment reduction on a matrix of rows, with its derivative."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreduce import _dtypes
from jaxreduce._cofactors import Product, cofactor_tangents, cofactors, times_cofactor
from jaxreduce._elementwise import keep, same, times, widen
from jaxreduce._extremes import kernel_for
from jaxreduce._logsumexp import shifted
from jaxreduce._products import join, part_dtypes, product_kernel
from jaxreduce._segment_primitive import as_index, look_up, reduce_rows, sum_rows
from jaxreduce._sums import integer_mean_kernel

# From a matrix of rows, their ids and the number of segments, to a matrix.
Rule = Callable[[Array, Array, Any], Array]


def _with_jvp(tangent_of: Callable[..., Array]) -> Callable[[Rule], Rule]:
    """Gives a rule the derivative `tangent_of(result, x, ids, segments, dx)`."""

    def decorate(rule: Rule) -> Rule:
        wrapped = jax.custom_jvp(rule, nondiff_argnums=(2,))

        @wrapped.defjvp
        def jvp(segments: Any, primals: Any, tangents: Any) -> tuple[Array, Any]:
            result = wrapped(*primals, segments)
            if not _dtypes.is_inexact(primals[0].dtype):
                return result, np.zeros(result.shape, jax.typeof(result).to_tangent_aval().dtype)
            dx = widen(tangents[0], result.dtype)
            return result, tangent_of(result, *primals, segments, dx).astype(result.dtype)

        return wrapped

    return decorate


def _count(flags: Array, ids: Array, segments: Any, dtype: _dtypes.DType) -> Array:
    return reduce_rows("sum", _dtypes.term_type(dtype), [dtype], flags, ids, segments)[0]


def _is_kept(ids: Array, segments: Any) -> Array:
    return as_index(ids, segments)[:, None] >= 0


def sum_rule(x: Array, ids: Array, segments: Any) -> Array:
    return max_rule(x, ids, segments) if x.dtype.kind == "b" else sum_rows(x, ids, segments)


def _mean_tangent(result: Array, x: Array, ids: Array, segments: Any, dx: Array) -> Array:
    sizes = _count(_is_kept(ids, segments), ids, segments, _dtypes.real_of(dx.dtype))
    return times(sum_rows(dx, ids, segments), 1 / jnp.maximum(sizes, 1))


@_with_jvp(_mean_tangent)
def mean_rule(x: Array, ids: Array, segments: Any) -> Array:
    inexact = _dtypes.is_inexact(x.dtype)
    op, terms = ("mean", _dtypes.term_type(x.dtype)) if inexact else integer_mean_kernel(x.dtype)
    return reduce_rows(f"{op}_or_zero", terms, [_dtypes.inexact_of(x.dtype)], x, ids, segments)[0]


def _extreme_tangent(result: Array, x: Array, ids: Array, segments: Any, dx: Array) -> Array:
    hits = same(x, look_up(result, ids))
    return sum_rows(keep(hits, dx), ids, segments) / jnp.maximum(
        _count(hits, ids, segments, dx.dtype), 1
    )


def _extreme(op: str, x: Array, ids: Array, segments: Any) -> Array:
    if x.dtype.kind == "b":
        return reduce_rows("any" if op == "max" else "all", "i32", [x.dtype], x, ids, segments)[0]
    if x.dtype.itemsize < 4 and not _dtypes.is_inexact(x.dtype):
        # An empty segment gets the far end of the 32-bit range.
        wide = np.dtype("uint32" if _dtypes.is_unsigned(x.dtype) else "int32")
        (result,) = reduce_rows(*kernel_for(op, x.dtype), [wide], x, ids, segments)
        return jnp.clip(result, jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max).astype(x.dtype)
    return reduce_rows(*kernel_for(op, x.dtype), [x.dtype], x, ids, segments)[0]


min_rule = _with_jvp(_extreme_tangent)(lambda x, ids, segments: _extreme("min", x, ids, segments))
max_rule = _with_jvp(_extreme_tangent)(lambda x, ids, segments: _extreme("max", x, ids, segments))


def _product_parts(x: Array, ids: Array, segments: Any) -> tuple[Array, Array]:
    parts = part_dtypes(x.dtype)
    *values, exponent = reduce_rows(
        *product_kernel(x.dtype), [*parts, *parts, parts[0]], x, ids, segments
    )
    return join(values[len(parts) :]), exponent


@_with_jvp(lambda mantissa, x, ids, segments, dx: mantissa * sum_rows(dx / x, ids, segments))
def _mantissa(x: Array, ids: Array, segments: Any) -> Array:
    return _product_parts(x, ids, segments)[0]


def _product(x: Array, ids: Array, segments: Any) -> Product:
    nonzero = keep(x != 0, x, 1)
    zeros = _count(x == 0, ids, segments, _dtypes.real_of(x.dtype))
    parts = (zeros, _mantissa(nonzero, ids, segments), _product_parts(nonzero, ids, segments)[1])
    return Product(*(look_up(part, ids) for part in parts))


def _cofactor_tangent(_: Array, x: Array, ids: Array, segments: Any, dx: Array) -> Array:
    def pool(terms: list[Array]) -> list[Array]:
        return [look_up(sum_rows(terms[0], ids, segments), ids)]

    def least(values: list[Array]) -> Array:
        return look_up(min_rule(values[0], ids, segments), ids)

    return cofactor_tangents([x], [dx], _product(x, ids, segments), pool, least)[0]


@_with_jvp(_cofactor_tangent)
def _cofactors(x: Array, ids: Array, segments: Any) -> Array:
    return cofactors(x, _product(x, ids, segments))


def _prod_tangent(result: Array, x: Array, ids: Array, segments: Any, dx: Array) -> Array:
    x = keep(_is_kept(ids, segments), widen(x, x.dtype), 1)
    return sum_rows(times_cofactor(_cofactors(x, ids, segments), dx), ids, segments)


@_with_jvp(_prod_tangent)
def prod_rule(x: Array, ids: Array, segments: Any) -> Array:
    if x.dtype.kind == "b":
        return min_rule(x, ids, segments)
    return join(reduce_rows(*product_kernel(x.dtype), part_dtypes(x.dtype), x, ids, segments))


def _softmax_tangent(y: Array, x: Array, ids: Array, segments: Any, dx: Array) -> Array:
    weighted = y * keep(_is_kept(ids, segments), dx)
    return weighted - y * look_up(sum_rows(weighted, ids, segments), ids)


@_with_jvp(_softmax_tangent)
def softmax_rule(x: Array, ids: Array, segments: Any) -> Array:
    """In working precision. It is 0 for a dropped row, and where a segment is all -inf."""
    dtype = _dtypes.working(x.dtype)
    _, *parts = reduce_rows("logsumexp", _dtypes.term_type(dtype), [dtype] * 3, x, ids, segments)
    peak, scaled_sum = (look_up(part, ids) for part in parts)
    counts = _is_kept(ids, segments) & (peak != -jnp.inf)
    return jnp.exp(shifted(widen(x, dtype), peak, counts)) / keep(counts, scaled_sum, 1)


@_with_jvp(
    lambda _, x, ids, segments, dx: sum_rows(softmax_rule(x, ids, segments) * dx, ids, segments)
)
def logsumexp_rule(x: Array, ids: Array, segments: Any) -> Array:
    dtype = _dtypes.inexact_of(x.dtype)
    return reduce_rows("logsumexp", _dtypes.term_type(dtype), [dtype], x, ids, segments)[0]
