"""Rules for sums, extremes and scatters, where many elements meet in each result."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxreduce import _compat
from jaxreduce._functions import sums
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._primitives.stored import stored
from jaxreduce._rewrite import (
    elementwise,
    reductions,
    scatters,
)
from jaxreduce._rewrite.elementwise import rounded
from jaxreduce._rewrite.local_rules import moving, unchanged
from jaxreduce._rewrite.steps import LocalSum, Refusal, Rule, Step


def selecting(lowest: bool, select: Callable[..., Array] | None = None) -> Rule:
    """XLA's own choice between NaN and a number, or between zeros, depends on their order."""

    def rule(step: Step) -> Any:
        if step.is_complex:
            raise Refusal("XLA's order of complex numbers with a NaN depends on the layout")
        floats = [x for x in step.arrays if dtypes.is_inexact(jax.typeof(x).dtype)]
        on_keys = functools.partial(select, step) if select else step.bind
        if not step.has_many_results:
            return step.typed(elementwise.by_order(lowest, on_keys, *floats))
        each = [elementwise.by_order(lowest, lambda keys: on_keys(keys)[0], x) for x in floats]
        return step.results(each)

    return rule


def scatter_keys(step: Step, x: Array, updates: Array) -> Array:
    """The primitive holds a program for the dtype that it was traced with."""
    scatter = lax.scatter_min if step.name == "scatter-min" else lax.scatter_max
    x, indices, updates = map(specs.replicated, (x, step.arrays[1], updates))
    return scatter(x, indices, updates, step.params["dimension_numbers"], mode=step.params["mode"])


def replaced(function: Callable[..., Array]) -> Rule:
    def rule(step: Step) -> Array:
        step.note("replaced")
        return step.typed(function(step.out, *step.arrays, **step.params))

    return rule


def summed(function: Callable[..., Array]) -> Rule:
    def rule(step: Step) -> LocalSum:
        step.note("replaced")
        run = step.in_context(functools.partial(function, step.out, **step.params))
        return LocalSum(
            lambda devices: step.typed(run(devices, *step.arrays)), step.out.shape.count(1)
        )

    return rule


def summing(step: Step) -> Any:
    """The gradient of a broadcast sums, adds axes of size 1, and sums over those."""
    (x,), shape = step.operands, step.equation.invars[0].aval.shape
    is_trivial = all(shape[d] == 1 for d in step.params["axes"])
    if isinstance(x, LocalSum) and is_trivial and step.out.shape.count(1) >= x.units:
        return LocalSum(lambda devices: lax.squeeze(x.over(devices), step.params["axes"]), x.units)
    return summed(reductions.reduce_sum)(step)


def scattering(function: Callable[..., Array]) -> Rule:
    def rule(step: Step) -> Any:
        if step.params["unique_indices"]:  # no NaN is made canonical, so the update stays in place
            return stored(unchanged(step))
        onto_zeros = id(step.operands[0]) in step.walk.zeros
        return summed(functools.partial(function, onto_zeros=onto_zeros))(step)

    return rule


def setting(step: Step) -> Any:
    if step.params["update_jaxpr"] is not None:  # `apply`, which takes one element at a time
        return unchanged(step)
    if scatters.scatters_once(step.arrays[1], **step.params) or not step.arrays[2].size:
        return (moving if step.has_floats else unchanged)(step)
    step.note("replaced")
    return step.typed(scatters.scatter_last(*step.arrays, **step.params))


def updating_ref(step: Step) -> Any:
    """At an array of indices, it is a scatter into the whole."""
    ref, updates, *indices = step.arrays
    if all(np.ndim(index) == 0 for index in indices):
        return unchanged(step)
    indexers = jax.tree.unflatten(step.params["tree"], indices)
    if not all(hasattr(indexer, "indices") for indexer in indexers):
        raise Refusal("it updates a view of a `jax.Ref` at indices that may repeat")

    def update(x: Array, places: Array, updates: Array) -> tuple[Array, Array]:
        at = x.ravel().at[places]
        return (at.set if step.name == "swap" else at.add)(updates).reshape(x.shape), at.get()

    values = ref[...], scatters.positions(ref, indexers), updates
    ref[...], old = step.run_to_arrays(jax.make_jaxpr(update)(*values), values)
    return old if step.name == "swap" else []


def pooling_gradient(step: Step) -> Any:
    sizes = zip(step.params["window_dimensions"], step.params["window_strides"], strict=True)
    overlaps = any(size > stride for size, stride in sizes) and step.arrays[0].size
    return (replaced(reductions.select_and_scatter_add) if overlaps else unchanged)(step)


def _over_devices(step: Step, x: Any, axes: Sequence[Any]) -> Array:
    if step.params.get("axis_index_groups") is not None:
        raise Refusal("our `psum` takes no `axis_index_groups`")
    names = tuple(axis for axis in axes if not isinstance(axis, int))
    if isinstance(x, LocalSum) and len(names) == len(axes):
        step.note("replaced")
        return x.over(names)
    step.note(
        "replaced", "each device has rounded its own part, so the bits depend on their number"
    )
    local = tuple(axis for axis in axes if isinstance(axis, int))
    return sums.sum(x.over(()) if isinstance(x, LocalSum) else x, local, axis_name=names or None)


def psum(step: Step) -> Any:
    return step.results([_over_devices(step, x, step.params["axes"]) for x in step.operands])


def psum_scatter(step: Step) -> Any:
    total = _over_devices(step, step.operands[0], step.params["axis_name"])
    return step.typed(reductions.own_share(total, **step.params))


def _operators_of(step: Step) -> list[str]:
    """Of a general reduction whose operands do not meet."""
    (jaxpr,), count = _compat.jaxprs_in(step.equation), len(step.equation.outvars)
    names = {(id(e.outvars[0]), frozenset(map(id, e.invars))): e.primitive.name for e in jaxpr.eqns}
    found = [
        names.get((id(result), frozenset(map(id, jaxpr.invars[at::count]))), "")
        for at, result in enumerate(jaxpr.outvars)
    ]
    if not set(found) <= {"add", "max", "min"} or step.name != "reduce" and count > 1:
        raise Refusal("its operator is not one addition, maximum or minimum")
    return found


def general_reduce(step: Step) -> list[Array]:
    operators, axes = _operators_of(step), tuple(step.params["dimensions"])
    step.note("replaced")

    def reduced(at: int, operator: str) -> Array:
        x, initial = step.arrays[at :: len(operators)]
        if operator == "add":
            return sums.sum(x, axes, dtype=x.dtype, initial=initial)
        return reductions.reduce_extreme(operator, step.out, x, initial, axes=axes)

    return step.results([reduced(*each) for each in enumerate(operators)])


def general_window(step: Step) -> Any:
    (operator,), (x, initial) = _operators_of(step), step.arrays
    if operator == "add":
        step.note("replaced")
        return [step.typed(rounded(reductions.window_sum(step.out, x, **step.params) + initial))]
    names = "window_dimensions window_strides padding base_dilation window_dilation"
    settings = {name: step.params[name] for name in names.split()}

    def select(keys: Array, start: Array) -> Array:
        return lax.reduce_window(keys, start, getattr(lax, operator), **settings)

    return [step.typed(elementwise.by_order(operator == "min", select, x, initial))]
