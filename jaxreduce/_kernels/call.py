"""What is passed to a reduction primitive, and the types of what it gives."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxreduce import _compat
from jaxreduce._arguments import Axes
from jaxreduce._dtypes import DType


class Operands(NamedTuple):
    """Arrays of one rank that broadcast together, or something for each of them."""

    x: Any
    y: Any = None
    mask: Any = None
    initial: Any = None

    def present(self) -> list[Any]:
        return [operand for operand in self if operand is not None]

    def shape(self) -> tuple[int, ...]:
        return lax.broadcast_shapes(*(operand.shape for operand in self.present()))


class Call(NamedTuple):
    """The parameters of a reduction primitive. Results keep the reduced axes, with size 1."""

    op: str  # with `terms`, the name of a kernel
    terms: str
    axes: Axes
    dtypes: tuple[DType, ...]  # of as many of the kernel's outputs as are wanted
    skip_nan: bool = False
    ddof: float = 0.0
    devices: tuple[Any, ...] = ()  # named axes that are reduced too
    roles: tuple[int, ...] = (0,)  # which fields of Operands are given
    # For x, y and the mask, its axes from the outermost in memory. With this, an operand that vmap
    # maps along another axis than the others is read where it lies.
    orders: tuple[Axes, ...] = ()

    @property
    def kernel(self) -> str:
        return f"{self.op}_{self.terms}"

    def operands(self, values: Sequence[Any]) -> Operands:
        given = dict(zip(self.roles, values, strict=True))
        return Operands(*(given.get(role) for role in range(len(Operands._fields))))

    def taking(self, operands: Operands) -> "Call":
        roles = tuple(role for role, operand in enumerate(operands) if operand is not None)
        return self._replace(roles=roles)

    def result_shape(self, operands: Operands) -> tuple[int, ...]:
        return tuple(1 if d in self.axes else size for d, size in enumerate(operands.shape()))


def common_spec(avals: Sequence[Any]) -> tuple[Any, ...]:
    """The explicit mesh axes over which each dimension is split. Larger operands decide first."""
    entries: list[Any] = [None] * avals[0].ndim
    used: set[Any] = set()
    for aval in sorted(avals, key=lambda a: -sum(size != 1 for size in a.shape)):
        for d, entry in enumerate(aval.sharding.spec):
            names = set(mesh_axes(entry))
            if names and aval.shape[d] != 1 and entries[d] is None and not names & used:
                entries[d] = entry
                used |= names
    return tuple(entries)


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """The names in one entry of a PartitionSpec."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def own_spec(spec: Sequence[Any], shape: Sequence[Any]) -> PartitionSpec:
    """The part of a common spec that applies to an operand of this shape."""
    return PartitionSpec(
        *(None if size == 1 else entry for entry, size in zip(spec, shape, strict=True))
    )


def shard_alike(arrays: Sequence[Array]) -> list[Array]:
    """On an explicit mesh, the arrays resharded to one spec."""
    avals = [jax.typeof(x) for x in arrays]
    spec = common_spec(avals)
    wanted = [own_spec(spec, x.shape) for x in arrays]
    return [
        x
        if tuple(aval.sharding.spec) == tuple(own)
        else jax.sharding.reshard(x, with_spec(avals, own))
        for x, aval, own in zip(arrays, avals, wanted, strict=True)
    ]


def with_spec(avals: Sequence[Any], entries: Any) -> Any:
    """A sharding on the mesh of `avals`."""
    sharding = next((a.sharding for a in avals if not a.sharding.mesh.empty), avals[0].sharding)
    return sharding.update(spec=PartitionSpec(*entries))


def result_avals(*avals: Any, call: Call) -> list[Any]:
    shape = call.result_shape(call.operands(avals))
    entries = [None if d in call.axes else entry for d, entry in enumerate(common_spec(avals))]
    like = _compat.invariant_over(avals[0], call.devices)
    sharding = with_spec(avals, entries)
    return [
        like.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)
        for dtype in call.dtypes
    ]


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
