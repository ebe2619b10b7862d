"""The rules for primitives that hold another program, or that stand for one."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxreduce import _compat
from jaxreduce._rewrite.steps import Refusal, Rule, Step


def inlined(parameter: str) -> Rule:
    """Derivatives have been taken by now, so a custom rule is no longer needed."""
    return lambda step: step.run(step.params[parameter], step.operands)


def nested(step: Step) -> Any:
    return step.bind(*step.arrays, **step.rewritten_params())


def jit(step: Step) -> Any:
    return (inlined("jaxpr") if _compat.is_plain_jit(step.params) else nested)(step)


def reproducible(step: Step) -> Any:
    walk = dataclasses.replace(step.walk, allow=step.walk.allow | step.params["settings"].allow)
    return walk.run(step.params["jaxpr"], step.operands, step.within)


def linear_solve(step: Step) -> Any:
    counts = step.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    given = [*step.operands[first : first + counts.solve], *step.operands[sum(counts) :]]
    return step.run(step.params["jaxprs"].solve, given)


def shard_map(step: Step) -> Any:
    def run(*values: Array) -> tuple[Array, ...]:
        return tuple(step.run_to_arrays(step.params["jaxpr"], values))

    return _compat.shard_map_like(step.params, run)(*step.arrays)


def composed(function: Callable[..., Any]) -> Rule:
    """The primitive, as a function of others."""

    def rule(step: Step) -> Any:
        found = step.compose(functools.partial(function, **step.params), *step.arrays)
        return found if step.has_many_results else found[0]

    return rule


def high_level(step: Step) -> Any:
    if "_prim" not in step.params:
        raise Refusal(f"we cannot look inside it with jax {jax.__version__}")
    return composed(_compat.expand_high_level)(step)
