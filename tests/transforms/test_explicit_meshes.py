"""Operands that are not on the current mesh, and a `vmap` over an axis that is sharded."""

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from meshes import make_mesh, put
from numpy.testing import assert_allclose

import jaxreduce as jr

X, IDS = data.normal((2, 4)), np.int32([[0, 1, 1, 2], [2, 0, 0, 1]])


def assert_close(found, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5, 1e-6), found, expected)


@pytest.mark.sweep
@pytest.mark.parametrize("case", catalogue.CASES, ids=str)
def test_an_operand_that_is_not_on_the_mesh(case):
    expected = case(X)
    with jax.set_mesh(make_mesh((4,), AxisType.Explicit)):
        assert_close(case(X), expected)


def test_a_constant_that_is_not_on_the_mesh():
    with jax.set_mesh(mesh := make_mesh((4,), AxisType.Explicit)):
        assert (
            jr.sum(np.ones(8, np.float32)) == jr.reproducible(jnp.sum)(np.ones(8, np.float32)) == 8
        )
        scaled = jax.jit(lambda y: y * jr.sum(np.ones(8, np.float32)))(put(X[0], mesh, "a"))
    assert_close(scaled, X[0] * 8)


def summed(function):
    return lambda *operands: jnp.sum(function(*operands) ** 2)


def mean(x, ids, **options):
    return jr.segment_mean(x, ids, 3, **options)


# Each takes X, split over both axes of the mesh or over its rows alone, and the ids.
MAPPED = {
    "segment_sum": jax.vmap(lambda x, ids: jr.segment_sum(x, ids, 3)),
    "take": jax.vmap(jr.take),
    "its gradient": jax.grad(summed(lambda x, ids: jax.vmap(jr.take, (0, None))(x, IDS[0]))),
    "segment_mean": jax.vmap(jax.grad(summed(mean))),
    "its weights": jax.grad(
        summed(lambda x, _: jax.vmap(lambda v: mean(v, IDS[0], weights=v * v))(x))
    ),
    "map_reduce": jax.vmap(
        lambda x, _: jax.grad(lambda w: jr.map_reduce(lambda v: v * w, x))(jnp.float32(2))
    ),
    "prod": jax.grad(summed(lambda x, _: jax.vmap(jr.prod)(x))),
    "its initial": lambda x, _: jax.grad(lambda x, s: jr.prod(x, initial=s), (0, 1))(x, 2.0),
    "a mapped initial": jax.grad(
        summed(lambda x, _: jax.vmap(lambda v: jr.prod(X[0], initial=v.sum()))(x))
    ),
}


@pytest.mark.parametrize("name", MAPPED)
@pytest.mark.parametrize("spec", [("a",), ("a", "b")], ids="".join)
def test_vmap_over_a_sharded_axis(name, spec):
    run, mesh = jax.jit(MAPPED[name]), make_mesh((2, 2), AxisType.Explicit)
    expected = run(X, IDS)
    operands = put(X, mesh, *spec), put(IDS, mesh, *spec)
    with jax.set_mesh(mesh):
        assert_close(run(*operands), expected)
    if name != "map_reduce":  # JAX itself needs a current mesh for the gradient of such a `w`
        assert_close(run(*operands), expected)
