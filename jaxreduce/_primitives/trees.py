"""The norm and the inner product of many arrays together. `devices` are named axes."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Outputs
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Labels, Result, Signature
from jaxreduce._lowering import specs
from jaxreduce._lowering.trees import OverLeaves
from jaxreduce._primitives import labelled, linear
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import widen
from jaxreduce._primitives.norms import over_root, root_with_parts

Leaves = Sequence[tuple[Array, ...]]  # the operands of each
leaves_p = labelled.new_labelled("leaves")


def _reduce(operation: str, leaves: Leaves, dtype: DType, count: int, devices: Any) -> list[Array]:
    values, fresh = [x for leaf in leaves for x in leaf], itertools.count()
    wide = any(dtypes.real_of(own).itemsize == 8 for own in (dtype, *(x.dtype for x in values)))
    kernel = find(operation, dtypes.FLOAT64 if wide else dtypes.FLOAT32)
    labels: list[Labels] = []
    for leaf in leaves:
        labels += [tuple(itertools.islice(fresh, leaf[0].ndim))] * len(leaf)
    signature = Signature(tuple(labels), (Result((), (), dtype.name),) * count, devices=devices)
    over = OverLeaves(kernel.name, len(leaves[0]))
    return labelled.bind(leaves_p, over, signature, values, ((),) * count)


def _sum_of_dots(pairs: Leaves, dtype: DType, devices: Any) -> Array:
    """Linear in each operand, for a tangent."""
    shares = [
        linear.dot(x, y, tuple(range(x.ndim)), dtype, devices=devices).reshape(1) for x, y in pairs
    ]
    return linear.total(jnp.concatenate(specs.vary_alike(shares)), (0,))[0]


@differentiable
def norm(
    groups: None, leaves: list[Array], *, dtype: DType, devices: Any, parts: tuple[str, ...] = ()
) -> Outputs:
    found = _reduce("l2_norm", [(x,) for x in leaves], dtype, 1 + len(parts), devices)
    return dict(zip(("value", *parts), found, strict=True))


@norm.derivative
def _(
    groups: None,
    leaves: list[Array],
    tangents: list[Array | None],
    *,
    dtype: DType,
    devices: Any,
    parts: tuple[str, ...] = (),
) -> tuple[Outputs, Outputs]:
    """d norm = the sum over the leaves of dot(x / norm, dx)."""
    run = functools.partial(norm, None, leaves, devices=devices)
    result, found = root_with_parts(run, dtype, parts, ("scaled", "unit"))
    pairs = [
        (over_root(widen(x, dtype), found["scaled"], found["unit"]), widen(dx, dtype))
        for x, dx in zip(leaves, tangents, strict=True)
        if dx is not None
    ]
    tangent = _sum_of_dots(pairs, dtypes.working(dtype), devices)
    return result, {"value": tangent, "scaled": tangent / found["unit"]}


def _conjugate_products(real_part: Any, pairs: Leaves, dtype: DType) -> Array:
    if not dtypes.is_complex(dtype):
        return real_part(pairs)
    turned = [(lax.complex(-x.imag, x.real), y) for x, y in pairs]
    return lax.complex(real_part(pairs), real_part(turned))


@differentiable
def inner(groups: None, pairs: Leaves, *, dtype: DType, devices: Any) -> Array:
    """sum(conj(x) y). The operands are complex if `dtype` is."""
    real = dtypes.real_of(dtype)
    return _conjugate_products(lambda each: _reduce("dot", each, real, 1, devices)[0], pairs, dtype)


@inner.derivative
def _(groups: None, pairs: Leaves, tangents: Any, *, dtype: DType, devices: Any) -> Any:
    moved = [
        (widen(x, dtype), widen(y, dtype))
        for (x, y), (dx, dy) in zip(pairs, tangents, strict=True)
        for x, y in ((dx, y), (x, dy))
        if x is not None and y is not None
    ]
    real = dtypes.real_of(dtypes.working(dtype))
    tangent = _conjugate_products(lambda each: _sum_of_dots(each, real, devices), moved, dtype)
    return inner(None, pairs, dtype=dtype, devices=devices), tangent
