"""Work that the kernels leave out must change no result."""

import contextlib

import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import assert_keeps_promise
from numpy.testing import assert_allclose, assert_array_equal
from oracle import slices

import jaxreduce as jr
from jaxreduce import _cpu


@contextlib.contextmanager
def counting(kernels, counter, grows):
    before = _cpu.counters()[counter]
    yield
    assert kernels == "cuda" or (_cpu.counters()[counter] > before) == grows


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
