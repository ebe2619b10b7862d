"""Flax models that know nothing of jaxreduce, and their training steps."""

import data
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(1e-3))


class Transformer(nn.Module):
    dtype: jnp.dtype
    width: int = 16
    words: int = 24
    layers: int = 1

    @nn.compact
    def __call__(self, ids):
        embed = nn.Embed(self.words, self.width, self.dtype)
        x, mask = embed(ids), nn.make_causal_mask(ids)
        for _ in range(self.layers):
            attend = nn.MultiHeadAttention(max(self.width // 64, 2), self.dtype)
            x += attend(nn.LayerNorm(dtype=self.dtype)(x), mask=mask)
            hidden = nn.gelu(nn.remat(nn.Dense)(4 * self.width, dtype=self.dtype)(x))
            x += nn.Dropout(0.1, deterministic=False)(
                nn.Dense(self.width, dtype=self.dtype)(hidden)
            )
        return embed.attend(x)


def transformer(dtype, batch=8, length=6, **sizes):
    """A step, its first state, and a batch."""
    model = Transformer(dtype, **sizes)
    ids = data.generator().integers(0, model.words, (batch, length + 1), np.int32)

    def step(state, ids):
        weights, moments = state

        def loss(weights):
            key = jax.random.fold_in(jax.random.key(0), optax.tree.get(moments, "count"))
            logits = model.apply(weights, ids[:, :-1], rngs={"dropout": key}).astype(np.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()

        value, gradients = jax.value_and_grad(loss)(weights)
        updates, moments = OPTIMIZER.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), value

    weights = jax.jit(model.init)(jax.random.key(0), ids[:, :-1])
    return step, (weights, OPTIMIZER.init(weights)), ids


class Network(nnx.Module):
    def __init__(self, dtype, width, rngs):
        self.first = nnx.Conv(3, width, (3, 3), dtype=dtype, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, dtype=dtype, rngs=rngs)
        self.second = nnx.Conv(width, width, (3, 3), dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, 8, dtype=dtype, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.norm(self.first(x))), (3, 3), (2, 2), "SAME")
        x = nnx.avg_pool(nnx.relu(self.second(x)), (2, 2), (2, 2))
        return self.head(self.dropout(x.mean((1, 2))))


def network(dtype, batch=8, side=8, width=8):
    model = Network(dtype, width, nnx.Rngs(0))

    def step(state, batch):
        model, optimizer = state

        def loss(model):
            logits = model(batch[0]).astype(np.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return (model, optimizer), value

    examples = data.normal((batch, side, side, 3)), np.arange(batch, dtype=np.int32) % 8
    return step, (model, nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)), examples
