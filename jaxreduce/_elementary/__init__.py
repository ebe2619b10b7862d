"""Element-wise functions from operations that IEEE 754 defines, with the same bits anywhere.

docs/elementwise.md has their errors. No subnormal step may count, since only some machines keep it.
"""

import functools
from collections.abc import Callable

import jax
from jax import Array

from jaxreduce._elementary import angles, exponentials, special
from jaxreduce._elementary.real import Real


def _named(module: object, names: str) -> dict[str, Callable[..., Real]]:
    return {name: getattr(module, name) for name in names.split()}


def _inverses(suffix: str, angle: Callable[[Real, Real], Real]) -> dict[str, Callable[..., Real]]:
    return {
        f"atan2{suffix}": angle,
        f"asin{suffix}": lambda x: angle(x, angles.other_leg(x)),
        f"acos{suffix}": lambda x: angle(angles.other_leg(x), x),
    }


# By the names of JAX's primitives.
FUNCTIONS: dict[str, Callable[..., Real]] = {
    **_named(exponentials, "exp exp2 expm1 exp2m1 log log2 log1p log2p1 logistic cbrt"),
    **_named(exponentials, "sinh cosh tanh asinh acosh atanh"),
    "pow": exponentials.power,
    **_named(angles, "sin cos tan sinpi cospi tanpi atan"),
    "atanpi": lambda x: angles.atan2pi(x, x.like(1)),
    **_inverses("", angles.atan2),
    **_inverses("pi", angles.atan2pi),
    **_named(special, "erf erfc erf_inv lgamma digamma bessel_i0e bessel_i1e"),
}


@functools.partial(jax.jit, static_argnums=0)
def _evaluate(name: str, *values: Array) -> Array:
    first = Real.of(values[0])
    return FUNCTIONS[name](*map(first.like, values)).value


def evaluate(name: str, *values: Array) -> Array:
    """The operands are float32 or float64, of one type, and hold no subnormals that would count."""
    with jax.enable_x64(True):
        return _evaluate(name, *values)
