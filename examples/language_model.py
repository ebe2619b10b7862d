"""Trains a tiny Flax model in bfloat16. One line makes the sums in Flax and Optax exact."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

import jaxreduce as jr

WORDS, FEATURES, DTYPE = 50, 32, jnp.bfloat16


def step(
    model: nnx.Module, optimizer: nnx.Optimizer, tokens: Array
) -> tuple[nnx.Module, nnx.Optimizer, Array]:
    def mean_loss(model: nnx.Module) -> Array:
        logits = model(tokens).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(
            logits, (tokens * 7 + 3) % WORDS
        ).mean()

    loss, gradients = nnx.value_and_grad(mean_loss)(model)
    optimizer.update(model, gradients)
    return model, optimizer, loss


def main() -> None:
    options = {"param_dtype": DTYPE, "rngs": nnx.Rngs(0)}
    model = nnx.Sequential(
        nnx.Embed(WORDS, FEATURES, **options),
        nnx.LayerNorm(FEATURES, **options),
        nnx.Linear(FEATURES, WORDS, **options),
    )
    rule = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    optimizer = nnx.Optimizer(model, rule, wrt=nnx.Param)

    run, rng, losses = jax.jit(jr.reproducible(step)), np.random.default_rng(0), []
    for _ in range(200):
        model, optimizer, loss = run(model, optimizer, rng.zipf(1.5, 4096) % WORDS)
        losses.append(loss)
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")


if __name__ == "__main__":
    main()
