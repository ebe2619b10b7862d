"""Operations that give what IEEE 754 asks for on every back end.

On a GPU, XLA's float32 division and square root are approximate, and subnormals are kept. On the
CPU they are exact and flushed, so there these primitives are XLA's own operations, or none.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxreduce import _compat
from jaxreduce._lowering import specs
from jaxreduce._primitives.base import new_primitive


def divided(x: Any, y: Array) -> Array:
    """x / y for real floats, rounded once."""
    pair = specs.shard_alike(jnp.broadcast_arrays(lax.convert_element_type(x, y.dtype), y))
    return _quotient_p.bind(*specs.vary_alike(pair))


def square_root(x: Array) -> Array:
    return _root_p.bind(x)


def remainder(x: Array, y: Array) -> Array:
    """Of arrays of one type. It has no derivative."""
    return _remainder_p.bind(x, y)


def without_subnormals(x: Array) -> Array:
    """An operand of arithmetic, which then takes a subnormal for 0. It has no derivative."""
    return _flush_p.bind(x)


def bits_of(x: Array) -> Array:
    return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


def zero_like(bits: Array) -> Array:
    """The bits of a zero with the same sign."""
    return lax.bitwise_and(bits, bits.dtype.type(1 << 8 * bits.dtype.itemsize - 1))


def flushed(x: Array) -> Array:
    """On any back end. LLVM may test the bits of an operand, where a CPU would see a subnormal."""
    bits, is_small = bits_of(x), lax.lt(lax.abs(x), x.dtype.type(jnp.finfo(x.dtype).tiny))
    return lax.bitcast_convert_type(lax.select(is_small, zero_like(bits), bits), x.dtype)


def _through_doubles(operation: Callable[..., Array], *values: Array) -> Array:
    """Rounding twice is harmless for these. The selection keeps LLVM from narrowing them."""
    if values[0].dtype == np.float64:
        return operation(*values)
    with jax.enable_x64(True):
        wide = operation(*(x.astype(np.float64) for x in values))
        return jnp.where(lax.ne(wide, wide), np.nan, wide).astype(values[0].dtype)


def _lower(function: Callable[..., Array], ctx: Any, *values: Any) -> Any:
    return _compat.lower_unchecked(lambda *arrays: [function(*arrays)], ctx, values)


def _elementwise(
    name: str, on_cpu: Callable[..., Array], elsewhere: Callable[..., Array]
) -> Primitive:
    primitive = new_primitive(name)
    primitive.def_abstract_eval(lambda *avals: avals[-1].update(weak_type=False))
    mlir.register_lowering(primitive, functools.partial(_lower, elsewhere))
    mlir.register_lowering(primitive, functools.partial(_lower, on_cpu), platform="cpu")
    batching.defvectorized(primitive)
    return primitive


def _batch_quotient(axis: Any, values: Any, dims: Any) -> tuple[Array, int | None]:
    at = next((dim for dim in dims if dim is not None), None)
    x, y = (
        v if at is None else jnp.expand_dims(v, at) if dim is None else jnp.moveaxis(v, dim, at)
        for v, dim in zip(values, dims, strict=True)
    )
    return divided(x, y), at


_quotient_p = _elementwise("quotient", lax.div, functools.partial(_through_doubles, lax.div))
_root_p = _elementwise("root", lax.sqrt, functools.partial(_through_doubles, lax.sqrt))
_remainder_p = _elementwise("remainder", lax.rem, functools.partial(_through_doubles, lax.rem))
_flush_p = _elementwise("flush", lambda x: x if _compat.cpu_flushes() else flushed(x), flushed)
batching.fancy_primitive_batchers[_quotient_p] = _batch_quotient
ad.defjvp2(_quotient_p, lambda dx, _, x, y: divided(dx, y), lambda dy, q, x, y: dy * divided(-q, y))
ad.defjvp2(_root_p, lambda dx, root, _: divided(dx, root + root))
ad.primitive_transposes[_quotient_p] = lambda cotangent, x, y: [
    None if isinstance(cotangent, ad.Zero) else divided(cotangent, y),
    None,
]
