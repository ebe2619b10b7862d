"""Draws the README's picture: the error of float32 sums against their speed."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from harness import HAS_TORCH, Contest, best_times, jitted, with_torch
from matplotlib.lines import Line2D
from reductions import normal, place

import jaxreduce as jr

COLOURS = {"jaxreduce": "C3", "jax.numpy": "C0", "NumPy": "C2", "PyTorch": "C1"}
LAYOUTS = {
    "full": ("the whole array", "o"),
    "rows4096": ("rows of 4096", "s"),
    "rows8": ("rows of 8", "D"),
    "cols4096": ("4096 columns", "^"),
    "cols3": ("3 columns", "v"),
}
SAMPLED = 1000


def contenders(x: jax.Array, axis: int) -> dict[str, Callable[[], Any]]:
    host = np.asarray(x)
    found = {
        "jaxreduce": jitted(lambda x: jr.sum(x, axis), x),
        "jax.numpy": jitted(lambda x: jnp.sum(x, axis), x),
        "NumPy": lambda: host.sum(axis),
    }
    return found | ({"PyTorch": with_torch(lambda _, t: t.sum(axis), x)} if HAS_TORCH else {})


def points(layout: str, size: int) -> dict[str, tuple[float, float]]:
    """GB/s, and the worst error in ulps. math.fsum is exact to a double's precision."""
    shape, axis = place(layout, size, np.float32)
    x = normal(shape, np.float32)
    lines = np.moveaxis(np.asarray(x), axis, -1).reshape(-1, shape[axis])[:SAMPLED]
    true = np.array([math.fsum(memoryview(line.astype(float))) for line in lines])
    ulp, ways = np.spacing(abs(true).astype(np.float32)), contenders(x, axis)
    seconds = best_times(layout, Contest(x.nbytes, ways, None, 0), 15)
    return {
        name: (
            x.nbytes / seconds[name] / 1e9,
            (abs(np.asarray(way(), float).ravel()[:SAMPLED] - true) / ulp).max(),
        )
        for name, way in ways.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", nargs="?", default="docs/accuracy.png")
    parser.add_argument("--mib", type=int, default=256, help="size of the input")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    figure, plot = plt.subplots(figsize=(8, 4.2), layout="constrained")
    for layout, (_, marker) in LAYOUTS.items():
        for name, (speed, error) in points(layout, options.mib << 20).items():
            print(f"{layout:9} {name:10} {speed:5.1f} GB/s {error:10.2f} ulps")
            plot.scatter(speed, error, 60, COLOURS[name], marker=marker)
    plot.axhspan(1e-9, 0.5, color="0.93", zorder=0)
    plot.text(0.01, 0.02, "correctly rounded", transform=plot.transAxes, color="0.4")
    plot.set(
        title=f"Sums of {options.mib} MiB of normally distributed float32",
        xlabel="speed (GB/s)",
        ylabel="worst error (ulps)",
        yscale="log",
        xlim=(0, None),
        ylim=(0.01, None),
    )
    keys = [Line2D([], [], color=colour, lw=6, label=name) for name, colour in COLOURS.items()]
    keys += [Line2D([], [], color="0.4", marker=m, lw=0, label=t) for t, m in LAYOUTS.values()]
    figure.legend(handles=keys, loc="outside right center", frameon=False)
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
