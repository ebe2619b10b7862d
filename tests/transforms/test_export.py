"""Exported functions, the compilation cache and several processes."""

import socket
from pathlib import Path

import artefacts
import data
import jax
import numpy as np
import processes
import pytest
from catalogue import assert_keeps_promise

pytestmark = pytest.mark.usefixtures("cpu")


def test_round_trip_in_a_fresh_process(tmp_path):
    artefacts.write(tmp_path)
    code = """
        import pathlib, sys
        jax.config.update("jax_num_cpu_devices", 4)
        import artefacts
        print(artefacts.check(pathlib.Path(sys.argv[1])))
    """
    assert processes.run(code, tmp_path) == "4"


def test_artefacts_of_the_first_format_still_run():
    assert artefacts.check(Path(__file__).parents[1] / "backends" / "exported" / "v1") == 4


def test_export_on_an_automatic_mesh_is_right():
    x = data.cancelling((64, 5), 0, np.float32)
    sharded = artefacts.shard(x, jax.sharding.AxisType.Auto)
    exported = artefacts.export(lambda x: artefacts.jr.sum(x, 0), sharded)
    assert_keeps_promise("sum", exported.call(sharded), x.T)


def test_the_persistent_cache_hits(tmp_path):
    code = """
        jax.config.update("jax_num_cpu_devices", 4)
        hits = []
        jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
        import artefacts
        x = np.ones((64, 5), np.float32)
        for name, function in artefacts.FUNCTIONS.items():
            jax.jit(function).lower(x if name == "single" else artefacts.shard(x)).compile()
        print(sum(hits))
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    # Two of the four functions are the same, and compile once.
    assert [processes.run(code, **cache) for _ in range(2)] == ["0", "3"]


def test_two_processes():
    code = """
        import sys
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        address, index = sys.argv[1:]
        jax.distributed.initialize(address, 2, int(index), coordinator_bind_address=address)
        import artefacts, data, programs, jaxreduce as jr
        from catalogue import assert_keeps_promise
        x = data.cancelling((4000, 5), 0, np.float32)
        for kind in (jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto):
            sharded = artefacts.shard(x, kind)
            program = programs.compiled(lambda x: jr.sum(x, 0), sharded)
            assert_keeps_promise("sum", program(sharded).addressable_data(0), x.T)
            assert programs.kernel_calls(program) == 4
            assert x.nbytes not in programs.collective_bytes(program)
        print(jax.process_count())
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    runs = [processes.start(code, address, index, GLOO_SOCKET_IFNAME="lo") for index in range(2)]
    assert [processes.finish(run).splitlines()[-1] for run in runs] == ["2", "2"]
