"""Meshes of the default platform's devices or, where it has too few, of the host's."""

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding


def devices(count):
    return jax.devices(None if jax.device_count() >= count else "cpu")[:count]


def make_mesh(shape, kinds):
    kinds = kinds if isinstance(kinds, tuple) else (kinds,) * len(shape)
    return Mesh(
        np.reshape(devices(np.prod(shape)), shape), ("a", "b")[: len(shape)], axis_types=kinds
    )


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))
