"""Programs on other libraries run under `reproducible`, agree with plain JAX, and repeat.

Those whose library is missing are skipped. The `science` extra installs them all.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import science
from jax.sharding import AxisType
from meshes import make_mesh, put
from numpy.testing import assert_allclose
from oracle import assert_same_bits

import jaxreduce as jr

QUICK = ("neural_ode", "conjugate_gradients", "levenberg_marquardt", "gaussian_process")


def build(name):
    pytest.importorskip(science.PROGRAMS[name].library)
    return science.PROGRAMS[name].build(4)


def with_gradient(run):
    return jax.value_and_grad(lambda x: jnp.sin(run(x)).sum())


def assert_agrees(name, found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(b).all() and b.any()
        assert_allclose(a, b, 0, science.PROGRAMS[name].tolerance * abs(b).max())


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n not in QUICK)) for n in science.PROGRAMS]
)
def test_it_agrees_with_plain_jax(x64, name):
    run, x = build(name)
    whole = with_gradient(run) if science.PROGRAMS[name].has_gradient else run
    assert_agrees(name, jax.jit(jr.reproducible(whole))(x), jax.jit(whole)(x))


@pytest.mark.long
@pytest.mark.parametrize("name", science.PROGRAMS)
def test_it_repeats_in_a_batch_on_two_devices(optimised, name):
    run, x = build(name)
    xs, alone = np.stack([x, x / 2]), optimised(jr.reproducible(run))
    spread = put(xs, make_mesh((2,), AxisType.Auto), "a")
    expected = np.stack([alone(x) for x in xs])
    assert np.isfinite(expected).all()
    assert_same_bits(optimised(jax.vmap(jr.reproducible(run)))(spread), expected)


@pytest.mark.long
@pytest.mark.parametrize("name", ["neural_ode", "gmres", "bfgs", "kalman_filter"])
def test_gradients_from_outside_and_under_vmap(x64, name):
    run, x = build(name)
    xs = np.stack([x, x / 2])
    expected = jax.jit(jax.vmap(with_gradient(run)))(xs)
    assert_agrees(name, jax.jit(jax.vmap(with_gradient(jr.reproducible(run))))(xs), expected)
    assert_agrees(name, jax.jit(jr.reproducible(jax.vmap(with_gradient(run))))(xs), expected)


def test_sums_inside_a_linear_solve_are_exact():
    lineax = pytest.importorskip("lineax")

    def solve(b):
        operator = lineax.MatrixLinearOperator(
            jnp.eye(4).at[3, :3].set(1), lineax.lower_triangular_tag
        )
        return lineax.linear_solve(operator, b).value[3]

    assert jax.jit(jr.reproducible(solve))(np.float32([3e8, 1, -3e8, 0])) == -1


def test_error_if_still_raises():
    equinox = pytest.importorskip("equinox")
    checked = jax.jit(jr.reproducible(lambda x: equinox.error_if(x, x.sum() > 0, "it is positive")))
    assert checked(np.float32([-1, 0])).tolist() == [-1, 0]
    with pytest.raises(Exception, match="it is positive"):
        jax.block_until_ready(checked(np.float32([3e8, 1, -3e8])))


def test_a_numpyro_model_is_told_what_to_wrap():
    numpyro = pytest.importorskip("numpyro")

    def model():
        numpyro.sample("x", numpyro.distributions.Normal(jr.reproducible(jnp.sum)(jnp.ones(2))))

    with pytest.raises(TypeError, match="numpyro model.*Wrap the function that runs the inference"):
        numpyro.handlers.seed(jr.reproducible(model), 0)()
    assert "x" in numpyro.handlers.trace(numpyro.handlers.seed(model, 0)).get_trace()
