"""Reductions over all the leaves of a pytree."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxreduce._families import trees
from jaxreduce._functions import arguments
from jaxreduce._functions.arguments import AxisName
from jaxreduce._functions.boundary import public
from jaxreduce._functions.pairwise import vdot
from jaxreduce._functions.sums import sum as exact_sum
from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering import specs
from jaxreduce._primitives.elementwise import loadable
from jaxreduce._primitives.integers import in_pieces, is_rounded_by


def _loaded(x: Array, dtype: DType) -> Array:
    """The pieces of a 64-bit integer stay doubles."""
    long = dtypes.real_of(x.dtype) == dtypes.FLOAT64
    return loadable(x, np.result_type(dtype, dtypes.FLOAT64) if long else dtype)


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
    wide = dtypes.working(dtype)
    pairs = [
        in_pieces(x, y, wide, 0)[:2]
        if any(is_rounded_by(wide, v.dtype) for v in (x, y))
        else (x, y)
        for x, y in list(zip(xs, ys, strict=True)) or [(jnp.zeros(0, dtype),) * 2]
    ]
    loaded = [tuple(_loaded(x, wide) for x in pair) for pair in pairs]
    return trees.inner(None, loaded, dtype=dtype, devices=devices)


def tree_vdot(a: Any, b: Any, *, axis_name: AxisName | None = None) -> Array:
    """sum(conj(x) * y) over all the leaves x of `a` and y of `b`, rounded once.

    >>> a, b = {"w": jnp.array([3e8, 1.0]), "b": -3e8}, {"w": jnp.ones(2), "b": 1.0}
    >>> print(jr.tree_vdot(a, b))
    1.0
    """
    first, second = jax.tree.structure(a), jax.tree.structure(b)
    if first != second:  # type: ignore[operator]
        raise ValueError(
            f"jr.tree_vdot: `a` has the structure {first}, and `b` has {second}. "
            "Give them one structure."
        )
    return _tree_vdot((a, b), arguments.device_axes("tree_vdot", axis_name))


@public()
def global_norm(
    pytree: Any,
    *,
    dtype: DTypeLike | None = None,
    axis_name: AxisName | None = None,
) -> Array:
    """The 2-norm of all the leaves, rounded once, by default to float32 or the widest leaf's size.

    >>> print(jr.global_norm({"w": jnp.full((2, 2), 200, jnp.float16), "b": jnp.array([300.0])}))
    500.0
    """
    leaves = [arguments.array("global_norm", leaf, "pytree") for leaf in pytree]
    wide = any(dtypes.real_of(leaf.dtype).itemsize == 8 for leaf in leaves)
    result_dtype = arguments.dtype("global_norm", dtype, dtypes.FLOAT64 if wide else dtypes.FLOAT32)
    if not jnp.issubdtype(result_dtype, jnp.floating):
        raise TypeError(
            f"jr.global_norm: `dtype` is {result_dtype}. Pass a real floating-point type, or None."
        )
    devices, leaves = (
        arguments.device_axes("global_norm", axis_name),
        leaves or [jnp.zeros(0, bool)],
    )
    return trees.norm(None, leaves, dtype=result_dtype, devices=devices)["value"]
