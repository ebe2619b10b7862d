"""A linear function that brings its own transpose. Unlike `custom_vjp`, it has a forward mode."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxreduce._primitives.linear import broadcast

# From the fixed arrays and the linear ones to the results, or from their cotangents back.
Map = Callable[[list[Array], list[Array]], list[Array]]


def linear_map(
    forward: Map,
    backward: Map,
    fixed: Sequence[Array],
    linear: Sequence[Array],
    like: Sequence[Any],
) -> list[Array]:
    """`like` has the types of the results."""
    return linear_map_p.bind(
        *fixed, *linear, forward=forward, backward=backward, fixed=len(fixed), like=tuple(like)
    )


def apply(*values: Array, forward: Map, fixed: int, **_: Any) -> list[Array]:
    return forward(list(values[:fixed]), list(values[fixed:]))


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    tangents = [ad.instantiate_zeros(t) for t in tangents]
    return jax.jvp(lambda *values: apply(*values, **params), tuple(primals), tuple(tangents))


def _transpose(
    cotangents: Sequence[Any], *values: Any, backward: Map, fixed: int, **_: Any
) -> list[Array | None]:
    found = backward(list(values[:fixed]), [ad.instantiate_zeros(c) for c in cotangents])
    return [None] * fixed + [
        c if ad.is_undefined_primal(x) else None for c, x in zip(found, values[fixed:], strict=True)
    ]


def _batch(axis: Any, values: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return linear_map_p.bind(*values, **params), [None] * len(params["like"])
    fixed = params["fixed"]
    linear = [
        broadcast(x[None], (axis.size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(values[fixed:], dims[fixed:], strict=True)
    ]
    forward, backward = (
        jax.vmap(params[way], (list(dims[:fixed]), 0)) for way in ("forward", "backward")
    )
    like = jax.make_jaxpr(forward)(list(values[:fixed]), linear).out_avals
    return linear_map(forward, backward, values[:fixed], linear, like), [0] * len(like)


linear_map_p = Primitive("jaxreduce_linear_map")
linear_map_p.multiple_results = True
linear_map_p.def_impl(apply)
linear_map_p.def_abstract_eval(lambda *avals, like, **_: like)
mlir.register_lowering(linear_map_p, mlir.lower_fun(apply))
ad.primitive_jvps[linear_map_p] = _jvp
ad.primitive_transposes[linear_map_p] = _transpose
batching.fancy_primitive_batchers[linear_map_p] = _batch
