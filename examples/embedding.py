"""Trains a bfloat16 embedding on skewed ids, with jr.take and with plain indexing."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxreduce as jr

WORDS, FEATURES, TOKENS = 1000, 16, 50_000


def train(name: str, look_up: Callable[[Array, Array], Array]) -> None:
    rng = np.random.default_rng(0)
    ids = np.minimum(rng.zipf(1.3, TOKENS), WORDS) - 1
    targets = jnp.asarray(rng.normal(1, 1, (WORDS, FEATURES)), jnp.bfloat16)[ids]
    rate = jnp.asarray(
        0.5 / np.maximum(np.bincount(ids, minlength=WORDS), 1)[:, None], jnp.bfloat16
    )

    @jax.jit
    def gradient_and_residuals(table: Array) -> tuple[Array, Array]:
        rows, pull_back = jax.vjp(lambda table: look_up(table, ids), table)
        return pull_back(rows - targets)[0], rows - targets

    table, worst = jnp.zeros((WORDS, FEATURES), jnp.bfloat16), 0.0
    for _ in range(8):
        gradient, residuals = gradient_and_residuals(table)
        true = np.zeros((WORDS, FEATURES))
        np.add.at(true, ids, np.asarray(residuals, float))
        worst = max(
            worst, np.linalg.norm(np.asarray(gradient, float) - true) / np.linalg.norm(true)
        )
        table -= rate * gradient
    loss = np.mean(np.asarray(residuals, float) ** 2)
    print(f"{name:10} relative error of the gradient: {worst:.4f}  final loss: {loss:.5f}")


if __name__ == "__main__":
    train("jr.take", lambda table, ids: jr.take(table, ids, 0))
    train("table[ids]", lambda table, ids: table[ids])
