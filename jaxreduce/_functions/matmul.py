"""Matrix products and convolutions. JAX's own functions check the shapes and give the types."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce import _compat
from jaxreduce._families.matmul import contract
from jaxreduce._families.matmul.windows import Window
from jaxreduce._functions import arguments
from jaxreduce._functions.boundary import public
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Labels, Result
from jaxreduce._primitives.elementwise import converted


def multiplicands(values: Sequence[Array], result: DType) -> tuple[list[Array], DType]:
    """The operands, of which none is real if one is complex, and the dtype of their sum."""
    with jax.numpy_dtype_promotion("standard"):
        common = jnp.result_type(
            *(x.astype(dtypes.native(x.dtype)) if x.dtype in dtypes.WIDENED else x for x in values)
        )
    common = common if dtypes.is_inexact(common) else dtypes.working(result)
    dtype = result if dtypes.is_inexact(result) else common
    if dtypes.is_complex(common) or dtypes.is_complex(dtype):
        common, dtype = dtypes.complex_of(common), dtypes.complex_of(dtype)

    def loaded(x: Array) -> Array:
        fits = not dtypes.is_inexact(x.dtype) or dtypes.loads_as(x.dtype, common)
        return x if fits else converted(x, common)

    return [loaded(x) for x in values], dtype


def as_twin_does(
    twin: Callable[..., Array], values: Sequence[Array], exactly: Callable[..., Array]
) -> Array:
    """`exactly(dtype, spec, *operands)`, with the checks and the type of JAX's function.

    Integers are left to that function, which makes no error in them.
    """
    (wanted,) = jax.make_jaxpr(twin)(*values).out_avals
    if not any(dtypes.is_inexact(x.dtype) for x in (*values, wanted)):
        return twin(*values)
    values, dtype = multiplicands(values, wanted.dtype)
    result = exactly(dtype, _compat.partitions(wanted.sharding.spec), *values)
    result = result if dtypes.is_complex(wanted.dtype) else result.real
    result = result.astype(wanted.dtype)
    return _compat.weakly_typed(result) if wanted.weak_type else result


def product(
    lhs: Array,
    left: Labels,
    rhs: Array,
    right: Labels,
    kept: Labels,
    dtype: DType,
    spec: Any,
    devices: Any = (),
) -> Array:
    """As `einsum`: a dimension of size 1 broadcasts."""
    pairs = zip((*left, *right), (*lhs.shape, *rhs.shape), strict=True)
    sizes = dict(sorted(pairs, key=lambda pair: pair[1] != 1))

    def unstretched(x: Array, labels: Labels) -> tuple[Array, Labels]:
        full = [d for d, label in enumerate(labels) if x.shape[d] == sizes[label]]
        return lax.squeeze(x, [d for d in range(x.ndim) if d not in full]), tuple(
            labels[d] for d in full
        )

    result = Result(kept, tuple(sizes[label] for label in kept), dtype.name)
    return contract(
        *unstretched(lhs, left), *unstretched(rhs, right), result, spec, devices=devices
    )


def dot_labels(ranks: Sequence[int], dimension_numbers: Any) -> tuple[Labels, Labels, Labels]:
    """Those of the two operands and of the result."""
    (left_summed, right_summed), (left_batch, right_batch) = (
        [[int(d) for d in side] for side in pair] for pair in dimension_numbers
    )
    shared = dict(zip(right_summed + right_batch, left_summed + left_batch, strict=True))
    left, right = (
        tuple(range(ranks[0])),
        tuple(shared.get(d, ranks[0] + d) for d in range(ranks[1])),
    )
    return left, right, (*left_batch, *(n for n in (*left, *right) if n not in shared.values()))


@public(stores=False)
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: Any = None,
    reduction_order: Any = None,
) -> Array:
    """`jax.lax.dot_general`, with each output rounded once. Flax layers take it as `dot_general=`.

    >>> x, w = jnp.array([[3e8, 1.0, -3e8]]), jnp.ones((3, 2))
    >>> print(jr.dot_general(x, w, (([1], [0]), ([], []))))
    [[1. 1.]]
    """
    values = arguments.array("dot_general", lhs, "lhs"), arguments.array("dot_general", rhs, "rhs")
    twin = functools.partial(
        lax.dot_general,
        dimension_numbers=dimension_numbers,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )

    def exactly(dtype: DType, spec: Any, x: Array, y: Array) -> Array:
        left, right, kept = dot_labels((x.ndim, y.ndim), dimension_numbers)
        return product(x, left, y, right, kept, dtype, spec)

    return as_twin_does(twin, values, exactly)


@public(stores=False)
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
    reduction_order: Any = None,
) -> Array:
    """`jax.numpy.matmul`, with each output rounded once. A row has the same bits in any batch.

    >>> print(jr.matmul(jnp.array([[3e8, 1.0, -3e8]]), jnp.ones((3, 2))))
    [[1. 1.]]
    """
    values = arguments.array("matmul", a), arguments.array("matmul", b, "b")
    twin = functools.partial(
        jnp.matmul, preferred_element_type=preferred_element_type, out_sharding=out_sharding
    )

    def exactly(dtype: DType, spec: Any, x: Array, y: Array) -> Array:
        *batch, row, term, column = range(max(x.ndim, y.ndim, 2) + 1)
        left = (*batch, row, term)[-x.ndim :]
        right = (*batch, term, column)[-y.ndim :] if y.ndim > 1 else (term,)
        kept = tuple(sorted({*left, *right} - {term}))
        return product(x, left, y, right, kept, dtype, spec)

    return as_twin_does(twin, values, exactly)


def _in_groups(
    x: Array, labels: Sequence[int], label: int, group: int, count: int
) -> tuple[Array, Labels]:
    """Splits a dimension into `count` groups."""
    if count == 1:
        return x, tuple(labels)
    d = labels.index(label)
    shape = (*x.shape[:d], count, x.shape[d] // count, *x.shape[d + 1 :])
    return x.reshape(shape), (*labels[:d], group, *labels[d:])


def convolve(
    lhs: Array,
    rhs: Array,
    result: tuple[Any, ...],
    dtype: DType,
    spec: Any,
    devices: Any = (),
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Array:
    """From the result's shape, and the parameters of JAX's primitive."""
    batch, channel, feature, group = range(4)
    if min(window_strides, default=1) < 1:
        raise ValueError(
            f"jr.conv_general_dilated: `window_strides` is {window_strides}. Pass positive numbers."
        )
    if 0 in (rhs.shape[d] for d in dimension_numbers.rhs_spec[2:]):
        raise ValueError(
            f"jr.conv_general_dilated: `rhs` of shape {rhs.shape} is an empty filter. Give it an "
            "element along each spatial dimension."
        )
    steps = zip(window_strides, rhs_dilation, lhs_dilation, padding, strict=True)
    windows = [
        Window(4 + 3 * d, 5 + 3 * d, 6 + 3 * d, int(stride), int(dilation), int(spacing), int(low))
        for d, (stride, dilation, spacing, (low, _)) in enumerate(steps)
    ]
    roles = (
        (batch, channel, *(w.image for w in windows)),
        (feature, channel, *(w.filter for w in windows)),
        (batch, feature, *(w.output for w in windows)),
    )
    left, right, kept = (
        [label for _, label in sorted(zip(places, labels, strict=True))]
        for places, labels in zip(dimension_numbers, roles, strict=True)
    )
    count, spec = feature_group_count * batch_group_count, list(spec)
    shape = [int(size) if isinstance(size, np.integer) else size for size in result]
    if count > 1:
        d = kept.index(feature)
        kept[d:d], shape[d : d + 1], spec[d + 1 : d + 1] = (
            [group],
            [count, shape[d] // count],
            [None],
        )
    found = contract(
        *_in_groups(lhs, left, batch if batch_group_count > 1 else channel, group, count),
        *_in_groups(rhs, right, feature, group, count),
        Result(tuple(kept), tuple(shape), dtype.name),
        spec,
        windows,
        devices,
    )
    return found.reshape(result)


@public(stores=False)
def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """`jax.lax.conv_general_dilated`, with each output rounded once. Padding adds no terms.

    Flax layers take it as `conv_general_dilated=`.

    >>> x, w = jnp.array([[[3e8, 1.0, -3e8, 0.0]]]), jnp.ones((1, 1, 3))
    >>> print(jr.conv_general_dilated(x, w, (1,), "VALID"))
    [[[ 1.e+00 -3.e+08]]]
    """
    name = "conv_general_dilated"
    values = arguments.array(name, lhs, "lhs"), arguments.array(name, rhs, "rhs")
    settings = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    counts = feature_group_count, batch_group_count

    def twin(x: Array, y: Array) -> Array:
        return lax.conv_general_dilated(
            x, y, *settings, *counts, None, preferred_element_type, out_sharding
        )

    def exactly(dtype: DType, spec: Any, x: Array, y: Array) -> Array:
        traced = jax.make_jaxpr(twin)(*values)  # which has the padding as numbers
        (found,) = (e for e in traced.eqns if e.primitive is lax.conv_general_dilated_p)
        return convolve(x, y, traced.out_avals[0].shape, dtype, spec, **found.params)

    return as_twin_does(twin, values, exactly)
