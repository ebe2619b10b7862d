"""One large call of each family, beside jax.numpy, PyTorch, NumPy and a plain read."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from harness import HAS_TORCH, ON_GPU, Cell, Contest, jitted, reads, with_torch
from jax import Array, lax
from reductions import normal

import jaxreduce as jr

WIDTH, WINDOW, SEGMENTS = 4096, 30, 1000


class Ways(NamedTuple):
    """Each takes a matrix, and then what `more` makes of it."""

    ours: Callable[..., Any]
    jax: Callable[..., Any]
    torch: Callable[..., Any]  # it takes the module first
    numpy: Callable[..., Any] | None = None
    more: Callable[[Array], list[Array]] = lambda x: []
    share: int = 1  # of the size


def _along(name: str, axis: int, in_torch: str = "", home: Any = jnp, share: int = 1) -> Ways:
    ours, theirs, in_numpy = (getattr(module, name, None) for module in (jr, home, np))
    return Ways(
        lambda x: ours(x, axis),
        lambda x: theirs(x, axis),
        lambda torch, x: getattr(torch, in_torch or name)(x, axis),
        in_numpy and (lambda x: in_numpy(x, axis)),
        share=share,
    )


def _ids(x: Array, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(count, size=len(x))


def _segments(in_order: bool) -> Ways:
    return Ways(
        lambda x, ids: jr.segment_sum(x, ids, SEGMENTS, in_order),
        lambda x, ids: jax.ops.segment_sum(x, ids, SEGMENTS, in_order),
        lambda _, x, ids: x.new_zeros(SEGMENTS, WIDTH).index_add_(0, ids, x),
        more=lambda x: [jnp.asarray((np.sort if in_order else np.asarray)(_ids(x, SEGMENTS)))],
    )


def _moving_sum(x: Array) -> Array:
    return lax.reduce_window(x, 0.0, lax.add, (1, WINDOW), (1, 1), ((0, 0), (WINDOW - 1, 0)))


FAMILIES = {
    "sum of all": Ways(jr.sum, jnp.sum, lambda _, x: x.sum(), np.sum),
    "sum of rows": _along("sum", 1),
    "sum of columns": _along("sum", 0),
    "max of rows": _along("max", 1, "amax"),
    "var of rows": _along("var", 1),
    "logsumexp of rows": _along("logsumexp", 1, home=jax.nn),
    "softmax of rows": _along("softmax", 1, home=jax.nn),
    "cross_entropy": Ways(
        jr.cross_entropy,
        lambda x, at: jax.nn.logsumexp(x, 1) - jnp.take_along_axis(x, at[:, None], 1)[:, 0],
        lambda torch, x, at: torch.nn.functional.cross_entropy(x, at, reduction="none"),
        more=lambda x: [jnp.asarray(_ids(x, WIDTH))],
    ),
    "cumsum of rows": _along("cumsum", 1),
    "cumsum of columns": _along("cumsum", 0),
    "median of rows": _along("median", 1, share=8),
    "segment_sum, sorted": _segments(True),
    "segment_sum, unsorted": _segments(False),
    f"move_sum of {WINDOW}": Ways(
        lambda x: jr.move_sum(x, WINDOW, 1),
        _moving_sum,
        lambda _, x: x.unfold(1, WINDOW, 1).sum(2),
        share=4,
    ),
    "Accumulator.add": Ways(
        lambda x: jr.Accumulator.zeros_like(x[0]).add(x, 0).result(),
        lambda x: x.sum(0),
        lambda _, x: x.sum(0),
    ),
    "matmul": Ways(
        jr.matmul,
        functools.partial(jnp.matmul, precision="highest"),
        lambda _, x, y: x @ y,
        np.matmul,
        lambda x: [x.T[:, :WIDTH]],
        share=4,
    ),
}


def families(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(ways: Ways) -> Contest:
        x = normal((size // ways.share // 4 // WIDTH, WIDTH), np.float32)
        arrays = [x, *ways.more(x)]
        contenders = {"ours": jitted(ways.ours, *arrays), "jax": jitted(ways.jax, *arrays)}
        if peers and HAS_TORCH:
            contenders["torch"] = with_torch(ways.torch, *arrays)
        if peers and ways.numpy and not ON_GPU:
            contenders["numpy"] = functools.partial(ways.numpy, *map(np.asarray, arrays))
        expected = jax.jit(ways.jax)(x.astype(np.float64), *arrays[1:])
        return Contest(x.nbytes, contenders | reads(x), expected, 1e-6)

    for label, ways in FAMILIES.items():
        yield label, functools.partial(prepare, ways)
