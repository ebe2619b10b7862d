"""Norms of one array, and of all the arrays of a pytree."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _arguments, _dtypes, _extremes, _logical, _sums
from jaxreduce._arguments import Axes, Axis
from jaxreduce._call import Call, Operands
from jaxreduce._dtypes import DType
from jaxreduce._elementwise import inner, keep, ratio, times, widen
from jaxreduce._linear import dot, total
from jaxreduce._primitive import Reduction, squeeze


def _stand_in(call: Call, operands: Operands) -> list[Array]:
    dtype, op = call.dtypes[0], call.op.removeprefix("complex_")
    x = widen(operands.x, dtype) if _dtypes.is_inexact(dtype) else operands.x.astype(dtype)
    size = keep(operands.mask, abs(x))
    power = {"l1_norm": 1, "l3_norm": 3}.get(op, 2)
    if op in ("l1_norm", "sum_squares"):
        return [jnp.sum(size**power, call.axes, keepdims=True)]
    unit = jnp.max(size, call.axes, keepdims=True, initial=0)
    unit = keep(jnp.isfinite(unit), unit, 1)
    powers = jnp.sum(ratio(size, unit) ** power, call.axes, keepdims=True)
    norm = unit * (jnp.sqrt(powers) if power == 2 else jnp.cbrt(powers))
    return [norm, jnp.zeros_like(norm)]


def _jvp(call: Call, operands: Operands, tangents: Operands) -> Any:
    dtype, op = _dtypes.working(call.dtypes[0]), call.op.removeprefix("complex_")
    x = keep(operands.mask, widen(operands.x, dtype))
    if op == "sum_squares":
        slope = x + x
    elif op == "l1_norm":
        slope = ratio(x, abs(x)) if _dtypes.is_complex(x.dtype) else jnp.sign(x)
    else:
        # The norm in working precision: a float16 one may be too coarse.
        slope = ratio(x, norm_p(call._replace(dtypes=(dtype,)), operands))
        if op == "l3_norm":
            slope = times(slope, abs(slope))
    tangent = total(inner(slope, widen(tangents.x, dtype)), call.axes, operands.mask)
    return norm_p.bind(call, operands), [tangent]


norm_p = Reduction("norm", _stand_in, _jvp)


def _norm(
    name: str, terms: tuple[Array, Axes, Array | None], dtype: DTypeLike | None, keepdims: bool
) -> Array:
    x, axes, mask = terms
    has_root = name in ("l2_norm", "l3_norm")
    default = _dtypes.inexact_of(x.dtype) if has_root else _dtypes.promote_integers(x.dtype)
    wanted = _arguments.dtype(name, dtype, _dtypes.real_of(default))
    if wanted.kind == "b":
        return squeeze(_logical.truth("any", x, axes, mask), axes, keepdims)

    real, op = _dtypes.real_of(wanted), name
    if _dtypes.is_complex(x.dtype):
        # No conversion drops the imaginary part, and there is no complex type of half precision.
        real = _dtypes.working(real) if _dtypes.is_inexact(real) else _dtypes.real_of(x.dtype)
        x = _dtypes.loadable(x, _dtypes.complex_of(real))
    elif _dtypes.is_inexact(real):
        x = _dtypes.loadable(x, real)
    else:
        if not jnp.can_cast(x.dtype, real):
            x = x.astype(real)
        if has_root:
            real = _dtypes.inexact_of(real)
        elif name == "l1_norm" and _dtypes.is_unsigned(real):
            return _sums.sum(x, axes, real, keepdims=keepdims, where=mask)

    kernel_terms = _dtypes.term_type(real)
    if _dtypes.is_complex(x.dtype) and name in ("l1_norm", "l3_norm"):
        op, kernel_terms = f"complex_{name}", "f64"
    stored = _dtypes.real_of(wanted) if _dtypes.is_inexact(wanted) else real
    call = Call(op, kernel_terms, axes, (stored,))
    return norm_p(call, Operands(x, mask=mask), keepdims).astype(wanted)


def l1_norm(
    a: ArrayLike,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """The sum of magnitudes, rounded once for real input. Integers promote as in `sum`.

    >>> print(jr.l1_norm(jnp.array([3.0, -4.0])))
    7.0
    """
    return _norm("l1_norm", _arguments.terms("l1_norm", a, axis, where), dtype, keepdims)


def l2_norm(
    a: ArrayLike,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """The Euclidean norm, rounded once, with no overflow or underflow of the squares.

    >>> print(jr.l2_norm(jnp.array([100, 240], jnp.float16)))
    260.0
    """
    return _norm("l2_norm", _arguments.terms("l2_norm", a, axis, where), dtype, keepdims)


def l3_norm(
    a: ArrayLike,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """The cube root of the sum of cubed magnitudes, with no overflow or underflow of the cubes.

    >>> print(jr.l3_norm(jnp.array([3.0, 4.0, 5.0]) * 2.0**50) / 2.0**50)
    6.0
    """
    return _norm("l3_norm", _arguments.terms("l3_norm", a, axis, where), dtype, keepdims)


def sum_squares(
    a: ArrayLike,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """The sum of squared magnitudes, rounded once. Integers promote as in `sum`.

    >>> print(jr.sum_squares(jnp.array([3.0, 4.0j])))
    25.0
    """
    return _norm("sum_squares", _arguments.terms("sum_squares", a, axis, where), dtype, keepdims)


def vector_norm(
    x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False, ord: float | str | None = 2
) -> Array:
    """`jax.numpy.linalg.vector_norm`. Powers are taken of scaled elements, so they cannot overflow.

    >>> print(jr.vector_norm(jnp.array([3.0, -4.0]), ord=jnp.inf))
    4.0
    """
    a = _arguments.array("vector_norm", x, "x")
    axes = _arguments.axes("vector_norm", axis, a.ndim)
    if isinstance(_arguments.static("vector_norm", "ord", ord), str):
        raise ValueError(f"jr.vector_norm: `ord` is {ord!r}. Pass a number, such as 2 or jnp.inf.")
    order = 2.0 if ord is None else float(ord)
    dtype = _dtypes.real_of(_dtypes.inexact_of(a.dtype))
    if order == 2:  # jax.numpy sums the squares of integers first, which promotes them
        dtype = _dtypes.real_of(_dtypes.inexact_of(_dtypes.promote_integers(a.dtype)))
    if order in (1, 2, 3):
        return _norm(f"l{order:.0f}_norm", (a, axes, None), dtype if order > 1 else None, keepdims)
    if order == 0:
        return _logical.count_nonzero(a, axes, keepdims).astype(dtype)
    if order == jnp.inf:
        return _extremes.max(abs(a), axes, keepdims=keepdims, initial=0)
    if order == -jnp.inf:
        return _extremes.min(abs(a), axes, keepdims=keepdims)
    return squeeze(_general_norm(abs(widen(a, dtype)), axes, order).astype(dtype), axes, keepdims)


def _general_norm(size: Array, axes: Axes, order: float) -> Array:
    pick, start = (_extremes.max, 0) if order > 0 else (_extremes.min, jnp.inf)
    unit = pick(lax.stop_gradient(size), axes, keepdims=True, initial=start)
    ordinary = (unit > 0) & jnp.isfinite(unit)  # elsewhere the unit is the norm
    counts = ordinary & (size > 0)
    # Powers below the first cannot overflow, and scaling could make small elements vanish.
    scale = keep(ordinary & (abs(order) > 1), unit, 1)
    powers = total(keep(counts, ratio(keep(counts, size), scale), 1) ** order, axes, counts)
    return keep(ordinary, scale * keep(ordinary, powers, 1) ** (1 / order), unit)


def _norm_of_all(leaves: Sequence[Array], dtype: DType) -> Array:
    pieces = []
    for leaf in leaves:
        # A float32 norm in two pieces loses nothing to rounding. A float64 one is close enough.
        op, results = ("split_norm", 2) if dtype.itemsize < 8 else ("l2_norm", 1)
        working = _dtypes.working(dtype)
        call = Call(op, _dtypes.term_type(dtype), tuple(range(leaf.ndim)), (working,) * results)
        pieces += [piece.reshape(1) for piece in norm_p.bind(call, Operands(leaf))]
    joined = jnp.concatenate(pieces) if pieces else jnp.zeros(0, dtype)
    return norm_p(
        Call("l2_norm", _dtypes.term_type(dtype), (0,), (dtype,)), Operands(joined), False
    )


def _norm_of_all_jvp(dtype: DType, primals: Any, tangents: Any) -> tuple[Array, Array]:
    working = _dtypes.working(dtype)
    norm = _global_norm(primals[0], working)
    pieces = [
        dot(ratio(widen(x, working), norm), widen(dx, working), tuple(range(x.ndim)), working)
        for x, dx in zip(primals[0], tangents[0], strict=True)
        if _dtypes.is_inexact(x.dtype)
    ]
    tangent = total(jnp.concatenate([piece.reshape(1) for piece in pieces]), (0,))
    return _global_norm(primals[0], dtype), tangent[0].astype(dtype)


_global_norm = jax.custom_jvp(_norm_of_all, nondiff_argnums=(1,))
_global_norm.defjvp(_norm_of_all_jvp)


def global_norm(pytree: Any, *, dtype: DTypeLike | None = None) -> Array:
    """The 2-norm of all the leaves together, by default in float32 or the widest leaf's precision.

    >>> print(jr.global_norm({"w": jnp.full((2, 2), 200, jnp.float16), "b": jnp.array([300.0])}))
    500.0
    """
    leaves = [_arguments.array("global_norm", leaf, "pytree") for leaf in jax.tree.leaves(pytree)]
    wide = any(_dtypes.real_of(leaf.dtype).itemsize == 8 for leaf in leaves)
    result_dtype = _arguments.dtype(
        "global_norm", dtype, _dtypes.FLOAT64 if wide else _dtypes.FLOAT32
    )
    if not jnp.issubdtype(result_dtype, jnp.floating):
        raise TypeError(
            f"jr.global_norm: `dtype` is {result_dtype}. Pass a real floating-point type, or None."
        )
    return _global_norm(leaves, result_dtype)
