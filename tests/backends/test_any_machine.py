"""Under `reproducible`, the stored hashes hold on every instruction set and back end."""

import os
import platform
import re

import hashes
import jax
import jax.numpy as jnp
import numpy as np
import processes
import programs
import pytest
from jax import lax

import jaxreduce as jr
from jaxreduce import _cpu
from jaxreduce._elementary import FUNCTIONS

QUICK = ["functions-float32", "arithmetic-float32", "reductions-float32", "training-transformer"]
MACHINES = {"this one": {"JAX_PLATFORMS": os.environ.get("JAX_PLATFORMS", "")}}
if platform.machine() == "x86_64":
    for name, theirs in (("baseline", "SSE4_2"), ("avx2", "AVX2")):
        if name in _cpu.available_instruction_sets()[:-1]:
            MACHINES[name] = {"JAXREDUCE_ISA": name, "XLA_FLAGS": f"--xla_cpu_max_isa={theirs}"}
if hasattr(jax.config, "jax_cpu_flush_subnormals"):
    MACHINES["with subnormals, as a GPU"] = {"JAX_CPU_FLUSH_SUBNORMALS": "0"}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("part", ["quick", pytest.param("others", marks=pytest.mark.long)])
def test_stored_hashes(machine, part):
    groups = [group for group in hashes.GROUPS if (group in QUICK) == (part == "quick")]
    if "subnormals" in machine:  # an export has settled whether the CPU flushes them
        groups = [group for group in groups if not group.startswith("training")]
    if machine == "baseline":  # without F16C, XLA compiles no float16 at all
        groups = [group for group in groups if not group.endswith("-float16")]
    code = f"import hashes; print([*hashes.changed({groups})])"
    assert processes.run(code, **{"XLA_FLAGS": ""} | MACHINES[machine]) == "[]"


def test_the_stored_training_learns():
    losses = hashes.training("network")["losses"]
    assert len(losses) == 100 and losses[-10:].mean() < 0.9 * losses[0]


def _everything(x, a):
    unary = [getattr(lax, n) for n in FUNCTIONS if hasattr(lax, n) and not re.match("atan2|pow", n)]
    ours = jr.var(x) + jr.l2_norm(x) + jr.max(x) + jr.logsumexp(x) + jr.mean(x) + jr.prod(x)
    plain = (
        x / x[::-1]
        + jnp.sqrt(x.astype(jnp.bfloat16))
        + lax.rsqrt(x)
        + x**-2
        + x**x
        + jnp.arctan2(x, 3)
        + x % 3
    )
    z = lax.complex(*[x.astype(a.dtype)] * 2)
    others = abs(jnp.fft.fft(jnp.log(z) / z)).sum() + jnp.linalg.solve(a @ a.T, a).sum()
    return ours + plain.sum() + others, [f(x) for f in unary]


@pytest.mark.inspects
def test_no_instruction_for_a_gpu_is_approximate(tmp_path):
    if not programs.compile_elsewhere:
        pytest.skip("needs --compile-for-gpu")
    import absent_gpus

    def approximate(function, folder):
        ptx = absent_gpus.ptx(function, [np.ones(4, "f"), np.eye(3, dtype=np.float32)], folder)
        assert ".entry" in ptx
        return set(re.findall(r"\w+\.(?:approx|full)[\w.]*", ptx))

    assert approximate(lambda x, a: x / jnp.exp(x), tmp_path / "plain")
    assert not approximate(
        jr.reproducible(jax.value_and_grad(_everything, has_aux=True)), tmp_path / "ours"
    )
