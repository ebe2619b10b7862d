"""Segment reductions and take."""

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from catalogue import assert_keeps_promise
from derivatives import check_derivatives
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_rounded, assert_same_bits, grouped

import jaxreduce as jr
from jaxreduce import _cpu

CASES = [case for case in catalogue.CASES if case.arguments is catalogue.by_id]
NAMES = [case.name.removeprefix("segment_") for case in CASES]


def make_ids(kind, rows, segments):
    """Some are out of range on either side."""
    ids = data.generator(2).integers(-1, segments + 1, rows)
    if kind == "skewed":
        ids[data.generator(3).random(rows) < 0.5] = segments // 3
    return np.sort(ids) if kind == "sorted" else ids


def mean_or_zero(terms):
    return oracle.exact_mean(terms) if len(terms) else 0.0


every_kind = pytest.mark.parametrize("kind", ["sorted", "uniform", "skewed"])


@every_kind
@pytest.mark.parametrize(
    ("rows", "width", "segments"),
    [
        (50, 1, 200),
        (9000, 1, 3000),
        (200_000, 1, 7),
        (600_000, 1, 70_000),
        (9000, 3, 700),
        (9000, 3, 5),
        (700, 9, 100),
        (3000, 64, 300),
        (9000, 70, 3),
        (90, 2100, 40),
        (70_000, 2, 60_000),
        (30_000, 5, 20_000),
        (40, 7, 9000),
        (30, 130, 700),
    ],
)
def test_every_row_reaches_its_segment(kernels, kind, rows, width, segments):
    ids = make_ids(kind, rows, segments)
    x = data.generator().integers(-100, 100, (rows, width))
    kept = (ids >= 0) & (ids < segments)
    total, greatest = np.zeros((segments, width)), np.full((segments, width), -128)
    np.add.at(total, ids[kept], x[kept])
    np.maximum.at(greatest, ids[kept], x[kept])
    for dtype in (np.int32, np.float32, np.float64):
        assert_array_equal(jr.segment_sum(x.astype(dtype), ids, segments), total)
    assert_array_equal(jr.segment_max(x.astype(np.int8), ids, segments), greatest)


@pytest.mark.parametrize("width", [1, 2, 3, 8, 9, 16, 40])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
def test_unsorted_rows_go_straight_into_a_table(kernels, dtype, width):
    ids, x = make_ids("uniform", 700, 9), (1 + data.normal((700, width)) / 8).astype(dtype)
    tables, terms = _cpu.counters()["tables"], grouped(x, ids, 9)
    for name in ("sum", "mean", "prod"):
        assert_keeps_promise(name, getattr(jr, f"segment_{name}")(x, ids, 9), terms)
    assert_array_equal(jr.segment_min(x, ids, 9), jax.ops.segment_min(x, ids, 9))
    assert kernels == "cuda" or _cpu.counters()["tables"] - tables == 4


@pytest.mark.parametrize("segments", [30, 50_000])
def test_ids_that_are_sorted_but_for_one(kernels, segments):
    """Sorted stretches are reduced before the rest is known, and a segment may span many."""
    ids = make_ids("sorted", 1 << 17, segments)
    ids[60_000:80_000] = ids[60_000]
    x = data.generator().integers(-100, 100, len(ids))
    for row in (0, 1, 17, 4095, 4096, 4097, 65_535, 65_536, 70_000, len(ids) - 1):
        for stray in (0, ids[row], segments - 1):
            moved = np.where(np.arange(len(ids)) == row, stray, ids)
            expected = np.bincount(moved + 1, x, segments + 2)[1:-1]
            for dtype in (np.int32, np.float32):
                assert_array_equal(jr.segment_sum(x.astype(dtype), moved, segments), expected)


@every_kind
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize(
    ("rows", "width", "segments"),
    [(300, 1, 70), (2000, 1, 3), (150, 3, 30), (200, 20, 4), (40, 16, 9)],
)
def test_promises(kernels, kind, dtype, rows, width, segments):
    ids, near_one = (
        make_ids(kind, rows, segments),
        (1 + data.normal((rows, width)) / 8).astype(dtype),
    )
    hard = data.full_range((rows, width), dtype)
    for s in range(segments):
        if (ids == s).sum() > 2:
            hard[ids == s] = data.cancelling(((ids == s).sum(), width), 0, dtype, s)
    for x in (near_one, hard):
        terms = grouped(x, ids, segments)
        assert_keeps_promise("sum", jr.segment_sum(x, ids, segments), terms)
        assert_rounded(
            jr.segment_mean(x, ids, segments),
            oracle.true_values(mean_or_zero, terms),
        )
    terms = grouped(near_one, ids, segments)
    assert_keeps_promise("prod", jr.segment_prod(near_one, ids, segments), terms)
    assert_keeps_promise("logsumexp", jr.segment_logsumexp(near_one, ids, segments), terms)
    assert_same_bits(
        jr.segment_min(near_one, ids, segments),
        np.array([oracle.doubles(t).min(initial=np.inf) for t in terms], dtype).reshape(
            terms.shape
        ),
    )


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", oracle.ALL, ids=str)
@pytest.mark.parametrize("trailing", [(), (2, 5)], ids=str)
def test_every_dtype(kernels, dtype, trailing):
    x, ids = (
        data.of_any_dtype((12, *trailing), dtype),
        np.array([0, 3, 3, 1, -1, 9, 0, 1, 3, 5, 5, 5]),
    )
    rows = [x[ids == s] for s in range(6)]
    for name in ("sum", "prod"):
        result = getattr(jr, f"segment_{name}")(x, ids, 6)
        wanted = np.int64 if (name, dtype) == ("sum", bool) else dtype
        assert_array_equal(
            result, np.array([getattr(r, name)(0, wanted) for r in rows]), strict=True
        )
    means = [r.astype(complex).mean(0) if len(r) else np.zeros(trailing) for r in rows]
    assert_allclose(np.asarray(jr.segment_mean(x, ids, 6)).astype(complex), means, 2**-7)
    if dtype.kind != "c":
        for name in ("min", "max"):
            assert_same_bits(
                getattr(jr, f"segment_{name}")(x, ids, 6),
                getattr(jax.ops, f"segment_{name}")(x, ids, 6),
            )


@pytest.mark.parametrize("dtype", oracle.INTEGERS, ids=str)
@pytest.mark.parametrize("claim", [False, True])
def test_no_id_and_no_false_claim_does_harm(kernels, dtype, claim):
    info = np.iinfo(dtype)
    values = [info.max, 1, info.min, 100, 0, 299, 300, 2**31, 2**32 + 1, -1, -(2**32) + 1, 1]
    values = [v for v in values if info.min <= v <= info.max] * 50
    expected = [values.count(s) for s in range(300)]
    for ids in (values, sorted(values)):
        for width in (1, 20):
            x = np.ones((len(ids), width), np.float32)
            total, pull_back = jax.vjp(
                lambda x, ids=ids: jr.segment_sum(x, np.array(ids, dtype), 300, claim, claim), x
            )
            assert_array_equal(total[:, 0], expected)
            assert_array_equal(
                pull_back(jnp.ones_like(total))[0][:, 0], [0 <= v < 300 for v in ids]
            )


def test_shapes_and_modes():
    x, ids = np.float32([1, 2, 4, 8]), np.array([2, -1, 2, 2**32])
    assert_array_equal(jr.segment_sum(x, ids, 3), [0, 0, 5])
    assert_array_equal(jr.segment_sum(x, ids, 4, mode="clip"), [2, 0, 5, 8])
    assert_array_equal(jr.segment_sum(x[:3], ids[:3]), [0, 0, 5])
    assert_array_equal(jr.segment_sum(x.reshape(2, 2), np.array([[0, 1], [1, 0]]), 2), [9, 6])
    assert_array_equal(jr.segment_prod(x[:0], ids[:0], 2), [1, 1])
    assert_array_equal(jr.segment_sum(1.0, ids, 3), np.float32([0, 0, 2]), strict=True)
    assert_array_equal(jr.segment_max(x[None, :2], ids[[0, 0]] - 2, 1), [[1, 2]])
    assert jr.segment_sum(x, ids, 0).shape == (0,)
    assert jr.segment_max(np.ones((4, 0)), ids, 3).shape == (3, 0)


def test_softmax():
    x, ids = np.float32([1000, 1001, -np.inf, 3, np.nan, -np.inf]), np.array([0, 0, 1, 2, -1, 2])
    assert_allclose(
        jr.segment_softmax(x, ids, 4), [1 / (1 + np.e), 1 / (1 + 1 / np.e), 0, 1, 0, 0], 3e-7
    )
    gradient = jax.grad(lambda x: jr.segment_logsumexp(x, ids, 4).sum())(x)
    assert_allclose(gradient, jr.segment_softmax(x, ids, 4))


@pytest.mark.parametrize("kind", ["sorted", "skewed"])
@pytest.mark.parametrize(
    ("rows", "width", "segments", "dtype"),
    [
        (3000, 1, 400, np.float32),
        (3000, 1, 9, jnp.bfloat16),
        (900, 3, 40, np.float64),
        (400, 37, 11, np.float32),
        (250, 1100, 4, np.float64),
        (600_000, 1, 2, np.float32),
    ],
)
def test_softmaxes_have_the_bits_of_masked_rows(kernels, kind, rows, width, segments, dtype):
    """Short, long and huge segments, narrow and wide, each have their own way to read twice."""
    ids, x = make_ids(kind, rows, segments), (8 * data.normal((rows, width))).astype(dtype)
    if segments > 2:
        x[[3, 100, 200], 0] = np.nan, np.inf, -np.inf
    x[(ids < 0) | (ids >= segments)] = np.nan
    mask = (ids == np.arange(segments)[:, None])[..., None]
    totals = np.asarray(jr.logsumexp(x[None], 1, where=mask))
    assert_same_bits(jr.segment_logsumexp(x, ids, segments), totals)
    expected = np.asarray(jr.softmax(np.broadcast_to(x, (segments, *x.shape)), 1, where=mask))
    expected = np.where(mask & (totals[:, None] != -np.inf), expected, 0).sum(0).astype(dtype)
    assert_same_bits(jr.segment_softmax(x, ids, segments), expected)


IDS = np.array([2, 0, 2, -1, 0, 2, 7, 1])


@pytest.mark.parametrize("case", [case for case in CASES if case.formula], ids=str)
def test_a_dropped_row_poisons_nothing(case):
    x = data.normal((8, 2))
    x[3] = np.nan
    gradient = jax.jit(jax.grad(lambda x: jnp.sum(case.ours(x, IDS, 3) ** 2)))(x)
    assert np.isfinite(gradient).all()
    assert not np.asarray(gradient)[[3, 6]].any()


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*NAMES, "take"])
@pytest.mark.parametrize("in_axes", [(0, None), (2, None), (None, 0), (None, 1), (1, 0)], ids=str)
def test_vmap_of_values_and_gradients(name, in_axes):
    def function(x, ids):
        return jr.take(x, ids, 0) if name == "take" else getattr(jr, f"segment_{name}")(x, ids, 3)

    def with_gradient(x, ids):
        result, pull_back = jax.vjp(lambda x: function(x, ids), x)
        return result, pull_back(jnp.ones_like(result).at[0].set(3))[0]

    batch = [data.normal((4, 8, 2)), np.stack([np.roll(IDS, i) for i in range(4)])]
    batch = [
        np.stack([v[0]] * 4) if axis is None else v for v, axis in zip(batch, in_axes, strict=True)
    ]
    arguments = [
        v[0] if axis is None else np.moveaxis(v, 0, axis)
        for v, axis in zip(batch, in_axes, strict=True)
    ]
    one = jax.jit(with_gradient)
    expected = zip(*map(one, *batch), strict=True)
    for actual, wanted in zip(
        jax.jit(jax.vmap(with_gradient, in_axes))(*arguments), expected, strict=True
    ):
        assert_allclose(actual, np.stack(wanted), 1e-6, 1e-7)


@pytest.mark.parametrize("mode", [None, "clip", "wrap"])
@pytest.mark.parametrize("axis", [None, 0, -2])
def test_take(x64, mode, axis):
    x, indices = data.of_any_dtype((3, 4, 2), np.float64), np.int8([[0, -1, 2], [-3, 100, -100]])
    for table in (x, x.astype(np.int16), x > 0):
        assert_array_equal(
            jr.take(table, indices, axis, mode=mode),
            jnp.take(table, indices, axis, mode=mode),
            strict=True,
        )

    def gradient(m, x):
        return jax.grad(lambda x: jnp.sum(m.take(x, indices, axis, mode=mode, fill_value=1) ** 2))(
            x
        )

    assert_array_equal(*jax.jit(lambda x: [gradient(m, x) for m in (jr, jnp)])(x))
    check_derivatives(lambda x: jr.take(x, indices, axis, mode=mode, fill_value=0) ** 2, x)


def test_gradient_of_take_is_exact():
    indices, cotangent = np.tile([0, -3, 0], 67), data.cancelling((201, 4), 0, np.float32)
    (gradient,) = jax.vjp(lambda t: jr.take(t, indices, 0), np.ones((3, 4), np.float32))[1](
        cotangent
    )
    assert_keeps_promise("sum", gradient[0], cotangent.T)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=str)
def test_sharded_data(kind):
    mesh = make_mesh((8,), kind)
    x, ids = data.normal((64, 8)), make_ids("uniform", 64, 5)

    @jax.jit
    def run(x, ids):
        def loss(x):
            results = [getattr(jr, f"segment_{name}")(x, ids, 5) for name in NAMES] + [
                jr.take(x, ids, 0)
            ]
            return sum(jr.sum_squares(v) for v in results), results

        return jax.grad(loss, has_aux=True)(x)

    gradient, results = run(x, ids)
    with jax.set_mesh(mesh):
        sharded = run(*jax.device_put((x, ids), NamedSharding(mesh, P("a"))))
    assert_keeps_promise("sum", sharded[1][0], grouped(x, ids, 5))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5, 1e-6), sharded, (gradient, results))
