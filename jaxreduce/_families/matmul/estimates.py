"""Contractions by XLA's own matrix product: as estimates for the CUDA kernel, and as stand-ins.

A convolution is a product for each position in its filter. XLA's convolution would not do for an
estimate, since it may use an FFT, for which the error bound does not hold.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.matmul.windows import Strided
from jaxreduce._kernels import ffi
from jaxreduce._kernels.labels import Labels, Result
from jaxreduce._lowering.bits import as_doubles
from jaxreduce._lowering.operations import spread_to

# A longer sum is split, since its bound grows with the length of a block plus their number.
BLOCK_TERMS = 256
MOST_FILTER_POSITIONS = 128


def _einsum(lhs: Array, left: Labels, rhs: Array, right: Labels, kept: Labels) -> Array:
    return jnp.einsum(lhs, left, rhs, right, kept, precision="highest")


def _combined(
    parts: Sequence[Array],
    combine: Callable[[Array, Array], Array],
    operands: Strided,
    sizes: Mapping[int, Any],
    labels: Labels,
    result: Result,
) -> Array:
    """From a part with `labels` for each position in the filter."""
    if not set(operands.filters) & set(result.labels):
        return spread_to(functools.reduce(combine, parts), labels, result.labels, result.shape)
    stacked = jnp.stack(parts).reshape(*(sizes[n] for n in operands.filters), *parts[0].shape)
    return spread_to(stacked, (*operands.filters, *labels), result.labels, result.shape)


def _kept(operands: Strided, result: Result) -> Labels:
    present = {*operands.in_lhs, *operands.rhs_labels} - set(operands.filters)
    return tuple(label for label in result.labels if label in present)


def product(operands: Strided, sizes: Mapping[int, Any], result: Result) -> Array:
    kept = _kept(operands, result)
    parts = [_einsum(*pair, kept) for pair in operands.slices(sizes)]
    return _combined(parts, lax.add, operands, sizes, kept, result)


def _in_blocks(
    lhs: Array, left: Labels, rhs: Array, right: Labels, kept: Labels
) -> tuple[Array, Any]:
    """The product, and the most additions that a term goes through."""
    sizes = dict(zip((*left, *right), (*lhs.shape, *rhs.shape), strict=True))
    summed = [label for label in left if label not in kept]
    terms = math.prod(sizes[label] for label in summed)
    if not summed or not ffi.is_static(tuple(sizes.values())):
        return _einsum(lhs, left, rhs, right, kept), terms
    longest, new = max(summed, key=lambda label: sizes[label]), max(sizes) + 1
    affordable = (lhs.size + rhs.size) // math.prod(sizes[label] for label in kept)
    blocks = max(min(terms // BLOCK_TERMS, math.isqrt(terms), sizes[longest], affordable), 1)
    length = -(-sizes[longest] // blocks)

    def cut(x: Array, labels: Labels) -> tuple[Array, Labels]:
        d = labels.index(longest)
        widths = [(0, (blocks * length - n) * (at == d), 0) for at, n in enumerate(x.shape)]
        x = lax.pad(x, np.float64(0), widths).reshape(
            *x.shape[:d], blocks, length, *x.shape[d + 1 :]
        )
        return x, (*labels[:d], new, *labels[d:])

    parts = _einsum(*cut(lhs, left), *cut(rhs, right), (new, *kept))
    return lax.reduce_sum(parts, (0,)), terms // sizes[longest] * length + blocks


def _measures(x: Array, labels: Labels, kept: Labels) -> tuple[Array, Array]:
    """The norm of each output's elements, and a bound on the power of two that divides them all."""
    axes = [d for d, label in enumerate(labels) if label not in kept]
    bits = lax.bitcast_convert_type(abs(x), np.int64)
    lowest_bit = abs(x) - lax.bitcast_convert_type(bits & (bits - 1), np.float64)
    common_unit = lax.reduce_min(jnp.where(x == 0, np.inf, lowest_bit), axes)
    own = tuple(label for label in labels if label in kept)
    shape = [x.shape[labels.index(label)] if label in own else 1 for label in kept]
    norm = lax.sqrt(lax.reduce_sum(x * x, axes))
    return spread_to(norm, own, kept, tuple(shape)), spread_to(common_unit, own, kept, tuple(shape))


def _overlap(lhs: Array, left: Labels, rhs: Array, right: Labels, kept: Labels) -> Array:
    """Whether any product is not 0. No bound tells 0 from the least float, and sparse operands give
    many zeros. This product is in half precision, so it costs little beside the estimate.
    """
    a, b = ((x != 0).astype(jnp.bfloat16) for x in (lhs, rhs))
    return jnp.einsum(a, left, b, right, kept, preferred_element_type=np.float32) > 0


def estimate(operands: Strided, sizes: Mapping[int, Any], result: Result) -> list[Array]:
    """Estimates of sums of products of floats, and their radii. It is empty if there are none."""
    summed = {*operands.in_lhs, *operands.rhs_labels} - set(result.labels)
    filter_shape = tuple(sizes[label] for label in operands.filters)
    is_product = summed <= set(operands.in_lhs) & set(operands.rhs_labels)
    if (
        not (is_product and ffi.is_static(filter_shape))
        or math.prod(filter_shape) > MOST_FILTER_POSITIONS
    ):
        return []
    kept = _kept(operands, result)
    with jax.enable_x64(True):
        operands = operands._replace(lhs=as_doubles(operands.lhs), rhs=as_doubles(operands.rhs))
        values, norms, common_units, overlaps = [], [], [], []
        for lhs, left, rhs, right in operands.slices(sizes):
            value, depth = _in_blocks(lhs, left, rhs, right, kept)
            (a, a_common_unit), (b, b_common_unit) = (
                _measures(lhs, left, kept),
                _measures(rhs, right, kept),
            )
            values.append(value)
            norms.append(a * b)
            common_units.append(a_common_unit * b_common_unit)
            overlaps.append(_overlap(lhs, left, rhs, right, kept))
        ways = (values, lax.add), (norms, lax.add), (common_units, lax.min), (overlaps, lax.max)
        value, norm, common_unit, overlap = (
            _combined(parts, combine, operands, sizes, kept, result) for parts, combine in ways
        )
        # This holds in any rounding mode. The margin covers the errors of the norms.
        steps = jnp.asarray(depth + len(values) + 2).astype(np.float64)
        is_exact = (norm < common_unit * 2.0**52) | ~overlap
        radius = jnp.where(is_exact, 0.0, norm * (steps * (2.0**-52 + 2.0**-60)))
        return [jnp.where(value == 0, 0.0, value), radius]
