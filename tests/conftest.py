"""The suite runs on JAX's default platform, so the same tests serve the CPU and the GPU."""

import functools
import gc
import os
import zlib

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
# Most of the suite's time goes to LLVM, on code that runs once. What its optimiser could change is
# tested in fresh processes, or with `optimised`.
FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
os.environ["XLA_FLAGS"] = FLAGS + os.environ.get("XLA_FLAGS", "")
# The rest goes to tracing, which makes many small objects, and to recording where it happened.
gc.set_threshold(200_000, 50, 1000)
jax.config.update("jax_include_full_tracebacks_in_locations", False)

from jaxreduce import _cpu  # noqa: E402
from jaxreduce._kernels import ffi  # noqa: E402
from jaxreduce._lowering import platforms  # noqa: E402

hypothesis.settings.register_profile(
    "quick",
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("quick"), max_examples=1500
)
hypothesis.settings.load_profile("long" if os.environ.get("JAXREDUCE_LONG_TESTS") else "quick")


def pytest_addoption(parser):
    parser.addoption(
        "--emulate-cuda",
        action="store_true",
        help="run the CUDA kernels on the host; needs a build with JAXREDUCE_EMULATOR=ON",
    )
    parser.addoption(
        "--long",
        action="store_true",
        help="also run the tests marked `long`, which include the other instruction sets",
    )
    parser.addoption(
        "--compile-for-gpu",
        action="store_true",
        help="inspect programs as compiled for absent GPUs; needs jax[cuda13] and the CUDA build",
    )
    parser.addoption(
        "--share", default="0/1", metavar="K/N", help="run every Nth test, from the Kth"
    )


def pytest_itemcollected(item):
    """Of a sweep, a fixed fifth is quick."""
    if item.get_closest_marker("sweep") and zlib.crc32(item.name.encode()) % 5:
        item.add_marker("long")


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    items[:] = [i for i in items if config.getoption("--long") or not i.get_closest_marker("long")]
    first, step = map(int, config.getoption("--share").split("/"))
    items[:] = items[first::step]


def pytest_configure(config):
    if config.getoption("--compile-for-gpu"):
        import absent_gpus
        import programs

        programs.compile_elsewhere = absent_gpus.Program
    if config.getoption("--emulate-cuda"):
        from jaxreduce_emulator import _cuda

        for name, handler in _cuda.handlers().items():
            jax.ffi.register_ffi_target(f"emulated_{name}", handler)
        # The host then lowers as a GPU does, scratch included.
        real_call = ffi.custom_call
        platforms.kernel_platform = lambda platform, ctx: "cuda"
        ffi.custom_call = lambda _, target, *args, **attributes: real_call(
            "cuda", f"emulated_{target}", *args, **attributes
        )


@pytest.fixture(autouse=True)
def _the_emulator_is_reached(request):
    """If the redirection above missed, the tests would pass on the CPU kernels."""
    calls = _cpu.counters()["calls"]
    yield
    if request.config.getoption("--emulate-cuda"):
        assert _cpu.counters()["calls"] == calls, "a CPU kernel ran in place of the emulator"


@pytest.fixture
def set_tuning(request):
    if request.config.getoption("--emulate-cuda"):
        from jaxreduce_emulator import _cuda
    elif jax.default_backend() == "gpu":
        from jaxreduce import _cuda
    else:
        pytest.skip("needs a GPU, or --emulate-cuda")
    yield _cuda.set_tuning
    _cuda.set_tuning()


@pytest.fixture
def optimised():
    """`jit`, with the optimiser on as users have it. It fuses multiplications and additions."""
    return functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 3})


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.hookimpl(
    trylast=True
)  # so the instruction sets follow each other, and share their programs
def pytest_generate_tests(metafunc):
    if "kernels" in metafunc.fixturenames:
        on_cpu = jax.default_backend() == "cpu" and not metafunc.config.getoption("--emulate-cuda")
        names = [
            pytest.param(name, marks=[pytest.mark.long] * (name != _cpu.instruction_set()))
            for name in _cpu.available_instruction_sets()
        ]
        metafunc.parametrize("kernels", names if on_cpu else ["cuda"], indirect=True)


@pytest.fixture
def kernels(request, x64):
    """Runs a test with x64 on, once for each instruction set, and checks that a kernel ran."""
    if request.param == "cuda":
        yield "cuda"  # a stand-in for the kernels would have warned, and that is an error here
        return
    before = _cpu.instruction_set()
    _cpu.use_instruction_set(request.param)
    calls = _cpu.counters()["calls"]
    yield request.param
    _cpu.use_instruction_set(before)
    assert _cpu.counters()["calls"] > calls


@pytest.fixture
def cpu(request):
    """For tests of the CPU kernels, whatever the default platform."""
    if request.config.getoption("--emulate-cuda"):
        pytest.skip("the emulator has taken the place of the CPU kernels")
    with jax.default_device(jax.devices("cpu")[0]):
        yield
