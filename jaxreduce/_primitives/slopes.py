"""The product of a slope and a tangent, in which a tangent of 0 gives 0.

It is its own transpose, so the same holds for a cotangent. An output that nothing uses then adds
nothing to a gradient, even where its slope is NaN or infinite.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching, mlir

from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._primitives.base import new_primitive
from jaxreduce._primitives.elementwise import add_all, by_parts, keep


def sloped(slope: Array, tangent: Array, fusing: bool = False) -> Array:
    """slope * tangent.

    `fusing` makes it a plain product if the tangent is broadcast, here or by `vmap`. XLA fuses that
    into the sum of the transpose, where it would store a selection.
    """
    if dtypes.is_complex(tangent.dtype) and not dtypes.is_complex(slope.dtype):
        return by_parts(lambda part: sloped(slope, part, fusing), tangent)
    if fusing and tangent.shape != jnp.broadcast_shapes(slope.shape, tangent.shape):
        return slope * tangent
    factors = specs.shard_alike(jnp.broadcast_arrays(slope, tangent.astype(slope.dtype)))
    return sloped_p.bind(*specs.vary_alike(factors), linear=(1,), fusing=fusing)


def sloped_inner(slope: Array, tangent: Array, fusing: bool = False) -> Array:
    """Re(conj(slope) * tangent)."""
    if not dtypes.is_complex(slope.dtype):
        return sloped(slope, tangent, fusing)
    return sloped(slope.real, tangent.real, fusing) + sloped(slope.imag, tangent.imag, fusing)


def with_slopes(function: Callable[..., Array], *operands: Array) -> Array:
    """An element-wise function that is real or holomorphic, with `sloped` in its derivative."""

    def jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        def slope(at: int) -> Array:
            def of_one(x: Array) -> Array:
                return function(*primals[:at], x, *primals[at + 1 :])

            return jax.jvp(of_one, (primals[at],), (jnp.ones_like(primals[at]),))[1]

        zero = jax.custom_derivatives.SymbolicZero
        shares = [sloped(slope(at), t) for at, t in enumerate(tangents) if not isinstance(t, zero)]
        value = custom(*primals)
        return value, add_all(shares) if shares else jnp.zeros_like(value)

    custom = jax.custom_jvp(lambda *values: function(*values))
    custom.defjvp(jvp, symbolic_zeros=True)
    return custom(*operands)


def apply(*factors: Array, linear: tuple[int, ...], **_: Any) -> Array:
    """`linear` has the places of the factors that are tangents."""
    moves = functools.reduce(jnp.logical_and, (factors[at] != 0 for at in linear))
    return keep(moves, factors[0] * factors[1])


def _in_place_of(
    at: int, tangent: Array, *factors: Array, linear: tuple[int, ...], **_: Any
) -> Array:
    given = (factors[0], tangent) if at else (tangent, factors[1])
    return sloped_p.bind(*given, linear=tuple(sorted({*linear, at})), fusing=False)


def _transpose(
    cotangent: Any, *factors: Any, linear: tuple[int, ...], **_: Any
) -> list[Array | None]:
    return [
        _in_place_of(at, cotangent, *factors, linear=linear)
        if ad.is_undefined_primal(factor) and not isinstance(cotangent, ad.Zero)
        else None
        for at, factor in enumerate(factors)
    ]


def _batch(axis: Any, factors: Sequence[Array], dims: Sequence[Any], **params: Any) -> Any:
    at = next((dim for dim in dims if dim is not None), None)
    if params["fusing"] and dims[0] is not None and dims[1] is None:
        return factors[0] * jnp.expand_dims(factors[1], dims[0]), at
    if at is not None:
        factors = [
            batching.broadcast(x, axis.size, at, axis.explicit_mesh_axis)
            if dim is None
            else jnp.moveaxis(x, dim, at)
            for x, dim in zip(factors, dims, strict=True)
        ]
    return sloped_p.bind(*specs.vary_alike(factors), **params), at


sloped_p = new_primitive("sloped")
sloped_p.def_abstract_eval(lambda a, b, **_: a.update(weak_type=False))
mlir.register_lowering(sloped_p, mlir.lower_fun(apply, multiple_results=False))
ad.defjvp(sloped_p, functools.partial(_in_place_of, 0), functools.partial(_in_place_of, 1))
ad.primitive_transposes[sloped_p] = _transpose
batching.fancy_primitive_batchers[sloped_p] = _batch
