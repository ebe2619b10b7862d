"""JAX's reductions, from ours. Each takes the type of its result, and the primitive's arguments.

A sum also takes named axes, over which it sums in the same rounding.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.cumsum import cumsum_of
from jaxreduce._families.matmul import contract
from jaxreduce._families.matmul.windows import Window
from jaxreduce._functions import extremes, matmul, sums
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.labels import Result
from jaxreduce._primitives.elementwise import by_parts
from jaxreduce._primitives.stand_ins import far_end

Names = tuple[Any, ...]


def reduce_sum(out: Any, devices: Names, x: Array, *, axes: Sequence[int], **_: Any) -> Array:
    return sums.sum(x, tuple(axes), axis_name=devices or None)


def reduce_extreme(
    name: str, out: Any, x: Array, initial: Any = None, *, axes: Sequence[int], **_: Any
) -> Array:
    """XLA's is exact too. But it draws the code before it into a library with another `exp`."""
    start = far_end(name == "min", x.dtype) if initial is None and not x.size else initial
    return getattr(extremes, name)(x, tuple(axes), initial=start)


def _multiplied(out: Any, x: Array, y: Array, product: Any) -> Array:
    (x, y), dtype = matmul.multiplicands((x, y), out.dtype)
    found = product(x, y, dtype, tuple(out.sharding.spec))
    return (found if dtypes.is_complex(out.dtype) else found.real).astype(out.dtype)


def dot_general(
    out: Any, devices: Names, x: Array, y: Array, *, dimension_numbers: Any, **_: Any
) -> Array:
    left, right, kept = matmul.dot_labels((x.ndim, y.ndim), dimension_numbers)
    return _multiplied(
        out,
        x,
        y,
        lambda x, y, dtype, spec: matmul.product(x, left, y, right, kept, dtype, spec, devices),
    )


def convolution(out: Any, devices: Names, x: Array, y: Array, **params: Any) -> Array:
    return _multiplied(
        out,
        x,
        y,
        lambda x, y, dtype, spec: matmul.convolve(x, y, out.shape, dtype, spec, devices, **params),
    )


def cumsum(out: Any, x: Array, *, axis: int, reverse: bool, **_: Any) -> Array:
    return cumsum_of(x, axis, x.dtype, reverse)


def window_sum(
    out: Any,
    x: Array,
    *,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
    **_: Any,
) -> Array:
    """A convolution with ones."""
    settings = zip(
        window_dimensions, window_strides, window_dilation, base_dilation, padding, strict=True
    )
    windows = {
        d: Window(
            d, x.ndim + d, 2 * x.ndim + d, int(stride), int(dilation), int(spacing), int(widths[0])
        )
        for d, (size, stride, dilation, spacing, widths) in enumerate(settings)
        if (size, stride, spacing, *widths) != (1, 1, 1, 0, 0)
    }
    ones = jnp.ones([window_dimensions[d] for d in windows], dtypes.real_of(x.dtype))
    kept = tuple(windows[d].output if d in windows else d for d in range(x.ndim))
    result = Result(kept, tuple(map(int, out.shape)), ones.dtype.name)
    filters = tuple(w.filter for w in windows.values())
    labels, spec = tuple(range(x.ndim)), out.sharding.spec
    return by_parts(
        lambda part: contract(part, labels, ones, filters, result, spec, [*windows.values()]), x
    )


def select_and_scatter_add(
    out: Any,
    source: Array,
    x: Array,
    *,
    select_prim: Any,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> Array:
    """The gradient of a pool: each window's cotangent goes to the first element that it selects."""
    edge = far_end(select_prim is not lax.ge_p, x.dtype)
    padded = lax.pad(x, edge, [(low, high, 0) for low, high in padding])
    spans = [(n - 1) * stride + 1 for n, stride in zip(source.shape, window_strides, strict=True)]
    places = list(np.ndindex(*window_dimensions))
    first, *others = (
        lax.slice(padded, at, np.add(at, spans).tolist(), window_strides) for at in places
    )
    best, chosen = first, jnp.zeros_like(source, np.int32)
    for index, candidate in enumerate(others, 1):
        stays = select_prim.bind(best, candidate)
        best, chosen = jnp.where(stays, best, candidate), jnp.where(stays, chosen, index)

    def share(index: int, at: Sequence[int]) -> Array:
        sides = zip(at, padding, x.shape, spans, window_strides, strict=True)
        widths = [
            (a - low, n - span - a + low, stride - 1) for a, (low, _), n, span, stride in sides
        ]
        return lax.pad(jnp.where(chosen == index, source, 0), source.dtype.type(0), widths)

    return sums.sum(jnp.stack([share(index, at) for index, at in enumerate(places)]), 0)


def own_share(
    total: Array, *, axis_name: Any, scatter_dimension: int, axis_size: int, tiled: bool, **_: Any
) -> Array:
    """What `psum_scatter` leaves to this device."""
    length = total.shape[scatter_dimension] // axis_size
    share = lax.dynamic_slice_in_dim(
        total, lax.axis_index(axis_name) * length, length, scatter_dimension
    )
    return share if tiled else lax.squeeze(share, [scatter_dimension])
