"""log(sum(b exp(x))): with real weights of any size and sign, or of complex numbers."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._families.extremes import real_extreme
from jaxreduce._families.logsumexp import lost_in_shifting, shifted
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Outputs
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import (
    add_all,
    exponent_of,
    keep,
    ldexp,
    nan_where,
    power_of_two,
    times,
    widen,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.linear import broadcast_with, ordering_zeros
from jaxreduce._primitives.slopes import sloped, with_slopes


@differentiable
def weighted_logsumexp(
    groups: Along, x: Array, b: Array, *, dtype: DType, parts: tuple[str, ...] = ("scaled_sum",)
) -> Outputs:
    """The logarithm of the sum's magnitude. The sum is scaled_sum * exp(peak) * 2^exponent."""
    outputs = {"value": dtype} | dict.fromkeys(parts, dtypes.working(dtype))
    return groups.reduce(find("weighted_logsumexp", dtype), outputs, x, b)


def _slopes(x: Array, b: Array, live: Array, found: Outputs, in_b: bool) -> tuple[Array, Array]:
    """exp(x) / sum is slope * unit. The unit is near 1 / b, which keeps the slope in range."""
    info = jnp.finfo(x.dtype)
    # An element that b masks has a derivative in b, unless it is not a number.
    counts = live & ((b != 0) | (x < jnp.inf) if in_b else b != 0)
    own = exponent_of(keep(b != 0, b, 1))
    if in_b:
        # The slope is about the larger of the two derivatives, short of overflow where b is tiny.
        own = jnp.where(own > 0, own, jnp.minimum(own + info.maxexp // 2, 0))
    doublings = own - found["exponent"]
    # In two halves, since a tiny power of two may meet a huge exponential.
    half = jnp.exp(jnp.minimum(shifted(x, found["peak"], counts) / 2, math.log(info.max) - 1))
    half += half * lost_in_shifting(x, found["peak"], counts & (x <= found["peak"])) / 2
    first, second = (
        jnp.minimum(ldexp(half, f(doublings / 2)), info.max) for f in (jnp.floor, jnp.ceil)
    )
    size = nan_where(jnp.isinf(found["scaled_sum"]), found["scaled_sum"])
    return keep(counts, 1 / keep(counts, size, 1)) * first * second, power_of_two(-own)


@weighted_logsumexp.derivative
def _(
    groups: Along,
    x: Array,
    b: Array,
    dx: Array | None,
    db: Array | None,
    *,
    dtype: DType,
    parts: tuple[str, ...] = ("scaled_sum",),
) -> tuple[Outputs, Outputs]:
    """d value = sum(exp(x) (b dx + db)) / sum(b exp(x)). It is 0 where no term is left."""
    found = weighted_logsumexp(groups, x, b, dtype=dtype, parts=("peak", "scaled_sum", "exponent"))
    size = found["scaled_sum"]
    live = keep(groups.mask, (found["peak"] != -jnp.inf) | (size != 0), False)
    x, b = widen(x, dtype), widen(b, dtype)
    b = keep(jnp.isfinite(b), b, 1)  # the sum has its NaN, and a masked one must not spread
    slope, unit = _slopes(x, b, live, found, db is not None)

    if db is not None:
        db = widen(db, dtype) * unit
    if dx is not None:
        dx = broadcast_with(widen(dx, dtype), slope)
        if db is not None and b.shape != slope.shape:
            db += ordering_zeros(dx, b, unit == 0)
        dx = keep(b != 0, dx * (b * unit))
    step = add_all([dx, None if db is None else broadcast_with(db, slope)])
    tangent = groups.total(sloped(slope, step), live)
    result = {name: found[name] for name in ("value", *parts)}
    return result, {"value": tangent, "scaled_sum": keep(jnp.isfinite(size), size) * tangent}


def complex_peak(groups: Along, z: Array) -> Array:
    """That of the real parts, or 0 if it is not finite."""
    start = jnp.full((1,) * z.ndim, -jnp.inf, z.real.dtype)
    peak = real_extreme(groups, lax.stop_gradient(z.real), start, lowest=False)
    return keep(jnp.isfinite(peak), peak)


def complex_sum(groups: Along, terms: Array) -> tuple[Array, Array]:
    """The sum and its logarithm. Near 1, that needs the sum less 1, rounded once."""
    whole, kernel = groups.total(terms, groups.mask), find("sum", terms.dtype)
    less_one = jnp.full((1,) * terms.ndim, -1, terms.dtype)
    excess = groups.reduce(kernel, {"value": terms.dtype}, terms, initial=less_one)["value"]
    near_one = abs(excess) < 0.5
    far = with_slopes(jnp.log, keep(~near_one & (whole != 0), whole, 1))
    return whole, keep(
        whole != 0, jnp.where(near_one, jnp.log1p(keep(near_one, excess)), far), -jnp.inf
    )


def complex_exp(groups: Along, z: Array, drops: Array) -> Array:
    """exp(drops), with what rounding took from z - peak."""
    lost = lost_in_shifting(z.real, complex_peak(groups, z), groups.mask)
    return times(with_slopes(jnp.exp, drops), 1 + lost)


def complex_drops(groups: Along, z: Array) -> Array:
    """z - peak, for the softmaxes, which no shift changes.

    A lone peak's tangent is taken from all the tangents, so that its own term cannot swamp theirs.
    """
    peak = complex_peak(groups, z)
    leads = keep(groups.mask, z.real == peak, False)
    leads &= groups.count(leads, leads.shape, peak.dtype) == 1
    finite = keep(leads & jnp.isfinite(z), z)
    drops = keep(groups.mask, z - peak.astype(z.dtype))
    moved = drops - groups.total(finite - lax.stop_gradient(finite))
    return jnp.where(leads, lax.stop_gradient(drops), moved)
