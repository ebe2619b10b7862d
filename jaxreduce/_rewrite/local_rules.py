"""Rules for moves and for element-wise arithmetic, where each result has few operands."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._primitives.moves import by_bits
from jaxreduce._primitives.stored import stored
from jaxreduce._rewrite import (
    complex_functions,
    elementwise,
    nesting,
)
from jaxreduce._rewrite.elementwise import rounded
from jaxreduce._rewrite.steps import LocalSum, Refusal, Rule, Step


def unchanged(step: Step) -> Any:
    return step.bind(*step.arrays)


def moving(step: Step) -> Any:
    """Between devices XLA may move a float by adding zeros to it, so it moves as an integer."""
    values = step.arrays
    places = [at for at, x in enumerate(values) if dtypes.is_inexact(jax.typeof(x).dtype)]
    if not step.walk.partitioned or step.is_complex and "fill_value" in step.params:
        return unchanged(step)

    def move(*bits: Array) -> Any:
        given, changes = dict(enumerate(values)) | dict(zip(places, bits, strict=True)), {}
        if (fill := step.params.get("fill_value")) is not None:
            changes["fill_value"] = np.array(fill, step.out.dtype).view(bits[0].dtype).item()
        return step.bind(*given.values(), **changes)

    found = by_bits(move, *(jax.numpy.asarray(values[at]) for at in places))
    return step.results(found if step.has_many_results else [found])


def rearranging(step: Step) -> Any:
    """It commutes with a sum over devices, so a later `psum` can still join the local sum."""
    x = step.operands[0]
    if not isinstance(x, LocalSum) or len(step.operands) > 1:
        return (moving if step.name in ("reshape", "rev") else unchanged)(step)
    return LocalSum(lambda devices: step.bind(x.over(devices)), x.units)


def _on_operands(step: Step) -> Any:
    return step.bind(*map(elementwise.operand, step.arrays))


def comparing(step: Step) -> Any:
    return step.bind(*(elementwise.operand(x, is_compared=True) for x in step.arrays))


def adding(step: Step) -> Any:
    return step.typed(elementwise.added(_on_operands(step)))


def on_bits(step: Step) -> Any:
    return step.typed(rounded(unchanged(step)))


def converting(step: Step) -> Any:
    """XLA folds what it knows of integers: a product with a boolean would become a selection."""
    sources, wanted = [name.aval.dtype for name in step.equation.invars], step.out.dtype
    if sources == [wanted]:
        return unchanged(step)
    if not any(map(dtypes.is_inexact, sources)):
        if sources and sources[0].itemsize >= 4 and wanted.itemsize < 4:
            single = stored(lax.convert_element_type(step.arrays[0], np.float32))
            return step.typed(elementwise.narrowed(single, wanted))
        return stored(unchanged(step))
    if not dtypes.is_inexact(wanted):
        return _on_operands(step)
    if not dtypes.holds(dtypes.real_of(wanted), dtypes.real_of(sources[0])):
        if step.is_complex:
            return step.typed(rounded(_on_operands(step), inexact=True))
        return step.typed(elementwise.narrowed(jax.numpy.asarray(step.arrays[0]), wanted))
    # Widening to float32 only moves bits.
    return (adding if dtypes.real_of(wanted).itemsize == 8 else on_bits)(step)


def of_reals(rule: Rule) -> Rule:
    """Of complex numbers, it is a formula in real ones."""

    def checked(step: Step) -> Array:
        if not step.is_complex:
            return step.typed(rule(step))
        if not (formula := complex_functions.FUNCTIONS.get(step.name)):
            raise Refusal(
                "XLA expands it into real operations, whose rounding depends on the shape"
            )
        return step.typed(step.compose(formula, *step.arrays)[0])

    return checked


def computing(function: Callable[..., Array]) -> Rule:
    return of_reals(lambda step: elementwise.computed(function, *step.arrays))


rounding = of_reals(lambda step: rounded(_on_operands(step), inexact=True))


@of_reals
def approximating(step: Step) -> Array:
    found = step.typed(elementwise.elementary(step.name, *step.arrays))
    step.walk.costly[id(found)] = found
    return found


def multiplying(step: Step) -> Any:
    if not step.is_complex:
        return rounding(step)
    factors = (lax.convert_element_type(x, step.out.dtype) for x in step.arrays)
    return step.typed(elementwise.multiply_complex(*factors))


def by_formula(function: Callable[..., Array]) -> Rule:
    return nesting.composed(elementwise.in_working_precision(function))
