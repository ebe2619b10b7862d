"""Two operands, layers and whole training steps: where XLA can fuse and we cannot."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, jitted, reads
from reductions import LAYOUTS, normal, place

import jaxreduce as jr

# JAX's own way to write each of our functions.
PLAIN = SimpleNamespace(
    vecdot=lambda x, y, axis: jnp.sum(x * y, axis),
    squared_distance=lambda x, y, axis: jnp.sum((x - y) ** 2, axis),
    mean_var=lambda x, axis, **options: (jnp.mean(x, axis, **options), jnp.var(x, axis, **options)),
    global_norm=lambda leaves: jnp.sqrt(sum(jnp.sum(x * x) for x in leaves)),
    softmax=jax.nn.softmax,
    log_softmax=jax.nn.log_softmax,
    logsumexp=jax.nn.logsumexp,
    broadcast_to=jnp.broadcast_to,
    mean=jnp.mean,
)


def duel(function: Callable[..., Any], *arrays: Any) -> Contest:
    """`function(module, *arrays)` with our module and with JAX's."""
    ours, plain = (jitted(functools.partial(function, module), *arrays) for module in (jr, PLAIN))
    size = sum(x.nbytes for x in jax.tree.leaves(arrays))
    return Contest(size, {"ours": ours, "jax": plain}, plain(), 5e-3)


def on_layouts(name: str, size: int, prepare: Callable[..., Contest]) -> Iterator[Cell]:
    for layout in LAYOUTS:
        if (name, layout) != ("vecdot", "nchw"):
            yield (
                f"{name} {layout}",
                functools.partial(prepare, name, *place(layout, size, np.float32)),
            )


def fused(size: int, peers: bool) -> Iterator[Cell]:
    def pair(name: str, shape: tuple[int, ...], axis: Any) -> Contest:
        x, y = normal(shape, np.float32, 1), normal(shape, np.float32, 2, 0.5)
        return duel(lambda m, x, y: getattr(m, name)(x, y, axis=axis), x, y)

    def single(name: str, shape: tuple[int, ...], axis: Any) -> Contest:
        return duel(lambda m, x: getattr(m, name)(x, axis), normal(shape, np.float32, 1))

    yield from on_layouts("vecdot", size // 2, pair)
    yield from on_layouts("squared_distance", size // 2, pair)
    yield from on_layouts("mean_var", size, single)


def masked(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(name: str, shape: tuple[int, ...], axis: Any) -> Contest:
        x, where = normal(shape, np.float32, 1), jnp.arange(shape[-1]) % 5 != 1
        contenders = {
            "ours": jitted(lambda x, m: getattr(jr, name)(x, axis, where=m), x, where),
            "unmasked": jitted(lambda x: getattr(jr, name)(x, axis), x),
        }
        return Contest(
            x.nbytes, contenders, getattr(jnp, name)(x, axis, np.float64, where=where), 1e-6
        )

    for name in ("sum", "mean"):
        yield from list(on_layouts(name, size, prepare))[1:]  # a 1-D mask is not broadcast


def softmaxes(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(name: str, gradient: bool, dtype: str, layout: str) -> Contest:
        shape, axis = place(layout, size, dtype)

        def run(module: Any, x: jax.Array, *cotangent: jax.Array) -> Any:
            function = functools.partial(getattr(module, name), axis=axis)
            return jax.vjp(function, x)[1](*cotangent) if gradient else function(x)

        x = normal(shape, dtype)
        result = jax.eval_shape(lambda x: getattr(jr, name)(x, axis), x)
        arrays = [x, *[normal(result.shape, dtype, 1, -1)] * gradient]
        wide = jax.jit(functools.partial(run, PLAIN))(*(v.astype(np.float32) for v in arrays))
        return dataclasses.replace(duel(run, *arrays), expected=wide, tolerance=1e-2)

    names = "logsumexp", "softmax", "log_softmax"
    for dtype, name, gradient in itertools.product(("float32", "bfloat16"), names, (False, True)):
        for layout in LAYOUTS:
            label = f"{dtype} {name}{' gradient' * gradient} {layout}"
            yield label, functools.partial(prepare, name, gradient, dtype, layout)


def _leaves(size: int) -> list[jax.Array]:
    """200 of them, from 64 elements up to a sixteenth of the whole."""
    return [normal((int(n),), np.float32) for n in np.geomspace(64, size // 64, 200)]


def trees(size: int, peers: bool) -> Iterator[Cell]:
    def run() -> Contest:
        leaves = _leaves(size)
        contest = duel(lambda m, leaves: m.global_norm(leaves), leaves)
        contest.contenders |= reads(*leaves)
        return contest

    def compile_it() -> Contest:
        leaves = [
            jax.ShapeDtypeStruct((int(n),), np.float32) for n in np.geomspace(64, size // 64, 200)
        ]

        def build(module: Any) -> None:
            jax.clear_caches()
            jax.jit(module.global_norm).lower(leaves).compile()

        return Contest(size, {"ours": lambda: build(jr), "jax": lambda: build(PLAIN)}, None, 0)

    yield "global_norm of 200 leaves", run
    yield "tracing and compiling it", compile_it


def cross_entropy(module: Any, logits: jax.Array) -> jax.Array:
    return module.mean(module.logsumexp(logits, -1) - logits[:, 7])


def normalization(
    axis: Any, module: Any, x: jax.Array, scale: jax.Array, bias: jax.Array
) -> jax.Array:
    mean, variance = module.mean_var(x, axis, keepdims=True)
    spread = functools.partial(module.broadcast_to, shape=x.shape)
    y = (x - spread(mean)) * spread(jax.lax.rsqrt(variance + 1e-5)) * spread(scale) + spread(bias)
    return y


def steps(size: int, peers: bool) -> Iterator[Cell]:
    count = size // 16

    def classify() -> Contest:
        logits = normal((count // 50_257, 50_257), np.float32)
        return duel(lambda m, x: jax.value_and_grad(functools.partial(cross_entropy, m))(x), logits)

    def normalize(shape: tuple[int, ...], axis: Any, parameters: tuple[int, ...]) -> Contest:
        def step(module: Any, cotangent: jax.Array, *arrays: jax.Array) -> Any:
            y, pull_back = jax.vjp(functools.partial(normalization, axis, module), *arrays)
            return y, pull_back(cotangent)

        x, scale = normal(shape, np.float32), normal(parameters, np.float32, 1, 0.1)
        return duel(step, jnp.sin(3 * x), x, scale, scale - 1)

    def clip(module: Any, leaves: list[jax.Array]) -> list[jax.Array]:
        factor = jnp.minimum(1, 1 / module.global_norm(leaves))
        return [x * factor for x in leaves]

    yield "cross-entropy, 50,257 classes", classify
    yield "layer norm, 1024 features", lambda: normalize((count // 1024, 1024), -1, (1024,))
    yield "batch norm, NCHW", lambda: normalize((count >> 16, 64, 32, 32), (0, 2, 3), (64, 1, 1))
    yield "gradient clipping, 200 leaves", lambda: duel(clip, _leaves(size // 4))
