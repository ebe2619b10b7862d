"""The jit boundary caches a call by all that decides its result, and by nothing else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxreduce as jr

X = np.float32([[1, 2], [3, 4]])


def test_a_second_call_traces_nothing():
    def calls(initial):
        jr.sum(X, [0], np.float32, initial=initial), jr.var(X, ddof=0.5), jr.average(X, 0, X[0])
        jr.segment_max(X, np.array([0, 1])), jr.take(X, np.array([1])), jr.vector_norm(X, ord=2.5)

    calls(1.5)
    with jax.no_tracing(True):
        calls(2.5)


def test_equal_settings_that_differ_are_told_apart():
    zeros = [jr.take(X, 9, fill_value=zero) for zero in (0.0, -0.0)]
    assert_array_equal(np.signbit(zeros), [False, True])
    axes = [0]
    first = jr.sum(X, axes)
    axes[0] = 1
    assert_array_equal([first, jr.sum(X, axes)], [[4, 6], [3, 7]])


@pytest.mark.parametrize(
    "index", [np.array([2**32]), np.int64(2**32), np.uint64([2**32 + 1])], ids=repr
)
def test_large_ids_are_not_narrowed_into_range(index):
    assert np.isnan(jr.take(X, index)).all()
    assert np.isnan(jr.cross_entropy(X[:1], np.reshape(index, 1))).all()
    assert_array_equal(jr.segment_sum(X[:1], np.reshape(index, 1), 2), np.zeros((2, 2)))


def test_an_initial_value_may_be_beyond_int32():
    assert jr.sum(X, initial=2**40) == 2.0**40
    assert jr.min(np.uint32([]), initial=2**32 - 1) == np.uint32(2**32 - 1)


def test_an_object_may_stand_for_an_array():
    class Wrapper:
        def __jax_array__(self):
            return jnp.asarray(X)

    assert jr.sum(Wrapper()) == 10
    assert jr.global_norm({"a": Wrapper(), "b": 6**0.5}) == 6
