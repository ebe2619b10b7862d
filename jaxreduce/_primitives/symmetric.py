"""A linear map for derivative rules whose formula cannot be transposed step by step.

The softmax is the gradient of logsumexp, and cofactors are the gradient of a product. A derivative
of a gradient is linear in each of its directions, and symmetric: it is its own transpose. So it may
be evaluated by any means, such as a kernel of its own, or scaling that depends on the directions.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching, mlir

from jaxreduce import _compat
from jaxreduce._lowering import specs
from jaxreduce._primitives.base import new_primitive
from jaxreduce._primitives.elementwise import add_all
from jaxreduce._primitives.linear import broadcast_with


class Symmetric(NamedTuple):
    """Both functions take a context, a point and a list of directions.

    The context is a pytree with no derivative. The directions and the result are like the point.
    """

    evaluate: Callable[[Any, Array, list[Array]], Array]
    differentiate: Callable[[Any, Array, list[Array], Array], Array]  # given the point's tangent

    def __call__(
        self, context: Any, point: Array, directions: Sequence[Array], devices: tuple[Any, ...] = ()
    ) -> Array:
        """`devices` are the named axes that the functions reduce over."""
        leaves, tree = jax.tree.flatten(context)
        directions = [broadcast_with(v, point) for v in directions]
        return _bind([*leaves, point, *directions], _Map(self, tree, len(leaves), devices))


class _Map(NamedTuple):
    """A Symmetric on flat arguments, under any vmaps."""

    rules: Symmetric
    tree: Any
    point_at: int
    devices: tuple[Any, ...]
    # For each vmap, the mapped axes of the context, the point and the directions, and its name.
    mapped: tuple[tuple[tuple[int | None, ...], int | None, int, Any], ...] = ()

    def run(self, rule: Callable[..., Array], values: Sequence[Array], *tangent: Array) -> Array:
        def unmapped(leaves: Any, *rest: Any) -> Array:
            return rule(jax.tree.unflatten(self.tree, leaves), *rest)

        function: Callable[..., Array] = unmapped
        for context, point, at, name in self.mapped:
            function = jax.vmap(function, (context, point, at, *[point] * len(tangent)), at, name)
        leaves, rest = values[: self.point_at], values[self.point_at :]
        return function(tuple(leaves), rest[0], list(rest[1:]), *tangent)


def _bind(values: Sequence[Array], linear_map: _Map) -> Array:
    return symmetric_p.bind(*specs.vary_alike(values), linear_map=linear_map)


def _replacing(values: Sequence[Array], at: int, direction: Array) -> list[Array]:
    return [*values[:at], direction, *values[at + 1 :]]


def _jvp(values: Sequence[Array], tangents: Sequence[Any], *, linear_map: _Map) -> Any:
    result = _bind(values, linear_map)
    shares = [
        linear_map.run(linear_map.rules.differentiate, values, tangent)
        if at == linear_map.point_at
        else _bind(_replacing(values, at, tangent), linear_map)
        for at, tangent in enumerate(tangents)
        if at >= linear_map.point_at and not isinstance(tangent, ad.Zero)
    ]
    return result, add_all(shares) if shares else _compat.zero_tangent(result)


def _transpose(cotangent: Any, *values: Any, linear_map: _Map) -> list[Array | None]:
    return [
        _bind(_replacing(values, at, cotangent), linear_map)
        if ad.is_undefined_primal(value) and not isinstance(cotangent, ad.Zero)
        else None
        for at, value in enumerate(values)
    ]


def _batch(axis: Any, values: Sequence[Array], dims: Sequence[Any], *, linear_map: _Map) -> Any:
    name = axis.name if axis.name in linear_map.devices else None
    if name is None and all(dim is None for dim in dims):
        return _bind(values, linear_map), None
    first = linear_map.point_at + 1
    at = next((dim for dim in dims[first - 1 :] if dim is not None), 0)
    directions = [
        jnp.moveaxis(v, dim, at)
        if dim is not None
        else batching.broadcast(v, axis.size, at, axis.explicit_mesh_axis)
        for v, dim in zip(values[first:], dims[first:], strict=True)
    ]
    mapped = (*linear_map.mapped, (tuple(dims[: first - 1]), dims[first - 1], at, name))
    return _bind([*values[:first], *directions], linear_map._replace(mapped=mapped)), at


def apply(*values: Array, linear_map: _Map) -> Array:
    return broadcast_with(linear_map.run(linear_map.rules.evaluate, values), values[-1])


def _lower(ctx: Any, *values: Any, linear_map: _Map) -> Any:
    return _compat.lower_unchecked(lambda *v: [apply(*v, linear_map=linear_map)], ctx, values)


symmetric_p = new_primitive("symmetric")
symmetric_p.def_abstract_eval(lambda *avals, linear_map: avals[-1].update(weak_type=False))
ad.primitive_jvps[symmetric_p] = _jvp
ad.primitive_transposes[symmetric_p] = _transpose
batching.fancy_primitive_batchers[symmetric_p] = _batch
mlir.register_lowering(symmetric_p, _lower)
