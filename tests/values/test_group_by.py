"""Segment statistics, with masks, gaps, weights and fill values."""

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import AxisType
from meshes import make_mesh, put
from numpy.testing import assert_allclose, assert_array_equal
from oracle import FLOATS, PerOutput, assert_rounded, assert_same_bits

import jaxreduce as jr


def by_segment(truth, ids, segments, where, *arrays):
    """The truth of each segment and column, or -7 where it has no terms."""
    where = np.broadcast_to(where, arrays[0].shape)
    columns = range(where.shape[1])
    chosen = [((ids == s) & where[:, c], c) for s in range(segments) for c in columns]
    arrays = np.broadcast_arrays(*arrays)
    found = (truth(*(v[rows, c] for v in arrays)) if rows.any() else -7.0 for rows, c in chosen)
    return PerOutput(found, (segments, len(columns)))


def table(rows, width, segments, dtype=np.float32):
    return 5 + data.normal((rows, width), dtype), data.generator().integers(-1, segments - 1, rows)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("rows", "width", "segments"), [(3000, 1, 9), (90, 19, 30), (500, 3, 4)])
def test_variances_and_weighted_sums(kernels, dtype, rows, width, segments):
    x, ids = table(rows, width, segments, dtype)
    x[:, -1] = data.full_range(rows, dtype) if width > 1 else x[:, -1]
    w = abs(data.normal((rows, 1), dtype, 1)) + dtype.type(0.125)

    def check(function, truth, *arrays, **options):
        found = function(x, ids, segments, fill_value=-7, **options)
        assert_rounded(found, by_segment(truth, ids, segments, True, x, *arrays))

    check(jr.segment_var, lambda v: oracle.exact_variance(v, 1), ddof=1)
    check(jr.segment_std, oracle.exact_std)
    check(jr.segment_sum, oracle.exact_dot, w, weights=w[:, 0])
    check(jr.segment_mean, oracle.exact_average, w, weights=w)


TRUTHS = {
    "sum": oracle.exact_sum,
    "mean": oracle.exact_mean,
    "var": oracle.exact_variance,
    "min": lambda v: float(v.min()),
    "max": lambda v: float(v.max()),
}


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(200,), (200, 1), (1, 3), (200, 3)], ids=str)
@pytest.mark.parametrize("skip_nan", [False, True])
def test_masks_and_gaps(shape, skip_nan):
    (x, ids), where = table(200, 3, 40), data.mask(shape)
    counts = where.reshape(len(where), -1) & np.ones(x.shape, bool)
    x[~counts] = np.nan
    if skip_nan:
        x[x > 6], counts = np.nan, counts & ~(x > 6)
    options = {"where": where, "skip_nan": skip_nan, "fill_value": -7}
    for name, truth in TRUTHS.items():
        found = getattr(jr, f"segment_{name}")(x, ids, 40, **options)
        assert_rounded(found, by_segment(truth, ids, 40, counts, x))
    rows = np.arange(200)[:, None]
    positions = by_segment(lambda v, at: at[v.argmax()], ids, 40, counts, x, rows)
    assert_array_equal(jr.segment_argmax(x, ids, 40, **options).ravel(), positions)
    found = jr.segment_softmax(x, ids, 40, where=where, skip_nan=skip_nan)
    assert_same_bits(found, jr.segment_softmax(np.where(counts, x, -np.inf), ids, 40))
    weights = np.ones(200, np.float32)
    gradient = jax.grad(lambda x: jr.segment_mean(x, ids, 40, weights=weights, **options).sum())(x)
    assert_allclose(
        gradient, jax.grad(lambda x: jr.segment_mean(x, ids, 40, **options).sum())(x), 1e-6
    )
    assert_array_equal(gradient != 0, counts & (ids >= 0)[:, None])


def test_positions_of_ties_nans_and_empty_segments():
    x = np.float32([2, 7, 7, 1, np.nan, np.nan, -np.inf, 0, 1e-45])
    ids = np.int32([0, 0, 0, 1, 1, 1, 3, 4, 4])
    assert_array_equal(jr.segment_argmax(x, ids), [1, 4, -1, 6, 8])
    assert_array_equal(jr.segment_argmin(x, ids, skip_nan=True), [0, 3, -1, 6, 7])
    assert_array_equal(jr.segment_argmin(np.array([True, False, False]), np.zeros(3, int)), [1])


def test_empty_segments_keep_their_defaults():
    x, ids = np.float32([1, 3]), np.int32([0, 0])
    assert_array_equal(jr.segment_mean(x, ids, 2, weights=x), [2.5, 0])
    assert_array_equal(jr.segment_max(x, ids, 2, where=x > 5), [-np.inf] * 2)
    assert_array_equal(jr.segment_sum(np.int8([100, 1]), ids, 2, weights=np.int8([2, 1])), [-55, 0])


def test_gradients_in_the_weights():
    x, ids = table(30, 2, 4)
    w = abs(data.normal(30))

    def plain(x, w):
        sums = jax.ops.segment_sum(x * w[:, None], ids, 3)
        return (sums + sums / jax.ops.segment_sum(w, ids, 3)[:, None]).sum()

    def ours(x, w):
        return sum(f(x, ids, 3, weights=w).sum() for f in (jr.segment_sum, jr.segment_mean))

    found, expected = (jax.grad(f, (0, 1))(x, w) for f in (ours, plain))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5), found, expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_on_a_mesh(kind):
    (x, ids), mesh = table(800, 2, 5), make_mesh((4,), kind)

    @jax.jit
    def run(x, ids):
        return [
            jr.segment_std(x, ids, 5, where=x > 4, ddof=1),
            jr.segment_mean(x, ids, 5, weights=x[:, 0], where=x[:, 1] > 4),
            jr.segment_argmax(x, ids, 5, skip_nan=True),
            jr.bincount(ids, x[:, 0], length=5),
        ]

    expected = run(x, ids)
    with jax.set_mesh(mesh):
        jax.tree.map(assert_same_bits, run(put(x, mesh, "a"), put(ids, mesh, "a")), expected)


def test_bincount_as_in_jax():
    x = np.int8([3, -2, 0, 3, 7])
    for options in (
        {},
        {"minlength": 10},
        {"length": 4},
        {"weights": x},
        {"weights": x / np.float32(4)},
    ):
        assert_array_equal(jr.bincount(x, **options), jnp.bincount(x, **options), strict=True)
    assert jr.bincount(x[:0]).shape == (0,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": np.ones(3, bool)}, "`where` has shape .3,."),
        ({"where": np.ones(4)}, "must be a boolean"),
        ({"weights": np.ones((4, 2))}, "`weights` has shape"),
        ({"fill_value": np.nan}, "fits the result's dtype"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        jr.segment_sum(np.ones((4, 3), np.int32), np.zeros(4, int), 2, **options)


@pytest.mark.parametrize("function", [jr.segment_mean, jr.segment_min, jr.segment_max])
def test_a_segment_of_skipped_elements_is_nan(function):
    x, ids = np.float32([np.nan, np.nan, 1]), np.int32([0, 0, 1])
    np.testing.assert_array_equal(function(x, ids, skip_nan=True), [np.nan, 1])
    np.testing.assert_array_equal(function(x, ids, skip_nan=True, fill_value=0), [0, 1])
