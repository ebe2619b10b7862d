"""Draws the error of float32 sums against length and condition number, and their speed."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from harness import HAS_TORCH, Contest, best_times, jitted, with_torch
from reductions import LAYOUTS, normal, place
from tqdm import tqdm

import jaxreduce as jr

ROWS = 32
IN_JAX: dict[str, Callable[..., jax.Array]] = {
    "jaxreduce": jr.sum,
    "jaxreduce, exact=False": lambda x, axis: jr.sum(x, axis, exact=False),
    "jax.numpy": jnp.sum,
}


def row_sums(x: np.ndarray) -> dict[str, Any]:
    sums = {name: function(x, 1) for name, function in IN_JAX.items()} | {"NumPy": x.sum(1)}
    if HAS_TORCH:
        import torch

        sums["PyTorch"] = torch.from_numpy(x).sum(1)
    return sums


def worst_errors(x: np.ndarray) -> dict[str, float]:
    """In ulps. math.fsum is exact to a double's precision."""
    true = np.array([math.fsum(row.tolist()) for row in x])
    ulp = np.spacing(np.abs(true).astype(np.float32))
    return {
        name: (np.abs(np.asarray(s, float) - true) / ulp).max() for name, s in row_sums(x).items()
    }


def with_condition(number: float, rng: np.random.Generator) -> np.ndarray:
    """Rows whose sum of magnitudes is about `number` times their sum."""
    large, small = rng.standard_normal((2, ROWS, 4096), np.float32)
    terms = np.concatenate([large, -large, np.abs(small) * np.float32(2 / number)], 1)
    return rng.permuted(terms, axis=1)


def speeds(layout: str, size: int) -> dict[str, float]:
    shape, axis = place(layout, size, np.float32)
    x = normal(shape, np.float32, 1)
    host = np.asarray(x)
    contenders = {name: jitted(lambda x, f=f: f(x, axis), x) for name, f in IN_JAX.items()}
    contenders["NumPy"] = lambda: host.sum(axis)
    if HAS_TORCH:
        contenders["PyTorch"] = with_torch(lambda _, tensor: tensor.sum(axis), x)
    times = best_times(layout, Contest(x.nbytes, contenders, host.sum(axis, np.float64), 1e-6), 5)
    return {name: x.nbytes / seconds / 1e9 for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="docs/accuracy.png")
    parser.add_argument("--mib", type=int, default=256, help="size of the input for the speeds")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)

    figure, (by_length, by_condition, by_layout) = plt.subplots(
        1, 3, figsize=(13, 3.8), layout="constrained"
    )
    lengths, conditions = 4 ** np.arange(2, 11), 10.0 ** np.arange(1, 13)
    for plot, label, points, make in (
        (
            by_length,
            "length (normal values)",
            lengths,
            lambda n: rng.standard_normal((ROWS, n), np.float32),
        ),
        (by_condition, "condition number", conditions, lambda c: with_condition(c, rng)),
    ):
        errors = [worst_errors(make(point)) for point in tqdm(points, label, leave=False)]
        for name in errors[0]:
            plot.loglog(points, [error[name] for error in errors], marker=".", label=name)
        plot.set(xlabel=label, ylabel=f"worst error of {ROWS} sums (ulp)")
    by_condition.legend()

    found = [speeds(layout, options.mib << 20) for layout in tqdm(LAYOUTS, "speed", leave=False)]
    for i, name in enumerate(found[0]):
        by_layout.bar(np.arange(len(found)) + (i - 2) / 6, [cell[name] for cell in found], 1 / 6)
    by_layout.set_xticks(range(len(found)), LAYOUTS, rotation=30)
    by_layout.set(ylabel=f"GB/s on {options.mib} MiB")
    figure.savefig(options.picture, dpi=90)


if __name__ == "__main__":
    main()
