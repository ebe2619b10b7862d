"""Sums of sharded arrays. On a CPU, set JAX_NUM_CPU_DEVICES to get several devices."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, jitted
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from reductions import normal, softmax_gradients

import jaxreduce as jr


def sharded(size: int, peers: bool) -> Iterator[Cell]:
    """The sizes are fixed."""

    def prepare(
        kind: AxisType, shape: tuple[int, int], split: int, axis: int, data: str
    ) -> Contest:
        mesh = jax.make_mesh((jax.device_count(),), ("devices",), (kind,))
        whole = (
            normal(shape, np.float32, 1)
            if data == "normal"
            else softmax_gradients(shape[::-1], np.float32).T
        )
        x = jax.device_put(whole, NamedSharding(mesh, PartitionSpec(*[None] * split, "devices")))
        contenders = {
            name: jitted(functools.partial(m.sum, axis=axis), x)
            for name, m in (("ours", jr), ("jax", jnp))
        }
        return Contest(x.nbytes, contenders, whole.sum(axis, np.float64), 1e-6)

    cases = [((4096, 4096), split, axis, "normal") for split in (0, 1) for axis in (0, 1)]
    cases += [((32, 262_144), 0, 0, data) for data in ("normal", "softmax gradients")]
    for case in cases:
        for kind in (AxisType.Explicit, AxisType.Auto):
            label = "{0} {3}, axis {1} sharded, {2} summed".format(*case)
            yield f"{label} {kind.name}", functools.partial(prepare, kind, *case)
