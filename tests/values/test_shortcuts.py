"""Work that the kernels leave out must change no result."""

import contextlib

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from catalogue import assert_keeps_promise
from counters import counting
from numpy.testing import assert_allclose, assert_array_equal
from oracle import slices

import jaxreduce as jr


@pytest.mark.parametrize(("shape", "axis"), [((700_000,), 0), ((3, 9001), 1), ((9001, 40), 0)])
def test_a_search_stops_when_it_knows(kernels, shape, axis):
    for first in (0, 255, 256, 4351, 4352, 9000):
        x = np.zeros(shape, bool)
        along = np.moveaxis(x, axis, 0)
        along[first::3] = True
        with counting(kernels, "stopped", True) if first < 300 else contextlib.nullcontext():
            assert np.all(jr.any(x, axis)) and not np.any(jr.all(~x, axis))
            assert_array_equal(jr.argmax(x, axis), x.argmax(axis))
            assert_array_equal(jr.argmin(~x, axis), x.argmax(axis))
    # Neither a 1 among other integers nor a masked element settles anything.
    counts = np.arange(x.size).reshape(shape)
    assert_array_equal(jr.argmax(np.maximum(counts, 1), axis), counts.argmax(axis))
    assert not np.any(jr.any(x, axis, where=~x))
    one_output_late = np.moveaxis(np.ones(shape, bool), axis, 0)
    one_output_late.reshape(len(one_output_late), -1)[:-1, -1] = False
    x = np.moveaxis(one_output_late, 0, axis)
    assert_array_equal(jr.argmax(x, axis), x.argmax(axis))


@pytest.mark.parametrize(("shape", "axis"), [((40, 5000), 1), ((500, 4), 1), ((300, 40), 0)])
def test_special_doubles_need_no_slow_path(kernels, shape, axis):
    x = data.normal(shape, np.float64)
    outputs = np.moveaxis(x, axis, 1)
    outputs[1::5, 1], outputs[2::5, 2], outputs[3::5, -1] = np.nan, np.inf, -np.inf
    outputs[3::10, 0] = np.inf
    with counting(kernels, "redone", False), np.errstate(invalid="ignore"):
        for name in ("sum", "mean", "l1_norm", "l2_norm"):
            assert_keeps_promise(name, getattr(jr, name)(x, axis), slices(x, axis))
        y = np.where(np.isinf(x), 0.0, 1.0)
        assert_array_equal(np.isnan(jr.vecdot(x, y, axis=axis)), np.isnan((x * y).sum(axis)))


def test_an_overflow_is_not_taken_for_an_infinite_term(kernels):
    big = np.finfo(np.float64).max
    x = np.array([[big, big, -np.inf], [big, big, -big], [-big, -big, np.inf]])
    assert_array_equal(jr.sum(x, 1), [-np.inf, big, np.inf])
    assert_array_equal(jr.vecdot(x, np.array([4.0, -4, 1])), [-np.inf, -big, np.inf])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logsumexp_keeps_a_subnormal_peak(kernels, dtype):
    tiny = np.finfo(dtype).smallest_subnormal * 5
    for length in (1, 3, 500):
        x = np.where(np.arange(length) == 0, tiny, -np.inf).astype(dtype) * np.ones((40, 1), dtype)
        assert np.asarray(jr.logsumexp(x, 1)).tobytes() == x[:, 0].tobytes()


@pytest.mark.parametrize("dtype", [bool, jnp.bfloat16, np.int32, np.float64])
@pytest.mark.parametrize(
    "block", [(8, 8), (8, 4), (5, 3), (2, 2), (3, 63), (40, 7), (2, 120)], ids=str
)
def test_small_blocks_are_copied_by_whole_lines(kernels, block, dtype):
    x = data.generator().integers(0, 2 if dtype is bool else 6, (301, *block))
    for where in (data.mask(x.shape), data.mask(block), data.mask((301, block[0], 1))):
        assert_array_equal(jr.sum(x.astype(dtype), 1, where=where), x.sum(1, where=where))
    assert_array_equal(jr.argmax(x.astype(dtype), 1), x.argmax(1))


@pytest.mark.parametrize("masked", [False, True])
def test_the_gradient_of_many_distances_goes_feature_by_feature(x64, masked):
    a, b, weights = (
        data.normal(shape, np.float64, seed)
        for seed, shape in enumerate([(300, 3), (256, 3), (300, 256)])
    )
    where = data.mask((300, 1, 3)) if masked else np.ones((1, 1, 3), bool)

    def loss(a, b):
        return jnp.sum(
            jr.squared_distance(a[:, None], b[None], -1, where=where if masked else None) * weights
        )

    slopes = 2 * (a[:, None] - b[None]) * where * weights[..., None]
    gradient = jax.jit(jax.grad(loss, (0, 1)))
    assert "while" in gradient.lower(a, b).as_text()
    jax.tree.map(
        lambda u, v: assert_allclose(u, v, 1e-9), gradient(a, b), (slopes.sum(1), -slopes.sum(0))
    )
    assert_allclose(jax.jvp(loss, (a, b), (a, 0 * b))[1], (slopes.sum(1) * a).sum(), 1e-9)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("rows", "length"), [(3000, 2), (700, 5), (40, 300)])
def test_pairs_and_constant_rows_need_no_slow_path(kernels, rows, length, axis):
    x = data.normal((rows, length), np.float64)
    x[rows // 2 :: 3] = x[rows // 2 :: 3, :1]
    x[7], x[8, 1], x[9, 1] = np.inf, np.nan, -np.inf
    x = x if axis else x.T.copy()
    with counting(kernels, "redone", False), counting(kernels, "retried", True):
        found = np.asarray(jr.std(x, axis))
    assert_keeps_promise("std", found, slices(x, axis))
    assert_keeps_promise("var", jr.var(x, axis), slices(x, axis))
    corrected = [oracle.sticky_root(oracle.exact_variance(v, 1)) for v in slices(x, axis)[10:]]
    oracle.assert_rounded(jr.std(x, axis, ddof=1)[10:], corrected)


def test_pairs_at_the_ends_of_the_range(kernels):
    x = np.vstack([data.full_range((300, 2), np.float64), data.normal((300, 2), np.float64)])
    info = np.finfo(np.float64)
    x[301:304] = [info.max, -info.max], [0, 3 * info.smallest_subnormal], [info.max, info.max]
    x[304:400] *= 2.0**-1020
    assert_keeps_promise("std", jr.std(x, 1), slices(x, 1))
    narrow = x[400:].astype(np.float32)
    assert_keeps_promise("std", jr.std(narrow, 1, np.float64), slices(narrow, 1), np.float64)


@pytest.mark.parametrize("length", [4, 8])
def test_equal_weights_of_doubles_need_no_slow_path(kernels, length):
    x = data.normal((1500, length), np.float64)
    weights = np.where(np.arange(1500) % 2, -0.1, 0.1)[:, None] * np.ones(length)
    weights[5::7] = abs(data.normal(weights[5::7].shape, np.float64, 1))
    with counting(kernels, "redone", False), counting(kernels, "retried", True):
        found, total = map(np.asarray, jr.average(x, 1, weights, returned=True))
    oracle.assert_rounded(found, list(map(oracle.exact_average, x, weights)))
    oracle.assert_rounded(total, list(map(oracle.exact_sum, weights)))
    weights[0, 1], weights[1], weights[2] = np.nan, np.inf, 0
    assert np.isnan(jr.average(x, 1, weights)[:3]).all()


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1, 3e18, 1e30])
@pytest.mark.parametrize("axis", [0, 1])
def test_squares_of_bfloat16_that_a_float_cannot_hold(kernels, scale, axis):
    x = (data.normal((33, 300)) * scale).astype(jnp.bfloat16)
    for name in ("l2_norm", "sum_squares"):
        assert_keeps_promise(name, getattr(jr, name)(x, axis), slices(x, axis))
