"""What is particular to the CUDA kernels. They run on a GPU, or on the host with --emulate-cuda."""

import importlib

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from catalogue import assert_keeps_promise
from numpy.testing import assert_array_equal
from oracle import slices

import jaxreduce as jr
from jaxreduce._families.matmul import blocks
from jaxreduce._kernels import ffi
from jaxreduce._kernels.call import Operands
from jaxreduce._primitives.linear import sum_call

TUNINGS = {
    "one warp": {"thread_bits": 5, "column_bits": 2},
    "never split": {"thread_bits": 7, "enough_blocks": 1, "loads_per_thread": 1000},
    "always split": {"thread_bits": 6, "loads_per_split": 1, "piece_rows": 16},
    "two blocks": {"thread_bits": 6, "loads_per_split": 1, "max_blocks": 2, "piece_rows": 100},
    "default": {},
}
SANITIZED = ("always split", "default")


@pytest.fixture(
    params=[
        pytest.param(name, marks=[pytest.mark.sanitized] * (name in SANITIZED)) for name in TUNINGS
    ]
)
def tuned(request, set_tuning, x64):
    set_tuning(**TUNINGS[request.param])


SHAPES = [
    ((70_001,), 0),
    ((3, 20_001), 1),
    ((20_001, 3), 0),
    ((900, 70), 0),
    ((300, 5, 21), (0, 2)),
    ((700, 36), 0),  # packets across columns
    ((5, 9, 40), 1),
    ((333, 3), 1),  # several rows to a thread
    ((130, 24), 1),
    ((3, 37, 13), (0, 2)),
    ((41, 50), 1),  # packets that straddle rows
]


@pytest.mark.parametrize(("shape", "axis"), SHAPES + data.LAYOUTS[1:5], ids=str)
def test_each_element_is_covered_once_under_any_tuning(tuned, shape, axis):
    """Random 64-bit terms cannot be missed or repeated without changing the sum."""
    x = data.generator().integers(0, 2**63, shape)
    assert_array_equal(jr.sum(x, axis), x.sum(axis))
    for dtype in (np.uint8, np.float16, np.float32):
        small = (x % 200).astype(dtype)
        assert_array_equal(
            jr.sum(small, axis, np.float32, where=x % 3 > 0), (x % 200 * (x % 3 > 0)).sum(axis)
        )
        if isinstance(axis, int):
            assert_array_equal(jr.argmax(small, axis), small.argmax(axis))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((9001,), 0), ((3, 5001), 1), ((2001, 5), 0), ((601, 8), 0), ((35, 8), 1)],
    ids=str,
)
def test_promises_hold_under_any_tuning(tuned, dtype, shape, axis):
    """Each tuning merges the states in another order."""
    hard, easy = data.cancelling(shape, axis, dtype), (1 + data.normal(shape) / 64).astype(dtype)
    for x, names in (
        (hard, ["sum", "mean", "l2_norm"]),
        (easy, ["sum", "prod", "var", "logsumexp", "l3_norm"]),
    ):
        for name in names:
            assert_keeps_promise(name, getattr(jr, name)(x, axis), slices(x, axis))


@pytest.mark.parametrize(
    "dtype", [bool, np.int8, np.uint16, np.int32, jnp.bfloat16, np.float64, np.uint64]
)
@pytest.mark.parametrize(("shape", "axis"), [((7, 301), 1), ((70, 36), 0), ((45, 7), 1)], ids=str)
def test_each_dtype_is_converted_as_it_is_read(set_tuning, x64, dtype, shape, axis):
    x = (data.generator().integers(-2, 3, shape) * data.mask(shape)).astype(dtype)
    x[x == 0] = -x[x == 0] if jnp.issubdtype(dtype, jnp.floating) else 0
    where = data.mask(shape[1:])
    assert_array_equal(jr.count_nonzero(x, axis), np.count_nonzero(x, axis))
    assert_array_equal(jr.all(x, axis, where=where), np.all(x != 0, axis, where=where))
    for wide in (np.float32, np.float64):
        assert_keeps_promise("sum", jr.sum(x, axis, wide), slices(x.astype(wide), axis))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [2, 4])
def test_a_strided_operand_beside_runs_that_are_not_aligned(tuned, rows, dtype):
    """A batch of the one starts before its run, and so before the buffer of the other."""
    a, b = data.of_any_dtype((131, rows), dtype), data.of_any_dtype((21, 131), dtype, 1)
    assert_array_equal(jr.einsum("km,nk->mn", a, b), a.T @ b.T)


@pytest.mark.parametrize("order", ["shuffled", "sorted", "wrongly said sorted"])
@pytest.mark.parametrize("width", [1, 5, 8])
def test_segments_under_any_tuning(tuned, width, order):
    ids = np.minimum(data.generator().zipf(1.5, 6000), 40) - 2
    ids = np.sort(ids) if order == "sorted" else ids
    x = data.normal((6000, width))
    for long_or_short in (0, 3, 25):
        rows = ids == long_or_short
        x[rows] = data.cancelling((rows.sum(), width), 0, np.float32)
    terms, said = oracle.grouped(x, ids, 30), order != "shuffled"
    assert_keeps_promise("sum", jr.segment_sum(x, ids, 30, said), terms)
    assert_keeps_promise("logsumexp", jr.segment_logsumexp(x, ids, 30, said), terms)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("width", [32, 35])
def test_an_embedding_with_frequent_tokens(tuned, width, dtype, is_sorted):
    """Most segments have a row or none, and the others are of every tier."""
    lengths = data.generator().integers(0, 3, 203)
    lengths[[7, 8, 100, 202]] = 70, 9, 300, 20
    ids = np.repeat(np.arange(203), lengths)
    ids = ids if is_sorted else data.generator().permutation(ids)
    x = data.normal((len(ids), width), dtype)
    x[ids == 8] = data.cancelling((9, width), 0, dtype)
    assert_keeps_promise("sum", jr.segment_sum(x, ids, 203, is_sorted), oracle.grouped(x, ids, 203))
    assert_array_equal(jr.segment_max(x, ids, 203), jax.ops.segment_max(x, ids, 203))


@pytest.mark.parametrize("slow", [False, True])
@pytest.mark.parametrize("columns", [5, 36])
def test_states_of_shards_merge_on_one_card(tuned, columns, slow):
    """A mesh needs several cards. This runs what each of them would."""
    x = data.normal((3, 700, columns))
    x[:, :, 2] = data.cancelling((2100,), 0, np.float32).reshape(3, 700)
    call = sum_call((0,), x.dtype)
    states = [ffi.partial("cuda", call, Operands(shard), columns, None, slow) for shard in x]
    (total,), undecided = ffi.combine("cuda", call, jnp.concatenate(states), None, columns, slow)
    assert np.flatnonzero(undecided).tolist() == ([] if slow else [2])
    decided = ~np.asarray(undecided)
    assert_keeps_promise("sum", np.asarray(total)[decided], x.reshape(-1, columns).T[decided])


@pytest.mark.parametrize("slow", [False, True])
def test_states_of_listed_outputs_and_of_segments(tuned, slow):
    x, ids = data.normal((900, 8)), np.minimum(data.generator().zipf(1.5, 900), 9).astype(np.int32)
    call, listed = sum_call((0,), x.dtype), np.int32([5, -1, 0, 8, 7, 7, 2, 1])
    for states, terms in (
        (
            ffi.partial("cuda", call, Operands(x), 8, listed, slow),
            [x[:, i] if 0 <= i < 8 else x[0, :0] for i in listed],
        ),
        (
            ffi.partial("cuda", call._replace(segments=12), Operands(x, ids), 96, None, slow),
            list(oracle.grouped(x, ids, 12)),
        ),
    ):
        (total,), _ = ffi.combine("cuda", call, states, None, len(terms), slow)
        assert_keeps_promise("sum", total, terms)


@pytest.mark.parametrize("size", [0, 17, 100, 1000, 5000])
def test_any_scratch_suffices(set_tuning, monkeypatch, size):
    set_tuning(**TUNINGS["always split"])
    monkeypatch.setattr(ffi, "scratch_bytes", lambda x: size)
    x = data.cancelling((3, 30_000 + size), 1, np.float32)
    assert_keeps_promise("sum", jax.jit(lambda x: jr.sum(x, 1))(x), x)


def test_too_little_scratch_for_segments_is_an_error(set_tuning):
    arguments = np.ones((1000, 1), np.float32), np.zeros(1000, np.int32)
    with pytest.raises(Exception, match="scratch is too small"):
        results = ffi.custom_call(
            "cuda", "jaxreduce_segment_v1", [((1, 1), np.float32)], arguments, 999, op="sum_f32"
        )
        jax.block_until_ready(results)


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_the_bits_are_those_of_the_cpu(x64, dtype):
    @jax.jit
    def run(x):
        functions = [*(getattr(jr, name) for name in catalogue.EXACT), jr.max, jr.argmin]
        return [f(x, axis) for f in functions for axis in (None, 0, 1)]

    for x in (data.normal((2001, 4099), dtype), data.cancelling((2001, 4099), 1, dtype)):
        jax.tree.map(oracle.assert_same_bits, run(x), run(jax.device_put(x, jax.devices("cpu")[0])))


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((13_001,), 0),
        ((3, 4100), 1),
        ((300, 21), 1),
        ((700, 3), 0),
        ((300, 35), 0),
        ((2, 5, 300), 1),
    ],
    ids=str,
)
def test_cumsums_by_tiles_and_by_pieces(set_tuning, x64, shape, axis, dtype):
    """The bounds decide the first, and the second needs fixed point."""
    for x in (data.normal(shape, dtype), data.cancelling(shape, axis, dtype)):
        for reverse in (False, True):
            found = jr.cumsum(np.flip(x, axis) if reverse else x, axis, reverse=reverse)
            found = slices(np.flip(np.asarray(found), axis) if reverse else np.asarray(found), axis)
            for at in {0, len(found) // 2, len(found) - 1}:
                oracle.assert_rounded(found[at], oracle.exact_prefixes(slices(x, axis)[at]))


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(300, 3), (70, 64), (5, 1001), (2, 8191), (22, 21_001)], ids=str)
def test_the_row_kernel_gives_the_bits_of_three_reads(set_tuning, x64, shape, dtype):
    """The longest rows do not fit in shared memory. Columns take the general kernels."""
    x, where = data.normal(shape, dtype) * 9, data.mask(shape)
    x[1, -1], where[0] = np.nan, False
    assert "row_softmax" in jax.jit(jr.softmax).lower(x).as_text()
    for function, mask in ((jr.softmax, None), (jr.softmax, where), (jr.logsumexp, where)):
        by_columns = function(x.T.copy(), 0, where=None if mask is None else mask.T.copy())
        oracle.assert_same_bits(function(x, 1, where=mask), by_columns.T)
    assert_keeps_promise("logsumexp", jr.logsumexp(x[:1], 1), x[:1])


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_products_that_estimates_leave_undecided(set_tuning, monkeypatch, dtype):
    """Bounds settle the rows that are orthogonal, and fixed point those that cancel."""
    monkeypatch.setattr(blocks, "LEAST_BLOCK_OUTPUTS", 300)
    a, b = data.normal((51, 140), dtype), data.normal((140, 47), dtype, 1)
    a[:9, 70:], b[70:] = -a[:9, :70], b[:70]
    a[9:11], b[:, 0] = data.cancelling((2, 140), 1, dtype), 1
    a[11, :70], a[11, 71:], b[70, 5:] = 0, 0, 0
    lowered = jax.jit(lambda a, b: jr.matmul(a, b)).lower(a, b)
    assert "while" in lowered.as_text()
    found = lowered.compile()(a, b)[np.r_[7:13, 49:51]]
    oracle.assert_rounded(
        found.ravel(), [oracle.exact_dot(r, c) for r in a[np.r_[7:13, 49:51]] for c in b.T]
    )


@pytest.fixture
def emulator(request):
    if not request.config.getoption("--emulate-cuda"):
        pytest.skip("needs --emulate-cuda")
    return importlib.import_module("jaxreduce_emulator._cuda")


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
def test_bounds_decide_ordinary_cumsums(emulator, x64, dtype):
    x, before = data.normal(30_000, dtype), emulator.flags_raised()
    x[20_000] = np.inf
    jax.block_until_ready([jr.cumsum(x), jr.cumsum(x.reshape(-1, 3), 0), jr.cumsum(x * 0 + 0.1)])
    assert emulator.flags_raised() == before
    jax.block_until_ready(jr.cumsum(data.cancelling((999,), 0, dtype)))
    assert emulator.flags_raised() > before


@pytest.mark.parametrize("padding", [(0, 50), (50, 0), (20, 30)], ids=str)
def test_sorted_ids_with_padding(emulator, padding):
    ids = np.pad(np.repeat(np.arange(9, dtype=np.int32), 11), padding, constant_values=-1)
    x = data.normal((len(ids), 1))
    found = jax.block_until_ready(jr.segment_sum(x, ids, 9, True))
    assert_keeps_promise("sum", found, oracle.grouped(x, ids, 9))
    assert emulator.rows_sorted() == (len(ids) if all(padding) else 0)


def test_a_card_that_no_kernel_fits_is_told_what_to_rebuild(emulator):
    with pytest.raises(RuntimeError, match="capability 7.5, and our kernels need 8.0"):
        emulator.load_on(75)
    with pytest.raises(RuntimeError, match="capability 12.0, .*built for 90.*CUDAARCHS=120"):
        emulator.load_on(120)
    assert emulator.load_on(90) > 150 and emulator.load_on(90) == 0
