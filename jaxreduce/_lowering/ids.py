"""Indices, as the code around a kernel needs them.

JAX crashes when it refines an exported function's symbolic shapes and finds a broadcast constant
inside shard_map. The exchange of states runs there, so it uses the helpers below, which have none.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def as_index(ids: Array, size: Any) -> Array:
    """The ids as int32, with -1 for those out of range. No conversion wraps one into range."""
    wide = ids if ids.dtype.itemsize >= 4 else ids.astype(np.int32)
    in_range = (wide >= 0) & (wide < jnp.asarray(size, wide.dtype))
    return jnp.where(in_range, wide.astype(np.int32), -1)


def filled(size: int, value: int) -> Array:
    return lax.broadcast(lax.optimization_barrier(np.int32(value)), (size,))


def with_rows(array: Array, places: Array, rows: Array) -> Array:
    """`array` with `rows` in their places. A place out of range is dropped."""
    layout = lax.ScatterDimensionNumbers(tuple(range(1, array.ndim)), (0,), (0,))
    return lax.scatter(array, places[:, None], rows, layout, mode="drop")


def rows_at(matrix: Array, places: Array) -> Array:
    layout = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(matrix, places[:, None], layout, (1, matrix.shape[1]), mode="clip")


def first_set(flags: Array, count: int) -> tuple[Array, Array]:
    """The places of the first `count` flags that are set, and the flags without those.

    Where there are too few, the other places lie past the end.
    """
    (size,), ones = flags.shape, flags.astype(np.int32)
    so_far = lax.reduce_window(
        ones, np.int32(0), lambda a, b: a + b, (size,), (1,), [(size - 1, 0)]
    )
    slots = lax.select(flags, so_far - ones, filled(size, count))
    places = with_rows(filled(count, size), slots, lax.iota(np.int32, size))
    return places, flags & (slots >= filled(size, count))
