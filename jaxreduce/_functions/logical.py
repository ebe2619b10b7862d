"""Reductions of whether elements are nonzero."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxreduce import _arguments, _dtypes
from jaxreduce._arguments import Axes, Axis
from jaxreduce._call import Call, Operands
from jaxreduce._primitive import Reduction, squeeze


def _stand_in(call: Call, operands: Operands) -> list[Array]:
    reduce: Any = {"any": jnp.any, "all": jnp.all, "count_nonzero": jnp.sum}[call.op]
    result = reduce(operands.x.astype(bool), call.axes, keepdims=True, where=operands.mask)
    return [lax.psum(result, call.devices) if call.devices else result]


logical_p = Reduction("logical", _stand_in)


def _real(x: Array) -> Array:
    """A real array that is nonzero where `x` is, subnormals included."""
    return truth("any", x, (), None) if _dtypes.is_complex(x.dtype) else x


def truth(
    op: str, x: Array, axes: Axes, mask: Array | None, devices: tuple[Any, ...] = ()
) -> Array:
    """`any` or `all`, with the reduced axes kept."""
    call = Call(op, "i32", axes, (_dtypes.BOOL,), devices=devices)
    return logical_p(call, Operands(x if op == "any" else _real(x), mask=mask))


def all(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.all`. A subnormal is not zero.

    >>> print(jr.all(jnp.array([1.0, 1e-40])))
    True
    """
    x, axes, mask = _arguments.terms("all", a, axis, where, out)
    return squeeze(truth("all", x, axes, mask), axes, keepdims)


def any(
    a: ArrayLike,
    axis: Axis = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike | None = None,
) -> Array:
    """`jax.numpy.any`. A subnormal is not zero.

    >>> print(jr.any(jnp.array([0.0, 1e-40])))
    True
    """
    x, axes, mask = _arguments.terms("any", a, axis, where, out)
    return squeeze(truth("any", x, axes, mask), axes, keepdims)


def count_nonzero(a: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    """`jax.numpy.count_nonzero`. A subnormal is not zero.

    >>> print(jr.count_nonzero(jnp.array([0.0, 1e-40, 2.0])))
    2
    """
    x, axes, _ = _arguments.terms("count_nonzero", a, axis, None)
    dtype = _dtypes.default_int()
    call = Call("count_nonzero", _dtypes.term_type(dtype), axes, (dtype,))
    return logical_p(call, Operands(_real(x)), keepdims)
