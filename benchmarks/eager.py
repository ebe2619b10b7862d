"""Calls on small arrays outside jit, where only the cost of getting to the kernel shows."""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import Cell, Contest
from reductions import normal

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))


def eager(size: int, peers: bool) -> Iterator[Cell]:
    """Every function of the tests' catalogue. Where JAX has no twin, it runs a composition."""
    import catalogue

    def prepare(case: Any, **extra: Any) -> Contest:
        x = 1 + normal((6, 16), np.float32) / 8
        arguments, options = jax.tree.map(
            lambda v: jax.device_put(v) if isinstance(v, np.ndarray) else v, case.arguments(x, 1)
        )
        twin = case.wrap(case.namesake or case.rival)
        ours, plain = (
            functools.partial(_wait, f, arguments, options | extra) for f in (case.ours, twin)
        )
        return Contest(x.nbytes, {"ours": ours, "jax": plain}, plain(), 1e-5)

    for case in catalogue.CASES:
        yield str(case), functools.partial(prepare, case)
    for label, extra in {"dtype": np.float32, "initial": 1.0, "keepdims": True}.items():
        yield (
            f"sum with {label}",
            functools.partial(prepare, catalogue.BY_NAME["sum"], **{label: extra}),
        )


def _wait(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    result = function(*arguments, **options)
    (result[0] if isinstance(result, tuple) else result).block_until_ready()
    return result
