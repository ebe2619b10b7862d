"""Extremes, their positions, and truth."""

import functools

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy.testing import assert_array_equal
from oracle import FLOATS, assert_same_bits

import jaxreduce as jr

CARRIERS = (jr.max, jr.min, jr.sum, jr.prod, jr.logsumexp, jr.l2_norm, jr.l3_norm, jr.var)


@functools.partial(jax.jit, static_argnums=(0, 2))
def run(functions, x, axis):
    return [function(x, axis) for function in functions]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("length", [2, 17, 130, 1100])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_is_carried_from_every_position(kernels, dtype, length, axis):
    x = np.ones((length, length), dtype)
    np.fill_diagonal(x, -np.nan)
    *carriers, first, second, skipped = run(CARRIERS + (jr.argmax, jr.argmin, jr.nanmax), x, axis)
    for result in carriers:
        assert_same_bits(result, np.full(length, np.nan, dtype))
    assert_array_equal([first, second], [np.arange(length)] * 2)
    assert_same_bits(skipped, np.ones(length, dtype))


@pytest.mark.parametrize("dtype", [*oracle.INTEGERS, *FLOATS], ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"), [s for s in data.LAYOUTS if np.ndim(s[1]) == 0], ids=str
)
def test_extremes_over_the_whole_range(kernels, dtype, shape, axis):
    if dtype in FLOATS:
        values = np.append(data.full_range(20, dtype), np.array([np.inf, -np.inf], dtype))
    else:
        info = np.iinfo(dtype)
        values = np.array(
            [info.min, info.min, info.min + 1, 0, 1, info.max // 2 + 1, info.max], dtype
        )
    x = data.generator().choice(values, shape)
    wide = x.astype(np.float64) if dtype in FLOATS else x
    results = run((jr.min, jr.max, jr.argmin, jr.argmax), x, axis)
    for name, result in zip(("min", "max", "argmin", "argmax"), results, strict=True):
        expected = getattr(wide, name)(axis).astype(np.int64 if "arg" in name else dtype)
        assert_same_bits(result, expected)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zeros_subnormals_and_empty_slices(kernels, dtype):
    zeros = np.array([[0.0, -0.0], [-0.0, 0.0]], dtype)
    assert_same_bits(jr.max(zeros, 1), [0.0, 0.0])
    assert_same_bits(jr.min(zeros, 1), [-0.0, -0.0])
    assert_array_equal(jr.argmax(zeros, 1), [0, 0])

    tiny = np.array([0, jnp.finfo(dtype).smallest_subnormal], dtype)
    assert_same_bits(jr.max(tiny), tiny[1])
    assert (jr.argmax(tiny), jr.count_nonzero(tiny), jr.any(tiny), jr.all(tiny[1:])) == (1, 1, 1, 1)

    x = np.array([[np.nan, np.nan], [np.nan, -np.inf]], dtype)
    assert_same_bits(jr.nanmax(x, 1), [np.nan, -np.inf])
    assert_same_bits(jr.nanmin(x, 1, initial=3), [3, -np.inf])
    assert_array_equal(jr.nanargmax(x, 1), [-1, 1])


@pytest.mark.parametrize("dtype", [jnp.int4, *oracle.INTEGERS[:4]], ids=str)
def test_the_least_integer_has_the_greatest_magnitude(x64, dtype):
    least = int(jnp.iinfo(dtype).min)
    x = np.array([least, 5], dtype)
    assert [int(jr.vector_norm(x, ord=order)) for order in (np.inf, -np.inf)] == [-least, 5]


def test_complex_extremes_are_lexicographic(kernels):
    x = np.complex64([[1 + 5j, 2 - 1j, 2 + 3j, 1 - 7j], [1, complex(0, np.nan), 3, 2]])
    assert (jr.max(x, 1)[0], jr.min(x, 1)[0]) == (2 + 3j, 1 - 7j)
    assert np.isnan(jr.max(x, 1)[1])
    assert jr.nanmax(x, 1)[1] == 3
    assert jr.max(x[0], initial=2 + 4j) == 2 + 4j
    assert jr.max(x[0], initial=1 + 9j) == 2 + 3j


@pytest.mark.parametrize("dtype", oracle.ALL, ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_one_element_decides_any_and_all(kernels, dtype, axis):
    x = np.eye(150, 151).astype(dtype)
    x = x * dtype.type(1j) if dtype.kind == "c" else x
    assert_array_equal(jr.any(x, axis), (x != 0).any(axis))
    assert_array_equal(jr.all((x == 0).astype(dtype), axis), (x == 0).all(axis))
    assert_array_equal(jr.count_nonzero(x, axis), (x != 0).sum(axis))
    assert not jr.any(x, where=x == 0)
    assert jr.all(x, where=x != 0)


@pytest.mark.parametrize("dtype", oracle.INTEGERS, ids=str)
def test_integers_wrap_around(kernels, dtype):
    info = np.iinfo(dtype)
    x = data.generator().integers(info.min, info.max, (5, 300), dtype, endpoint=True) | dtype.type(
        1
    )
    for result in (dtype, np.int64, np.uint8):
        assert_array_equal(jr.sum(x, 1, result), x.astype(result).sum(1, result))
        assert_array_equal(jr.prod(x, 1, result), x.astype(result).prod(1, result))
        assert_array_equal(jr.l1_norm(x, 1, dtype=result), abs(x.astype(result)).sum(1, result))
        assert_array_equal(
            jr.sum_squares(x, 1, dtype=result), (x.astype(result) ** 2).sum(1, result)
        )
