"""A linear function that brings its own transpose. Unlike `custom_vjp`, it has a forward mode."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# From the fixed arrays and the linear ones to the results, or from their cotangents back. A
# cotangent that is zero is None. The first argument says whether this is under `reproducible`.
Map = Callable[[bool, list[Array], list[Any]], list[Array]]


def linear_map(
    forward: Map, backward: Map, fixed: Sequence[Array], linear: Sequence[Array]
) -> list[Array]:
    like = jax.make_jaxpr(functools.partial(forward, False))(list(fixed), list(linear)).out_avals
    return linear_map_p.bind(
        *fixed, *linear, forward=forward, backward=backward, fixed=len(fixed), like=tuple(like)
    )


def apply(*values: Array, forward: Map, fixed: int, repeating: bool = False, **_: Any) -> Any:
    return forward(repeating, list(values[:fixed]), list(values[fixed:]))


def _nonzero(tangents: Sequence[Any]) -> dict[int, Array]:
    return {at: t for at, t in enumerate(tangents) if not isinstance(t, ad.Zero)}


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    def function(changed: dict[int, Array]) -> list[Array]:
        return apply(*(dict(enumerate(primals)) | changed).values(), **params)

    moving = _nonzero(tangents)
    return jax.jvp(function, ({at: primals[at] for at in moving},), (moving,))


def _transpose(
    cotangents: Sequence[Any], *values: Any, forward: Map, backward: Map, fixed: int, **_: Any
) -> list[Array | None]:
    if not (used := _nonzero(cotangents)):
        return [None] * len(values)
    places, count = list(used), len(cotangents)
    zeros = [
        ad.Zero(x.aval if ad.is_undefined_primal(x) else jax.typeof(x)) for x in values[fixed:]
    ]

    def there(repeating: bool, fixed: list[Array], given: list[Array]) -> list[Array]:
        found = dict(zip(places, given, strict=True))
        return backward(repeating, fixed, [*map(found.get, range(count))])

    def back(repeating: bool, fixed: list[Array], given: list[Any]) -> list[Array]:
        whole = [
            ad.instantiate_zeros(z) if t is None else t for t, z in zip(given, zeros, strict=True)
        ]
        found = forward(repeating, fixed, whole)
        return [found[at] for at in places]

    found = linear_map(there, back, values[:fixed], list(used.values()))
    return [None] * fixed + [
        c if ad.is_undefined_primal(x) else None for c, x in zip(found, values[fixed:], strict=True)
    ]


def _batch(axis: Any, values: Sequence[Array], dims: Sequence[int | None], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return linear_map_p.bind(*values, **params), [None] * len(params["like"])
    count = params["fixed"]
    linear = [
        batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis)
        if dim is None
        else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(values[count:], dims[count:], strict=True)
    ]

    def mapped(way: Map, repeating: bool, fixed: list[Array], linear: list[Any]) -> list[Array]:
        return jax.vmap(functools.partial(way, repeating), (list(dims[:count]), 0))(fixed, linear)

    forward, backward = (functools.partial(mapped, params[way]) for way in ("forward", "backward"))
    return linear_map(forward, backward, values[:count], linear), [0] * len(params["like"])


linear_map_p = Primitive("jaxreduce_linear_map")
linear_map_p.multiple_results = True
linear_map_p.def_impl(apply)
linear_map_p.def_abstract_eval(lambda *avals, like, **_: like)
mlir.register_lowering(linear_map_p, mlir.lower_fun(apply))
ad.primitive_jvps[linear_map_p] = _jvp
ad.primitive_transposes[linear_map_p] = _transpose
batching.fancy_primitive_batchers[linear_map_p] = _batch
