"""Turns the tilings that XLA's partitioner chose into a mesh and PartitionSpecs.

A tiling is an array of device numbers, with one axis for each dimension and perhaps a last one for
replicas. Read a device number as a number of mixed radix: then each digit is an axis of the mesh,
and each dimension is split over some of the digits.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import AbstractMesh


class Digits(NamedTuple):
    """Those of the place values from `low` up to, not including, `high`."""

    low: int
    high: int


def _digits_of(offsets: Sequence[int]) -> list[Digits] | None:
    """The digits that count through these device numbers, most significant first, if any do."""
    found: list[Digits] = []
    left = list(offsets)
    while len(left) > 1 and left[1] > 0:
        step = left[1]
        size = next((i for i, offset in enumerate(left) if offset != i * step), len(left))
        found.insert(0, Digits(step, step * size))
        left = left[::size]
    counted = [sum(n) for n in itertools.product(*(range(0, d.high, d.low) for d in found))]
    return found if counted == list(offsets) else None


def _read(tiling: Any, rank: int) -> list[list[Digits]]:
    """For each dimension, the digits over which it is split."""
    if tiling.is_replicated() or tiling.is_maximal():
        return [[]] * rank
    shape = tiling.tile_assignment_dimensions()

    def read(grid: np.ndarray) -> list[list[Digits] | None]:
        return [
            _digits_of(np.moveaxis(grid, d, 0).reshape(shape[d], -1)[:, 0].tolist())
            for d in range(rank)
        ]

    devices = np.reshape(tiling.tile_assignment_devices(), shape)
    found = read(devices)
    if None in found:  # the same tiles on devices in order, to which XLA then moves them
        found = read(np.arange(devices.size).reshape(shape))
    return [digits or [] for digits in found]


def as_specs(tilings: Sequence[Any], ranks: Sequence[int]) -> tuple[AbstractMesh, list[list[Any]]]:
    """A mesh, and a spec on it for each tiling. One that does not fit the others is left whole."""
    places = {1, *(tiling.num_devices() or 1 for tiling in tilings)}
    splits = []
    for tiling, rank in zip(tilings, ranks, strict=True):
        split = _read(tiling, rank)
        finer = places.union(*(digits for dimension in split for digits in dimension))
        fits = all(high % low == 0 for low, high in itertools.pairwise(sorted(finer)))
        places = finer if fits else places
        splits.append(split if fits else [[]] * rank)

    axes = [Digits(*pair) for pair in itertools.pairwise(sorted(places))][::-1]
    names = {axis: f"jaxreduce_{axis.low}" for axis in axes}

    def entry(dimension: list[Digits]) -> tuple[str, ...] | None:
        return tuple(names[a] for d in dimension for a in axes if d.low <= a.low < d.high) or None

    mesh = AbstractMesh(tuple(axis.high // axis.low for axis in axes), tuple(names.values()))
    return mesh, [[entry(dimension) for dimension in split] for split in splits]
