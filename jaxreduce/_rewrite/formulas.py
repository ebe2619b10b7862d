"""For our kernels whose last bits depend on the order, formulas that are as accurate and repeat.

Each takes the primitive's operands and parameters, and gives the kernel's outputs.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families import norms
from jaxreduce._families.extremes import real_extreme
from jaxreduce._families.logsumexp import lost_in_shifting
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import KERNELS, Kernel, find
from jaxreduce._lowering.bits import as_doubles, as_integers
from jaxreduce._primitives import labelled, linear
from jaxreduce._primitives.elementwise import (
    converted,
    exponent_of,
    keep,
    ldexp,
    power_of_two,
    same,
    scaled,
    split,
    widen,
)
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.reduce import reduce
from jaxreduce._primitives.segments import BySegment
from jaxreduce._primitives.view import relabelled
from jaxreduce._rewrite import products

# ln 2 in two parts. The first has so few digits that its products with exponents are exact.
LN2_HEAD = 710 / 1024
LN2_TAIL = -2.1219444005469058e-4


class Bound(NamedTuple):
    values: Sequence[Array]
    params: dict[str, Any]


def _groups(call: Call, operands: Operands[Array]) -> Along:
    return Along(call.axes, operands.mask, call.skip_nan, call.devices)


def _hypot(a: Array, b: Array) -> Array:
    pair, kernel = jnp.stack([a, b]), find("l2_norm", a.dtype)
    return norms.norm(Along((0,)), pair, kernel=kernel, dtype=a.dtype)["value"][0]


def _greatest(groups: Along, x: Array) -> Array:
    return real_extreme(groups, x, jnp.full((1,) * x.ndim, -np.inf, x.dtype), lowest=False)


def _again(
    bound: Bound, kernel: Kernel, outputs: dict[str, Any], x: Array, *initial: Array
) -> Outputs:
    """The same operation, with another kernel, another first operand and perhaps another last."""
    values, params = bound
    operation = dataclasses.replace(params["operation"], kernel=kernel.name, outputs=tuple(outputs))
    like = params["signature"].results[0]
    results = tuple(like._replace(dtype=jnp.dtype(dtype).name) for dtype in outputs.values())
    signature, each = params["signature"]._replace(results=results), params["result_specs"][:1]
    values = [x, *values[1 : len(values) - len(initial)], *initial]
    found = labelled.bind(operation, signature, values, each * len(results))
    return dict(zip(outputs, found, strict=True))


def _exact_instead(bound: Bound, kernel: Kernel) -> Outputs:
    outputs = {"value": bound.params["signature"].results[0].dtype}
    return _again(bound, find(kernel.op, kernel.term_dtype), outputs, bound.values[0])


def _complex_variance(bound: Bound, kernel: Kernel) -> Outputs:
    """From those of the two parts."""
    z, root, real = bound.values[0], kernel.root, find(kernel.op, dtypes.FLOAT64)
    outputs = dict.fromkeys(real.outputs, dtypes.FLOAT64)
    a, b = (_again(bound, real, outputs, as_doubles(part)) for part in (z.real, z.imag))
    join = _hypot if root else lambda a, b: linear.total(jnp.stack([a, b]), (0,))[0]
    found = {name: lax.complex(a[name], b[name]) for name in ("mean", "residual")}
    value = join(a["value"], b["value"])
    if z.dtype == np.complex64:
        return found | {"degrees": a["degrees"]} | _in_a_unit(value)
    a["unit"], b["unit"] = (keep(v["scaled"] != 0, v["unit"], 2.0**-1000) for v in (a, b))
    unit = jnp.maximum(a["unit"], b["unit"])
    size = join(*(v["scaled"] * (v["unit"] / unit) for v in (a, b)))
    return found | {"value": value, "degrees": a["degrees"], "scaled": size, "unit": unit}


def _in_a_unit(value: Array) -> Outputs:
    """A double, as the outputs of a float32 kernel."""
    unit = power_of_two(jnp.clip(exponent_of(value), -120, 120))
    return {"value": value, "scaled": value / unit, "unit": unit}


def _norm(call: Call, operands: Operands[Array]) -> Outputs:
    """The sum of magnitudes, or the root of that of their cubes, from doubles."""
    groups, x = _groups(call, operands), operands.x
    parts = [
        as_doubles(part) for part in ((x.real, x.imag) if dtypes.is_complex(x.dtype) else (x,))
    ]
    parts = [keep(groups.mask, part) for part in parts]
    top = _greatest(groups, exponent_of(lax.complex(parts[0], parts[-1])))
    unit = power_of_two(jnp.maximum(top, -1022))
    parts = [scaled(part, 1 / unit) for part in parts]
    size = _hypot(*parts) if parts[1:] else abs(parts[0])
    total = groups.total(size * size * size if call.kernel.root else size)
    if call.kernel.root:  # one step of Newton's mends the root
        root = jnp.cbrt(total)
        ordinary = (total > 0) & (total < np.inf)
        total = root + keep(ordinary, (total / (root * root) - root) / 3)
    value = linear.dot(total, unit, (), dtypes.FLOAT64)
    if dtypes.real_of(call.dtype).itemsize < 8:
        return _in_a_unit(value)
    return {"value": value, "scaled": total, "unit": unit}


def _weighted_logsumexp(call: Call, operands: Operands[Array]) -> Outputs:
    """Each term is a mantissa and a power of two, so none leaves the range."""
    x, b = jnp.broadcast_arrays(*(widen(v, call.kernel.term_dtype) for v in operands.present()[:2]))
    groups = _groups(call, operands).only(~same(b, jnp.zeros_like(b)))
    x = jnp.broadcast_to(x, Operands(x, groups.mask).shape())
    peak, ordinary = _greatest(groups, x), jnp.isfinite(x) & jnp.isfinite(b)
    shift = keep(jnp.isfinite(peak), peak)
    drop = jnp.clip(keep(ordinary, x - shift), -4000, 0)
    halvings, (mantissa, exponent) = jnp.round(drop * (1 / math.log(2))), split(b)
    rest = (drop - halvings * LN2_HEAD) - halvings * LN2_TAIL + lost_in_shifting(x, shift, ordinary)
    mantissa, excess = split(mantissa)  # of a subnormal
    exponent += excess + halvings
    top = _greatest(groups.only(ordinary), exponent)
    top = keep(jnp.isfinite(top), top)
    unusual = mantissa * jnp.exp(keep(~jnp.isfinite(x), x))
    terms = jnp.where(ordinary, ldexp(mantissa * jnp.exp(rest), exponent - top), unusual)
    size, excess = split(groups.total(terms, groups.mask))
    top += keep(jnp.isfinite(size) & (size != 0), excess)
    pieces = [shift, top * LN2_HEAD, top * LN2_TAIL, jnp.log(abs(size))]
    value, log_sum = (linear.total(jnp.stack(each), (0,))[0] for each in (pieces, pieces[1:]))
    return {"value": value, "peak": peak, "scaled_sum": size, "log_sum": log_sum, "exponent": top}


_ALONG_AXES = {"l1_norm": _norm, "l3_norm": _norm, "weighted_logsumexp": _weighted_logsumexp}


def product_outputs(bound: Bound) -> list[Array]:
    """Unlike the other formulas, it needs no rewriting."""
    operation, results = bound.params["operation"], bound.params["signature"].results
    dtype, (x, *others) = jnp.dtype(results[0].dtype), bound.values
    if isinstance(operation, BySegment):
        given = [x, *others[1:]]
    else:
        given = Operands.of(operation.roles, bound.values)._replace(mask=None).present()
    x, *initial = (
        v if dtypes.is_inexact(v.dtype) else converted(v, dtypes.working(dtype)) for v in given
    )
    if operation.skip_nan:
        x = as_integers(functools.partial(keep, ~jnp.isnan(x)), x, jnp.ones_like(x))
    total = functools.partial(_again, bound, find("sum", dtypes.FLOAT64), {"value": dtypes.FLOAT64})
    found = products.product(lambda *terms: total(*terms)["value"], dtype, x, *initial)
    wanted = zip(operation.outputs, results, strict=True)
    return [found.output(name, jnp.dtype(result.dtype)) for name, result in wanted]


def outputs(bound: Bound) -> list[Array]:
    operation, signature = bound.params["operation"], bound.params["signature"]
    kernel, labels = KERNELS[operation.kernel], signature.results[0].labels
    if kernel.variant == "inexact":
        found = _exact_instead(bound, kernel)
    elif kernel.op in ("var", "std"):
        found = _complex_variance(bound, kernel)
    else:
        call, operands, order = operation.positional(signature, bound.values)
        found = _ALONG_AXES[kernel.op](call, operands)
        found = {name: relabelled(x, order, labels) for name, x in found.items()}
    wanted = zip(operation.outputs, signature.results, strict=True)
    return [_narrowed(found[name], jnp.dtype(result.dtype)) for name, result in wanted]


def _narrowed(x: Any, dtype: Any) -> Array:
    """A kernel converts, since the result may be subnormal."""
    if dtypes.is_complex(x.dtype):
        return lax.complex(*(_narrowed(part, dtypes.real_of(dtype)) for part in (x.real, x.imag)))
    if x.dtype == dtype:
        return x
    return reduce(linear.sum_call((), x.dtype).giving(value=dtype), Operands(x))["value"]
