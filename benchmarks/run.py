"""Times jaxreduce beside jax.numpy, a plain read and, where installed, PyTorch and NumPy."""

import argparse
import re

import analysis
import awkward
import eager
import fused
import jax
import models
import products
import reductions
import rewritten
import segments
import sharded
import streams
import structured
import sweep
import tables
import windows
from harness import ON_GPU, measure

from jaxreduce import _cpu

SUITES = {
    suite.__name__: suite
    for suite in (
        reductions.core,
        reductions.long_runs,
        reductions.walks,
        reductions.statistics,
        reductions.dtypes,
        reductions.exactness,
        reductions.small,
        eager.eager,
        reductions.scaling,
        awkward.awkward,
        awkward.ties,
        sweep.sweep,
        fused.fused,
        fused.masked,
        fused.softmaxes,
        fused.trees,
        fused.steps,
        segments.sorted_segments,
        segments.unsorted_segments,
        segments.segment_softmaxes,
        sharded.sharded,
        products.products,
        structured.structured,
        structured.layers,
        structured.tiny,
        models.models,
        rewritten.functions,
        rewritten.factorisations,
        rewritten.ffts,
        rewritten.science,
        streams.accumulators,
        streams.streams,
        windows.windows,
        analysis.cumsum,
        analysis.quantiles,
        analysis.group_by,
        analysis.weighted_means,
    )
}
FIXED_SIZES = (
    "small",
    "eager",
    "awkward",
    "ties",
    "sharded",
    "products",
    "structured",
    "layers",
    "tiny",
    "streams",
    "models",
    "functions",
    "factorisations",
    "ffts",
    "science",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", default=["core"], help=f"all, or any of {', '.join(SUITES)}"
    )
    parser.add_argument(
        "--mib", type=float, default=1024 if ON_GPU else 256, help="size of the input"
    )
    parser.add_argument("--rounds", type=int, default=5, help="timings of each contender")
    parser.add_argument("--only", default="", help="a regular expression that selects cells")
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch and NumPy")
    parser.add_argument(
        "--update-manual", action="store_true", help="put the tables into docs/performance.md"
    )
    options = parser.parse_args()
    names = list(SUITES) if options.suites == ["all"] else options.suites
    if unknown := set(names) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")

    jax.config.update("jax_enable_x64", True)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {options.mib:g} MiB\n")
    for name in names:
        cells = SUITES[name](int(options.mib * 2**20), not options.no_peers)
        timings = [
            measure(cell, options.rounds) for cell in cells if re.search(options.only, cell[0])
        ]
        if not timings:
            continue
        print(tables.in_full(name, timings), tables.summary(timings), sep="\n", flush=True)
        if options.update_manual:
            kernels = "CUDA" if ON_GPU else _cpu.instruction_set()
            title = f"`{name}`, {kernels}" + f", {options.mib:g} MiB" * (name not in FIXED_SIZES)
            tables.update_manual(
                name, f"{tables.in_brief(title, timings)}\n{tables.summary(timings)}"
            )


if __name__ == "__main__":
    main()
