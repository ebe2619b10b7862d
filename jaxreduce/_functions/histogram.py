"""Histograms."""

import math
import operator
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxreduce._functions import arguments, extremes, sums
from jaxreduce._functions.average import average
from jaxreduce._functions.boundary import public
from jaxreduce._functions.segments import segment_sum
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._primitives import ieee
from jaxreduce._primitives.elementwise import by_parts, converted, keep, ordinal, widen
from jaxreduce._primitives.integers import in_two

RULES = {"sqrt": lambda n: math.isqrt(n - 1) + 1, "sturges": lambda n: (n - 1).bit_length() + 1}


def _bin_count(bins: Any, size: Any) -> int:
    if isinstance(bins, str) and bins in RULES:
        return RULES[bins](max(size, 1))
    arguments.static("histogram", "bins", bins)
    if np.asarray(bins).dtype.kind not in "iu" or bins < 1:
        raise ValueError(
            f"jr.histogram: `bins` is {bins!r}. Pass a positive integer, a vector of edges, or one "
            f"of {[*RULES]}."
        )
    return operator.index(bins)


def _even_edges(x: Array, count: int, ends: Array | None) -> Array:
    """Each is the float nearest to its place between the ends."""
    if ends is None:
        ends = jnp.stack([extremes.min(x), extremes.max(x)]) if x.size else jnp.arange(2)
    low, high = ends = converted(ends, x.dtype)
    ends = keep(ordinal(low) != ordinal(high), ends, ends + np.array([-0.5, 0.5], x.dtype))
    shares = np.stack([np.arange(count, -1, -1), np.arange(count + 1)], 1).astype(np.int32)
    return cast(Array, average(jnp.broadcast_to(ends, shares.shape), 1, shares))


def _bins_of(x: Array, edges: Array) -> Array:
    """By the order of the bits, so a NaN is outside and a subnormal is not 0."""
    keys, limits = (ordinal(v.astype(dtypes.native(v.dtype))) for v in (x, edges))

    def search(keys: Array, limits: Array) -> Array:
        method = "compare_all" if len(limits) <= 32 else "scan_unrolled"
        return jnp.searchsorted(limits, keys, "right", method=method).astype(np.int32) - 1

    if any(specs.spec_of(x)):
        search = jax.sharding.auto_axes(search, out_sharding=jax.typeof(x).sharding)
    found = keep(keys != limits[-1], search(keys, limits), len(edges) - 2)
    return keep(~jnp.isnan(x) & ~jnp.isnan(edges).any(), found, -1)


def _as_terms(w: Array, ids: Array, dtype: DType) -> tuple[Array, Array]:
    """Weights as floats that lose none of their digits, and their bins."""
    if dtypes.is_inexact(w.dtype):
        return converted(w, dtype), ids
    if w.dtype.itemsize >= 4:
        w, ids = jnp.stack(in_two(w), -1), jnp.stack([ids, ids], -1)
    return w.astype(jnp.promote_types(dtype, dtypes.inexact_of(w.dtype))), ids


@public()
@jax.numpy_dtype_promotion("standard")
def _histogram(
    name: str,
    a: ArrayLike,
    b: ArrayLike | None,
    count: Any,
    weights: ArrayLike | None,
    density: bool,
    out_sharding: Any,
) -> tuple[Array, Array]:
    """`b` has the edges or, with a `count`, the range."""
    x = arguments.array(name, a)
    w = np.True_ if weights is None else arguments.array(name, weights, "weights")
    if dtypes.is_complex(x.dtype) or weights is not None and w.shape != x.shape:
        raise ValueError(
            f"jr.{name}: `a` is {x.dtype} of shape {x.shape}, and `weights` has shape {w.shape}. "
            "Pass real numbers, and no weights or one for each."
        )
    both = jnp.promote_types(dtypes.native(x.dtype), dtypes.native(w.dtype))
    promoted = dtypes.inexact_of(x.dtype if weights is None else both)
    x = converted(x, dtypes.real_of(promoted))
    given = None if b is None else specs.replicated(jnp.asarray(b))
    edges = converted(jnp.asarray(given), x.dtype) if count is None else None
    edges = _even_edges(x, _bin_count(count, x.size), given) if edges is None else edges
    ids = jnp.atleast_1d(_bins_of(x, edges))
    if weights is not None:
        w, ids = _as_terms(
            jnp.atleast_1d(w), ids, dtypes.working(promoted) if density else promoted
        )
    totals = segment_sum(w, ids, len(edges) - 1)
    if density:
        shares, widths = widen(totals, promoted), jnp.diff(widen(edges, promoted))
        shares = shares / sums.mean(shares) / len(shares)  # their sum could overflow
        totals = by_parts(lambda part: ieee.divided(part, widths), shares).astype(promoted)
    return totals, edges


def histogram(
    a: ArrayLike,
    bins: str | ArrayLike = 10,
    range: Sequence[ArrayLike] | None = None,
    weights: ArrayLike | None = None,
    density: bool | None = None,
    out_sharding: Any = None,
) -> tuple[Array, Array]:
    """`jax.numpy.histogram`, with counts that are integers, and weights that are summed exactly.

    >>> x, weights = jnp.array([0.0, 0.0, 0.0, 4.0]), jnp.array([3e8, 1.0, -3e8, 5.0])
    >>> print(*jr.histogram(x, 2, weights=weights))
    [1. 5.] [0. 2. 4.]
    """
    is_count = isinstance(bins, str) or jnp.ndim(_as_array(bins)) == 0
    if is_count and not isinstance(bins, jax.core.Tracer):
        bins = np.asarray(bins).item()
    argument, given = ("range", range) if is_count else ("bins", bins)
    given = None if given is None else _as_array(given)
    if given is not None:
        fits = given.shape == (2,) if is_count else given.ndim == 1 and len(given) > 1
        if not fits or isinstance(given, np.ndarray) and not (given[1:] >= given[:-1]).all():
            raise ValueError(
                f"jr.histogram: `{argument}` is {given}. Pass two{' or more' * (not is_count)} "
                "ascending numbers."
            )
        if isinstance(given, np.ndarray) and given.dtype.kind in "iuO":
            given = given.astype(float)  # with x64 off, JAX would wrap a large integer
    count = bins if is_count else None
    return _histogram("histogram", a, given, count, weights, bool(density), out_sharding)


def _as_array(value: Any) -> Any:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    return jnp.asarray(value) if is_traced else np.asarray(value)
