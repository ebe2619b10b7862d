"""The derivative of a reduction in blocks. Both modes evaluate the blocks again.

The tangent of a result is the sum of each term's tangent times a slope. The slope depends on the
term, and on a few statistics of all the terms.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._families.logsumexp import shifted_exp
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._map_reduce.blocks import Arrays, Blocks, added, finished
from jaxreduce._map_reduce.linear_map import linear_map
from jaxreduce._primitives import linear
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import keep, nan_where, ratio, same, times, widen
from jaxreduce._primitives.slopes import sloped, sloped_inner
from jaxreduce._primitives.stored import stored

# Under `reproducible`, the most elements in the gradients of a block's rows.
ROW_GRADIENT_ELEMENTS = 1 << 22


@differentiable
def reduce_blocks(
    groups: None, shared: Arrays, rows: Arrays, *, blocks: Blocks, op: str
) -> dict[int, Array]:
    return dict(enumerate(blocks.reduce(op, shared, rows)))


def reduced(blocks: Blocks, op: str, shared: Any, rows: Arrays) -> Arrays:
    return list(reduce_blocks(None, shared, rows, blocks=blocks, op=op).values())


def _statistics(
    blocks: Blocks, op: str, shared: Arrays, rows: Arrays, results: Arrays
) -> list[Arrays]:
    """Lists with an array for each result, as `_slope` takes them."""

    def of_terms(op: str, term: Callable[..., Array], *given: Arrays) -> Arrays:
        def function(both: Any, block: Arrays) -> Arrays:
            others = (
                [lax.expand_dims(v, axes) for v, axes in zip(each, blocks.axes, strict=True)]
                for each in both[1]
            )
            return list(map(term, blocks.values(both[0], block), *others))

        return reduced(dataclasses.replace(blocks, function=function), op, [shared, given], rows)

    if op in ("sum", "mean", "sum_squares"):
        return []
    if op == "l2_norm":
        # Half precision is too coarse for a slope, and a norm that overflowed needs a unit.
        units = [jnp.where(jnp.isinf(x), 2.0**-64, jnp.ones_like(widen(x))) for x in results]

        def again() -> Arrays:
            return of_terms(op, lambda y, unit: times(widen(y), unit), units)

        if any(x.dtype.itemsize < 4 for x in results):
            return [again(), units]
        overflowed = functools.reduce(jnp.logical_or, (jnp.isinf(x).any() for x in results))
        return [lax.cond(overflowed, again, lambda: results), units]
    fixed = lax.stop_gradient(results)
    if op in ("min", "max"):
        return [fixed, of_terms("sum", lambda y, best: same(widen(y), widen(best)), fixed)]
    if op == "logsumexp":
        shifts = [keep(x != -jnp.inf, widen(x)) for x in fixed]
        return [shifts, of_terms("sum", lambda y, shift: shifted_exp(widen(y), shift), shifts)]
    means = lax.stop_gradient(of_terms("mean", widen))
    return [
        means,
        of_terms("mean", lambda y, mean: widen(y) / 2 - mean / 2, means),
        [widen(x) for x in results],
    ]


def _slope(op: str, count: float, y: Array, *statistics: Array) -> Array:
    if op in ("sum", "mean"):
        return jnp.asarray(1 / max(count, 1) if op == "mean" else 1, y.real.dtype)
    if op == "sum_squares":
        return 2 * y
    if op == "l2_norm":
        return ratio(times(y, statistics[1]), statistics[0])
    if op in ("min", "max"):
        best, ties = statistics
        return nan_where(jnp.isnan(y), same(y, widen(best)) / jnp.maximum(ties, 1).astype(y.dtype))
    if op == "logsumexp":
        return ratio(shifted_exp(y, statistics[0]), statistics[1])
    mean, residual, result = statistics
    halves = (y / 2 - mean / 2) - residual  # which cannot overflow
    return (halves if op == "var" else ratio(halves, result)) * (
        (4 if op == "var" else 2) / max(count, 1)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Tangent:
    """The linear map from the tangents of some arguments to this device's share of the results'."""

    blocks: Blocks
    op: str
    tree: Any  # of the shared arrays, the rows and the statistics
    moving_shared: tuple[int, ...]
    moving_rows: tuple[int, ...]
    floats: tuple[int, ...]  # the results that have a tangent
    count: int  # of the rows on all the devices

    def _of_block(self, fixed: Arrays, block: Arrays) -> tuple[Callable[..., Arrays], Arrays]:
        """The function of the moving arguments, and those arguments."""
        structure: Any
        shared, structure = jax.tree.flatten(self.tree.unflatten(fixed)[0])

        def function(*moving: Array) -> Arrays:
            given, own = iter(moving), (list(shared), list(block))
            for arrays, places in zip(own, (self.moving_shared, self.moving_rows), strict=True):
                for at in places:
                    arrays[at] = next(given)
            found = self.blocks.function(structure.unflatten(own[0]), own[1])
            return [widen(stored(found[at])) for at in self.floats]

        return function, [
            *(shared[at] for at in self.moving_shared),
            *(block[at] for at in self.moving_rows),
        ]

    def _slopes(self, fixed: Arrays, block: Arrays, values: Arrays) -> Arrays:
        slopes, (shared, _, statistics) = [], self.tree.unflatten(fixed)
        if self.op in ("min", "max"):  # beside its derivative, a value may be rounded differently
            alone = self.blocks.values(*lax.stop_gradient((shared, block)))
            values = [widen(alone[at]) for at in self.floats]
        for at, y in zip(self.floats, values, strict=True):
            axes = self.blocks.axes[at]
            count = self.count * math.prod(y.shape[d] for d in axes[1:])
            slopes.append(
                _slope(self.op, count, y, *(lax.expand_dims(each[at], axes) for each in statistics))
            )
        return slopes

    def forward(self, repeating: bool, fixed: Arrays, tangents: Arrays) -> Arrays:
        rows, split = self.tree.unflatten(fixed)[1], len(self.moving_shared)
        axes = [self.blocks.axes[at] for at in self.floats]

        @jax.checkpoint  # for derivatives of higher order
        def step(held: Any, block: Arrays) -> tuple[Any, Arrays]:
            block, of_rows = block[: len(rows)], block[len(rows) :]
            function, moving = self._of_block(fixed, block)
            values, changes = jax.jvp(function, moving, [*tangents[:split], *of_rows])
            terms = list(map(sloped_inner, self._slopes(fixed, block, values), changes))
            return added(held, "sum", terms, axes), []

        def run(rows: Arrays, names: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
            return finished(self.blocks.fold(step, rows)[0], names), []

        return self.blocks.on_shards(run, [*rows, *tangents[split:]])[0]

    def _pulled_back(self, fixed: Arrays, cotangents: Arrays, block: Arrays) -> Arrays:
        function, moving = self._of_block(fixed, block)
        values, pull_back = jax.vjp(function, *moving)
        seeds = []
        for at, y, slope, cotangent in zip(
            self.floats, values, self._slopes(fixed, block, values), cotangents, strict=True
        ):
            seed = sloped(slope.conj(), lax.expand_dims(cotangent, self.blocks.axes[at]))
            seeds.append(linear.broadcast_with(specs.vary_alike([seed, y])[0], y))
        return list(pull_back(seeds))

    def backward(self, repeating: bool, fixed: Arrays, cotangents: list[Array | None]) -> Arrays:
        used = {at: c for at, c in zip(self.floats, cotangents, strict=True) if c is not None}
        of_used = dataclasses.replace(self, floats=tuple(used))
        pull_back = functools.partial(of_used._pulled_back, fixed, list(used.values()))
        blocks, split, (shared, rows, _) = (
            self.blocks,
            len(self.moving_shared),
            self.tree.unflatten(fixed),
        )
        # A block's gradient is rounded. For bits that no split changes, each row gives its own.
        if by_row := repeating and split:
            elements = sum(jax.tree.leaves(shared)[at].size for at in self.moving_shared)
            size = min(blocks.size, ROW_GRADIENT_ELEMENTS // (elements + 1) + 1)
            blocks = dataclasses.replace(blocks, size=size)

        @jax.checkpoint  # for derivatives of higher order
        def step(held: Any, block: Arrays) -> tuple[Any, Arrays]:
            found = jax.vmap(pull_back)([x[:, None] for x in block]) if by_row else pull_back(block)
            of_rows = [x[:, 0] if by_row else x for x in found[split:]]
            return added(held, "sum", found[:split], [(0,) if by_row else ()] * split), of_rows

        def run(rows: Arrays, names: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
            held, of_rows = blocks.fold(step, rows)
            return finished(held, names), of_rows

        of_shared, of_rows = blocks.on_shards(run, rows)
        return [*of_shared, *of_rows]


@reduce_blocks.derivative
def _(
    groups: None, shared: Arrays, rows: Arrays, *changes: Any, blocks: Blocks, op: str
) -> tuple[Any, Any]:
    found = reduce_blocks(None, shared, rows, blocks=blocks, op=op)
    results = list(found.values())
    fixed, tree = jax.tree.flatten((shared, rows, _statistics(blocks, op, shared, rows, results)))
    # A tangent that is zero is None, and every shared array and every row has its place.
    of_shared, of_rows = (
        {at: t for at, t in enumerate(jax.tree.leaves(each, lambda t: t is None)) if t is not None}
        for each in changes
    )
    count = math.prod([*rows[0].shape[: 1 + blocks.stacked], *map(lax.axis_size, blocks.devices)])
    floats = tuple(at for at, x in enumerate(results) if dtypes.is_inexact(x.dtype))
    tangent = _Tangent(blocks, op, tree, tuple(of_shared), tuple(of_rows), floats, count)
    moving = [*of_shared.values(), *of_rows.values()]
    shares = linear_map(tangent.forward, tangent.backward, fixed, moving)
    return found, {
        at: linear.total(share, (), devices=blocks.devices)
        for at, share in zip(floats, shares, strict=True)
    }
