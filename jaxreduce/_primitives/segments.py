"""The primitives behind segment reductions: one reduces rows by id, and one looks rows up.

For sums, each is the transpose of the other. Both take a matrix and a vector of ids, and neither
wraps: an id that is negative or too large drops its row, or looks up zeros.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from jaxreduce import _compat
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import KERNELS
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Labels, Result, Signature
from jaxreduce._lowering import exchange, specs
from jaxreduce._lowering.bits import as_integers
from jaxreduce._lowering.ids import as_index
from jaxreduce._lowering.operations import Shard, aligned, stretched
from jaxreduce._lowering.specs import replicated, vary_alike
from jaxreduce._primitives import labelled, stand_ins
from jaxreduce._primitives.base import new_primitive
from jaxreduce._primitives.elementwise import keep
from jaxreduce._primitives.linear import sum_call, total
from jaxreduce._primitives.reduce import Reduce
from jaxreduce._primitives.view import relabelled

MAX_ROWS = 2**31 - 2
ROW, COLUMN, SEGMENT = range(3)


@dataclasses.dataclass(frozen=True)
class BySegment(Reduce):
    """From the data, the ids and perhaps `initial`.

    A label of `vmap` that the ids have gives each problem its own segments. Any other adds columns.
    """

    said_sorted: bool

    def reads_sizes(self, signature: Signature) -> bool:
        return True

    def check(self, signature: Signature, sizes: Mapping[int, Any]) -> None:
        problems, rows, _ = self._labels(signature)
        counts = [math.prod(sizes[n] for n in (*problems, *each)) for each in (rows, [SEGMENT])]
        if any(isinstance(count, int) and count > MAX_ROWS for count in counts):
            raise ValueError(
                f"jaxreduce: {counts[0]} rows into `num_segments`={counts[1]}, counting any "
                f"vmap, are more than the {MAX_ROWS} allowed. Reduce them in pieces."
            )

    def _labels(self, signature: Signature) -> tuple[Labels, Labels, Labels]:
        """Those of the problems, of the rows and of the columns."""
        kept, of_ids = (
            [n for n in signature.results[0].labels if n != SEGMENT],
            signature.operands[1],
        )
        problems = tuple(label for label in kept if label in of_ids)
        return problems, signature.reduced(), tuple(n for n in kept if n not in problems)

    def _on_matrix(self, shard: Shard, values: Sequence[Array], run: Callable[..., Any]) -> Any:
        signature, (data, ids, *initial) = shard.signature, values
        (problems, rows, columns), sizes = self._labels(signature), signature.sizes(values)
        down, across = ([sizes[n] for n in part] for part in ((*problems, *rows), columns))
        data = aligned(data, signature.operands[0], (*problems, *rows, *columns))
        data = stretched(data, (*down, *across)).reshape(math.prod(down), math.prod(across))
        ids = stretched(aligned(ids, signature.operands[1], (*problems, *rows)), tuple(down))
        real, count = (
            shard.is_real((*problems, *rows), ids.shape, rows),
            math.prod(down[: len(problems)]),
        )
        if rearranged := bool(problems) or real is not None:  # dropped rows then stand between
            index = as_index(ids, sizes[SEGMENT])
            index = keep(real, index, -1).reshape(count, math.prod(down[len(problems) :]))
            offsets = lax.broadcasted_iota(np.int32, index.shape, 0) * sizes[SEGMENT]
            ids = keep(index >= 0, index + offsets, -1)
        call = self.call(signature, [0])._replace(
            segments=count * sizes[SEGMENT], said_sorted=self.said_sorted and not rearranged
        )
        found = run(call, data, ids.reshape(data.shape[0]), initial[0] if initial else None)
        labels = (*problems, SEGMENT, *columns)
        shape = [sizes[label] for label in labels]
        return [aligned(x.reshape(shape), labels, signature.results[0].labels) for x in found]

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        def run(call: Call, data: Array, ids: Array, initial: Array | None) -> list[Array]:
            operands = Operands(
                data, ids[:, None], None, None if initial is None else initial[None, None]
            )
            call = call._replace(devices=shard.peers())
            return call.results_from(
                exchange.reduce(shard.platform, call, operands, {}, data.shape)
            )

        return self._on_matrix(shard, values, run)

    def tangent(self, signature: Signature, again: Any, primals: Any, tangents: Any) -> Array:
        assert KERNELS[self.kernel].op == "sum", "the others are inside a `differentiable` function"
        return again(tangents[0], primals[1])

    def transpose(self, signature: Signature, cotangent: Array, *values: Any) -> list[Array | None]:
        """A look-up, under the vmaps that the labels tell of."""
        (of_data, of_ids), (data, ids) = signature.operands, values
        function, labels = look_up, [ROW, COLUMN]
        for label in sorted({*of_data, *of_ids} - {ROW, COLUMN}):
            inner = (
                [n for n in own if n <= label] for own in (signature.results[0].labels, of_ids)
            )
            axes = [own.index(label) if label in own else None for own in inner]
            function, labels = jax.vmap(function, axes), [label, *labels]
        shared = tuple(d for d, label in enumerate(labels) if label not in of_data)
        found = total(function(cotangent, ids), shared)
        return [relabelled(found, tuple(labels), of_data).astype(data.aval.dtype), None]

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        def run(call: Call, data: Array, ids: Array, initial: Array | None) -> list[Array]:
            found = stand_ins.by_index(call, data, as_index(ids, call.segments), initial)
            return lax.psum(found, call.devices) if call.devices else found

        return self._on_matrix(Shard("", signature, {}, {}), values, run)


def reduce_rows(call: Call, data: Array, ids: Array, initial: Any = None) -> Outputs:
    """A kernel's outputs for each of the call's segments. `initial` is a NumPy scalar."""
    values = [
        *specs.shard_rows_alike(data, ids),
        *([] if initial is None else [jnp.asarray(initial)]),
    ]
    shape, names = (call.segments, data.shape[1]), tuple(name for name, _ in call.outputs)
    results = tuple(Result((SEGMENT, COLUMN), shape, dtype.name) for _, dtype in call.outputs)
    operands = ((ROW, COLUMN), (ROW,), ())[: len(values)]
    signature = Signature(operands, results, (SEGMENT,), call.devices)
    operation = BySegment(call.kernel.name, names, (), False, call.ddof, call.said_sorted)
    found = labelled.bind(operation, signature, values, ((None, None),) * len(names))
    return dict(zip(names, found, strict=True))


def sum_rows(
    data: Array,
    ids: Array,
    segments: Any,
    dtype: DType | None = None,
    said_sorted: bool = False,
    devices: tuple[Any, ...] = (),
) -> Array:
    """A sum that goes on over `devices` has no derivative."""
    call = sum_call((0,), data.dtype if dtype is None else dtype, devices)
    return reduce_rows(call._replace(segments=segments, said_sorted=said_sorted), data, ids)[
        "value"
    ]


def look_up(table: Array, ids: Array) -> Array:
    return look_up_p.bind(*vary_alike([replicated(table), ids]))


def wrapped(ids: Array, size: Any) -> Array:
    """Negative ids count from the end."""
    wide = ids if ids.dtype.itemsize >= 4 else ids.astype(np.int32)
    return jnp.where(wide < 0, wide + jnp.asarray(size, wide.dtype), wide)


def _gather(table: Array, ids: Array) -> Array:
    if table.shape[0] == 0:
        return jnp.zeros((ids.shape[0], table.shape[1]), table.dtype)
    index = as_index(ids, table.shape[0])
    sharding = (
        specs.with_spec([jax.typeof(ids)], (*specs.spec_of(ids), None))
        if any(specs.spec_of(ids))
        else None
    )
    rows = table.at[jnp.maximum(index, 0)].get(mode="promise_in_bounds", out_sharding=sharding)
    return keep(index[:, None] >= 0, rows, table.dtype.type(0))


def _lower_look_up(ctx: Any, *values: Any) -> Any:
    def run(table: Array, ids: Array) -> list[Array]:
        gather = functools.partial(_gather, ids=ids)
        return [as_integers(gather, table) if _compat.is_partitioned(ctx) else gather(table)]

    return mlir.lower_fun(run)(ctx, *values)


def _batch_look_up(axis: Any, values: Any, dims: Any) -> tuple[Array, int | None]:
    (table, ids), (table_dim, ids_dim) = values, dims
    if table_dim is None and ids_dim is None:
        return look_up(table, ids), None
    size, width = (size for d, size in enumerate(table.shape) if d != table_dim)
    spec, index, at = list(specs.spec_of(ids)), replicated(ids), ids_dim
    if ids_dim is None:  # the tables stand side by side
        table = jnp.moveaxis(replicated(table), table_dim, 1).reshape(size, axis.size * width)
        found, at = look_up(table, ids).reshape(ids.shape[0], axis.size, width), 1
    else:
        if table_dim is not None:  # they stand end to end
            table = jnp.moveaxis(replicated(table), table_dim, 0).reshape(axis.size * size, width)
            index, problem = as_index(index, size), lax.broadcasted_iota(np.int32, ids.shape, at)
            index = keep(index >= 0, index + problem * size, -1)
        found = look_up(table, index.ravel()).reshape(*ids.shape, width)
    spec[at : at + 1] = [axis.explicit_mesh_axis]
    return specs.shard_leading(found, spec, [*map(jax.typeof, values)]), at


def _looked_up(table: Any, ids: Any) -> Any:
    sharding = specs.with_spec([ids, table], (ids.sharding.spec[0], None))
    return table.update(shape=(ids.shape[0], table.shape[1]), weak_type=False, sharding=sharding)


def _transpose_look_up(cotangent: Any, table: Any, ids: Array) -> list[Any]:
    return [sum_rows(ad.instantiate_zeros(cotangent), ids, table.aval.shape[0]), None]


look_up_p = new_primitive("look_up")
look_up_p.def_abstract_eval(_looked_up)
mlir.register_lowering(look_up_p, _lower_look_up)
batching.fancy_primitive_batchers[look_up_p] = _batch_look_up
ad.defjvp(look_up_p, lambda tangent, table, ids: look_up(tangent, ids), None)
ad.primitive_transposes[look_up_p] = _transpose_look_up
