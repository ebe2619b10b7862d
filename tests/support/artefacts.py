"""Writes and checks exported functions. Those in exported/ must run on every later release."""

import data
import jax
import numpy as np
import oracle
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr


def mesh(kind=AxisType.Explicit):
    return Mesh(np.array(jax.devices("cpu")[:4]), ("a",), axis_types=(kind,))


def shard(x, kind=AxisType.Explicit):
    return jax.make_array_from_callback(x.shape, NamedSharding(mesh(kind), P("a")), lambda i: x[i])


def single(x):
    gradient = jax.grad(lambda x: jr.sum(jr.mean(x, 0)))(x)
    ids = jax.numpy.arange(x.shape[0]) * 0
    return jr.sum(x, 0, where=gradient > 0), jr.segment_sum(x, ids, 1)[0]


def manual(x):
    local = lambda v: (jr.sum(v, 0, axis_name="a"),)  # noqa: E731
    return jax.shard_map(local, mesh=jax.typeof(x).sharding.mesh, in_specs=P("a"), out_specs=P())(x)


def explicit(x):
    return (jr.sum(x, 0),)


FUNCTIONS = {"single": single, "explicit": explicit, "gathered": explicit, "manual": manual}


def export(function, argument):
    exporter = jax.export.export(
        jax.jit(function), platforms=("cpu", "cuda"), disabled_checks=jr.export_checks()
    )
    return exporter(argument)


def write(folder):
    for name, function in FUNCTIONS.items():
        columns = "columns" if name in ("single", "gathered") else 300
        shape = jax.export.symbolic_shape(f"4 * rows, {columns}")
        sharding = None if name == "single" else NamedSharding(mesh(), P("a"))
        exported = export(function, jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding))
        (folder / f"{name}.bin").write_bytes(exported.serialize())


def check(folder):
    """Returns how many it checked. Each gives the sums of the columns, in one way or more."""
    paths = sorted(folder.glob("*.bin"))
    for path in paths:
        exported = jax.export.deserialize(bytearray(path.read_bytes()))
        for shape in ((64, 300), (400, 300)):
            x = data.cancelling(shape, 0, np.float32)
            for result in jax.jit(exported.call)(x if path.stem == "single" else shard(x)):
                oracle.assert_rounded(result, [*map(oracle.exact_sum, x.T)])
    return len(paths)
