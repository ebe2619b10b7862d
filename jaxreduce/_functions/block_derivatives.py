"""The derivative of a reduction in blocks. Both modes evaluate the blocks again.

The tangent of a result is the sum of each term's tangent times a slope. The slope depends on the
term, and on a few statistics of all the terms.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._functions.blocks import Arrays, Blocks, added
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._primitives import linear
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import inner, keep, nan_where, ratio, same, times, widen
from jaxreduce._primitives.linear_map import linear_map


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
            return list(map(term, blocks.function(both[0], block), *others))

        return reduced(dataclasses.replace(blocks, function=function), op, [shared, given], rows)

    if op in ("sum", "mean", "sum_squares"):
        return []
    if op == "l2_norm":
        return [results if all(x.dtype.itemsize >= 4 for x in results) else of_terms(op, widen)]
    fixed = lax.stop_gradient(results)
    if op in ("min", "max"):
        return [fixed, of_terms("sum", lambda y, best: same(widen(y), widen(best)), fixed)]
    if op == "logsumexp":
        shifts = [keep(x != -jnp.inf, widen(x)) for x in fixed]
        return [shifts, of_terms("sum", lambda y, shift: jnp.exp(widen(y) - shift), shifts)]
    means = lax.stop_gradient(of_terms("mean", widen))
    return [
        means,
        of_terms("mean", lambda y, mean: widen(y) - mean, means),
        [widen(x) for x in results],
    ]


def _slope(op: str, count: float, y: Array, *statistics: Array) -> Array:
    if op in ("sum", "mean"):
        return jnp.asarray(1 / max(count, 1) if op == "mean" else 1, y.real.dtype)
    if op == "sum_squares":
        return 2 * y
    if op == "l2_norm":
        return ratio(y, widen(statistics[0]))
    if op in ("min", "max"):
        best, ties = statistics
        return nan_where(jnp.isnan(y), same(y, widen(best)) / jnp.maximum(ties, 1).astype(y.dtype))
    if op == "logsumexp":
        return ratio(jnp.exp(y - statistics[0]), statistics[1])
    mean, residual, result = statistics
    deviations = (y - mean) - residual
    return (
        deviations * (2 / max(count, 1))
        if op == "var"
        else ratio(deviations, result) / max(count, 1)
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
            return [widen(found[at]) for at in self.floats]

        return function, [
            *(shared[at] for at in self.moving_shared),
            *(block[at] for at in self.moving_rows),
        ]

    def _slopes(self, fixed: Arrays, values: Arrays) -> Arrays:
        slopes, statistics = [], self.tree.unflatten(fixed)[2]
        for at, y in zip(self.floats, values, strict=True):
            axes = self.blocks.axes[at]
            count = self.count * math.prod(y.shape[d] for d in axes[1:])
            slopes.append(
                _slope(self.op, count, y, *(lax.expand_dims(each[at], axes) for each in statistics))
            )
        return slopes

    def forward(self, fixed: Arrays, tangents: Arrays) -> Arrays:
        rows, split = self.tree.unflatten(fixed)[1], len(self.moving_shared)
        axes = [self.blocks.axes[at] for at in self.floats]

        @jax.checkpoint  # for derivatives of higher order
        def step(held: Any, block: Arrays) -> tuple[Any, Arrays]:
            function, moving = self._of_block(fixed, block[: len(rows)])
            values, changes = jax.jvp(function, moving, [*tangents[:split], *block[len(rows) :]])
            terms = [
                inner(slope, change) if dtypes.is_complex(slope.dtype) else times(change, slope)
                for slope, change in zip(self._slopes(fixed, values), changes, strict=True)
            ]
            return added(held, "sum", terms, axes), []

        def run(rows: Arrays, names: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
            return [each.result(axis_name=names) for each in self.blocks.fold(step, rows)[0]], []

        return self.blocks.on_shards(run, [*rows, *tangents[split:]])[0]

    def backward(self, fixed: Arrays, cotangents: Arrays) -> Arrays:
        split = len(self.moving_shared)

        @jax.checkpoint  # for derivatives of higher order
        def step(held: Any, block: Arrays) -> tuple[Any, Arrays]:
            function, moving = self._of_block(fixed, block)
            values, pull_back = jax.vjp(function, *moving)
            seeds = []
            for at, y, slope, cotangent in zip(
                self.floats, values, self._slopes(fixed, values), cotangents, strict=True
            ):
                cotangent = lax.expand_dims(cotangent, self.blocks.axes[at])
                seed = (
                    times(slope.conj(), cotangent)
                    if dtypes.is_complex(slope.dtype)
                    else times(cotangent, slope)
                )
                seeds.append(linear.broadcast_with(specs.vary_alike([seed, y])[0], y))
            found = list(pull_back(seeds))
            return added(held, "sum", found[:split], [()] * split), found[split:]

        def run(rows: Arrays, names: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
            held, of_rows = self.blocks.fold(step, rows)
            return [each.result(axis_name=names) for each in held], of_rows

        of_shared, of_rows = self.blocks.on_shards(run, self.tree.unflatten(fixed)[1])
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
    like = jax.make_jaxpr(tangent.forward)(fixed, moving).out_avals
    shares = linear_map(tangent.forward, tangent.backward, fixed, moving, like)
    return found, {
        at: linear.total(share, (), devices=blocks.devices)
        for at, share in zip(floats, shares, strict=True)
    }
