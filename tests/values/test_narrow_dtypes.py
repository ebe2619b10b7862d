"""Floats of at most 8 bits and integers of fewer are widened, and the result is rounded once."""

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from catalogue import assert_keeps_promise
from meshes import make_mesh
from numpy.testing import assert_allclose, assert_array_equal

import jaxreduce as jr

FLOATS = [
    jnp.float8_e5m2,
    jnp.float8_e4m3fn,
    jnp.float8_e4m3fnuz,
    jnp.float8_e3m4,
    jnp.float4_e2m1fn,
]


def test_a_sum_beside_a_tie(kernels):
    """In float32 it lands on the tie, and would go down from there."""
    x = np.array([32768, 4096, 2**-16], jnp.float8_e5m2)
    ids = np.zeros(3, int)
    sums = jr.sum(x), jr.vecdot(x, np.ones_like(x)), jr.segment_sum(x, ids, 1)[0], jr.l1_norm(x)
    assert [(float(v), v.dtype) for v in sums] == [(40960, x.dtype)] * 4


def test_a_sharded_sum_beside_a_tie():
    x = np.array([32768, 4096, 2**-16, 0], jnp.float8_e5m2)
    mesh = make_mesh((4,), jax.sharding.AxisType.Explicit)
    for terms in (x, np.pad(x, (0, 400))):  # the devices exchange terms, and then states
        assert float(jr.sum(jax.device_put(terms, jax.NamedSharding(mesh, jax.P("a"))))) == 40960


@pytest.mark.parametrize("dtype", FLOATS, ids=lambda dtype: dtype.__name__)
def test_exact_results_are_rounded_once(kernels, dtype):
    info = jnp.finfo(dtype)
    sizes = np.exp2(
        data.generator().uniform(info.minexp - info.nmant, info.maxexp / 2 - 1, (200, 3))
    )
    x = (sizes * np.sign(data.normal(sizes.shape))).astype(dtype)
    for name in catalogue.EXACT:
        assert_keeps_promise(name, getattr(jr, name)(x, 1), oracle.slices(x, 1))


@pytest.mark.parametrize(
    "dtype", [jnp.float8_e4m3fn, jnp.int4, jnp.uint4], ids=lambda d: d.__name__
)
def test_every_function(dtype):
    x = np.array([[1, 3, 2, 1], [2, 1, 1, 0], [0, 1, 1, 1]], dtype)

    @jax.jit
    def run(x):
        return {str(case): case(x) for case in catalogue.CASES}

    def compare(path, actual, expected):
        expected = np.asarray(expected)
        if not jnp.issubdtype(actual.dtype, jnp.floating):
            return assert_array_equal(
                np.asarray(actual), expected.astype(int).astype(actual.dtype), str(path)
            )
        assert_allclose(
            np.float32(actual), expected, float(jnp.finfo(actual.dtype).eps), err_msg=str(path)
        )

    jax.tree.map_with_path(
        compare, run(x), run(x.astype(np.float32 if dtype in FLOATS else np.int32))
    )
    assert (jr.max(x).dtype, jr.sum(x, dtype=np.float32)) == (dtype, 14)


@pytest.mark.long
def test_gradients():
    x = np.array([[1, 3, 2, 0.5]], jnp.float8_e4m3fn)

    @jax.jit
    def run(x):
        first = lambda case: lambda x: jax.tree.leaves(case(x))[-1].ravel()[0]  # noqa: E731
        return {str(case): jax.grad(first(case))(x) for case in catalogue.DIFFERENTIABLE}

    def compare(path, actual, expected):
        assert actual.dtype == x.dtype
        assert_allclose(np.float32(actual), expected, 2**-3, 2**-9, err_msg=str(path))

    jax.tree.map_with_path(compare, run(x), run(x.astype(np.float32)))
