"""Compiles programs with XLA's real GPU compiler, for cards that are not there."""

import functools

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

from jaxreduce import _cuda  # noqa: F401  (without our kernels, stand-ins would be compiled)

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 85899345920  memory_bandwidth: 3350000000000
  driver_version: "13.0.0"  runtime_version: "13.0.0"
}
"""


@functools.cache
def cards():
    return topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology="1x1x8"
    ).devices


def _on_cards(x):
    sharding = getattr(x, "sharding", None)
    if isinstance(sharding, NamedSharding):
        mesh = sharding.mesh
        devices = np.reshape(cards()[: mesh.size], mesh.axis_sizes)
        sharding = sharding.update(
            mesh=Mesh(devices, mesh.axis_names, mesh.axis_types), memory_kind=None
        )
    else:
        sharding = NamedSharding(Mesh(cards()[:1], ("only",)), jax.P())
    aval = jax.typeof(x)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


class Program:
    """It is inspected as compiled for the cards, and called on the host."""

    def __init__(self, function, arguments):
        self.function = jax.jit(function)
        compiled = self.function.lower(*jax.tree.map(_on_cards, arguments)).compile()
        self.as_text, self.memory_analysis = compiled.as_text, compiled.memory_analysis

    def __call__(self, *arguments):
        return self.function(*arguments)


def ptx(function, arguments, folder):
    """Of all the kernels that XLA generates."""
    lowered = jax.jit(function).lower(*jax.tree.map(_on_cards, arguments))
    lowered.compile(
        {
            "xla_dump_to": str(folder),
            "xla_dump_emitter_re": ".*",
            "xla_backend_optimization_level": 3,
        }
    )
    return "".join(path.read_text() for path in folder.rglob("*.ptx"))
