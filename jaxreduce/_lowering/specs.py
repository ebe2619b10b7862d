"""How the operands and the results of a call are sharded."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxreduce import _compat
from jaxreduce._kernels.call import Shape


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """The names in one entry of a PartitionSpec."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def spec_of(x: Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(x).sharding.spec)


def common_spec(avals: Sequence[Any]) -> tuple[Any, ...]:
    """The explicit mesh axes over which each dimension is split. Larger operands decide first."""
    entries: list[Any] = [None] * avals[0].ndim
    used: set[Any] = set()
    for aval in sorted(avals, key=lambda aval: -sum(size != 1 for size in aval.shape)):
        for d, entry in enumerate(aval.sharding.spec):
            names = set(mesh_axes(entry))
            if names and aval.shape[d] != 1 and entries[d] is None and not names & used:
                entries[d] = entry
                used |= names
    return tuple(entries)


def own_spec(spec: Sequence[Any], shape: Shape) -> PartitionSpec:
    """The part of a common spec that applies to an operand of this shape."""
    return PartitionSpec(
        *(None if size == 1 else entry for entry, size in zip(spec, shape, strict=True))
    )


def with_spec(avals: Sequence[Any], entries: Any) -> Any:
    """A sharding on the mesh of `avals`."""
    sharding = next((a.sharding for a in avals if not a.sharding.mesh.empty), avals[0].sharding)
    return sharding.update(spec=PartitionSpec(*entries))


def shard_alike(arrays: Sequence[Array]) -> list[Array]:
    """On an explicit mesh, the arrays resharded to one spec."""
    avals = [jax.typeof(x) for x in arrays]
    if not any(spec := common_spec(avals)):
        return list(arrays)
    wanted = [own_spec(spec, x.shape) for x in arrays]
    return [
        x if spec_of(x) == tuple(own) else jax.sharding.reshard(x, with_spec(avals, own))
        for x, own in zip(arrays, wanted, strict=True)
    ]


def shard_leading(x: Array, entries: Sequence[Any], beside: Sequence[Any] = ()) -> Array:
    """On an explicit mesh, `x` with its first dimensions split so, and the others whole.

    The mesh is its own, or else that of the types `beside` it.
    """
    wanted = (*entries, *[None] * x.ndim)[: x.ndim]
    if spec_of(x) == wanted or not any((*wanted, *spec_of(x))):
        return x
    return jax.sharding.reshard(x, with_spec([jax.typeof(x), *beside], wanted))


def replicated(x: Array) -> Array:
    return shard_leading(x, ())


def shard_rows_alike(*arrays: Array) -> list[Array]:
    """On an explicit mesh, the arrays split by their rows alone, as the first such one is."""
    avals = [jax.typeof(x) for x in arrays]
    entry = next(
        (aval.sharding.spec[0] for aval in avals if aval.ndim and aval.sharding.spec[0]), None
    )
    return [shard_leading(x, [entry], avals) for x in arrays]


def vary_alike(arrays: Sequence[Array], also: Collection[Any] = ()) -> list[Array]:
    """Inside shard_map, the arrays cast to vary over the same mesh axes."""
    varying = [_compat.varying(jax.typeof(x)) for x in arrays]
    manual = jax.sharding.get_abstract_mesh().manual_axes
    union = [name for name in manual if name in also or any(name in v for v in varying)]
    missing = [tuple(name for name in union if name not in v) for v in varying]
    return [
        lax.pcast(x, names, to="varying") if names else x
        for x, names in zip(arrays, missing, strict=True)
    ]


def on_their_mesh(values: Sequence[Any]) -> AbstractContextManager[Any]:
    """Makes the explicit mesh of these arrays current, if none is. Splitting needs that."""
    meshes = (jax.typeof(x).sharding.mesh for x in values if isinstance(x, Array))
    own = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    is_needed = jax.sharding.get_abstract_mesh().empty
    return jax.sharding.use_abstract_mesh(own) if own and is_needed else nullcontext()
