"""`python -m jaxreduce` says what is installed, and checks that it works."""

import sys

import jax
import jaxlib.version
import numpy as np

import jaxreduce as jr
from jaxreduce import _cpu
from jaxreduce._kernels import backend


def _failed_checks() -> list[str]:
    cancelling = np.tile(np.array([1e30, 1, -1e30], np.float32), 100_000)
    ones = np.ones(5000, np.float16)
    checks = {
        "sum": jr.sum(cancelling) == 100_000,
        "columns": jr.sum(cancelling.reshape(-1, 3), 0)[1] == 100_000,
        "l2_norm": jr.l2_norm(np.array([3, 4], np.float32) * 2.0**100) == 5 * 2.0**100,
        "gradient": jax.grad(jr.logsumexp)(np.zeros(4, np.float32))[0] == 0.25,
        "segment_sum": jr.segment_sum(ones, np.arange(5000) // 4096)[0] == 4096,
    }
    return [name for name, passed in checks.items() if not passed]


def _cuda_kernels() -> str:
    if not backend.cuda:
        return f"none. {backend.why_no_kernels('cuda')}"
    if reason := backend.why_no_kernels("cuda"):
        state = f"unusable. {reason}"
    else:
        state = "in use" if jax.default_backend() == "gpu" else "installed, but JAX sees no GPU"
    return f"{state} ({backend.cuda.__name__}, for {backend.cuda.ARCHITECTURES})"


def main() -> int:
    try:
        failed = _failed_checks()
    except (NotImplementedError, jax.errors.JaxRuntimeError) as error:
        failed = [str(error)]
    cuda, available = _cuda_kernels(), ", ".join(_cpu.available_instruction_sets())
    report = {
        "jaxreduce": jr.__version__,
        "jax": f"{jax.__version__}, on {jax.devices()[0].device_kind}",
        "jaxlib": f"{jaxlib.version.__version__} (built with {_cpu.JAXLIB_VERSION})",
        "instruction set": f"{_cpu.instruction_set()} (of {available})",
        "CUDA kernels": cuda,
        "self-check": f"FAILED: {', '.join(failed)}" if failed else "passed",
    }
    for label, value in report.items():
        print(f"{label:16} {value}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
