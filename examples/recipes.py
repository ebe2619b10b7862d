"""Flax and Optax pieces whose sums are ours. Copy what you need; all hold up in half precision."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import jaxreduce as jr


class LayerNorm(nnx.Module):
    def __init__(self, features: int, dtype: Any, epsilon: float = 1e-6) -> None:
        self.scale = nnx.Param(jnp.ones(features, dtype))
        self.bias = nnx.Param(jnp.zeros(features, dtype))
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Array:
        def spread(value: Array) -> Array:  # an implicit broadcast's gradient would be XLA's sum
            return jr.broadcast_to(value.astype(jnp.float32), x.shape)

        mean, variance = jr.mean_var(x, -1, jnp.float32, keepdims=True)
        normal = (x.astype(jnp.float32) - spread(mean)) * spread(
            jax.lax.rsqrt(variance + self.epsilon)
        )
        return (normal * spread(self.scale[...]) + spread(self.bias[...])).astype(x.dtype)


class Embed(nnx.Module):
    def __init__(self, words: int, features: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.table = nnx.Param(jax.random.normal(rngs.params(), (words, features), dtype))

    def __call__(self, ids: Array) -> Array:
        return jr.take(self.table[...], ids, axis=0)


def clip_by_global_norm(limit: float) -> optax.GradientTransformation:
    def clip(updates: Any, _: Any) -> Any:
        factor = limit / jnp.maximum(jr.global_norm(updates), limit)
        return jax.tree.map(lambda g: (g.astype(factor.dtype) * factor).astype(g.dtype), updates)

    return optax.stateless(clip)
