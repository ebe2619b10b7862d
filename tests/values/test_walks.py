"""The order in which the CPU reads memory, and the type that it reads it as, change no result."""

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from counters import counting
from numpy.testing import assert_array_equal

import jaxreduce as jr
from jaxreduce import _cpu


@pytest.fixture
def streams(cpu):
    """Rows are read as streams on any processor."""
    before = _cpu.stream_rows(True)
    yield
    _cpu.stream_rows(before)


def several_reductions(module, x, y, where, axis):
    found = [module.sum(x, axis), module.max(x, axis), module.sum(x, axis, where=where)]
    found.append(jr.squared_distance(x, y, axis) if module is jr else ((x - y) ** 2).sum(axis))
    return found + ([module.argmin(x, axis)] if isinstance(axis, int) else [])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((1_100_003,), 0),
        ((3, 400_001), 1),
        ((21, 50_257), 1),
        ((1099, 1003), 1),
        ((400_003, 3), 0),
        ((3, 1501, 256), 1),
        ((11_003, 100), 0),
        ((17, 67, 1001), (0, 2)),
    ],
    ids=str,
)
def test_streams_cover_every_term_once(streams, kernels, shape, axis, dtype):
    x = data.generator().integers(-1000, 1000, shape)
    y, where = x[(0,) * (x.ndim - 1)] // 7, data.mask(shape)
    with counting(kernels, "streamed", True):
        found = jax.jit(several_reductions, static_argnums=(0, 4))(
            jr, x.astype(dtype), y.astype(dtype), where, axis
        )
        jax.block_until_ready(found)
    for actual, expected in zip(found, several_reductions(np, x, y, where, axis), strict=True):
        assert_array_equal(actual, expected.astype(actual.dtype))


@pytest.mark.parametrize(
    ("shape", "axis"), [((1_100_000,), 0), ((130, 9001), 1), ((400_000, 3), 0)]
)
def test_one_stream_that_settles_stops_no_other_output(streams, kernels, shape, axis):
    x = np.ones(shape)
    terms = np.moveaxis(x, axis, 0).reshape(shape[axis], -1)
    terms[-2, ::2], terms[shape[axis] // 2, ::3], terms[5, ::5] = np.nan, np.nan, np.nan
    assert_array_equal(jr.sum(x, axis), x.sum(axis))
    assert_array_equal(jr.argmax(x, axis), x.argmax(axis))
    assert_array_equal(jr.any(np.isnan(x).astype(np.int32), axis), np.isnan(x).any(axis))


def reductions_of_bytes(module, x, axis):
    names = "sum", "prod", "min", "max", "any", "all", "count_nonzero"
    return [getattr(module, name)(x, axis) for name in names]


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8])
@pytest.mark.parametrize("shape", [(3, 1000), (2, 70, 333), (160, 8, 8), (163, 5, 4), (99, 5, 3)])
def test_bytes_are_widened_with_their_sign(kernels, shape, dtype):
    x = data.generator().integers(-128, 128, shape) | 1
    x = (x * (data.generator(1).random(shape) < 0.9)).astype(dtype)
    found = jax.jit(reductions_of_bytes, static_argnums=(0, 2))(jr, x, 1)
    jax.tree.map(assert_array_equal, found, reductions_of_bytes(np, x, 1))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(37, 90, 70), (2, 40, 2100), (3000, 5, 3), (9, 3000, 33)])
def test_both_reads_of_a_logsumexp_meet_the_same_block(kernels, shape, dtype):
    x, where = data.normal(shape, dtype), data.mask(shape[1:])
    x += data.generator().integers(-50, 50, (shape[0], 1, shape[2])).astype(dtype)
    for mask in (None, where):
        found = jr.logsumexp(x, 1, where=mask)
        rows = np.where(True if mask is None else mask, x, dtype(-np.inf)).swapaxes(1, 2).copy()
        oracle.assert_same_bits(found, jr.logsumexp(rows, 2))
        some = rows.reshape(-1, shape[1])[:: found.size // 4]
        truth = oracle.true_values(oracle.exact_logsumexp, list(some))
        oracle.assert_within(found.ravel()[:: found.size // 4], truth, 3, [50] * len(some))
