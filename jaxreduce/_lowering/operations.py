"""Operations with labelled dimensions, and how their labels are split over a mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec

from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Shape
from jaxreduce._kernels.labels import Labels, Signature
from jaxreduce._lowering import specs
from jaxreduce._lowering.bits import as_bits, from_bits

NO_STAND_IN = (
    "jaxreduce: an Accumulator and map_reduce need our kernels, and this platform has none. Run "
    "them on the CPU, or install with JAXREDUCE_CUDA=ON for a GPU."
)
Split = dict[int, tuple[Any, ...]]  # the mesh axes of each label that has any


class Shard(NamedTuple):
    """What one device knows of an operation. The signature has the shapes of its own results."""

    platform: str
    signature: Signature
    split: Split
    sizes: Mapping[int, Any]  # of the whole

    def peers(self, labels: Labels | None = None) -> tuple[Any, ...]:
        """The named axes over which these labels, or else the reduced ones, are spread."""
        labels = self.signature.reduced() if labels is None else labels
        names = [name for label in labels for name in self.split.get(label, ())]
        names = [*dict.fromkeys((*self.signature.devices, *names))]
        return tuple(name for name in names if lax.axis_size(name) > 1)

    def without_padding(
        self, labels: Labels, shape: Shape, among: Labels, mask: Array | None
    ) -> Array | None:
        """The mask, less what `is_real` excludes."""
        real = self.is_real(labels, shape, among)
        return mask if real is None else real if mask is None else mask & real

    def zeroed_padding(self, x: Array, labels: Labels, among: Labels) -> Array:
        real = self.is_real(labels, x.shape, among)
        return x if real is None else from_bits(jnp.where(real, as_bits(x), 0), x.dtype)

    def is_real(self, labels: Labels, shape: Shape, among: Labels) -> Array | None:
        """False where XLA has padded an uneven shard along one of `among`. None is all true."""
        real = None
        for d, label in enumerate(labels):
            names = self.split.get(label) if label in among else None
            if names and shape[d] * lax.axis_size(names) != self.sizes[label]:
                line = tuple(size if other == d else 1 for other, size in enumerate(shape))
                index = lax.broadcasted_iota(np.int32, line, d)
                inside = index < self.sizes[label] - lax.axis_index(names) * shape[d]
                real = inside if real is None else real & inside
        return real


@dataclasses.dataclass(frozen=True)
class Operation:
    """The settings of an operation. Its fields are numbers, strings and tuples, as JSON has."""

    kinds: ClassVar[dict[str, type["Operation"]]] = {}
    # The bytes that travel for each output whose terms are on several devices.
    state_bytes: ClassVar = 24

    # Which operand of an independent group is repeated, where a sum over a named axis maps none.
    repeated_operand: ClassVar = -1

    # Whether its kernel reads an operand where it lies if the program transposes that first.
    sees_transposes: ClassVar = False

    def __init_subclass__(cls) -> None:
        Operation.kinds[cls.__name__] = cls

    def independent(self, signature: Signature) -> list[range]:
        """Groups of operands that share no reduced label, so that each may use any mesh axis."""
        return [range(len(signature.operands))]

    def check(self, signature: Signature, sizes: Mapping[int, Any]) -> None:
        """Raises an error for what it cannot take, whatever `vmap` has added."""

    def reads_sizes(self, signature: Signature) -> bool:
        """Whether the sizes of the reduced labels must be known inside shard_map."""
        return True

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        """Traces the kernels, and any exchange with the shard's peers."""
        raise NotImplementedError

    def bare_call(self, signature: Signature, avals: Sequence[Any]) -> Callable[..., Any] | None:
        """A lowering rule, if `run` would make one custom call on one CPU device and nothing else.

        Not tracing it halves the cost for a large pytree.
        """
        return None

    def tangent(self, signature: Signature, again: Any, primals: Any, tangents: Any) -> Array:
        """Of a linear operation's one result. `again` binds it anew. A zero tangent is None."""
        raise NotImplementedError(f"{self} is differentiated only inside a `differentiable`.")

    def transpose(self, signature: Signature, cotangent: Array, *values: Any) -> list[Array | None]:
        raise NotImplementedError

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        """The same from XLA's own operations, for a platform without our kernels."""
        raise NotImplementedError(NO_STAND_IN)


def _parts(mesh: Any, names: Sequence[Any]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def choose_split(
    operation: Operation,
    signature: Signature,
    shapes: Sequence[Shape],
    found: Sequence[Sequence[Any]],
    mesh: Any,
) -> Split:
    """From the shapes and specs of the operands and then the results."""
    if len(groups := operation.independent(signature)) == 1:
        return _split_together(signature, shapes, found, mesh)
    split: Split = {}
    for group in groups:
        places = [*group, *range(len(signature.operands), len(shapes))]
        part = signature._replace(operands=tuple(signature.operands[at] for at in group))
        own_shapes, own_specs = [shapes[at] for at in places], [found[at] for at in places]
        split = _split_together(part, own_shapes, own_specs, mesh) | split
    kept = {label for result in signature.results for label in result.labels}
    taken = {name for label in kept for name in split.get(label, ())}
    if any(taken & set(names) for label, names in split.items() if label not in kept):
        return {label: names for label, names in split.items() if label not in kept}
    return split


def _split_together(
    signature: Signature, shapes: Sequence[Shape], found: Sequence[Sequence[Any]], mesh: Any
) -> Split:
    """One operand stays where it is, and the others follow it as far as they can.

    It is the one that leaves a device with the fewest bytes.
    """
    arrays = list(zip(signature.all_labels(), shapes, found, strict=True))

    def led_by(leader: int) -> Split:
        split: Split = {}
        for labels, shape, spec in (arrays[leader], *arrays):
            for label, size, entry in zip(labels, shape, spec, strict=False):
                names, used = specs.mesh_axes(entry), {n for v in split.values() for n in v}
                free = label not in (*split, *signature.whole) and not used & set(names)
                if names and size != 1 and free:
                    split[label] = names
        return split

    def footprint(split: Split) -> float:
        held = [
            math.prod(size if isinstance(size, int) else 1024 for size in shape)
            / _parts(mesh, [name for label in labels for name in split.get(label, ())])
            for labels, shape, _ in arrays
        ]
        exchanges = any(label in split for label in signature.reduced())
        count = len(signature.operands)
        return 4 * sum(held[:count]) + (Operation.state_bytes if exchanges else 4) * sum(
            held[count:]
        )

    leaders = [at for at in range(len(signature.operands)) if any(found[at])]
    return min(map(led_by, leaders or [0]), key=footprint)


def split_specs(signature: Signature, shapes: Sequence[Shape], split: Split) -> list[PartitionSpec]:
    """Of the operands and then the results."""
    return [
        specs.own_spec([split.get(label) for label in labels], shape)
        for labels, shape in zip(signature.all_labels(), shapes, strict=True)
    ]


def on_shards(
    operation: Operation,
    platform: str,
    signature: Signature,
    split: Split,
    sizes: Mapping[int, Any],
    *values: Array,
) -> list[Array]:
    def own(label: int, size: Any) -> Any:
        return -(-size // lax.axis_size(split[label])) if label in split else size

    results = tuple(r._replace(shape=tuple(map(own, r.labels, r.shape))) for r in signature.results)
    return operation.run(
        Shard(platform, signature._replace(results=results), split, sizes), *map(native, values)
    )


def explicitly(
    operation: Operation, platform: str, signature: Signature, wanted: Sequence[Any], *values: Array
) -> list[Array]:
    """For operands whose types say how they are sharded. `wanted` has the results' types."""
    avals = [*map(jax.typeof, values), *wanted]
    mesh = next(aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes)
    shapes, sizes = [aval.shape for aval in avals], signature.sizes(values)
    needed = shapes if operation.reads_sizes(signature) else shapes[len(values) :]
    if not all(map(ffi.is_static, needed)):  # JAX cannot refine a symbolic size in shard_map
        run = functools.partial(on_shards, operation, platform, signature, {}, sizes)
        results = run(*map(specs.replicated, values))
    else:
        split = choose_split(operation, signature, shapes, [a.sharding.spec for a in avals], mesh)
        each = split_specs(signature, shapes, split)
        results = jax.shard_map(
            functools.partial(on_shards, operation, platform, signature, split, sizes),
            mesh=mesh,
            axis_names=set(mesh.explicit_axes),
            in_specs=tuple(each[: len(values)]),
            out_specs=each[len(values) :],
            check_vma=False,
        )(*(specs.shard_leading(x, tuple(s), avals) for x, s in zip(values, each, strict=False)))
    return [
        specs.shard_leading(x, tuple(aval.sharding.spec), avals)
        for x, aval in zip(results, wanted, strict=True)
    ]


def spread_to(x: Array, labels: Labels, wanted: Labels, shape: Shape) -> Array:
    """`x` with its dimensions in the order of `wanted`, and broadcast along those that it lacks."""
    order = sorted(range(x.ndim), key=lambda d: wanted.index(labels[d]))
    places = [wanted.index(labels[d]) for d in order]
    return lax.broadcast_in_dim(jnp.transpose(x, order), shape, places)


def aligned(x: Array, labels: Labels, wanted: Labels) -> Array:
    """As `spread_to`, but what `x` lacks gets size 1. What is not wanted must have that size."""
    if unwanted := [d for d, label in enumerate(labels) if label not in wanted]:
        x, labels = lax.squeeze(x, unwanted), tuple(n for n in labels if n in wanted)
    shape = tuple(x.shape[labels.index(label)] if label in labels else 1 for label in wanted)
    return (
        x if labels == wanted else from_bits(spread_to(as_bits(x), labels, wanted, shape), x.dtype)
    )


def all_aligned(values: Sequence[Array], labels: Sequence[Labels], wanted: Labels) -> list[Array]:
    return [aligned(x, own, wanted) for x, own in zip(values, labels, strict=True)]


def native(x: Array) -> Array:
    return x.astype(dtypes.native(x.dtype))


def stretched(x: Array, shape: Shape) -> Array:
    return x if x.shape == shape else from_bits(jnp.broadcast_to(as_bits(x), shape), x.dtype)


def common_order(operands: Sequence[Labels], kept: Labels) -> Labels:
    """All the labels, with `kept` in their order, and otherwise as the first operand has them."""
    first = operands[0]
    others = dict.fromkeys(n for labels in (kept, *operands) for n in labels if n not in first)
    in_order = iter(kept)
    return tuple(next(in_order) if n in kept else n for n in (*others, *first))


def as_sequences(shape: Shape, axes: Sequence[int]) -> Shape | None:
    """[outer, length, inner], unless a kept dimension stands between two of the axes."""
    long = [d for d in axes if shape[d] != 1]
    first, end = (long[0], long[-1] + 1) if long else (len(shape), len(shape))
    if any(shape[d] != 1 and d not in axes for d in range(first, end)):
        return None
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def for_each_output(
    values: Sequence[Array], labels: Sequence[Labels], kept: Labels, shape: Shape
) -> tuple[Labels, list[Array]]:
    """Terms in one order. The first is repeated for the outputs, if `vmap` maps none of them."""
    order = common_order(labels, kept)
    x, *others = found = all_aligned(values, labels, order)
    own = lax.broadcast_shapes(*(v.shape for v in found))
    whole = tuple(
        (dict(zip(order, own, strict=True)) | dict(zip(kept, shape, strict=False))).values()
    )
    return order, [x if whole == own else stretched(x, whole), *others]
