"""Accumulators, map_reduce, and what it costs for a result not to depend on the order."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, jitted
from jax import Array, lax
from reductions import LONG, normal, place

import jaxreduce as jr


def _in_place(update: Callable[..., Any], state: Any, *arguments: Array) -> Callable[[], Any]:
    step, held = jax.jit(update, donate_argnums=0), [state]

    def run() -> None:
        held[0] = jax.block_until_ready(step(held[0], *arguments))

    return run


def _chunk(op: str, dtype: str, gaps: bool, shape: tuple[int, ...], axis: int) -> Contest:
    x = normal(shape, dtype)
    x = jnp.where(x > 2.33, jnp.nan, x) if gaps else x
    empty = jr.Accumulator.zeros_like(x.sum(axis), op)
    contenders = {
        "ours": jitted(lambda acc, x: acc.add(x, axis), empty, x),
        "function": jitted(lambda x: getattr(jr, op)(x, axis), x),
        "jax": jitted(lambda x: getattr(jnp, op)(x, axis), x),
    }
    return Contest(x.nbytes, contenders, None, 0)


def accumulators(size: int, peers: bool) -> Iterator[Cell]:
    """`Accumulator.add`, beside the function that gives the same result."""
    kinds = itertools.product(("sum", "var"), ("float32", "float64"), (False, True), LONG)
    for op, dtype, gaps, layout in kinds:
        label = f"{dtype} {op}{' with NaN' * gaps} {layout}"
        yield label, functools.partial(_chunk, op, dtype, gaps, *place(layout, size, dtype))


def _single_terms() -> Contest:
    x = normal((1 << 22,), np.float32)
    contenders = {
        "ours": _in_place(lambda acc, x: acc.add(x), jr.Accumulator.zeros_like(x), x),
        "rival": _in_place(lambda words: words + 1, jnp.zeros(14 * len(x), np.uint32)),
    }
    return Contest(56 * len(x), contenders, None, 0)


def _mapped(f: Callable[..., Array], shapes: list[tuple[int, ...]]) -> Contest:
    """`f` takes all the arrays, and then a row of each."""
    arrays = [normal(shape, np.float32, at / 4) for at, shape in enumerate(shapes)]

    def plain(*xs: Array) -> Array:
        return jax.vmap(functools.partial(f, xs))(xs).sum()

    contenders = {
        "ours": jitted(lambda *xs: jr.map_reduce(functools.partial(f, xs), xs, axis=None), *arrays),
        "rival": jitted(plain, *arrays),
    }
    expected = jax.jit(plain)(*(x.astype(np.float64) for x in arrays))
    return Contest(sum(x.nbytes for x in arrays), contenders, expected, 1e-5)


def _pair_energy(xs: Any, row: Any) -> Array:
    return lax.rsqrt(sum((mine - all) ** 2 for mine, all in zip(row, xs, strict=True)) + 0.01)


def streams(size: int, peers: bool) -> Iterator[Cell]:
    yield "add a term to 4M outputs, against updating their bytes", _single_terms
    points = [(1 << 24,)]
    cases = {
        "a Gaussian likelihood": (lambda _, r: jax.scipy.stats.norm.logpdf(r[0], 0.3, 1.7), points),
        "a logistic likelihood": (lambda _, r: jax.nn.log_sigmoid(r[0] * r[1]), points * 2),
        "4096² pair energies": (_pair_energy, [(4096,)] * 3),
        "x * y": (lambda _, r: r[0] * r[1], points * 2),
    }
    for label, case in cases.items():
        yield f"map_reduce of {label}, against XLA's fused sum", functools.partial(_mapped, *case)
