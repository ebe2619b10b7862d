"""Quantile, as one device runs them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Axes, Call, Operands
from jaxreduce._kernels.catalogue import find
from jaxreduce._kernels.labels import Labels, Signature
from jaxreduce._lowering.bits import from_order_keys, order_keys
from jaxreduce._lowering.operations import (
    Operation,
    Shard,
    aligned,
    as_sequences,
    common_order,
    spread_to,
    stretched,
)
from jaxreduce._primitives.integers import in_two, is_long_integer


def sort_floats(x: Array, absent: Array, *others: Array) -> list[Array]:
    """Along axis 1, with NaN for what is absent, at the end. The others decide ties."""
    keys = order_keys(x)
    keys = jnp.where(absent, jnp.iinfo(keys.dtype).max, keys)
    keys, *rest = lax.sort((keys, *others), 1, is_stable=False, num_keys=1 + len(others))
    return [from_order_keys(keys, x.dtype), *rest]


def exact_sums(platform: str, operation: str, x: Array, y: Array, axes: Axes, dtype: Any) -> Array:
    """The "dot" or the "average" of doubles, without the axes."""
    call = Call(find(operation, dtypes.FLOAT64), axes, (("value", jnp.dtype(dtype)),))
    return lax.squeeze(ffi.reduce(platform, call, Operands(x, y))[0], axes)


def _of_long_integers(platform: str, operands: Operands[Array], found: list[Array]) -> Array:
    """From what their nearest doubles gave. Two that round alike hold the value between them."""
    (x, _, mask, _), (value, lower, upper, fraction) = operands, found
    info, counts = jnp.iinfo(x.dtype), True if mask is None else mask

    def exactly() -> Array:
        at_lower, at_upper = (counts & (x.astype(np.float64) == v[:, :, None]) for v in found[1:3])
        a = in_two(lax.reduce_max(jnp.where(at_lower, x, x.dtype.type(info.min)), (2,)))
        b = in_two(lax.reduce_min(jnp.where(at_upper, x, x.dtype.type(info.max)), (2,)))
        weights = [w for w in (jnp.ones_like(fraction), -fraction, fraction) for _ in range(2)]
        terms = jnp.stack([*a, *a, *b]), jnp.stack(weights)
        return jnp.where(
            lower < upper, exact_sums(platform, "dot", *terms, (0,), value.dtype), value
        )

    return lax.cond((jnp.maximum(abs(lower), abs(upper)) >= 2.0**53).any(), exactly, lambda: value)


def as_floats(q: Array, dtype: Any) -> Array:
    """`q` may be doubles, as pairs of words. If so, they lie from 0 to 100."""
    if dtypes.is_inexact(q.dtype):
        return q.astype(dtype)
    if jnp.dtype(dtype).itemsize == 8:
        return lax.bitcast_convert_type(q, dtype)
    low, high = q[..., 0], q[..., 1]
    bits = ((high - np.uint32(896 << 20)) << 3 | low >> 29) + (low >> 28 & 1)
    return jnp.where(high < 897 << 20, 0, lax.bitcast_convert_type(bits, np.float32))


@dataclasses.dataclass(frozen=True)
class Quantile(Operation):
    """From x, q and perhaps a mask: the values, and perhaps the two elements and the fraction."""

    over: Labels
    method: str
    scale: float
    skip_nan: bool

    def _on_sequences(
        self, signature: Signature, values: Sequence[Array], select: Callable[..., list[Array]]
    ) -> list[Array]:
        (x, q, *mask), (x_labels, q_labels, *mask_labels) = values, signature.operands
        wanted, sizes, given = (
            signature.results[0].labels,
            signature.sizes(values),
            (x_labels, *mask_labels),
        )
        order = common_order(given, ())
        kept = tuple(n for n in order if n not in self.over)
        if not as_sequences(tuple(sizes[n] for n in order), [order.index(n) for n in self.over]):
            order = (*kept, *self.over)
        shape = tuple(sizes[n] for n in order)
        view = as_sequences(shape, sorted(order.index(n) for n in self.over))
        assert view
        x, *mask = (
            stretched(aligned(v, labels, order), shape).reshape(view)
            for v, labels in zip((x, *mask), given, strict=True)
        )

        own = tuple(n for n in q_labels if n in wanted and n not in kept)
        words = tuple(n for n in q_labels if n not in wanted)
        rows = kept if set(q_labels) & set(kept) else ()
        q = spread_to(
            q, q_labels, (*rows, *own, *words), tuple(sizes[n] for n in (*rows, *own, *words))
        )
        q = q.reshape(
            *(math.prod(sizes[n] for n in part) for part in (rows, own)), *[2] * len(words)
        )
        return [
            aligned(v.reshape([sizes[n] for n in (*own, *kept)]), (*own, *kept), wanted)
            for v in select(Operands(x, q, *mask), [jnp.dtype(r.dtype) for r in signature.results])
        ]

    def _sorted(self, operands: Operands[Array]) -> Array:
        x, _, mask, _ = operands
        is_nan = jnp.isnan(x) if mask is None else jnp.isnan(x) & mask
        absent = is_nan if self.skip_nan else is_nan.any(1, keepdims=True)
        return sort_floats(x, absent if mask is None else absent | ~mask)[0]

    def run(self, shard: Shard, *values: Array) -> list[Array]:
        sorts = shard.platform == "cuda"
        options: Any = dict(
            op=self.method,
            scale=np.float64(self.scale),
            skip_nan=self.skip_nan or sorts,
            sorted=sorts,
        )

        def of_floats(operands: Operands[Array], wanted: list[Any]) -> list[Array]:
            x, mask = (self._sorted(operands), None) if sorts else (operands.x, operands.mask)
            assert operands.y is not None
            results = [((operands.y.shape[1], x.shape[0], x.shape[2]), dtype) for dtype in wanted]
            given, rounding = [x, operands.y, mask], ffi.rounding(wanted[0])
            return ffi.on_sequences(
                shard.platform, "quantile", results, given, **options | rounding
            )

        @jax.enable_x64(True)
        def of_integers(operands: Operands[Array], wanted: list[Any]) -> list[Array]:
            doubles = operands._replace(x=operands.x.astype(np.float64))
            if not is_long_integer(operands.x.dtype):
                return of_floats(doubles, wanted)
            found = of_floats(doubles, [dtypes.FLOAT64] * 4)
            return [_of_long_integers(shard.platform, operands, found), *found[1 : len(wanted)]]

        select = of_floats if dtypes.is_inexact(values[0].dtype) else of_integers
        return self._on_sequences(shard.signature, values, select)

    def stand_in(self, signature: Signature, *values: Array) -> list[Array]:
        def select(operands: Operands[Array], wanted: list[Any]) -> list[Array]:
            working = dtypes.working(operands.x.dtype)
            operands = operands._replace(x=operands.x.astype(working))
            assert operands.y is not None
            x = jnp.pad(
                self._sorted(operands),
                [(0, 0), (0, 1), (0, 0)],
                constant_values=np.nan,
            )
            count = (~jnp.isnan(x)).sum(1).astype(working)
            q = jnp.clip(as_floats(operands.y, working).T / self.scale, 0, 1)
            q = q.reshape(len(q), *(count.shape if q.shape[1] > 1 else (1, 1)))
            place = q * (count - 1)
            place = {
                "linear": place,
                "interval": place,
                "lower": jnp.floor(place),
                "higher": jnp.ceil(place),
                "midpoint": (jnp.floor(place) + jnp.ceil(place)) / 2,
                "nearest": jnp.ceil(place - 0.5),
                "inverted_cdf": jnp.maximum(jnp.ceil(q * count) - 1, 0),
            }[self.method]
            ranks = jnp.floor(place), jnp.ceil(place)
            if self.method == "interval":
                first = jnp.clip(ranks[0], 0, jnp.maximum(count - 2, 0))
                ranks = first, first + (count > 1)
            a, b = (
                jnp.take_along_axis(x[None], rank.astype(int)[:, :, None], 2)[:, :, 0]
                for rank in ranks
            )
            fraction = place - ranks[0] + jnp.where(count > 0, 0, np.nan)
            found = jnp.where(fraction == 0, a, a * (1 - fraction) + b * fraction), a, b, fraction
            return [v.astype(dtype) for v, dtype in zip(found, wanted, strict=False)]

        return self._on_sequences(signature, values, select)
