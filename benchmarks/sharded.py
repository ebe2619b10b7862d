"""Sums of sharded arrays. On a CPU, set JAX_NUM_CPU_DEVICES to get several devices."""

import functools
import math
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, jitted
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from reductions import normal

import jaxreduce as jr


def _gathered_per_output(x: jax.Array, axis: int) -> float:
    """The bytes that a device sends on the fast path, whose gather has a state for each output."""
    text = jax.jit(lambda x: jr.sum(x, axis)).lower(x).compile().as_text()
    shapes = [
        list(map(int, s.split(","))) for s in re.findall(r"u32\[([\d,]+)\]\S* all-gather", text)
    ]
    outputs = x.shape[1 - axis]
    return sum(4 * math.prod(shape[1:]) for shape in shapes if shape[1] == outputs) / outputs


def sharded(size: int, peers: bool) -> Iterator[Cell]:
    def prepare(kind: AxisType, rows: int, split: int, axis: int) -> Contest:
        mesh = jax.make_mesh((jax.device_count(),), ("devices",), (kind,))
        whole = normal((rows, 4096), np.float32, 1)
        x = jax.device_put(whole, NamedSharding(mesh, PartitionSpec(*[None] * split, "devices")))
        contenders = {
            name: jitted(functools.partial(m.sum, axis=axis), x)
            for name, m in (("ours", jr), ("jax", jnp))
        }
        note = f"{_gathered_per_output(x, axis):g} bytes sent an output"
        return Contest(x.nbytes, contenders, whole.sum(axis, np.float64), 1e-6, note)

    rows = size // 4 // 4096
    for kind in (AxisType.Explicit, AxisType.Auto):
        for count, split, axis in (
            (rows, 0, 0),
            (rows // 8, 0, 0),
            (rows, 0, 1),
            (rows, 1, 0),
            (rows, 1, 1),
        ):
            label = f"{kind.name} ({count}, 4096), axis {split} sharded, {axis} summed"
            yield label, functools.partial(prepare, kind, count, split, axis)
