"""NaN, infinities, zeros and the ends of the range, beside JAX, in values and gradients.

Wherever the two differ, exact arithmetic says that we are right, or the docs have a row for it.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import catalogue
import data
import jax
import mpmath as mp
import numpy as np
import pytest

INFO = np.finfo(np.float32)
SIZES = [0, 1, 2.5, 20, 1e-30, 1e30, INFO.max, 0.7 * INFO.max, INFO.tiny, 1e-40, np.inf]
VALUES = np.float32([*SIZES, *(-v for v in SIZES), np.nan])
ROWS = np.concatenate([data.generator().choice(VALUES, (250, 3)), np.repeat(VALUES[:, None], 3, 1)])
MANUAL = (Path(__file__).parents[2] / "docs" / "functions.md").read_text()


class Outcome(NamedTuple):
    """Of one row: the result's first element, and its gradient."""

    value: float
    gradient: np.ndarray


def evaluate(case, function, dtype=np.float32):
    def first(row):
        return jax.tree.leaves(case(row[None], function=function))[0].ravel()[0]

    run = jax.value_and_grad(first) if case.formula else lambda row: (first(row), row * 0)
    with jax.enable_x64(dtype == np.float64):
        return [*map(Outcome, *map(np.float32, jax.jit(jax.vmap(run))(ROWS.astype(dtype))))]


def close(a, b, scale=0.0):
    return np.isclose(a, b, 2e-5, 2e-5 * float(scale) + float(INFO.tiny), equal_nan=True)


def documented(difference):
    return f"| {difference} |" in MANUAL


@functools.cache
@mp.workprec(1400)
def exactly(formula, row):
    """The value at a finite row, and the derivatives from each side."""
    point, step = [mp.mpf(v) for v in row], mp.ldexp(1, -500)
    value = formula(point)

    def slope(at, side):
        moved = [v + side * step * (i == at) for i, v in enumerate(point)]
        return float((formula(moved) - value) / (side * step))

    slopes = ([slope(at, side) for at in range(len(row))] for side in (1, -1))
    return np.float32(float(value)), *map(np.float32, slopes)


def is_right_at_finite(case, row, ours):
    true, right, left = exactly(case.formula, tuple(row.tolist()))
    if np.isnan(true):  # as for the correlation of a constant
        return np.isnan(ours.value)
    smooth = close(right, left)
    largest = np.abs(right[smooth & np.isfinite(right)]).max(initial=0)
    of_value, of_gradient = case.scales(row)
    is_quantile = case.name.endswith(("median", "quantile", "percentile"))
    if is_quantile and len(set(row.tolist())) < len(row):
        # Among equal elements, a quantile follows none of them alone.
        return close(ours.value, true) and close(ours.gradient.sum(), 1)
    return (
        close(ours.value, true, of_value)
        and close(ours.gradient, right, max(largest * 1e-15, of_gradient))[smooth].all()
        and not np.isnan(ours.gradient).any()
    )


def is_right_at_special(case, row, ours, theirs, wide):
    """JAX in float64 says what is true where only the range of float32 was in its way."""
    if (row == -np.inf).all() and not ours.gradient.any() and np.isnan(theirs.gradient).all():
        return documented("a slice that is all −inf")
    if case.name == "vector_norm" and ours.value == 0 == theirs.value and 0 in row:
        return documented("the gradient at a kink: a norm or `std` of 0, a zero in `l1_norm`")
    true = [theirs.value, wide.value]
    if case.formula and row.max() < np.inf and np.isfinite(row[0]):  # only -inf is special
        true.append(float(case.formula([mp.mpf(v) for v in row.tolist()])))
    hides_nan = np.isnan(theirs.gradient).any() and not np.isnan(ours.gradient).any()
    return close(ours.value, true).any() and (
        not hides_nan or close(ours.gradient, wide.gradient).all()
    )


def is_right(case, row, ours, theirs, wide):
    counts = ~np.isnan(row) if case.name.startswith(("nan", "move_")) else np.ones(3, bool)
    if not case.formula:  # positions and truth, which no range gets in the way of but a subnormal's
        beside_nan = not counts.all() and documented("`nanargmax([nan, -inf])`")
        return ours.value == wide.value or (
            beside_nan and counts[int(ours.value)] and np.isinf(row[counts]).all()
        )
    if case.name == "nancumsum" and not counts[0]:
        return ours.value == 0 and not ours.gradient.any()
    if counts.any() and np.isfinite(row[counts]).all():
        counted = Outcome(ours.value, ours.gradient[counts])
        return is_right_at_finite(case, row[counts], counted) and not ours.gradient[~counts].any()
    return is_right_at_special(case, row, ours, theirs, wide)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("case", catalogue.CASES, ids=str)
def test_against_jax_and_exact_arithmetic(case):
    outcomes = (
        evaluate(case, case.ours),
        evaluate(case, case.twin),
        evaluate(case, case.twin, np.float64),
    )
    assert [
        found for found in zip(ROWS, *outcomes, strict=True) if not is_right(case, *found)
    ] == []
