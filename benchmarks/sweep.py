"""Random calls of every function in the tests' catalogue, to find where we lose."""

import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, jitted
from reductions import host_noise
from segments import make_ids

import jaxreduce as jr
from jaxreduce import _cpu
from jaxreduce._kernels.dtypes import inexact_of

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import catalogue  # noqa: E402
from catalogue import Case, by_id  # noqa: E402

# JAX has no way to take quantiles of many segments.
CASES = [c for c in catalogue.CASES if c.name not in ("segment_median", "segment_quantile")]
COUNT, LEAST_BYTES = 1000, 64 << 10
FLOATS = ("float32", "float32", "float32", "bfloat16", "float16", "float64")
OTHERS = ("complex64", "complex128", "int32", "int64", "int8", "uint8", "int16", "bool")
MANY_AXES = {
    str(case) for case in CASES if case.arguments is Case.arguments and "arg" not in case.name
} - {"psum", "pmean"}
DATA = ("normal", "normal", "normal", "NaN", "zeros", "ties", "cancelling")
# The tests force several blocks on map_reduce.
OURS = {"map_reduce": lambda xs: jr.map_reduce(lambda row: row, xs)}


def _float_norm(x: jax.Array, **options: Any) -> jax.Array:
    """For integers, JAX truncates 1 / ord to 0, and so gives 1 without reading them."""
    return jnp.linalg.vector_norm(x.astype(inexact_of(x.dtype)), **options)


TWINS: dict[str, Callable[..., Any]] = {
    "segment_prod": jax.ops.segment_prod,
    "vector_norm": _float_norm,
    "l3_norm": lambda x, axis: _float_norm(x, axis=axis, ord=3),
}


def draw_shape(rng: np.random.Generator, count: float) -> tuple[int, ...]:
    """A third of the shapes have one long axis among several short ones."""
    if rng.random() < 1 / 3:
        short = rng.choice([2, 3, 4, 5, 7, 8, 16], rng.integers(1, 5)).tolist()
        short.insert(rng.integers(len(short) + 1), max(2, math.ceil(count / math.prod(short))))
        return tuple(short)
    shares = rng.dirichlet(np.ones(rng.integers(1, 5)))
    return tuple(max(2, math.ceil(count**share)) for share in shares)


def make_data(kind: str, shape: tuple[int, ...], axis: int, dtype: Any, near_one: bool) -> Any:
    noise = host_noise(shape).astype(np.float64) * 1.000001  # the odd factor fills every bit
    if not jnp.issubdtype(dtype, jnp.inexact):
        x = noise * (2 if kind == "ties" else 30) * (noise > 2.7 if kind == "zeros" else 1)
        return x > 0 if dtype == "bool" else x.astype(np.int32).astype(dtype)
    x = 1 + noise / 1000 if near_one else noise
    if kind == "NaN":
        x = np.where(noise > 2.33, np.nan, x)
    elif kind == "zeros":
        x = np.where(noise > 0, x, 0)
    elif kind == "ties":
        x = np.round(x)
    elif kind == "cancelling":
        x = x * np.exp2(np.round(2 * np.roll(noise, 1)))
        x = x - np.flip(x, axis)
    return (x + 1j * np.flip(x - near_one) if "complex" in dtype else x).astype(jnp.dtype(dtype))


def bind(function: Callable[..., Any], call: Any, gradient: bool) -> Callable[[], Any]:
    """Every array is an argument of the program, so that XLA folds no constants."""
    leaves, tree = jax.tree.flatten(call)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray | jax.Array)]

    def run(*arrays: jax.Array) -> Any:
        given = dict(zip(places, arrays, strict=True))
        arguments, options = tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return function(*arguments, **options)

    def pull_back(cotangent: Any, x: jax.Array, *others: jax.Array) -> Any:
        value, back = jax.vjp(lambda x: run(x, *others), x)
        return value, back(cotangent)

    arrays = [jnp.asarray(leaves[i]) for i in places]
    if not gradient:
        return jitted(run, *arrays)
    cotangent = jax.tree.map(
        lambda v: jnp.asarray(host_noise(v.shape).astype(v.dtype)), jax.eval_shape(run, *arrays)
    )
    return jitted(pull_back, cotangent, *arrays)


def calls_of(case: Case, axis: Any, ids: Any, masked: bool, x: Any) -> list[Any]:
    """Our function and JAX's, each with its arguments."""
    if case.arguments is by_id:
        call: Any = (x, make_ids(ids[0], len(x), ids[1]), ids[1]), {}
    elif case.name == "take":
        call = (x, make_ids(ids[0], x.shape[axis], x.shape[axis]), axis), {}
    else:
        where = host_noise(x.shape) > -1 if masked else None
        call = case(x, axis, where, lambda *arguments, **options: (arguments, options))
    return [(OURS.get(case.name, case.ours), call), (TWINS.get(case.name, case.twin), call)]


def prepare(calls: Callable[..., Any], x_of: Callable[[], jax.Array], gradient: bool) -> Contest:
    x = x_of()
    ours, theirs = (bind(*pair, gradient) for pair in calls(x))
    contenders = {"ours": ours, "jax": theirs}
    before = _cpu.counters()["redone"]
    outputs = jax.tree.leaves(contenders["ours"]())[0].size
    mostly_slow = 2 * (_cpu.counters()["redone"] - before) > outputs
    # JAX is no judge of such data. The tests check these functions against exact arithmetic.
    return Contest(x.nbytes, contenders, None, 0, "slow path" if mostly_slow else "")


def draw(rng: np.random.Generator, size: int) -> Cell | None:
    case = CASES[rng.integers(len(CASES))]
    dtype = str(rng.choice(FLOATS if rng.random() < 0.7 else OTHERS))
    count = 2 ** rng.uniform(math.log2(LEAST_BYTES), math.log2(size)) / jnp.dtype(dtype).itemsize
    shape, kind = draw_shape(rng, count), str(rng.choice(DATA))
    first = int(rng.integers(len(shape)))
    axis: Any = first
    if str(case) in MANY_AXES and rng.random() < 0.4:
        axis = tuple(d for d in range(len(shape)) if d == first or rng.random() < 0.5)
    is_real = dtype in FLOATS
    gradient = is_real and bool(case.formula) and case.name != "segment_prod" and rng.random() < 0.3
    masked = case.takes("where") and not case.rival and rng.random() < 0.1
    ids = str(rng.choice(["uniform", "zipf", "sorted"])), 0
    place = f"axis {axis}"
    if case.arguments is by_id:
        width = int(rng.choice([1, 1, 1, 2, 3, 4, 9, 16, 64, 300]))
        shape, first = (math.ceil(count / width), width), 0
        ids = ids[0], math.ceil((2 * shape[0]) ** rng.uniform(0.1, 1))
        place = "{} into {}".format(*ids)
    x_of = functools.partial(make_data, kind, shape, first, dtype, "prod" in case.name)
    words = ["gradient of"] * gradient + ["masked"] * masked + [case, kind, dtype, shape, place]
    if "complex" in dtype and "arg" in case.name:
        return None  # JAX fails on these only when it lowers them
    calls = functools.partial(calls_of, case, axis, ids, masked)
    try:
        for function, (arguments, options) in calls(
            np.broadcast_to(np.zeros((), jnp.dtype(dtype)), shape)
        ):
            jax.eval_shape(functools.partial(function, *arguments, **options))
    except (TypeError, ValueError, OverflowError):
        return None  # one of the two does not take this dtype
    return " ".join(map(str, words)), functools.partial(prepare, calls, x_of, gradient)


def sweep(size: int, peers: bool) -> Iterator[Cell]:
    """The environment variable SWEEP_SEED chooses the cases."""
    rng = np.random.default_rng(int(os.environ.get("SWEEP_SEED", 0)))
    cells = filter(None, iter(lambda: draw(rng, size), ()))
    return (next(cells) for _ in range(COUNT))
