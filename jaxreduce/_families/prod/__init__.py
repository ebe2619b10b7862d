"""Products."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.prod.cofactors import cofactors
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import converted, keep, times
from jaxreduce._primitives.groups import Along, Groups
from jaxreduce._primitives.linear import broadcast_with
from jaxreduce._primitives.slopes import sloped


@differentiable
def product(groups: Groups, x: Array, initial: Array | None, *, dtype: DType) -> Array:
    return groups.reduce(find("prod", dtype), {"value": dtype}, x, initial=initial)["value"]


@product.derivative
def _(
    groups: Groups,
    x: Array,
    initial: Array | None,
    dx: Array | None,
    dinitial: Array | None,
    *,
    dtype: DType,
) -> tuple[Array, Array | None]:
    """d prod = sum(cofactor dx), where a factor's cofactor is the product of the others."""
    value, working = product(groups, x, initial, dtype=dtype), dtypes.working(dtype)
    if 0 in x.shape:
        return value, dinitial
    live = groups.live(x)
    factors = keep(live, converted(x, working), 1)
    moves = jnp.zeros_like(factors) if dx is None else keep(live, converted(dx, working))
    if initial is None:
        return value, _tangent(groups.whole(), factors, moves)

    # `initial` joins each group in a second layer, whose other factors are ones.
    assert isinstance(groups, Along)
    first = sum(lax.broadcasted_iota(np.int32, factors.shape, d) for d in groups.axes) == 0

    def with_layer(terms: Array, start: Array | None, fill: int) -> Array:
        start = jnp.zeros((), working) if start is None else converted(start, working)
        layer = keep(jnp.broadcast_to(first, factors.shape), start, fill)
        terms, layer = (broadcast_with(v, factors, value)[None] for v in (terms, layer))
        # Under vmap on an explicit mesh, JAX cannot stack a mapped array and one that is not.
        return keep(lax.broadcasted_iota(np.int32, (2, *[1] * factors.ndim), 0) == 0, terms, layer)

    layered = Along((0, *(d + 1 for d in groups.axes)))
    return value, _tangent(
        layered, with_layer(factors, initial, 1), with_layer(moves, dinitial, 0)
    )[0]


@differentiable
def _unless_infinite(groups: None, cofactor: Array) -> Array:
    return keep(~jnp.isinf(cofactor), cofactor)


@_unless_infinite.derivative
def _(groups: None, cofactor: Array, tangent: Array) -> tuple[Array, Array]:
    """An overflowed cofactor can still have a finite derivative, which passes unchanged."""
    return _unless_infinite(None, cofactor), tangent


def _tangent(groups: Groups, factors: Array, moves: Array) -> Array:
    """An infinite cofactor multiplies as the square of the largest number, so that 0 stays 0."""
    cofactor = cofactors(groups, factors)
    largest = keep(jnp.isinf(cofactor), jnp.nan_to_num(lax.stop_gradient(cofactor)))
    overflow = times(largest * moves, jnp.maximum(abs(largest.real), abs(largest.imag)))
    return groups.total(sloped(_unless_infinite(None, cofactor), moves) + overflow)
