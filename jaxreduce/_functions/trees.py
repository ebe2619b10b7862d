"""The inner product of two pytrees."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import AxisName
from jaxreduce._functions.boundary import public
from jaxreduce._functions.pairwise import vdot
from jaxreduce._functions.sums import sum as exact_sum
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Operands
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.records import Layout
from jaxreduce._lowering import specs
from jaxreduce._primitives import records
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.elementwise import loadable


def _rounded_once(pairs: list[tuple[Array, Array]], dtype: DType, devices: Any) -> Array:
    layout = Layout.of("squares", dtype)
    held = records.empty(layout, np.zeros(()))
    for x, y in pairs:
        held = records.add_terms(layout, held, Operands(x, y), tuple(range(x.ndim)))
    return records.rounded(
        layout, records.over_devices(layout, held, devices), layout.kernel(), dtype
    )


@differentiable
def _inner(groups: None, xs: list[Array], ys: list[Array], *, dtype: DType, devices: Any) -> Array:
    real, pairs = dtypes.real_of(dtype), list(zip(xs, ys, strict=True))
    if real == dtype:
        return _rounded_once(pairs, dtype, devices)
    alike = [pair for x, y in pairs for pair in ((x.real, y.real), (x.imag, y.imag))]
    crossed = [pair for x, y in pairs for pair in ((x.real, y.imag), (-x.imag, y.real))]
    return lax.complex(*(_rounded_once(each, real, devices) for each in (alike, crossed)))


@_inner.derivative
def _(
    groups: None,
    xs: list[Array],
    ys: list[Array],
    dxs: list[Any],
    dys: list[Any],
    *,
    dtype: DType,
    devices: Any,
) -> tuple[Array, Array]:
    pairs = [*zip(dxs, ys, strict=True), *zip(xs, dys, strict=True)]
    wide = dtypes.working(dtype)
    shares = [
        vdot(x, y, preferred_element_type=wide) for x, y in pairs if x is not None and y is not None
    ]
    tangent = exact_sum(jnp.stack(specs.vary_alike(shares)), axis_name=devices)
    return _inner(None, xs, ys, dtype=dtype, devices=devices), tangent


@public()
def _tree_vdot(pytree: Any, devices: Any) -> Array:
    leaves = [arguments.array("tree_vdot", x, "a` or `b") for x in pytree]
    xs, ys = leaves[: len(leaves) // 2], leaves[len(leaves) // 2 :]
    for x, y in zip(xs, ys, strict=True):
        if x.shape != y.shape:
            raise ValueError(
                f"jr.tree_vdot: a leaf of `a` has shape {x.shape}, and that of `b` has {y.shape}. "
                "Give them one shape."
            )
    dtype = jnp.result_type(*leaves) if leaves else jnp.result_type(float)
    if not dtypes.is_inexact(dtype):
        shares = [vdot(x, y, preferred_element_type=dtype) for x, y in zip(xs, ys, strict=True)]
        return exact_sum(jnp.stack(specs.vary_alike(shares)), dtype=dtype, axis_name=devices)
    xs, ys = ([loadable(x, dtypes.working(dtype)) for x in each] for each in (xs, ys))
    return _inner(None, xs, ys, dtype=dtype, devices=devices)


def tree_vdot(a: Any, b: Any, *, axis_name: AxisName | None = None) -> Array:
    """sum(conj(x) * y) over all the leaves x of `a` and y of `b`, rounded once.

    >>> a, b = {"w": jnp.array([3e8, 1.0]), "b": -3e8}, {"w": jnp.ones(2), "b": 1.0}
    >>> print(jr.tree_vdot(a, b))
    1.0
    """
    trees: list[Any] = [jax.tree.structure(a), jax.tree.structure(b)]
    if trees[0] != trees[1]:
        raise ValueError(
            f"jr.tree_vdot: `a` has the structure {trees[0]}, and `b` has {trees[1]}. "
            "Give them one structure."
        )
    return _tree_vdot((a, b), arguments.device_axes("tree_vdot", axis_name))
