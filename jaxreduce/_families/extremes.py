"""Least and greatest elements, and their positions."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import find
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import add_all, both, keep, nan_where, same, widen
from jaxreduce._primitives.groups import Along, Groups
from jaxreduce._primitives.ieee import divided
from jaxreduce._primitives.slopes import sloped
from jaxreduce._primitives.stand_ins import XlaReductions, far_end, stands_in_for


@stands_in_for("min", "max")
def _(xla: XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    x, initial = operands.x, operands.initial
    value = xla.min(x) if call.kernel.lowest else xla.max(x)
    if initial is not None:
        value = (jnp.minimum if call.kernel.lowest else jnp.maximum)(value, initial)
    if dtypes.is_inexact(x.dtype):
        no_number = xla.sum(jnp.isnan(x).astype(x.dtype)) > 0
        value = nan_where(no_number | ((xla.size(x.dtype) == 0) & (initial is None)), value)
    return {"value": value}


@differentiable
def real_extreme(groups: Groups, x: Array, initial: Array | None, *, lowest: bool) -> Array:
    """With no terms, floats give NaN along axes, and the far end of their range in a segment."""
    # The kernels themselves start from the far end only of the integers that they compute in.
    if groups.may_be_empty and (dtypes.is_inexact(x.dtype) or x.dtype.itemsize < 4):
        initial = far_end(lowest, x.dtype)
    kernel = find("min" if lowest else "max", x.dtype)
    return groups.reduce(kernel, {"value": x.dtype}, x, initial=initial)["value"]


@real_extreme.derivative
def _(
    groups: Groups,
    x: Array,
    initial: Array | None,
    dx: Array | None,
    dinitial: Array | None,
    *,
    lowest: bool,
) -> tuple[Array, Array]:
    """d max = the mean of dx over the elements that equal it. If it is NaN, all of them get NaN."""
    value = real_extreme(groups, x, initial, lowest=lowest)

    def attains(term: Array, best: Array) -> Array:
        return same(term, best) | jnp.isnan(best)

    hits = attains(x, groups.spread(value))
    hits = keep(groups.live(x), hits, False)
    ties = groups.count(hits, hits.shape, dtypes.working(x.dtype))
    shares = [None if dx is None else groups.total(widen(dx), hits)]
    if initial is not None:
        starts = attains(initial, value)
        ties += starts.astype(ties.dtype)
        shares.append(None if dinitial is None else keep(starts, widen(dinitial)))
    slope = nan_where(jnp.isnan(value) & (ties > 0), jnp.ones_like(ties))
    return value, sloped(slope, divided(add_all(shares), jnp.maximum(ties, 1)))


def _leading(z: Array) -> Array:
    """The real part, unless the imaginary one is NaN."""
    return jnp.where(jnp.isnan(z.imag), z.imag, z.real)


def extreme(groups: Along, x: Array, initial: Array | None = None, *, lowest: bool) -> Array:
    """For complex numbers the real part decides, and then the imaginary one."""
    if not dtypes.is_complex(x.dtype):
        return real_extreme(groups, x, initial, lowest=lowest)
    start = None if initial is None else _leading(initial)
    real = real_extreme(groups, _leading(x), start, lowest=lowest)
    if initial is not None:
        start = keep(same(_leading(initial), real), initial.imag, far_end(lowest, real.dtype))
    finalists = groups.whole().only(both(groups.mask, same(_leading(x), real)))
    imaginary = real_extreme(finalists, x.imag, start, lowest=lowest)
    return lax.complex(real, jnp.where(jnp.isnan(real), real, imaginary))


@stands_in_for("argmin", "argmax")
def _(xla: XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    x = jnp.moveaxis(operands.x, call.axes, range(len(call.axes)))
    rows = x.reshape(math.prod(x.shape[: len(call.axes)]), *call.result_shape(operands))
    if call.skip_nan:
        return {"value": (jnp.nanargmin if call.kernel.lowest else jnp.nanargmax)(rows, 0)}
    return {"value": (jnp.argmin if call.kernel.lowest else jnp.argmax)(rows, 0)}


def position(groups: Along, x: Array, *, lowest: bool) -> Array:
    x = lax.stop_gradient(x)
    if dtypes.is_complex(x.dtype):
        best = extreme(groups, x, lowest=lowest)
        hits = same(x.real, best.real) & same(x.imag, best.imag)
        return position(groups, nan_where(jnp.isnan(x), hits.astype(jnp.float16)), lowest=False)
    kernel = find("argmin" if lowest else "argmax", x.dtype)
    return groups.reduce(kernel, {"value": dtypes.default_int()}, x)["value"]
