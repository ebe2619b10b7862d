"""The one way to declare the derivative of a function that is not linear.

    @differentiable
    def function(groups, x, y, *, option): ...

    @function.derivative
    def _(groups, x, y, dx, dy, *, option):
        return function(groups, x, y, option=option), tangent

After the groups come arrays, None or pytrees of them, and then static keywords. A tangent that is
zero is None, going in and coming out. A rule that is built from such functions and from linear
primitives gives reverse mode and every higher order.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxreduce import _compat
from jaxreduce._kernels import dtypes
from jaxreduce._lowering.specs import on_their_mesh, vary_alike
from jaxreduce._primitives.linear import broadcast_with

Options = tuple[tuple[str, Any], ...]


class differentiable:
    def __init__(self, function: Callable[..., Any]) -> None:
        @functools.wraps(function, updated=(), assigned=("__name__",))
        def run(options: Options, groups: Any, operands: tuple[Any, ...]) -> Any:
            return function(groups, *operands, **dict(options))

        del run.__wrapped__  # JAX would take the signature from it
        self._custom = jax.custom_jvp(run, nondiff_argnums=(0,))

    def __call__(self, groups: Any, *operands: Any, **options: Any) -> Any:
        return self._custom(tuple(options.items()), groups, operands)

    def derivative(self, rule: Callable[..., tuple[Any, Any]]) -> None:
        self.with_tangents = rule

        def jvp(options: Options, primals: Any, tangents: Any) -> tuple[Any, Any]:
            groups, operands = primals
            given = jax.tree.map(_unless_zero, operands, tangents[1])
            if jax.tree.leaves(given):
                with on_their_mesh(jax.tree.leaves(operands)):
                    result, tangent = rule(groups, *operands, *given, **dict(options))
            else:
                result, tangent = self._custom(options, *primals), None
            if isinstance(result, dict):  # an output that the rule does not name is constant
                return result, {
                    k: _as_tangent(v, (tangent or {}).get(k)) for k, v in result.items()
                }
            return result, _as_tangent(result, tangent)

        self._custom.defjvp(jvp, symbolic_zeros=True)


def _unless_zero(x: Array, tangent: Any) -> Any:
    return None if isinstance(tangent, SymbolicZero) or not dtypes.is_inexact(x.dtype) else tangent


def _as_tangent(result: Array, tangent: Array | None) -> Any:
    if tangent is None or not dtypes.is_inexact(result.dtype):
        return SymbolicZero(_compat.tangent_type(result))
    return broadcast_with(vary_alike([tangent.astype(result.dtype), result])[0], result)
