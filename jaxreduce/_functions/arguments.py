"""Checks and normalises the arguments of public functions. `name` is the function's, for errors."""

import dataclasses
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Axes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._lowering.specs import shard_alike
from jaxreduce._primitives.elementwise import loadable
from jaxreduce._primitives.groups import Along
from jaxreduce._primitives.view import view

Axis = int | Sequence[int] | None
AxisName = Hashable | Sequence[Hashable]


def _check_supported(name: str, argument: str, dtype: DType) -> None:
    if dtype not in dtypes.SUPPORTED:
        raise TypeError(
            f"jr.{name}: `{argument}` has the unsupported dtype {dtype}. Convert it to bool, or "
            "to one of JAX's integer, floating-point or complex types."
        )


def array(name: str, value: Any, argument: str = "a") -> Array:
    if not isinstance(value, Array):
        if not isinstance(value, np.ndarray | np.generic | int | float | complex) and not hasattr(
            value, "__jax_array__"
        ):
            raise TypeError(
                f"jr.{name}: `{argument}` must be an array or a scalar, not "
                f"{type(value).__name__}. Convert it with jnp.asarray."
            )
        if isinstance(value, np.ndarray | np.generic):
            _check_supported(name, argument, value.dtype)
        value = jnp.asarray(value)
    _check_supported(name, argument, value.dtype)
    return value


def integers(name: str, value: Any, argument: str) -> Array:
    ids = array(name, value, argument)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"jr.{name}: `{argument}` has dtype {ids.dtype}. Pass integers.")
    return ids.astype(dtypes.native(ids.dtype))


def dtype(name: str, value: DTypeLike | None, default: DType) -> DType:
    if value is None:
        return default
    try:
        requested = jnp.dtype(value)
    except TypeError as error:
        raise TypeError(
            f"jr.{name}: `dtype` is {value!r}. Pass a dtype such as jnp.float32, or None."
        ) from error
    _check_supported(name, "dtype", requested)
    # This warns, as jax.numpy does, when x64 is off and the dtype has to shrink.
    return (
        requested
        if requested == jax.dtypes.canonicalize_dtype(requested)
        else jnp.zeros((), value).dtype
    )


def accumulator(name: str, value: DTypeLike | None, source: DType, promote: bool = True) -> DType:
    """The dtype of a sum or a product of `source`. Booleans are always promoted."""
    promotes = promote or source.kind == "b"
    return dtype(name, value, dtypes.promote_integers(source) if promotes else source)


def no_out(name: str, out: object) -> None:
    if out is not None:
        raise NotImplementedError(
            f"jr.{name}: `out` is not supported, since JAX arrays are immutable. "
            f"Got {type(out).__name__}; leave it out and use the returned array."
        )


def static(name: str, argument: str, value: Any) -> Any:
    """`value`, which must be known when tracing."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer):
            raise jax.errors.ConcretizationTypeError(
                leaf,
                f"jr.{name}: `{argument}` is traced, but it must be known when tracing. "
                "Pass a Python value, or list the argument in jit's static_argnums.",
            )
    return value


def one_axis(name: str, axis: Any, rank: int, argument: str = "axis") -> int:
    static(name, argument, axis)
    try:
        index = operator.index(axis)
    except TypeError as error:
        raise TypeError(
            f"jr.{name}: `{argument}` has {axis!r} where an axis belongs. Pass an integer."
        ) from error
    if not -rank <= index < rank:
        fix = f"Pass one from {-rank} to {rank - 1}." if rank else "Pass None."
        raise ValueError(
            f"jr.{name}: `{argument}` {index} is out of bounds for an array of {rank} "
            f"dimensions. {fix}"
        )
    return index % rank


def listed_axes(name: str, axis: Any, rank: int) -> list[int]:
    if static(name, "axis", axis) is None:
        return list(range(rank))
    listed = axis if isinstance(axis, Sequence) or np.ndim(axis) > 0 else [axis]
    found = [one_axis(name, entry, rank) for entry in listed]
    if len(set(found)) < len(found):
        raise ValueError(f"jr.{name}: `axis` has a duplicate value in {axis}. Name each axis once.")
    return found


def axes(name: str, axis: Any, rank: int) -> Axes:
    return tuple(sorted(listed_axes(name, axis, rank)))


def device_axes(name: str, axis_name: AxisName | None) -> tuple[Hashable, ...]:
    if axis_name is None:
        return ()
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    if len(set(names)) < len(names):
        raise ValueError(f"jr.{name}: `axis_name` has a duplicate in {names}. Name each axis once.")
    for entry in names:
        try:
            lax.axis_size(entry)
        except NameError as error:
            raise NameError(
                f"jr.{name}: `axis_name` {entry!r} is unbound. Call this inside a shard_map, pmap "
                "or vmap that names the axis."
            ) from error
    return names


def over_devices(name: str, groups: Along, axis_name: AxisName | None) -> Along:
    return dataclasses.replace(groups, devices=device_axes(name, axis_name))


def with_rank(x: Array, rank: int) -> Array:
    return view(x, [*[None] * (rank - x.ndim), *range(x.ndim)])


def broadcast_shape(name: str, **operands: Array) -> tuple[int, ...]:
    try:
        return lax.broadcast_shapes(*(x.shape for x in operands.values()))
    except ValueError as error:
        shapes = " and ".join(f"`{key}` of shape {x.shape}" for key, x in operands.items())
        raise ValueError(
            f"jr.{name}: {shapes} do not broadcast. Make their trailing dimensions equal, or 1."
        ) from error


def mask(name: str, where: ArrayLike | None, **operands: Array) -> Array | None:
    if where is None:
        return None
    where = array(name, where, "where")
    if where.dtype != bool:
        raise ValueError(
            f"jr.{name}: `where` must be a boolean array, but has dtype {where.dtype}. "
            "Pass a comparison, or where.astype(bool)."
        )
    rank = max(x.ndim for x in operands.values())
    if len(broadcast_shape(name, **operands, where=where)) > rank:
        raise ValueError(
            f"jr.{name}: `where` of shape {where.shape} has more dimensions than the {rank} of "
            "the input. Broadcast the input first."
        )
    return with_rank(where, rank)


def operands(
    name: str, axis: Axis, where: ArrayLike | None, **given: Array
) -> tuple[Along, list[Array]]:
    """The operands at one rank and one sharding. They are not broadcast: the kernels do that."""
    rank = len(broadcast_shape(name, **given))
    reduced, kept = axes(name, axis, rank), mask(name, where, **given)
    arrays = [with_rank(x, rank) for x in given.values()]
    if kept is None:
        return Along(reduced), shard_alike(arrays)
    *arrays, kept = shard_alike([*arrays, kept])
    return Along(reduced, kept), arrays


def terms(
    name: str,
    a: ArrayLike,
    axis: Axis,
    where: ArrayLike | None,
    out: object = None,
    axis_name: AxisName | None = None,
) -> tuple[Along, Array]:
    """The arguments that nearly every reduction has."""
    no_out(name, out)
    groups, (x,) = operands(name, axis, where, a=array(name, a))
    return over_devices(name, groups, axis_name), x


def without_nan(groups: Along, x: Array, dtype: DType) -> Along:
    """The groups without the NaNs of `x`, for a kernel that reads it as `dtype`."""
    if not dtypes.is_inexact(x.dtype):
        return groups
    # A kernel skips what is NaN after conversion, and part by part.
    if (
        dtypes.is_complex(x.dtype)
        or not jnp.issubdtype(dtype, jnp.floating)
        or dtype in dtypes.WIDENED
    ):
        return groups.only(~jnp.isnan(x))
    return dataclasses.replace(groups, skip_nan=True)


def squeeze(result: Array, groups: Along, keepdims: bool | None) -> Array:
    return result if keepdims or not groups.axes else lax.squeeze(result, groups.axes)


def initial(name: str, value: ArrayLike | None, target: DType, rank: int) -> Array | None:
    if value is None:
        return None
    if isinstance(value, int | float | complex):
        value = lax.convert_element_type(value, target)
    x = array(name, value, "initial")
    if x.ndim:
        raise ValueError(
            f"jr.{name}: `initial` must be a scalar, but has shape {x.shape}. "
            "Use jax.vmap to give each output its own."
        )
    x = loadable(x, target) if dtypes.is_inexact(target) else x.astype(target)
    return with_rank(x, rank)
