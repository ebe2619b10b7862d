"""Loads the compiled back ends and registers their handlers with XLA."""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import warnings
from types import ModuleType

import jax
import jaxlib.version

from jaxreduce import _cpu

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
PLUGIN = "jaxreduce_cuda13_plugin"


class FallbackWarning(UserWarning):
    """Our kernels cannot run here, and JAXREDUCE_FALLBACK=1 lets XLA's operations stand in."""


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:3])


def _register(module: ModuleType, platform: str) -> None:
    # Registering a handler that is newer than the runtime would break all of JAX.
    if _release(jaxlib.version.__version__) < _release(module.JAXLIB_VERSION):
        raise ImportError(
            f"jaxreduce was built with the headers of jaxlib {module.JAXLIB_VERSION}, but jaxlib "
            f"{jaxlib.version.__version__} is installed. Upgrade jaxlib, or rebuild jaxreduce."
        )
    for name, handler in module.handlers().items():
        stages = (
            {"initialize": module.initialize, "execute": handler} if platform == "CUDA" else handler
        )
        jax.ffi.register_ffi_target(name, stages, platform=platform)


def _cap_instruction_set() -> None:
    cap = os.environ.get("JAXREDUCE_ISA") or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise ImportError(
            f"JAXREDUCE_ISA is {cap!r}. Set it to {' or '.join(INSTRUCTION_SETS)}, or unset it."
        )
    rank = INSTRUCTION_SETS.index
    allowed = [name for name in _cpu.available_instruction_sets() if rank(name) <= rank(cap)]
    if not allowed:
        raise ImportError(
            "This build of jaxreduce has no kernels that this processor runs and JAXREDUCE_ISA "
            "allows. Reinstall it with JAXREDUCE_BUILD_ISAS=ALL."
        )
    _cpu.use_instruction_set(allowed[-1])


_cap_instruction_set()
_register(_cpu, "cpu")


def _load_cuda() -> tuple[ModuleType | None, str]:
    """The kernels of a source build, or else the plugin's. And the way to get them."""
    remedy = "Install jaxreduce[cuda], or build with JAXREDUCE_CUDA=ON and nvcc, to get them."
    if importlib.util.find_spec("jaxreduce._cuda"):
        return importlib.import_module("jaxreduce._cuda"), remedy
    if not importlib.util.find_spec(PLUGIN):
        return None, remedy
    own, plugins = map(importlib.metadata.version, ("jaxreduce", PLUGIN))
    if own != plugins:
        return None, f"The installed {PLUGIN} is {plugins}. Install jaxreduce[cuda]=={own}."
    return importlib.import_module(f"{PLUGIN}._cuda"), remedy


cuda, _cuda_remedy = _load_cuda()
# The platforms on which this build has kernels.
platforms = {"cpu", "cuda"} if cuda else {"cpu"}
if cuda:
    _register(cuda, "CUDA")


def why_no_kernels(platform: str) -> str | None:
    """The reason and the remedy, or None if our kernels can run on this platform."""
    if platform not in platforms:
        remedy = (
            _cuda_remedy if platform == "cuda" else "Run on a CPU or an NVIDIA GPU to get them."
        )
        return f"This build of jaxreduce has no kernels for {platform}. {remedy}"
    if platform == "cuda" and cuda:
        # Minor versions are compatible. With no driver at all, the program is for another machine.
        driver, needed = cuda.driver_version() // 1000, cuda.RUNTIME_VERSION // 1000
        if 0 < driver < needed:
            return (
                f"jaxreduce's kernels were built with CUDA {needed}, but the driver supports only "
                f"CUDA {driver}. Update the driver, or reinstall jaxreduce with that CUDA's nvcc."
            )
    return None


def allow_stand_ins(platform: str) -> None:
    """Raises an error, unless the user has asked for XLA's operations in the place of ours."""
    if os.environ.get("JAXREDUCE_FALLBACK") != "1":
        raise NotImplementedError(
            f"{why_no_kernels(platform)} With JAX_PLATFORMS=cpu the program runs on the CPU. With "
            "JAXREDUCE_FALLBACK=1 it uses XLA's own reductions, which are not exact."
        )
    warn_of_fallback(platform)


@functools.cache
def warn_of_fallback(platform: str) -> None:
    warnings.warn(
        f"{why_no_kernels(platform)} Until then XLA's own reductions run instead: they are "
        "neither exact nor reproducible, and may overflow.",
        FallbackWarning,
        stacklevel=2,
    )


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` that `jax.export.export` needs for a function that calls jaxreduce.

    Examples:
        >>> export = jax.export.export(jax.jit(jr.sum), disabled_checks=jr.export_checks())
        >>> exported = export(jax.ShapeDtypeStruct((3,), jnp.float32))
        >>> print(exported.call(jnp.array([3e8, 1.0, -3e8])))
        1.0
    """
    return tuple(jax.export.DisabledSafetyCheck.custom_call(name) for name in _cpu.handlers())
