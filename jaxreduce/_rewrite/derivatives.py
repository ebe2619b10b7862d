"""Rewrites a traced function, and each derivative of it after that has been taken.

So a derivative from outside follows the function's own rules, and has exact sums too.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array

from jaxreduce import _compat
from jaxreduce._kernels import dtypes
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.linear_map import linear_map
from jaxreduce._rewrite.elementwise import opaque
from jaxreduce._rewrite.rules import rule_for
from jaxreduce._rewrite.steps import Note, Walk


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A traced function of flat arguments. What it closed over comes first among them."""

    jaxpr: Any
    allow: frozenset[str]

    def rewrite(self, values: Sequence[Any]) -> tuple[list[Array], list[Note]]:
        walk = Walk(rule_for, self.allow)
        return walk.run_to_arrays(self.jaxpr, [*map(opaque, values)]), walk.notes


def traced(
    function: Callable[..., Any], values: Sequence[Any], allow: frozenset[str]
) -> tuple[Program, list[Any], Any]:
    """The program, all its arguments, and the structure of its results."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*values)
    jaxpr, constants = _compat.with_constants_as_arguments(closed)
    return Program(jaxpr, allow), [*constants, *values], jax.tree.structure(shapes)


def run(function: Callable[..., Any], values: Sequence[Any], allow: frozenset[str]) -> Any:
    program, values, tree = traced(function, values, allow)
    if not _compat.has_refs(program.jaxpr):
        return tree.unflatten(_run(None, values, program=program).values())
    # JAX takes no mutable array through a custom rule.
    values = [_without_derivative(None, x) if isinstance(x, Array) else x for x in values]
    return tree.unflatten(_checked(program, values))


@differentiable
def _without_derivative(groups: None, x: Array) -> Array:
    return x


@_without_derivative.derivative
def _(groups: None, x: Array, dx: Array) -> tuple[Array, Array]:
    raise NotImplementedError(
        "jr.reproducible: a function that uses a `jax.Ref` cannot be differentiated from outside. "
        "Move the derivative inside, as in jr.reproducible(jax.grad(f))."
    )


def _checked(program: Program, values: list[Any]) -> list[Array]:
    found, notes = program.rewrite(values)
    if refused := next((note for note in notes if note.outcome == "refused"), None):
        raise NotImplementedError(
            f"jr.reproducible: `{refused.operation}` at {refused.line()} may not repeat, since "
            f"{refused.remark}. To run it as it is, pass allow=[{refused.operation!r}]."
        )
    return found


@differentiable
def _run(groups: None, values: list[Any], *, program: Program) -> dict[int, Array]:
    return dict(enumerate(_checked(program, values)))


@_run.derivative
def _(groups: None, values: list[Any], tangents: list[Any], *, program: Program) -> tuple[Any, Any]:
    moving = {at: tangent for at, tangent in enumerate(tangents) if tangent is not None}
    floats = [
        at for at, name in enumerate(program.jaxpr.outvars) if dtypes.is_inexact(name.aval.dtype)
    ]

    def linearized() -> Any:
        def function(*changed: Array) -> tuple[list[Array], list[Array]]:
            given = dict(enumerate(values)) | dict(zip(moving, changed, strict=True))
            found = jax.core.eval_jaxpr(program.jaxpr, (), *given.values())
            return [found[at] for at in floats], found

        _, linear, found = jax.linearize(function, *(values[at] for at in moving), has_aux=True)
        return found, linear

    found, linear = run(linearized, [], program.allow)
    fixed, tree = jax.tree.flatten(linear)
    types = [_compat.tangent_type(values[at]) for at in moving]

    def forward(fixed: list[Array], tangents: list[Array]) -> list[Array]:
        return run(lambda: jax.tree.unflatten(tree, fixed)(*tangents), [], program.allow)

    def backward(fixed: list[Array], cotangents: list[Array]) -> list[Array]:
        transposed = jax.linear_transpose(jax.tree.unflatten(tree, fixed), *types)
        return list(run(lambda: transposed(cotangents), [], program.allow))

    like = [_compat.tangent_type(found[at]) for at in floats]
    changes = linear_map(forward, backward, fixed, list(moving.values()), like)
    return dict(enumerate(found)), dict(zip(floats, changes, strict=True))
