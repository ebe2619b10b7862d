"""Trains a tiny next-token model in bfloat16, with the three pieces of recipes.py."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from recipes import Embed, LayerNorm, clip_by_global_norm

import jaxreduce as jr

WORDS, FEATURES, DTYPE = 50, 32, jnp.bfloat16


def main() -> None:
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        Embed(WORDS, FEATURES, DTYPE, rngs),
        LayerNorm(FEATURES, DTYPE),
        nnx.Linear(FEATURES, WORDS, param_dtype=DTYPE, rngs=rngs),
    )
    optimizer = nnx.Optimizer(
        model, optax.chain(clip_by_global_norm(1.0), optax.sgd(1.0)), wrt=nnx.Param
    )

    @nnx.jit
    def step(model: nnx.Module, optimizer: nnx.Optimizer, tokens: Array) -> Array:
        following = (tokens * 7 + 3) % WORDS

        def mean_loss(model: nnx.Module) -> Array:
            return jr.mean(jr.cross_entropy(model(tokens), following), dtype=jnp.float32)

        loss, gradients = nnx.value_and_grad(mean_loss)(model)
        optimizer.update(model, gradients)
        return loss

    rng = np.random.default_rng(0)
    losses = [step(model, optimizer, rng.zipf(1.5, 4096) % WORDS) for _ in range(200)]
    print(f"loss: {losses[0]:.3f} at first, {losses[-1]:.3f} at last")


if __name__ == "__main__":
    main()
