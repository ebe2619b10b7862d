"""Norms of one array."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._families.extremes import real_extreme
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import Kernel
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives import linear
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import (
    direction,
    exponent_of,
    keep,
    nan_where,
    power_of_two,
    ratio,
    reciprocal,
    same,
    scaled,
    times,
    widen,
)
from jaxreduce._primitives.groups import Along, Groups
from jaxreduce._primitives.slopes import sloped, sloped_inner
from jaxreduce._primitives.stand_ins import XlaReductions, stands_in_for
from jaxreduce._primitives.stored import stored


def in_unit_of_one(value: Array) -> Outputs:
    """A stand-in's outputs for a root. The kernels choose a unit in which it cannot overflow."""
    return {"value": value, "scaled": value, "unit": jnp.ones_like(value)}


def over_root(x: Array, size: Array, unit: Array) -> Array:
    """x / (size * unit), and 0 where the size is."""
    return times(scaled(x, 1 / unit), reciprocal(size))


def root_with_parts(
    run: Callable[..., Outputs], dtype: DType, wanted: tuple[str, ...], needed: tuple[str, ...]
) -> tuple[Outputs, Outputs]:
    """The outputs that a caller wants, and those that a rule needs in working precision.

    `run(dtype=, parts=)` gives them. Unless the result is narrower, one read gives both.
    """
    working = dtypes.working(dtype)
    found = run(dtype=working, parts=tuple(dict.fromkeys((*wanted, *needed))))
    if dtype != working:
        return run(dtype=dtype, parts=wanted), found
    return {name: found[name] for name in ("value", *wanted)}, found


DEGREES = {"l1_norm": 1, "sum_squares": 2, "l2_norm": 2, "l3_norm": 3}


@stands_in_for(*DEGREES)
def _(xla: XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    x, degree = operands.x, DEGREES[call.kernel.op]
    size = abs(x if dtypes.is_inexact(call.dtype) else x.astype(dtypes.native(call.dtype)))
    if not call.kernel.root:
        return {"value": xla.sum(size**degree)}
    unit = jnp.maximum(xla.max(size), 0)
    unit = keep(jnp.isfinite(unit), unit, 1)
    powers = xla.sum(ratio(size, xla.spread(unit)) ** degree)
    return in_unit_of_one(unit * (jnp.sqrt(powers) if degree == 2 else jnp.cbrt(powers)))


@differentiable
def norm(
    groups: Groups, x: Array, *, kernel: Kernel, dtype: DType, parts: tuple[str, ...] = ()
) -> Outputs:
    """sum(|x|^degree), or its root if the kernel takes one."""
    outputs = dict.fromkeys(("value", *parts), dtype)
    return groups.reduce(kernel, outputs, x)


@norm.derivative
def _(
    groups: Groups,
    x: Array,
    dx: Array,
    *,
    kernel: Kernel,
    dtype: DType,
    parts: tuple[str, ...] = (),
) -> tuple[Outputs, Outputs]:
    """d norm = sum(slope . dx). With u = x / norm, the slope of a root is u |u|^(degree - 2).

    Without a root it is x / |x| for magnitudes, and 2 x for squares.
    """
    run = functools.partial(norm, groups, x, kernel=kernel)
    live, degree = groups.live(x), DEGREES[kernel.op]
    terms = keep(live, widen(x, dtype))
    if not kernel.root:
        slope = direction(terms) if degree == 1 else terms + terms
        return run(dtype=dtype), {
            "value": groups.total(sloped_inner(slope, widen(dx, dtype)), live)
        }
    result, found = root_with_parts(run, dtype, parts, ("scaled", "unit"))
    slope = keep(
        live, over_root(terms, groups.spread(found["scaled"]), groups.spread(found["unit"]))
    )
    slope = times(slope, abs(slope)) if degree == 3 else slope
    tangent = groups.total(sloped_inner(slope, widen(dx, dtype)), live)
    return result, {"value": tangent, "scaled": tangent / found["unit"]}


@differentiable
def _magnitude(groups: None, x: Array) -> Array:
    return abs(x)


@_magnitude.derivative
def _(groups: None, x: Array, dx: Array) -> tuple[Array, Array]:
    """d|x| = x / |x| . dx, and 0 at 0."""
    return _magnitude(None, x), sloped_inner(direction(widen(x)), widen(dx))


def magnitude(x: Array) -> Array:
    """|x|, as an operand for a kernel. That of the least integer needs an unsigned type."""
    if dtypes.is_inexact(x.dtype):
        return stored(_magnitude(None, x))
    return (
        abs(x)
        if x.dtype.kind == "b"
        else abs(x.astype(dtypes.native(x.dtype))).astype(dtypes.unsigned_of(x.dtype))
    )


def _power(x: Array, exponent: float) -> Array:
    """x^exponent. For the usual exponents, products and roots are many times quicker than `pow`."""
    for roots in range(3):
        if (whole := exponent * 2**roots) == round(whole) and abs(whole) <= 8:
            root = functools.reduce(lambda v, _: jnp.sqrt(v), range(roots), x)
            return lax.integer_pow(root, round(whole))
    return x**exponent


def _relative_power(size: Array, unit: Array, exponent: float) -> Array:
    """(size / unit)^exponent for positive numbers, whose ratio may be out of range."""
    if abs(exponent) >= 1:
        # XLA would work out a group's factors again for each element.
        scale = stored(power_of_two(-exponent_of(unit)))
        return _power(scaled(size, scale) * stored(1 / scaled(unit, scale)), exponent)

    def half_power(x: Array) -> Array:
        small = x < jnp.finfo(x.dtype).tiny
        lifted = _power(jnp.where(small, scaled(keep(small, x), 2.0**64), x), exponent / 2)
        return jnp.where(small, lifted * 2 ** (-32 * exponent), lifted)

    return (half_power(size) / stored(half_power(unit))) ** 2


def _is_ordinary(size: Array) -> Array:
    return ~same(size, jnp.zeros((), size.dtype)) & jnp.isfinite(size)


def _scaled_powers(groups: Along, size: Array, order: float) -> tuple[Array, Array, Array]:
    """The element with the largest power, which elements have a power, and their sum over its."""
    start = jnp.full((1,) * size.ndim, 0 if order > 0 else jnp.inf, size.dtype)
    unit = real_extreme(groups, lax.stop_gradient(size), start, lowest=order < 0)
    counts = _is_ordinary(unit) & _is_ordinary(size)
    powers = _relative_power(keep(counts, size, 1), keep(_is_ordinary(unit), unit, 1), order)
    return unit, counts, jnp.maximum(groups.total(keep(counts, powers)), 0.5)


@differentiable
def general_norm(groups: Along, size: Array, *, order: float) -> Array:
    """sum(size^order)^(1 / order), from XLA's `pow`."""
    unit, counts, powers = _scaled_powers(groups, size, order)
    # A kernel multiplies, since the result may be subnormal. Below an order of 1 it takes two
    # steps, since the factor alone can leave the range.
    value, steps = unit, 1 if abs(order) >= 1 else 2
    for _ in range(steps):
        value = linear.dot(value, _power(powers, 1 / (order * steps)), (), unit.dtype)
    return keep(_is_ordinary(unit), value, unit)


@general_norm.derivative
def _(groups: Along, size: Array, dsize: Array, *, order: float) -> tuple[Array, Array]:
    """d norm = sum((size / norm)^(order - 1) dsize). It is 0 where the norm is."""
    unit, counts, powers = _scaled_powers(groups, size, order)
    slope = _relative_power(keep(counts, size, 1), keep(_is_ordinary(unit), unit, 1), order - 1)
    slope = nan_where(~jnp.isfinite(unit), keep(counts, slope * _power(powers, 1 / order - 1)))
    return general_norm(groups, size, order=order), groups.total(sloped(slope, dsize))
