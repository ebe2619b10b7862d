"""A cotangent of 0 gives 0, even through a NaN. And gradients at the edges of the range."""

import functools

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import float32 as f32
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

import jaxreduce as jr


@pytest.mark.sweep
@pytest.mark.parametrize("bad", [nan, np.inf])
@pytest.mark.parametrize("case", catalogue.DIFFERENTIABLE, ids=str)
def test_an_unused_row_gets_zero(case, bad):
    @jax.jit
    @jax.grad
    def gradient(x):
        rows = jax.tree.leaves(jax.vmap(lambda row: case(row[None]))(x))
        return sum(jnp.sum(jnp.sin(v[0])) for v in rows)

    x = data.normal((2, 4))
    expected = gradient(x)[0]
    x[1, 1] = bad
    assert_array_equal(gradient(x), [expected, np.zeros(4)])


IDS = np.int32([0, 0, 1])
GRADIENTS = {
    "nanvar": (lambda x: jr.nansum(jr.nanvar(x, 1, ddof=1)), [[1, 3], [5, nan]], [[-2, 2], [0, 0]]),
    "segment_var": (lambda x: jr.segment_var(x, IDS, ddof=1)[0], [1, 3, 5], [-2, 2, 0]),
    "median": (lambda s: jr.nanmean(jr.median(f32([[1, 2, 3], [nan, 1, 2]]) + s, 1)), 0, 1),
    "tiny weights": (lambda x: jr.average(x, weights=f32([1e-39, 3e-39])), [2, 6], [0.25, 0.75]),
    "in segments": (
        lambda x: jr.segment_mean(x, IDS[:2], weights=f32([1e-39, 3e-39]))[0],
        [2, 6],
        [0.25, 0.75],
    ),
    "weights at an offset": (
        lambda w: jr.average(f32([1e7, 1e7 + 1, 1e7 + 3]), weights=w),
        [1, 1, 1],
        [-4 / 9, -1 / 9, 5 / 9],
    ),
    "a bad label": (lambda x: jr.cross_entropy(x, -100), [1, 2], [nan, nan]),
    "an ignored one": (lambda x: jnp.where(False, jr.cross_entropy(x, -100), 0), [1, 2], [0, 0]),
    "reproducible": (
        lambda w: jr.reproducible(lambda w: ((w * w).sum(), jnp.linalg.norm(w)))(w)[0],
        [0, 0],
        [0, 0],
    ),
    "a constant result": (
        lambda w: jnp.sqrt(jr.reproducible(lambda w, c: (w, c * 2))(w, 0.0)[1]) + w,
        1,
        1,
    ),
    "map_reduce": (
        lambda w: jr.map_reduce(lambda v: (w * v, jnp.sqrt(w * v)), f32([1, 2]), batch_size=1)[0],
        0,
        3,
    ),
    "its maximum": (
        lambda w: jr.map_reduce(
            lambda v: w @ v / jnp.linalg.norm(w) / jnp.linalg.norm(v), f32([[1, 4], [-1, 0]]), "max"
        ),
        [1, 1],
        np.array([-1.5, 1.5]) / 34**0.5,
    ),
    "its norm": (lambda x: jr.map_reduce(lambda v: v, x, "l2_norm"), [3e38] * 2, [0.5**0.5] * 2),
    "its deviation": (
        lambda x: jr.map_reduce(lambda v: v, x, "std"),
        [3e38, -3e38, 3e38],
        np.array([1, -2, 1]) / 18**0.5,
    ),
    "its logsumexp": (
        lambda x: jr.map_reduce(lambda v: v, x, "logsumexp"),
        [-17.2, 64.6],
        [2.9834015e-36, 1],
    ),
    "global_norm": (jr.reproducible(lambda x: jr.global_norm([x])), [3e38] * 2, [0.5**0.5] * 2),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name):
    function, x, right = GRADIENTS[name]
    tolerance = 2e-6 if "tiny" in name or "segments" in name else 5e-7  # 1e-39 has 19 bits
    assert_allclose(jax.jit(jax.grad(function))(f32(x)), right, tolerance)


@pytest.mark.parametrize("size", [1, 2])
def test_the_maximum_of_half_precision_values(size):
    x = jnp.array([1.1, 2.3], jnp.bfloat16)
    gradient = jax.grad(lambda w: jr.map_reduce(lambda v: w * v, x, "max", batch_size=size))
    assert jax.jit(gradient)(jnp.bfloat16(1.3)) == x[1]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_under_reproducible_blocks_change_no_gradient(size):
    def total(w, x):
        return jr.map_reduce(lambda v: v * w, x, batch_size=size)

    grad = functools.partial(jax.grad, argnums=(0, 1))
    for run in (jr.reproducible(grad(total)), grad(jr.reproducible(total))):
        in_w, in_x = jax.jit(run)(2.0, f32([3e8, 1, -3e8]))
        assert (in_w, in_x.tolist()) == (1, [2, 2, 2])
