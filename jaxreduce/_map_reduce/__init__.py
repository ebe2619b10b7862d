"""A reduction of a function's values that never stores them all."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxreduce import _compat
from jaxreduce._functions import arguments, tally
from jaxreduce._functions.arguments import Axis, AxisName
from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Axes
from jaxreduce._lowering import specs
from jaxreduce._map_reduce.blocks import Arrays, Blocks
from jaxreduce._map_reduce.derivative import reduced

NAME = "map_reduce"
OPS = (*tally.OPS, "logsumexp")
# The elements of a block's largest array. Fewer would not keep two threads busy, and more would
# not stay in cache.
BLOCK_ELEMENTS = 1 << 19
# Each block updates the accumulator, whose record for an output is as large as this many terms.
TERMS_PER_RECORD = 16


def _rows_of(xs: Any) -> tuple[Arrays, Any]:
    leaves, tree = jax.tree.flatten(xs)
    rows = [x if isinstance(x, Array) else arguments.array(NAME, x, "xs") for x in leaves]
    lengths = {x.shape[:1] for x in rows}
    if len(lengths) != 1 or () in lengths or not ffi.is_static(*lengths):
        raise ValueError(
            f"jr.{NAME}: `xs` has arrays of shapes {[x.shape for x in rows]}. Pass at least one, "
            "and give them all a first axis of one known length."
        )
    return rows, tree


def _one_row(x: Array) -> Any:
    aval = jax.typeof(x)
    return aval.update(shape=x.shape[1:], sharding=specs.with_spec([aval], specs.spec_of(x)[1:]))


def _largest_array(jaxpr: Any) -> int:
    inner = (sub for equation in jaxpr.eqns for sub in _compat.jaxprs_in(equation))
    made = (v.aval for equation in jaxpr.eqns for v in equation.outvars)
    sizes = [getattr(aval, "size", 1) for aval in (*(v.aval for v in jaxpr.outvars), *made)]
    return max([1, *sizes, *map(_largest_array, inner)])


def _block_size(batch_size: Any, traced: Any, axes: Sequence[Axes]) -> int:
    if batch_size is None:
        outputs = sum(
            math.prod(n for d, n in enumerate(aval.shape, 1) if d not in own)
            for aval, own in zip(traced.out_avals, axes, strict=True)
        )
        largest = max(_largest_array(traced.jaxpr), *(a.size for a in traced.in_avals))
        return max(max(BLOCK_ELEMENTS, TERMS_PER_RECORD * outputs) // largest, 1)
    if not hasattr(arguments.static(NAME, "batch_size", batch_size), "__index__") or batch_size < 1:
        raise ValueError(
            f"jr.{NAME}: `batch_size` is {batch_size!r}. Pass a positive integer, or None."
        )
    return operator.index(batch_size)


def _by_shard(rows: Arrays) -> Arrays | None:
    """On an explicit mesh, the rows with a first axis for their shards."""
    avals = [jax.typeof(x) for x in rows]
    if not (entry := next(filter(None, (aval.sharding.spec[0] for aval in avals)), None)):
        return None
    shards = math.prod(specs.with_spec(avals, ()).mesh.shape[n] for n in specs.mesh_axes(entry))
    return [
        lax.reshape(
            x,
            (shards, len(x) // shards, *x.shape[1:]),
            out_sharding=specs.with_spec(avals, (entry, None, *specs.spec_of(x)[1:])),
        )
        for x in rows
    ]


def map_reduce(
    f: Callable[[Any], Any],
    xs: Any,
    op: str = "sum",
    *,
    axis: Axis = 0,
    batch_size: int | None = None,
    axis_name: AxisName | None = None,
) -> Any:
    """`reduce(jax.vmap(f)(xs), op, axis)`, with `f` evaluated on a block of rows at a time.

    Nothing large is stored, in the gradient either. The two agree bit for bit where the values of
    `f` do not depend on the block. `f` may be evaluated more than once.

    Args:
        f: A function of one row of `xs`. It returns an array or a pytree of them.
        xs: An array or a pytree of them, with one length along their first axis.
        op: One of the ops of an `Accumulator`, or "logsumexp".
        axis: The axes of `jax.vmap(f)(xs)` to reduce. They include 0, and None means all.
        batch_size: The rows in a block. By default it fits in cache, or is about the size of
            the accumulator if that is larger.
        axis_name: Axes of a `shard_map`, `pmap` or `vmap` to reduce over in the same rounding.

    Returns:
        A pytree like the result of `f`, without the reduced axes.

    Promise:
        It is that of the function that `op` names, for the values that `f` gave.

    Examples:
        >>> x = jnp.array([0.0, 1.0, 3.0])
        >>> print(jr.map_reduce(lambda point: abs(point - x), x, axis=None))
        12.0
    """
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"jr.{NAME}: `op` is {op!r}. Pass one of {', '.join(OPS)}.")
    rows, tree = _rows_of(xs)
    traced, shapes = jax.make_jaxpr(f, return_shape=True)(tree.unflatten(map(_one_row, rows)))
    axes = tuple(arguments.axes(NAME, axis, aval.ndim + 1) for aval in traced.out_avals)
    if any(0 not in each for each in axes):
        raise ValueError(
            f"jr.{NAME}: `axis` is {axis}, which keeps the rows. Include 0, or pass None."
        )
    if op not in ("sum", "mean", "sum_squares", "l2_norm") and any(
        dtypes.is_complex(a.dtype) for a in traced.out_avals
    ):
        raise TypeError(
            f"jr.{NAME}: `op` {op!r} takes no complex values. Return their two parts from `f`."
        )
    if op in ("min", "max") and len(rows[0]) == 0:
        raise ValueError(
            f"jr.{NAME}: `xs` has no rows, and `op` {op!r} has no identity. Pass at least one."
        )
    jaxpr, constants = _compat.with_constants_as_arguments(traced)
    shared = [jnp.asarray(x) for x in constants]

    def function(shared: Arrays, block: Arrays) -> Arrays:
        return jax.vmap(lambda row: jax.core.eval_jaxpr(jaxpr, (), *shared, *row))(block)

    stacked = _by_shard(rows)
    blocks = Blocks(
        function,
        axes,
        _block_size(batch_size, traced, axes),
        bool(stacked),
        arguments.device_axes(NAME, axis_name),
    )
    return jax.tree.unflatten(
        jax.tree.structure(shapes), reduced(blocks, op, shared, stacked or rows)
    )
