"""Meshes of host devices."""

import jax
import numpy as np
from jax import P
from jax.sharding import Mesh, NamedSharding


def make_mesh(shape, kinds):
    kinds = kinds if isinstance(kinds, tuple) else (kinds,) * len(shape)
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, ("a", "b")[: len(shape)], axis_types=kinds)


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))
