"""Counts the logits of distilgpt2 that change with the batch, with the padding and with a cache.

    python examples/gpt2.py [a folder with config.json and model.safetensors]

The model is plain JAX. With `jr.reproducible` around it, no logit changes.
"""

import functools
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxreduce as jr

Weights = dict[str, Array]
Cache = list[tuple[Array, Array]]  # the keys and the values of each layer


def load(folder: str | None) -> tuple[Weights, int]:
    """The weights, and the number of attention heads."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file

    files = ["config.json", "model.safetensors"]
    path = Path(folder or snapshot_download("distilbert/distilgpt2", allow_patterns=files))
    weights = {
        k.removeprefix("transformer."): jnp.asarray(v)
        for k, v in load_file(path / files[1]).items()
    }
    return weights, json.loads((path / files[0]).read_text())["n_head"]


def empty_cache(weights: Weights, batch: int, length: int) -> Cache:
    zeros = jnp.zeros((batch, length, weights["wte.weight"].shape[1]))
    return [(zeros, zeros) for name in weights if name.endswith("ln_1.weight")]


def gpt2(
    heads: int, weights: Weights, ids: Array, real: Array, cache: Cache, start: Array
) -> tuple[Array, Cache]:
    """The tokens go into the cache from `start` on. `real` is false for its padding."""

    def dense(x: Array, name: str) -> Array:
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x: Array, name: str) -> Array:
        return jax.nn.standardize(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def by_head(x: Array) -> Array:
        return x.reshape(*x.shape[:2], heads, -1)

    slots = start + jnp.arange(ids.shape[1])
    positions = jnp.maximum(jnp.cumsum(real, 1) - 1, 0)[:, slots]
    visible = real[:, None, None] & (jnp.arange(real.shape[1]) <= slots[:, None])
    x, updated = weights["wte.weight"][ids] + weights["wpe.weight"][positions], []
    for layer, held in enumerate(cache):
        q, *new = jnp.split(dense(norm(x, f"h.{layer}.ln_1"), f"h.{layer}.attn.c_attn"), 3, -1)
        k, v = (
            lax.dynamic_update_slice_in_dim(*pair, start, 1) for pair in zip(held, new, strict=True)
        )
        updated.append((k, v))
        scores = (
            jnp.einsum("bqhd,bkhd->bhqk", by_head(q), by_head(k)) / (q.shape[2] // heads) ** 0.5
        )
        mixed = jnp.einsum(
            "bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(visible, scores, -1e30)), by_head(v)
        )
        x += dense(mixed.reshape(x.shape), f"h.{layer}.attn.c_proj")
        hidden = jax.nn.gelu(dense(norm(x, f"h.{layer}.ln_2"), f"h.{layer}.mlp.c_fc"))
        x += dense(hidden, f"h.{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T, updated


def prompts(weights: Weights, batch: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, len(weights["wte.weight"]), (batch, length))


def shares_that_differ(
    model: Callable[..., Any], weights: Weights, length: int = 24
) -> dict[str, float]:
    """Of the logits of one prompt, against those that it has alone."""
    ids = prompts(weights, 5, length)

    def prefill(ids: np.ndarray, before: int = 0, after: int = 0) -> Array:
        real, ids = (np.pad(x, ((0, 0), (before, after))) for x in (np.ones(ids.shape, bool), ids))
        return model(weights, ids, real, empty_cache(weights, *ids.shape), 0)[0][
            0, before : before + length
        ]

    decoded, cache = [], empty_cache(weights, 1, 2 * length)
    for at in range(length):
        logits, cache = model(
            weights, ids[:1, at : at + 1], np.ones((1, 2 * length), bool), cache, at
        )
        decoded.append(logits[0, 0])
    others = {
        "in a batch": prefill(ids),
        "padded on the left": prefill(ids[:1], before=7),
        "padded on the right": prefill(ids[:1], after=19),
        "decoded with a cache": np.stack(decoded),
    }
    alone = np.asarray(prefill(ids[:1]))
    return {name: float(np.mean(np.asarray(logits) != alone)) for name, logits in others.items()}


def milliseconds(model: Callable[..., Any], weights: Weights, tokens: int) -> float:
    given = (
        weights,
        prompts(weights, 1, tokens),
        np.ones((1, 128), bool),
        empty_cache(weights, 1, 128),
        0,
    )
    times = []
    for _ in range(8):
        begin = time.perf_counter()
        jax.block_until_ready(model(*given))
        times.append(time.perf_counter() - begin)
    return 1000 * min(times)


def main() -> None:
    weights, heads = load(sys.argv[1] if sys.argv[1:] else None)
    model = functools.partial(gpt2, heads)
    for title, run in (
        ("jax", jax.jit(model)),
        ("jr.reproducible", jax.jit(jr.reproducible(model))),
    ):
        print(title)
        for name, share in shares_that_differ(run, weights).items():
            print(f"  {name:22} {share:6.1%} of the logits differ")
        for name, tokens in (("one token", 1), ("a prompt of 128", 128)):
            print(f"  {name:22} {milliseconds(run, weights, tokens):6.1f} ms")


if __name__ == "__main__":
    main()
