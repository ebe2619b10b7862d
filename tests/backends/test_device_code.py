"""What nvcc makes of the kernels. This needs no GPU, but a build that kept nvcc's output."""

import functools
import os
import re
import subprocess
from pathlib import Path

import pytest
import sass

ROOT = Path(__file__).parents[2]
KEPT = os.environ.get("JAXREDUCE_NVCC_OUTPUT")
pytestmark = pytest.mark.skipif(not KEPT, reason="needs a build through .ci/keep-nvcc-output")


def kept(pattern):
    found = sorted(Path(KEPT).glob(f"*/{pattern}"))
    assert found
    return found


@functools.cache
def resources():
    """For each of our kernels: its stack with all that it calls, and its own spills, in bytes."""
    text = "".join(log.read_text() for log in kept("ptxas.log"))
    pattern = (
        r"Function properties for (_ZN9jaxreduce\S*_kernel\S*)\n"
        r" *(\d+) bytes stack frame, (\d+) bytes spill"
        r".*\n.*Used(?:.* (\d+) bytes cumulative)?"
    )
    found = re.findall(pattern, text)
    assert (
        len(found)
        == len(re.findall(r"Compiling entry function '_ZN9jaxreduce\S*_kernel", text))
        > 100
    )
    return {name: (int(total or own), int(spills)) for name, own, spills, total in found}


def test_the_stack_is_small():
    """The driver reserves the largest stack for every thread that the card can hold."""

    def limit(name):
        # These two hold two fixed-point sums of doubles, which alone take 1,128 bytes.
        return 1128 + 256 if re.search("(Exact|Fixed)(Variance|Average)Id", name) else 1024

    assert {name: n for name, (n, _) in resources().items() if n > limit(name)} == {}


@pytest.mark.parametrize("reducer", ["ExactSumINS._5Value", "6TopTwoIf"])
def test_the_common_kernels_do_not_spill(reducer):
    spills = {name: n for name, (_, n) in resources().items() if re.search(reducer, name)}
    assert len(spills) == 3 * (1 + ("Value" in reducer))
    assert {name: n for name, n in spills.items() if n} == {}


def test_no_kernel_spills_much():
    assert {name: spills for name, (_, spills) in resources().items() if spills > 256} == {}


def test_nothing_flushes_subnormals():
    for ptx in kept("*.ptx"):
        assert re.findall(r"\S*\.ftz\b\S*", ptx.read_text()) == []


def test_loads_do_not_wait_for_each_other():
    kernels = {}
    for cubin in kept("kernels*.cubin"):
        kernels |= sass.flights_of_loads(cubin)
    assert len(kernels) > 100
    assert [name for name, flights in kernels.items() if sass.are_chained(flights)] == []


def compile_source(folder, source, architecture):
    (folder / "one.cu").write_text(source)
    flags = [
        "-std=c++20",
        "--fmad=false",
        "--expt-relaxed-constexpr",
        "-Werror=all-warnings",
        "-cubin",
    ]
    includes = [f"-I{ROOT}", f"-I{ROOT / 'cpp'}"]
    subprocess.run(
        ["nvcc", *flags, *includes, f"-arch={architecture}", "one.cu"], cwd=folder, check=True
    )
    return sass.flights_of_loads(folder / "one.cubin")


def test_chained_loads_would_be_noticed(tmp_path):
    source = """
        __global__ void chained_kernel(const int* rows, const float* x, float* sum) {
          float terms[16];
          for (int i = 0; i < 16; ++i)
            terms[i] = x[i] ? __ldg(x + (rows ? __ldg(rows + i) : 99 * i)) : 0;
          for (float term : terms) *sum += term;
        }
    """
    (flights,) = compile_source(tmp_path, source, "sm_90").values()
    assert sass.are_chained(flights)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_120"])
def test_older_and_newer_cards(tmp_path, architecture):
    source = """
        #include "reducers/sum.h"
        #include "cuda/reduce.cuh"
        using namespace jaxreduce;
        auto* kernel = cuda::reduce_kernel<ExactSum<Value<float>>, true>;
    """
    (flights,) = compile_source(tmp_path, source, architecture).values()
    assert not sass.are_chained(flights)
