"""What `reproducible` costs, for training steps. examples/gpt2.py times a language model."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from harness import Cell, Contest

import jaxreduce as jr

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))


def _problem(name: str, devices: int) -> tuple[Callable[..., Any], Any, Any]:
    import flax_models

    if name == "transformer":
        step, state, batch = flax_models.transformer(
            np.float32, 16, 64, width=256, words=2048, layers=4
        )
    else:
        step, state, batch = flax_models.network(np.float32, 32, 56, 64)
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("batch",))
    whole, split = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("batch")))
    return step, jax.device_put(state, whole), jax.device_put(batch, split)


def _running(name: str, devices: int) -> Contest:
    step, *given = _problem(name, devices)
    programs = [jax.jit(f).lower(*given).compile() for f in (jr.reproducible(step), step)]
    ours, theirs = (
        functools.partial(lambda p: jax.block_until_ready(p(*given)), p) for p in programs
    )
    memory = [p.memory_analysis() for p in programs]
    peaks = [
        m.temp_size_in_bytes + m.argument_size_in_bytes + m.output_size_in_bytes for m in memory
    ]
    return Contest(
        None,
        {"ours": ours, "jax": theirs},
        None,
        0,
        f"{peaks[0] / peaks[1]:.1f} times the memory",
    )


def _compiling(name: str) -> Contest:
    step, *given = _problem(name, 1)

    def build(function: Callable[..., Any]) -> None:
        jax.clear_caches()
        jax.jit(function).lower(*given).compile()

    return Contest(
        None, {"ours": lambda: build(jr.reproducible(step)), "jax": lambda: build(step)}, None, 0
    )


def models(size: int, peers: bool) -> Iterator[Cell]:
    """For two devices on the CPU, set JAX_NUM_CPU_DEVICES=2."""
    for devices in range(1, min(jax.device_count(), 2) + 1):
        yield (
            f"a transformer of 3.7M parameters on {devices}",
            functools.partial(_running, "transformer", devices),
        )
    yield "a convolutional network", functools.partial(_running, "network", 1)
    yield "tracing and compiling the transformer", functools.partial(_compiling, "transformer")
