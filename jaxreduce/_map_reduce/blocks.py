"""Reduces the values of a function that is evaluated on a block of rows at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._families.accumulator import records
from jaxreduce._functions import tally
from jaxreduce._functions.accumulator import Accumulator
from jaxreduce._functions.reduce import BY_NAME
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Axes, Operands
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.records import RecordLayout
from jaxreduce._lowering import specs
from jaxreduce._primitives.elementwise import loadable
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.moves import moved
from jaxreduce._primitives.stored import opaque, stored

Arrays = list[Array]


class _Shards:
    """The name of the axis along which the shards of an explicit mesh are stacked."""


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    function: Callable[[Arrays, Arrays], Arrays]  # of the shared arrays and a block of the rows
    axes: tuple[Axes, ...]  # for each of its results
    size: int
    stacked: bool  # the rows have a first axis for the shards
    devices: tuple[Any, ...]

    def values(self, shared: Arrays, block: Arrays) -> Arrays:
        """The function, apart from the code around it. So each pass over a block sees one value."""
        return [*map(stored, self.function(*jax.tree.map(opaque, (shared, block))))]

    def fold(
        self, step: Callable[[Any, Arrays], tuple[Any, Arrays]], rows: Arrays
    ) -> tuple[Any, Arrays]:
        """As `scan`. The first block has the odd rows, and gets None for the carry."""
        count, odd = len(rows[0]), self._odd_rows(rows)
        carry, first = step(None, _block(rows, None, odd))
        if odd == count:
            return carry, first
        carry, rest = lax.scan(
            lambda carry, start: step(carry, _block(rows, start, self.size)),
            carry,
            jnp.arange(odd, count, self.size),
        )
        joined = [
            jnp.concatenate([a, b.reshape(count - odd, *a.shape[1:])])
            for a, b in zip(first, rest, strict=True)
        ]
        return carry, joined

    def loop(self, step: Callable[[Any, Arrays], Any], rows: Arrays) -> Any:
        """As `fold`, for a step that gives only its carry and is never differentiated."""
        odd = self._odd_rows(rows)
        carry = step(None, _block(rows, None, odd))
        if odd == len(rows[0]):
            return carry
        return lax.while_loop(
            lambda state: state[0] < len(rows[0]),
            lambda state: (state[0] + self.size, step(state[1], _block(rows, state[0], self.size))),
            (odd, carry),
        )[1]

    def _odd_rows(self, rows: Arrays) -> int:
        return len(rows[0]) - max(len(rows[0]) - 1, 0) // self.size * self.size

    def on_shards(
        self, run: Callable[[Arrays, tuple[Any, ...]], tuple[Any, Arrays]], rows: Arrays
    ) -> tuple[Any, Arrays]:
        """`run(rows, names)` gives what is merged over those names, and arrays of rows."""
        if not self.stacked:
            return run(rows, ())
        return jax.vmap(lambda own: run(own, (_Shards,)), 0, (None, 0), _Shards)(rows)

    def reduce(self, op: str, shared: Arrays, rows: Arrays) -> Arrays:
        def run(rows: Arrays, names: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
            devices = (*names, *self.devices)
            if 0 < len(rows[0]) <= self.size:
                found = zip(self.values(shared, rows), self.axes, strict=True)
                return [BY_NAME[op](y, axes, axis_name=devices) for y, axes in found], []
            if op == "logsumexp":
                return self._logsumexp(shared, rows, devices), []
            held = self.loop(
                lambda held, block: added(held, op, self.values(shared, block), self.axes), rows
            )
            return finished(held, devices), []

        return self.on_shards(run, rows)[0]

    def _logsumexp(self, shared: Arrays, rows: Arrays, devices: tuple[Any, ...]) -> Arrays:
        """The two reads of reducers/logsumexp.h are two loops."""
        result_dtypes: list[Any] = []

        def values(block: Arrays) -> Arrays:
            found = lax.stop_gradient(self.values(shared, block))
            result_dtypes[:] = [dtypes.inexact_of(y.dtype) for y in found]
            return [loadable(y, dtype) for y, dtype in zip(found, result_dtypes, strict=True)]

        def raise_tops(tops: Arrays | None, block: Arrays) -> Arrays:
            own = [
                _top_two(y, Along(axes)) for y, axes in zip(values(block), self.axes, strict=True)
            ]
            if tops is None:
                return own
            return [
                _top_two(jnp.concatenate(pair), Along((0,))) for pair in zip(tops, own, strict=True)
            ]

        tops = self.loop(raise_tops, rows)
        runners_up = [_top_two(top, Along((0,), devices=devices))[:1] for top in tops]
        layouts = [RecordLayout.of("logsumexp", y.dtype) for y in runners_up]

        def add(held: Arrays | None, block: Arrays) -> Arrays:
            held = held or [
                records.empty(layout, lax.squeeze(y, axes))
                for layout, y, axes in zip(layouts, runners_up, self.axes, strict=True)
            ]
            terms = map(Operands, values(block), runners_up)
            return list(map(records.add_terms, layouts, held, terms, self.axes))

        return [
            records.rounded(
                layout, records.over_devices(layout, held, devices), layout.kernel(), dtype
            )
            for layout, held, dtype in zip(
                layouts, self.loop(add, rows), result_dtypes, strict=True
            )
        ]


def _block(rows: Arrays, start: Array | int | None, size: int) -> Arrays:
    """The first has no `start`."""

    def cut(x: Array, start: Array | None) -> Array:
        if start is None:
            return x[:size]
        return lax.dynamic_slice_in_dim(x, start, size, allow_negative_indices=False)

    return [x if size == len(x) else moved(start, x, by=cut) for x in rows]


def finished(held: list[Accumulator], devices: tuple[Any, ...]) -> Arrays:
    """A sum of integers wraps here, as the plain function's does."""
    return [tally.result(a.tallies.kind, a.tallies.held, None, 0.0, devices) for a in held]


def _top_two(y: Array, groups: Along) -> Array:
    """The runner-up and the peak, along the first axis."""
    dtype = dtypes.working(y.dtype)
    kernel = find("logsumexp", dtype).first_read
    assert kernel
    return jnp.concatenate(
        [*groups.reduce(kernel, dict.fromkeys(kernel.outputs, dtype), y).values()]
    )


def added(
    held: list[Accumulator] | None, op: str, values: Arrays, axes: Sequence[Axes]
) -> list[Accumulator]:
    """An accumulator for each array, with that array added."""

    def start(y: Array, along: Axes) -> Accumulator:
        kept = [d for d in range(y.ndim) if d not in along]
        zeros = jnp.zeros([y.shape[d] for d in kept], y.dtype)
        spec = [specs.spec_of(y)[d] for d in kept]
        return Accumulator.zeros_like(specs.shard_leading(zeros, spec, [jax.typeof(y)]), op)

    held = list(map(start, values, axes)) if held is None else held
    return [each.add(y, along) for each, y, along in zip(held, values, axes, strict=True)]
