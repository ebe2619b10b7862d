"""Matrix products and convolutions, beside XLA's in the same dtype."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, jitted
from jax import lax

import jaxreduce as jr

RNG = np.random.default_rng(0)
Draw = Callable[[tuple[int, ...]], np.ndarray]


def normal(shape: tuple[int, ...]) -> np.ndarray:
    return RNG.standard_normal(shape)


def _contest(ours: Callable[..., Any], theirs: Callable[..., Any], *arrays: jax.Array) -> Contest:
    contenders = {"ours": jitted(ours, *arrays), "jax": jitted(theirs, *arrays)}
    tolerance = 1e-2 if arrays[0].dtype.itemsize == 2 else 1e-4
    return Contest(sum(x.nbytes for x in arrays), contenders, contenders["jax"](), tolerance)


def _product(
    label: str,
    subscripts: str,
    sizes: tuple[int, ...],
    dtype: Any = np.float32,
    into: Any = None,
    draws: tuple[Draw, Draw] = (normal, normal),
) -> Cell:
    def prepare() -> Contest:
        of = dict(zip("nkmb", sizes[::-1], strict=False))
        shapes = [tuple(of[c] for c in word) for word in subscripts.split("->")[0].split(",")]
        arrays = [jnp.asarray(draw(s), dtype) for draw, s in zip(draws, shapes, strict=True)]
        ours, theirs = (
            functools.partial(f, subscripts, preferred_element_type=into)
            for f in (jr.einsum, jnp.einsum)
        )
        return _contest(ours, theirs, *arrays)

    return f"{label} {' × '.join(map(str, sizes))}", prepare


def _convolution(backward: bool) -> Contest:
    def run(convolve: Callable[..., jax.Array], x: jax.Array, w: jax.Array) -> Any:
        numbers = ("NHWC", "HWIO", "NHWC")
        y, pull_back = jax.vjp(lambda *a: convolve(*a, (1, 1), "SAME", None, None, numbers), x, w)
        return pull_back(x) if backward else y

    arrays = (jnp.asarray(normal(s), np.float32) for s in ((32, 56, 56, 64), (3, 3, 64, 64)))
    functions = (functools.partial(run, m.conv_general_dilated) for m in (jr, lax))
    return _contest(*functions, *arrays)


def products(size: int, peers: bool) -> Iterator[Cell]:
    layer, plain, square = (512, 768, 3072), "mk,kn->mn", (1024, 1024, 1024)
    for subscripts in (plain, "mk,nk->mn", "km,kn->mn", "km,nk->mn"):
        yield _product(subscripts, subscripts, layer)
    yield _product(plain, plain, (64, 768, 3072))
    yield _product(plain, plain, (2048, 2048, 2048))
    yield _product("attention", "bmk,bnk->bmn", (96, 128, 64, 128))
    for rows in (1, 8):
        for subscripts in (plain, "mk,nk->mn"):
            yield _product(subscripts, subscripts, (rows, 768, 50257))
    yield _product(plain, plain, (1, 768, 3072))
    for sizes in ((500_000, 3, 3), (100_000, 16, 4), (3, 3, 500_000), (341_968, 8, 1)):
        yield _product(plain, plain, sizes)
    for dtype in (np.float32, np.float64):
        yield _product(f"{jnp.dtype(dtype)} batches", "bmk,bkn->bmn", (200_000, 3, 3, 3), dtype)
    yield _product("a weight's gradient", "km,kn->mn", (256, 32768, 256))
    for dtype in (jnp.bfloat16, jnp.float16, jnp.float64):
        yield _product(jnp.dtype(dtype).name, plain, layer, dtype)
    yield _product("bfloat16 into float32", plain, (2048, 64, 2048), jnp.bfloat16, np.float32)

    awkward: dict[str, Draw] = {
        "rows of zeros": lambda shape: normal(shape) * (RNG.random((shape[0], 1)) < 0.5),
        "one-hot rows": lambda shape: np.eye(shape[1])[RNG.integers(shape[1], size=shape[0])],
        "causal": lambda shape: np.tril(normal(shape)),
    }
    for label, draw in awkward.items():
        yield _product(label, plain, square, draws=(draw, normal))
    both: dict[str, Draw] = {
        "both causal": awkward["causal"],
        "both 2% dense": lambda shape: normal(shape) * (RNG.random(shape) < 0.02),
        "small integers": lambda shape: RNG.integers(-3, 4, shape),
    }
    for label, draw in both.items():
        yield _product(label, plain, square, draws=(draw, draw))
    for label, backward in (("forward", False), ("backward", True)):
        yield (
            f"3 × 3 convolution of 32 × 56 × 56 × 64, {label}",
            functools.partial(_convolution, backward),
        )
    for stride in (2, 4, 8, 16):
        label = f"transposed convolution, kernel and stride {stride}"
        yield label, functools.partial(_transposed, stride, stride)
    yield "transposed convolution, kernel 3 and stride 2", functools.partial(_transposed, 3, 2)


def _transposed(kernel: int, stride: int) -> Contest:
    def run(module: Any, x: jax.Array, w: jax.Array) -> jax.Array:
        padding, numbers = [(kernel - 1, kernel - 1)] * 2, ("NHWC", "HWIO", "NHWC")
        return module.conv_general_dilated(x, w, (1, 1), padding, (stride, stride), None, numbers)

    shapes = (8, 128 // stride, 128 // stride, 64), (kernel, kernel, 64, 32)
    arrays = (jnp.asarray(normal(shape), np.float32) for shape in shapes)
    return _contest(*(functools.partial(run, module) for module in (jr, lax)), *arrays)
