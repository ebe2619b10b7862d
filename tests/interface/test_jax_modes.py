"""JAX's strict settings, its checks and its upgrade flags find nothing to object to."""

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from jax.experimental import checkify

import jaxreduce as jr

WHERE = np.array([[True, False, True, True]])
every_case = pytest.mark.parametrize("case", catalogue.CASES, ids=str)


def loss_of(case, where=WHERE):
    def loss(x):
        leaves = [v.real.astype(np.float32) for v in jax.tree.leaves(case(x, 1, where))]
        return sum(jnp.sum(v, where=v > -np.inf) for v in leaves)

    return loss


@pytest.mark.sweep
@pytest.mark.parametrize("case", catalogue.DIFFERENTIABLE, ids=str)
def test_strict_promotion(x64, case):
    """With x64 on, a stray constant has a type that no operand has."""
    dtypes = [jnp.bfloat16, np.float32, *[np.complex64] * case.takes_complex]
    second = jax.grad(lambda x: jnp.sum(jax.grad(loss_of(case))(x).real))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        arguments = [jax.ShapeDtypeStruct((3, 4), dtype) for dtype in dtypes]
        lowered = jax.jit(lambda *v: [*map(second, v)]).lower(*arguments)
        assert [result.dtype for result in lowered.out_info] == dtypes


@pytest.mark.sweep
@every_case
def test_no_nan_on_the_way_to_a_finite_result(case):
    x = data.normal((3, 4))
    x[int(case.name == "corrcoef")], x[1, 2] = 0, 0  # a constant has no correlation
    with jax.debug_nans(True), jax.disable_jit():  # so that every step is checked
        value, gradient = jax.value_and_grad(loss_of(case))(x)
        assert np.isfinite(value)
        assert np.isfinite(gradient).all()
        if case.takes_complex:
            assert np.isfinite(loss_of(case)(x + 1j))


def test_no_nan_on_the_way_to_a_sign():
    with jax.debug_nans(True), jax.disable_jit():
        assert jr.logsumexp(1.0, b=1.0) == 1
        assert jr.logsumexp(1.0, return_sign=True) == (1, 1)
        assert jr.logsumexp(1.0, b=-1.0, return_sign=True) == (1, -1)
        assert jr.take(np.float32([2]), np.int32([0]), fill_value=np.nan) == 2


def test_checkify_finds_no_error_where_there_is_none():
    checks = checkify.index_checks | checkify.div_checks | checkify.user_checks
    run = checkify.checkify(lambda x: [case(x, 0) for case in catalogue.CASES], checks)
    error, _ = jax.jit(run)(data.normal((4, 3)))
    assert error.get() is None


@pytest.mark.parametrize("function", [jr.take, lambda x, ids: jr.segment_sum(x[:1], ids, 3)])
def test_checkify_finds_an_index_out_of_range(function):
    error, _ = jax.jit(checkify.checkify(function, checkify.index_checks))(
        jnp.ones(3), np.int32([5])
    )
    assert "index 5 is out of bounds" in error.get()


@pytest.mark.long
def test_the_upgrade_flags():
    """All those that this JAX has. Some are read only when it is imported."""
    flags = ["remat3", "scan3", "custom_jvp3", "custom_vjp3", "softmax_custom_jvp"]
    code = """
        import catalogue, data, jaxreduce as jr

        def loss(x):
            found = [case(x) for case in catalogue.DIFFERENTIABLE]
            found += [jr.squared_distance(x[:, None], x[None], -1), jr.var(x, 0, mean=x[:1] * 2)]
            return sum(jnp.sum(jnp.tanh(v)) for v in jax.tree.leaves(found))

        print(*np.ravel(jax.jit(jax.grad(loss))(data.normal((3, 4)))))
    """
    runs = [processes.start(code, **{f"JAX_{f.upper()}": on for f in flags}) for on in "01"]
    plain, upgraded = (np.float32(processes.finish(run).split()) for run in runs)
    np.testing.assert_allclose(upgraded, plain, 1e-5, equal_nan=False)
