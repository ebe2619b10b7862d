"""Import, threads, memory and the floating-point state of the CPU back end."""

import concurrent.futures
import re
import subprocess

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import processes
import pytest
from programs import compiled

import jaxreduce as jr
from jaxreduce import _cpu

pytestmark = pytest.mark.usefixtures("cpu")

REFUSED_IMPORT = """
    try:
        import jaxreduce
    except ImportError as error:
        print(error)
    print(jnp.ones(3).sum())
"""


def test_an_unknown_instruction_set_is_refused_and_jax_works_on():
    assert re.fullmatch(
        "JAXREDUCE_ISA is 'sse9'. Set it to .*\n3.0",
        processes.run(REFUSED_IMPORT, JAXREDUCE_ISA="sse9"),
    )


def test_an_old_jaxlib_is_refused_and_jax_works_on():
    code = "\n    import jaxlib.version; jaxlib.version.__version__ = '0.9.12'" + REFUSED_IMPORT
    assert re.fullmatch(".*jaxlib 0.9.12 is installed. Upgrade.*\n3.0", processes.run(code))


@pytest.mark.parametrize("cap", ["baseline", "avx2", "avx512"])
def test_the_instruction_set_is_capped(cap):
    order = ["baseline", "avx2", "avx512"].index
    allowed = [name for name in _cpu.available_instruction_sets() if order(name) <= order(cap)]
    if allowed:
        code = "from jaxreduce import _cpu; print(_cpu.instruction_set())"
        assert processes.run(code, JAXREDUCE_ISA=cap) == allowed[-1]
    else:
        assert "JAXREDUCE_BUILD_ISAS=ALL" in processes.run(REFUSED_IMPORT, JAXREDUCE_ISA=cap)


def test_self_check():
    output = processes.run("import runpy; runpy.run_module('jaxreduce', run_name='__main__')")
    assert re.search(
        rf"jax +{jax.__version__}.*instruction set.*CUDA.*self-check +passed", output, re.S
    )


def test_bits_do_not_depend_on_threads_and_one_core_does_not_deadlock():
    code = """
        import hashlib, os, sys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import data, jaxreduce as jr
        x, ids = 1 + data.normal((1500, 1000)) / 100, np.arange(1500) * 7 % 3
        functions = [jr.prod, jr.logsumexp, jr.var, jr.l3_norm, lambda *v: jr.sum(*v, exact=False)]
        functions.append(lambda x, _: jr.segment_prod(x, ids, 3))
        run = jax.jit(lambda x: [f(x, axis) for f in functions for axis in (None, 0, 1)])
        print(hashlib.sha256(b"".join(np.asarray(v).tobytes() for v in run(x))).hexdigest())
    """
    runs = [
        processes.start(code, cores, NPROC=str(pool)) for cores, pool in ((1, 1), (2, 2), (2, 7))
    ]
    assert len({processes.finish(run) for run in runs}) == 1


@pytest.mark.parametrize(
    ("shape", "axis"), [((4_000_000,), 0), ((500_000, 8), 1), ((1000, 4000), 0)], ids=str
)
def test_large_inputs_are_threaded_and_small_ones_are_not(shape, axis):
    def tasks(x):
        before = _cpu.counters()["tasks"]
        jr.sum(x, axis).block_until_ready()
        return _cpu.counters()["tasks"] - before

    x = np.ones(shape, np.float32)
    assert tasks(x) > 8
    assert tasks(x[:8]) == 0


def test_many_python_threads():
    arrays = [data.of_any_dtype((600, 1000), np.float32, seed) for seed in range(32)]
    run = jax.jit(
        lambda x: (
            jr.sum(x),
            jr.sum(x, 0),
            jr.max(x, 1),
            jr.segment_sum(x, np.arange(600) % 2, 2)[0],
        )
    )
    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        results = list(
            pool.map(lambda x: [jax.block_until_ready(run(x)) for _ in range(5)][-1], arrays)
        )
    for x, result in zip(arrays, results, strict=True):
        jax.tree.map(
            np.testing.assert_array_equal, result, (x.sum(), x.sum(0), x.max(1), x[::2].sum(0))
        )


@pytest.mark.parametrize("rows", [3, 2000])
@pytest.mark.parametrize("in_a_table", [False, True])
def test_the_floating_point_state_is_put_back(kernels, rows, in_a_table):
    """XLA's own code, run next on the same threads, still rounds to nearest and flushes.

    Exact sums round upward. AVX-512 switches the thread's mode for that only in a segment's table.
    """

    @jax.jit
    def run(x, tiny):
        ids = np.arange(x.size) % rows
        one = (jr.segment_sum(x.ravel(), ids, rows) if in_a_table else jr.sum(x, 1)) * 0 + 1
        return one + 2.0**-30 * one, one * tiny

    x = np.ones((rows, 500), np.float32)
    rounded, flushed = run(x, np.float32(1e-40))
    assert (np.asarray(rounded) == 1).all()
    plain = jnp.ones(rows, np.float32) * np.float32(1e-40)
    assert np.asarray(flushed).tobytes() == np.asarray(plain).tobytes()
    assert np.float32(1) + np.float32(2**-30) == 1
    assert np.float32(1e-40) * np.float32(1) != 0


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1 << 21,), 0), ((512, 4096), 0), ((32, 65_536), 0), ((700_000, 3), 0), ((700_000, 3), 1)],
    ids=str,
)
@pytest.mark.parametrize("name", ["sum", "l2_norm", "var"])
def test_scratch_stays_within_the_limit(x64, name, shape, axis):
    x = data.cancelling(shape, axis, np.float64)
    program = compiled(lambda x: getattr(jr, name)(x, axis), x)
    _cpu.counters()
    program(x).block_until_ready()
    assert (
        _cpu.counters()["largest_heap"] + program.memory_analysis().temp_size_in_bytes
        <= x.nbytes / 100 + 2**20
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("name", ["logsumexp", "softmax", "cumsum", "median"])
def test_rows_are_read_where_they_lie(name, dtype):
    x = jax.ShapeDtypeStruct((16, 32, 2048), dtype)
    program = compiled(lambda x: getattr(jr, name)(x, -1), x)
    assert program.memory_analysis().temp_size_in_bytes <= x.size / 100


@pytest.mark.long
def test_memory_does_not_grow_over_many_calls():
    growth = processes.run("""
        import resource, jaxreduce as jr
        x, ids = jnp.ones((140, 1000)), jnp.arange(140) % 70

        @jax.jit
        def run(x):
            small = jax.lax.fori_loop(0, 10_000, lambda i, c: jr.sum(x[0] + c) * 0, 0.0)
            large = lambda i, c: jr.segment_max(x[:, :8] + jr.max(x + c), ids, 70)[0, 0] * 0
            return jax.lax.fori_loop(0, 500, large, small)

        def resident_after(calls):  # not ru_maxrss, which starts from the parent's
            for _ in range(calls):
                run(x).block_until_ready()
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

        # The allocator's pools settle in a step now and then. A leak shows in every round.
        print(min(np.diff([resident_after(2) for _ in range(9)])))
    """)
    assert int(growth) < 100 << 10


def test_a_thread_with_a_small_stack():
    output = processes.run("""
        import threading, data, jaxreduce as jr
        from jaxreduce import _cpu
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # so kernels run on that thread

        @jax.jit
        def run(x, ids):
            rows = [jr.sum(x, 0), jr.vecdot(x, abs(x)), jr.var(x * 1j), jr.logsumexp(x, 1)]
            segments = (jr.segment_sum, jr.segment_max)
            return rows + [f(x[:, :width], ids, 9) for f in segments for width in (1, 20)]

        arguments = data.cancelling((300, 41), 0, np.float64), np.arange(300) % 9
        expected = jax.device_get(run(*arguments))

        def work():
            assert jr.sum(np.float32([1, 2, 3])) == 6
            for name in _cpu.available_instruction_sets():
                _cpu.use_instruction_set(name)
                print(np.array_equal(run(*arguments)[0], expected[0]))

        threading.stack_size(128 << 10)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    """)
    assert output.split() == ["True"] * len(_cpu.available_instruction_sets())


@pytest.mark.parametrize("function", [jr.sum, lambda x: jr.segment_sum(x, np.arange(4096) % 3, 3)])
def test_xla_does_not_take_a_large_call_for_a_cheap_one(function):
    """It runs a program of fewer than 1000 operations before it returns to Python."""
    large, small = (jax.ShapeDtypeStruct((4096, n), np.float32) for n in (1024, 16))
    assert compiled(function, small).cost_analysis().get("flops", 0) < 1000
    assert compiled(function, large).cost_analysis()["flops"] >= 1000


def test_a_failed_allocation_is_an_error():
    output = processes.run("""
        import resource, jaxreduce as jr
        x, ids = jnp.ones(1 << 25, jnp.int8), jnp.arange(1 << 25) % (1 << 20)
        run = jax.jit(lambda x, ids: jr.segment_sum(x, ids, 1 << 20))  # too many for a table
        run(x, ids).block_until_ready()
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (50 << 20), resource.RLIM_INFINITY))
        try:
            run(x, ids).block_until_ready()
        except Exception as error:
            print(error)
        print(jr.sum(x[:5]))
    """)
    assert re.search("out of memory for scratch.*5", output, re.S)


@pytest.mark.long
def test_more_than_two_billion_elements(x64):
    size = 2**31 + 1000
    x = np.ones(size, np.int8)
    x[size - 2] = 7
    x = jax.device_put(x)
    assert (jr.sum(x), jr.argmax(x)) == (size + 6, size - 2)
    oracle.assert_rounded(jr.mean(x), [oracle.Fraction(size + 6, size)])
    kept = np.asarray(jax.jit(lambda x: jr.max(x.reshape(1, -1), 0, initial=2))(x))
    assert (kept[size - 2], kept[-1], kept[0], kept[2**31], kept.min()) == (7, 2, 2, 2, 2)


@pytest.mark.skipif(
    "avx2" not in _cpu.available_instruction_sets(), reason="needs x86-64 with AVX2"
)
def test_wide_instructions_stay_in_their_namespaces():
    """If the linker shared one of these functions, it would crash older machines."""
    listing = subprocess.run(
        ["objdump", "-d", "--no-show-raw-insn", _cpu.__file__],
        capture_output=True,
        text=True,
        check=True,
    )
    functions = re.split(r"\n(?=[0-9a-f]+ <)", listing.stdout)
    wide = [f.partition("\n")[0] for f in functions if re.search(r":\tv[a-z]+.*%[xyz]mm", f)]
    assert wide
    assert [name for name in wide if "avx" not in name] == []


def test_a_private_name_that_jax_drops_costs_one_feature():
    output = processes.run("""
        import jax._src.config, jax._src.xla_bridge, pytest
        jax.config.update("jax_num_cpu_devices", 2)
        del jax._src.xla_bridge.register_plugin_callbacks
        import jaxreduce as jr

        mesh, x = jax.sharding.Mesh(jax.devices(), ("a",)), jnp.float32([3e8, 1, -3e8, 1])
        with pytest.warns(RuntimeWarning, match="its input is gathered"):
            print(jr.sum(jax.device_put(x, jax.NamedSharding(mesh, jax.P("a")))))
        total = lambda v: jr.sum(v, axis_name="a")
        mapped = jax.shard_map(total, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P())
        traced = jax.jit(mapped).trace(x)

        class Without:  # JAX itself keeps the real module
            pass

        import sys; sys.modules["jax._src.config"] = Without()
        with pytest.raises(NotImplementedError, match="check_vma=False"):
            traced.lower()
    """)
    assert output == "2.0"
