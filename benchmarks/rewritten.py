"""What `reproducible` costs for element-wise functions, linear algebra, FFTs and whole programs."""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import models  # noqa: F401  (it puts the tests' programs on the path)
import numpy as np
from harness import Cell, Contest, jitted
from jax import lax

import jaxreduce as jr


def _both(function: Callable[..., Any], *arrays: Any, tolerance: float = 1e-3) -> Contest:
    given = [jnp.asarray(x) for x in arrays]
    ours, theirs = jitted(jr.reproducible(function), *given), jitted(function, *given)
    return Contest(None, {"ours": ours, "jax": theirs}, theirs(), tolerance)


def _normal(shape: Any, dtype: Any) -> np.ndarray:
    real, imaginary = np.random.default_rng(0).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def functions(size: int, peers: bool) -> Iterator[Cell]:
    def contest(name: str, dtype: Any) -> Contest:
        x = np.random.default_rng(0).uniform(0.01, 0.99, 1 << 22).astype(dtype)
        given = (x, x[::-1]) if name in ("pow", "atan2") else (x + (name == "acosh"),)
        return _both(getattr(lax, name), *given)

    names = """exp expm1 log log1p sin cos tan atan atan2 pow erf tanh logistic sinh cosh asin acos
        asinh acosh atanh cbrt erfc erf_inv lgamma digamma bessel_i0e"""
    for name in names.split():
        for dtype in ("float32", "float64"):
            yield f"{name} {dtype}", functools.partial(contest, name, dtype)


def factorisations(size: int, peers: bool) -> Iterator[Cell]:
    solve = functools.partial(jax.scipy.linalg.solve_triangular, lower=True)
    ways: dict[str, Callable[..., Any]] = {
        "cholesky": jnp.linalg.cholesky,
        "triangular solve": lambda a: solve(a, a[::-1]),
        "solve": lambda a: jnp.linalg.solve(a, a[0] + 1),
        "inv": jnp.linalg.inv,
        "qr": jnp.linalg.qr,
    }

    def contest(name: str, n: int, dtype: Any) -> Contest:
        a = _normal((n, n), dtype)
        return _both(ways[name], a @ a.T / n + np.eye(n, dtype=dtype))

    for name in ways:
        for dtype in ("float32", "float64"):
            for n in (4, 16, 64, 256, 1024, 2048):
                yield f"{name}, {dtype} {n}", functools.partial(contest, name, n, dtype)


def ffts(size: int, peers: bool) -> Iterator[Cell]:
    def contest(name: str, shape: tuple[int, ...], bits: int) -> Contest:
        dtype = f"float{bits}" if name.startswith("r") else f"complex{2 * bits}"
        return _both(getattr(jnp.fft, name), _normal(shape, dtype))

    shapes = [(4096,), (1 << 20,), (10**6,), (10007,), (1024, 1024), (16384, 64), (1000, 97)]
    cases = [("fft", shape) for shape in shapes]
    cases += [("rfft", (1 << 20,)), ("rfft", (1024, 1024)), ("irfft", (1024, 513))]
    cases += [("fft2", (1024, 1024)), ("rfft2", (256, 256)), ("fftn", (64, 64, 64))]
    for name, shape in cases:
        for bits in (32, 64):
            label = f"{name} of {' × '.join(map(str, shape))} float{bits}"
            yield label, functools.partial(contest, name, shape, bits)


def science(size: int, peers: bool) -> Iterator[Cell]:
    """In float64, with the gradient where there is one. It needs the `science` extra."""
    from science import PROGRAMS

    def contest(name: str, size: int) -> Contest:
        run, x = PROGRAMS[name].build(size)
        gradient = jax.value_and_grad(lambda x: (run(x) ** 2).sum())
        contest = _both(gradient if PROGRAMS[name].has_gradient else run, x)
        contest.expected = (
            None  # a long chain magnifies the last bits; the tests compare short ones
        )
        return contest

    for name, program in PROGRAMS.items():
        if importlib.util.find_spec(program.library):
            label = f"{name.replace('_', ' ')} ({program.library})"
            yield label, functools.partial(contest, name, 32)
