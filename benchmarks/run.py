"""Times jaxreduce beside jax.numpy, a plain read and, where installed, PyTorch and NumPy."""

import argparse
import re
import sys

import analysis
import awkward
import eager
import families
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

# By the MiB of their inputs. The sizes of the last group are fixed.
BY_SIZE = {
    256: (reductions.core, reductions.long_runs, reductions.walks, reductions.scaling),
    64: (
        families.families,
        reductions.statistics,
        reductions.dtypes,
        reductions.exactness,
        fused.fused,
        fused.masked,
        fused.softmaxes,
        fused.trees,
        fused.steps,
        segments.sorted_segments,
        segments.unsorted_segments,
        segments.segment_softmaxes,
        streams.accumulators,
        windows.windows,
        analysis.cumsum,
        analysis.quantiles,
        analysis.group_by,
        analysis.weighted_means,
    ),
    16: (sweep.sweep,),
    0: (
        reductions.small,
        eager.eager,
        awkward.awkward,
        awkward.ties,
        sharded.sharded,
        products.products,
        structured.structured,
        structured.layers,
        structured.tiny,
        streams.streams,
        models.models,
        rewritten.functions,
        rewritten.factorisations,
        rewritten.ffts,
        rewritten.science,
    ),
}
SUITES = {suite.__name__: (suite, mib) for mib, suites in BY_SIZE.items() for suite in suites}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", default=["core"], help=f"all, or any of {', '.join(SUITES)}"
    )
    parser.add_argument("--mib", type=float, help="size of the input, if not the suite's own")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each contender")
    parser.add_argument("--only", default="", help="a regular expression that selects cells")
    parser.add_argument("--no-peers", action="store_true", help="leave out PyTorch and NumPy")
    parser.add_argument("--record", action="store_true", help="update results.md and the manual")
    options = parser.parse_args()
    names = list(SUITES) if options.suites == ["all"] else options.suites
    if unknown := set(names) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")

    jax.config.update("jax_enable_x64", True)
    kernels = jax.devices()[0].device_kind if ON_GPU else _cpu.instruction_set()
    for name in names:
        suite, mib = SUITES[name]
        mib, timings = mib and (options.mib or mib), []
        for cell in suite(int(mib * 2**20), not options.no_peers):
            if re.search(options.only, cell[0]):
                timings.append(measure(cell, options.rounds))
                print(timings[-1], file=sys.stderr, flush=True)
        if not timings:
            continue
        conditions = f"Measured with jax {jax.__version__} and {kernels}"
        conditions += f", on inputs of {'up to ' * (name == 'sweep')}{mib:g} MiB." if mib else "."
        print(f"## {name}", conditions, tables.in_full(timings), sep="\n\n", flush=True)
        if options.record:
            tables.record(name, conditions, timings)
        jax.clear_caches()


if __name__ == "__main__":
    main()
