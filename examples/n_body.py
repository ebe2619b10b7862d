"""Sums the potential energy of all the pairs of many bodies, and never stores the pairs.

python examples/n_body.py [the number of bodies]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxreduce as jr

SOFTENING = 0.01


def energy(positions: Array) -> Array:
    """`positions` has a row for each coordinate, so that XLA vectorises over the bodies."""
    numbers = jnp.arange(positions.shape[1])

    def with_all(body: tuple[Array, Array]) -> Array:
        number, position = body
        squares = sum(
            (mine - others) ** 2 for mine, others in zip(position, positions, strict=True)
        )
        return jnp.where(numbers == number, 0, -0.5 * lax.rsqrt(squares + SOFTENING))

    return jr.map_reduce(with_all, (numbers, positions.T), axis=None)


def main() -> None:
    bodies = int(sys.argv[1]) if sys.argv[1:] else 10_000
    positions = np.random.default_rng(0).standard_normal((3, bodies), np.float32)
    program = jax.jit(jax.value_and_grad(energy)).lower(positions).compile()
    value, gradient = program(positions)
    print(f"energy: {value:.8e}")
    net = abs(jr.sum(gradient, 1)).max() / jr.l1_norm(gradient)
    print(f"net force, as a share of all the forces: {net:.1e}")
    print(f"temporaries: {program.memory_analysis().temp_size_in_bytes / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
