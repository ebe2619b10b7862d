"""Single reductions, on the eight layouts and beyond."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import HAS_TORCH, ON_GPU, Cell, Contest, jitted, native, reads, with_torch
from jax import lax

import jaxreduce as jr
from jaxreduce import _cpu

# The shape and the axis for n elements.
LAYOUTS: dict[str, Callable[[int], tuple[tuple[int, ...], Any]]] = {
    "full": lambda n: ((n,), 0),
    "rows4096": lambda n: ((n // 4096, 4096), 1),
    "rows8": lambda n: ((n // 8, 8), 1),
    "rows3": lambda n: ((n // 3, 3), 1),
    "cols4096": lambda n: ((n // 4096, 4096), 0),
    "cols3": lambda n: ((n // 3, 3), 0),
    "mid": lambda n: ((64, n // 16384, 256), 1),
    "nchw": lambda n: ((n // 65536, 64, 32, 32), (0, 2, 3)),
}
LONG = ("full", "rows4096", "cols4096")
CORE = ("sum", "nansum", "max", "prod", "l2_norm", "logsumexp")

IN_JAX = {
    "l2_norm": lambda x, axis: jnp.linalg.vector_norm(x, axis=axis),
    "logsumexp": jax.nn.logsumexp,
}
IN_NUMPY = {
    "l2_norm": lambda x, axis: np.sqrt(np.square(x).sum(axis)),
    "logsumexp": lambda x, axis: np.log(np.exp(x).sum(axis)),
}
IN_TORCH = {
    "sum": lambda t, x, axis: x.sum(axis),
    "nansum": lambda t, x, axis: x.nansum(axis),
    "nanmean": lambda t, x, axis: x.nanmean(axis),
    "max": lambda t, x, axis: x.amax(axis),
    "prod": lambda t, x, axis: functools.reduce(t.prod, np.atleast_1d(axis).tolist()[::-1], x),
    "l2_norm": lambda t, x, axis: t.linalg.vector_norm(x, dim=axis),
    "logsumexp": lambda t, x, axis: x.logsumexp(axis),
    "var": lambda t, x, axis: x.var(axis, correction=0),
    "argmax": lambda t, x, axis: x.argmax(axis),
}


@functools.lru_cache(1)
def _noise(count: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(count, np.float32)


@functools.partial(jax.jit, static_argnums=3)
def _shift(noise: jax.Array, offset: float, scale: float, dtype: Any) -> jax.Array:
    wide = noise.astype(np.float64)
    return (wide * (scale * 1.000001) + offset).astype(dtype)  # the odd factor fills every bit


def host_noise(shape: Sequence[int]) -> np.ndarray:
    count = math.prod(shape)
    return _noise(1 << max((count - 1).bit_length(), 24))[:count].reshape(shape)


def normal(shape: Sequence[int], dtype: Any, offset: float = 0, scale: float = 1) -> jax.Array:
    return _shift(host_noise(shape), float(offset), float(scale), jnp.dtype(dtype))


def tolerance(dtype: Any) -> float:
    return max(4 * float(jnp.finfo(dtype).eps), 1e-9) if jnp.issubdtype(dtype, jnp.floating) else 0


def place(layout: str, size: int, dtype: Any) -> tuple[tuple[int, ...], Any]:
    return LAYOUTS[layout](size // jnp.dtype(dtype).itemsize)


def contest(name: str, x: jax.Array, axis: Any, peers: bool) -> Contest:
    in_jax = IN_JAX.get(name) or getattr(jnp, name)
    in_numpy = IN_NUMPY.get(name) or getattr(np, name)
    contenders = {
        "ours": jitted(lambda x: getattr(jr, name)(x, axis), x),
        "jax": jitted(lambda x: in_jax(x, axis), x),
        **reads(x),
    }
    host = np.asarray(x)
    if peers and HAS_TORCH and name in IN_TORCH:
        contenders["torch"] = with_torch(lambda t, v: IN_TORCH[name](t, v, axis), x)
    if peers and not ON_GPU and x.dtype != jnp.bfloat16:
        contenders["numpy"] = lambda: in_numpy(host, axis)
    if ON_GPU and (name, x.ndim, x.dtype) == ("sum", 1, np.float32):
        contenders["cub"] = native("cub_sum", x)
    # XLA in float64 is quick, and right to far more digits than the check needs.
    expected = jax.jit(lambda x: in_jax(x.astype(np.float64), axis))(x)
    result = jax.eval_shape(lambda x: getattr(jr, name)(x, axis), x)
    return Contest(x.nbytes, contenders, expected.astype(result.dtype), tolerance(result.dtype))


def grid(
    names: Sequence[str], layouts: Sequence[str], dtype: Any, size: int, peers: bool
) -> Iterator[Cell]:
    def prepare(name: str, layout: str) -> Contest:
        shape, axis = place(layout, size, dtype)
        spread = 1e-4 if name == "prod" else 0.1
        return contest(name, normal(shape, dtype, 1, spread), axis, peers)

    for name in names:
        for layout in layouts:
            if (name, layout) != ("argmax", "nchw"):
                yield (
                    f"{jnp.dtype(dtype)} {name} {layout}",
                    functools.partial(prepare, name, layout),
                )


def core(size: int, peers: bool) -> Iterator[Cell]:
    return grid(CORE, list(LAYOUTS), np.float32, size, peers)


def statistics(size: int, peers: bool) -> Iterator[Cell]:
    return grid(("var", "nanvar", "argmax", "nanmean"), list(LAYOUTS), np.float32, size, peers)


def dtypes(size: int, peers: bool) -> Iterator[Cell]:
    for dtype in (jnp.bfloat16, np.float64):
        yield from grid(("logsumexp", "var"), LONG, dtype, size, peers)


def long_runs(size: int, peers: bool) -> Iterator[Cell]:
    for dtype in (np.float32, np.float64, jnp.bfloat16):
        yield from grid(
            ("sum", "mean", "max", "l2_norm"), (*LONG, "mid", "nchw"), dtype, size, peers
        )


def walks(size: int, peers: bool) -> Iterator[Cell]:
    """Rows read as several streams, beside the same read as one."""

    def prepare(dtype: str, layout: str) -> Contest:
        shape, axis = place(layout, size, dtype)
        found = contest("sum", normal(shape, dtype, 1), axis, False)

        def run(streams: bool, ours: Callable[[], Any] = found.contenders["ours"]) -> Any:
            before = _cpu.stream_rows(streams)
            result = ours()
            _cpu.stream_rows(before)
            return result

        found.contenders |= {"ours": lambda: run(True), "one stream": lambda: run(False)}
        return found

    for dtype in ("float32", "float64"):
        for layout in ("full", "rows4096", "nchw"):
            yield f"{dtype} sum {layout}", functools.partial(prepare, dtype, layout)


def softmax_gradients(shape: Sequence[int], dtype: Any) -> jax.Array:
    return jax.nn.softmax(normal(shape, dtype) * 3).at[:, 11].add(-1)


def worst_case(shape: Sequence[int], axis: int, dtype: Any) -> jax.Array:
    """Exponents that are uniform over the format, in terms that cancel."""
    info, rng = jnp.finfo(dtype), np.random.default_rng(0)
    half = tuple(n // 2 if d == axis else n for d, n in enumerate(shape))
    x = np.ldexp(
        rng.random(half, dtype) + 1, rng.integers(info.minexp, info.maxexp - 1, half, np.int16)
    )
    return jnp.asarray(np.concatenate([x, -x], axis))


def exactness(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(make: Callable[[], jax.Array], axis: int, cancels: bool = False) -> Contest:
        x = make()
        contenders = {
            "ours": jitted(lambda x: jr.sum(x, axis), x),
            "exact=False": jitted(lambda x: jr.sum(x, axis, exact=False), x),
            **reads(x),
        }
        total = jnp.sum(x, axis, np.float64)
        return Contest(
            x.nbytes,
            contenders,
            jnp.zeros_like(total) if cancels else total,
            max(tolerance(x.dtype), 1e-4),
        )

    def cell(
        label: str, make: Callable[..., jax.Array], arguments: Any, axis: int, cancels: bool = False
    ) -> Cell:
        return label, functools.partial(prepare, functools.partial(make, *arguments), axis, cancels)

    for dtype in ("float32", "bfloat16", "float64"):
        for layout in (*LONG, *(("rows3", "rows8", "cols3") if dtype == "float32" else ())):
            shape, axis = place(layout, size, dtype)
            yield cell(f"{dtype} normal {layout}", normal, (shape, dtype), axis)
    rows = (max(size // 4 // 50_257, 1), 50_257)
    yield cell("float32 softmax gradients", softmax_gradients, (rows, "float32"), 1)
    for dtype in ("float32", "float64"):
        for layout in (*LONG, "rows8"):
            shape, axis = place(layout, size, dtype)
            yield cell(f"{dtype} worst case {layout}", worst_case, (shape, axis, dtype), axis, True)


def small(size: int, peers: bool) -> Iterator[Cell]:
    def once(shape: tuple[int, ...]) -> Contest:
        return contest("sum", normal(shape, np.float32, 1), len(shape) - 1, False)

    def in_scan(shape: tuple[int, ...], steps: int) -> Contest:
        x = normal((steps, *shape), np.float32, 1)

        def loop(add_up: Callable[..., jax.Array]) -> Callable[[], Any]:
            start = jnp.zeros(shape[:-1], np.float32)
            return jitted(
                lambda x: lax.scan(lambda c, row: (c + add_up(row, -1), None), start, x)[0], x
            )

        return Contest(
            x.nbytes, {"ours": loop(jr.sum), "jax": loop(jnp.sum)}, x.sum((0, -1), np.float64), 1e-5
        )

    for shape in ((1000,), (65_536,), (64, 1024), (64, 4096), (64, 50_257)):
        yield f"sum of {shape}", functools.partial(once, shape)
    for shape, steps in (((1000,), 1000), ((64, 4096), 50), ((64, 50_257), 10)):
        yield f"{steps} sums of {shape} in a scan", functools.partial(in_scan, shape, steps)


def scaling(size: int, peers: bool) -> Iterator[Cell]:
    for scaled in (size // 2, size * 5):
        for label, prepare in grid(["sum"], LONG, np.float32, scaled, False):
            yield f"{label}, {scaled >> 20} MiB", prepare
