"""The suite runs on JAX's default platform, so the same tests serve the CPU and the GPU."""

import os

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)

from jaxreduce import _cpu  # noqa: E402

hypothesis.settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile("long", hypothesis.settings.get_profile("quick"), max_examples=1500)
hypothesis.settings.load_profile("long" if os.environ.get("JAXREDUCE_LONG_TESTS") else "quick")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


def pytest_generate_tests(metafunc):
    if "kernels" in metafunc.fixturenames:
        on_cpu = jax.default_backend() == "cpu"
        names = _cpu.available_instruction_sets() if on_cpu else ["cuda"]
        metafunc.parametrize("kernels", names, indirect=True)


@pytest.fixture
def kernels(request, x64):
    """Runs a test with x64 on, once for each instruction set, and checks that a kernel ran."""
    if request.param == "cuda":
        yield  # a stand-in for the kernels would have warned, and that is an error here
        return
    before = _cpu.instruction_set()
    _cpu.use_instruction_set(request.param)
    calls = _cpu.counters()["calls"]
    yield
    _cpu.use_instruction_set(before)
    assert _cpu.counters()["calls"] > calls


@pytest.fixture
def cpu():
    """For tests of what only the CPU back end has."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield
