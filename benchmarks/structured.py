"""Products of structured matrices, the layers of well-known networks, and tiny calls in loops."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, bare_handler, jitted
from jax import lax
from products import RNG, normal

import jaxreduce as jr

N = 512
Pair = tuple[np.ndarray, np.ndarray]
DISTANCES = np.subtract.outer(np.arange(N), np.arange(N)).astype(float)


def _with_transpose(a: np.ndarray) -> Pair:
    return a, a.T


def _with_column(value: float) -> Pair:
    a = normal((N, N))
    a[:, 3] = value
    return a, normal((N, N))


def _residuals() -> Pair:
    x, y = normal((8 * N, N // 4)), normal((8 * N, N // 4))
    return x.T, y - x @ np.linalg.lstsq(x, y)[0]


def _residual() -> Pair:
    x, y = _residuals()
    return x, y[:, 0]


def _banded() -> np.ndarray:
    return normal((N, N)) * (abs(DISTANCES) < 4) + 8 * np.eye(N)


def _with_inverse(a: np.ndarray) -> Pair:
    return a, np.linalg.inv(a)


def _kernel(length: float) -> np.ndarray:
    return np.exp(-0.5 * (DISTANCES / length) ** 2)


def _cosines(shift: float) -> np.ndarray:
    return np.cos(np.pi * (2 - 2 * shift) / N * np.outer(np.arange(N), np.arange(N) + shift))


STRUCTURES: dict[str, Callable[[], Pair]] = {
    "dense": lambda: (normal((N, N)), normal((N, N))),
    "orthogonal": lambda: _with_transpose(np.linalg.qr(normal((N, N)))[0]),
    "inverse": lambda: _with_inverse(normal((N, N))),
    "residuals": _residuals,
    "one residual": _residual,
    "cosine transform": lambda: _with_transpose(_cosines(0.5)),
    "Fourier cosines": lambda: _with_transpose(_cosines(0)),
    "centring": lambda: (np.eye(500) - 1 / 500, np.ones((500, 1)) * normal((1, 500))),
    "narrow Gaussian kernel": lambda: _with_transpose(_kernel(3)),
    "wide Gaussian kernel": lambda: _with_transpose(_kernel(12)),
    "derivative of a kernel": lambda: _with_transpose(_kernel(12) * DISTANCES),
    "banded": lambda: (_banded(), _banded()),
    "banded by its inverse": lambda: _with_inverse(_banded()),
    "triangular": lambda: (np.tril(normal((N, N))), np.tril(normal((N, N)))),
    "sparse": lambda: _with_transpose(normal((N, N)) * (RNG.random((N, N)) < 0.02)),
    "low rank": lambda: _with_transpose(normal((N, 4)) @ normal((4, N))),
    "integers": lambda: _with_transpose(RNG.integers(-9, 10, (N, N)).astype(float)),
    "one-hot": lambda: (np.eye(N)[RNG.integers(N, size=N)], normal((N, N))),
    "a column of NaN": lambda: _with_column(np.nan),
    "a column of inf": lambda: _with_column(np.inf),
}


def structured(size: int, peers: bool) -> Iterator[Cell]:
    """JAX is no judge of such products. The tests check them against exact arithmetic."""

    def prepare(make: Callable[[], Pair], dtype: str) -> Contest:
        pair = [jnp.asarray(x, dtype) for x in make()]
        return Contest(
            None, {"ours": jitted(jr.matmul, *pair), "jax": jitted(jnp.matmul, *pair)}, None, 0
        )

    for name, make in STRUCTURES.items():
        for dtype in ("float64", "float32", "bfloat16", "float16"):
            yield f"{name} {dtype}", functools.partial(prepare, make, dtype)


# The image, the filter, the stride and the image's dilation.
LAYERS = {
    "ResNet stem": ((4, 224, 224, 3), (7, 7, 3, 64), 2, 1),
    "ResNet 3 × 3": ((4, 56, 56, 64), (3, 3, 64, 64), 1, 1),
    "ResNet 3 × 3 of stride 2": ((4, 56, 56, 64), (3, 3, 64, 128), 2, 1),
    "ResNet shortcut": ((4, 56, 56, 64), (1, 1, 64, 128), 2, 1),
    "ResNet last 3 × 3": ((4, 7, 7, 512), (3, 3, 512, 512), 1, 1),
    "U-Net first 3 × 3": ((2, 128, 128, 1), (3, 3, 1, 32), 1, 1),
    "U-Net upsampling": ((2, 32, 32, 128), (2, 2, 128, 64), 1, 2),
    "U-Net head": ((2, 128, 128, 32), (1, 1, 32, 2), 1, 1),
    "ViT patches": ((4, 224, 224, 3), (16, 16, 3, 384), 16, 1),
    "ViT dense": ((4, 14, 14, 384), (1, 1, 384, 1536), 1, 1),
}


def layers(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(wanted: int | None, image: Any, weights: Any, stride: int, spacing: int) -> Contest:
        width = weights[0] // 2 * (weights[0] != stride)

        def layer(module: Any, *pair: jax.Array) -> jax.Array:
            settings = (stride,) * 2, [(width, width)] * 2, (spacing,) * 2, None
            return module.conv_general_dilated(*pair, *settings, ("NHWC", "HWIO", "NHWC"))

        def run(module: Any, cotangent: jax.Array, *pair: jax.Array) -> jax.Array:
            y, pull_back = jax.vjp(functools.partial(layer, module), *pair)
            return y if wanted is None else pull_back(cotangent)[wanted]

        pair = [jnp.asarray(x, np.float32) for x in (np.maximum(normal(image), 0), normal(weights))]
        cotangent = jnp.asarray(normal(layer(lax, *pair).shape), np.float32)
        ours, theirs = (jitted(functools.partial(run, m), cotangent, *pair) for m in (jr, lax))
        return Contest(None, {"ours": ours, "jax": theirs}, theirs(), 1e-4)

    for name, settings in LAYERS.items():
        for part, wanted in (("forward", None), ("input-gradient", 0), ("weight-gradient", 1)):
            yield f"{name} {part}", functools.partial(prepare, wanted, *settings)


def tiny(size: int, peers: bool) -> Iterator[Cell]:
    """Steps of a scan. The bare handler checks nothing, and computes the same in plain float32."""

    def prepare(name: str, n: int) -> Contest:
        inputs, matrix = (jnp.asarray(normal(s) / n, np.float32) for s in ((5000, n), (n, n)))

        def loop(function: Callable[..., jax.Array]) -> Callable[[], Any]:
            def run(matrix: jax.Array, inputs: jax.Array) -> jax.Array:
                def step(h: jax.Array, u: jax.Array) -> tuple[jax.Array, None]:
                    return u + (function(matrix, h) if name == "matmul" else function(h) / n), None

                return lax.scan(step, inputs[0], inputs)[0]

            return jitted(run, matrix, inputs)

        shape = (n,) if name == "matmul" else ()
        contenders = {
            "ours": loop(getattr(jr, name)),
            "bare handler": loop(bare_handler(shape)),
            "jax": loop(getattr(jnp, name)),
        }
        return Contest(None, contenders, contenders["jax"](), 1e-4)

    for name in ("matmul", "sum", "max", "prod"):
        for n in (2, 4, 16, 64):
            yield f"{name} {n}", functools.partial(prepare, name, n)
