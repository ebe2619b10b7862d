"""Trains one model on 1, 2 and 8 devices, as far as there are so many.

Each device adds the gradients of its microbatches to one accumulator, so the weights agree to the
last bit.
"""

import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec

import jaxreduce as jr

MICROBATCH = 16  # the same on any number of devices


def loss(weights: list[Array], batch: tuple[Array, Array]) -> Array:
    inputs, targets = batch
    hidden = jnp.tanh(inputs @ weights[0] + 0.1 * weights[1][:, 0])
    return jnp.mean((hidden @ weights[1] - targets) ** 2)


def gradient(weights: list[Array], batch: tuple[Array, Array]) -> list[Array]:
    # XLA would move work into or out of the loop, and round it otherwise there.
    arguments = lax.optimization_barrier((weights, batch))
    return lax.optimization_barrier(jax.grad(loss)(*arguments))


def our_mean(weights: list[Array], microbatches: Any) -> list[Array]:
    def add(total: jr.Accumulator, batch: Any) -> tuple[jr.Accumulator, None]:
        return total.add(gradient(weights, batch)), None

    total, _ = lax.scan(add, jr.Accumulator.zeros_like(weights, "mean"), microbatches)
    return total.result(axis_name="devices")


def plain_mean(weights: list[Array], microbatches: Any) -> list[Array]:
    gradients = lax.map(lambda batch: gradient(weights, batch), microbatches)
    return lax.pmean([each.mean(0) for each in gradients], "devices")


def train(devices: int, mean: Callable[..., list[Array]]) -> int:
    def step(weights: list[Array], microbatches: Any) -> list[Array]:
        # Without the cast, grad would sum over the devices itself, with XLA's psum.
        gradients = mean(lax.pcast(weights, "devices", to="varying"), microbatches)
        return jax.tree.map(lambda w, g: w - 0.125 * g, weights, gradients)

    mesh = Mesh(np.array(jax.devices()[:devices]), ("devices",))
    whole, split = PartitionSpec(), PartitionSpec("devices")
    run = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=(whole, split), out_specs=whole))

    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(shape, np.float32) / 4 for shape in ((20, 32), (32, 1))]
    for _ in range(30):
        inputs = rng.standard_normal((8, MICROBATCH, 20), np.float32)
        weights = jax.block_until_ready(run(weights, (inputs, np.sin(inputs[..., :1]))))
    return zlib.crc32(b"".join(np.asarray(w).tobytes() for w in weights))


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    counts = [count for count in (1, 2, 8) if count <= jax.device_count()]
    for name, mean in (("jaxreduce", our_mean), ("jax", plain_mean)):
        print(
            f"{name:10}",
            *(f"{devices} devices: {train(devices, mean):08x}" for devices in counts),
            sep="  ",
        )


if __name__ == "__main__":
    main()
