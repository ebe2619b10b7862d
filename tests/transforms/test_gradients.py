"""Derivatives, against finite differences and, at the hard points, against known values."""

import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_keeps_promise, assert_same_bits

import jaxreduce as jr

NAMES = [*data.MASKABLE, "min", "max", "nanmin", "nanmax", "log_softmax"]
WHERE = np.array([[1, 0, 1, 1], [1, 1, 1, 0], [0, 1, 1, 1]], bool)
inexact = pytest.mark.parametrize("dtype", [np.float64, np.complex128])


def check(function, *arguments, order=2):
    check_grads(
        jax.jit(function), arguments, order, modes=("fwd", "rev"), eps=1e-5, atol=1e-5, rtol=1e-5
    )


def masked(name, x, where=WHERE):
    options = {"initial": -0.3} if name.removeprefix("nan") in ("min", "max") else {}
    result = getattr(jr, name)(x, 1, where=where, **options)
    return jnp.where(where, result, 0) if name == "log_softmax" else result


@inexact
@pytest.mark.parametrize("name", NAMES)
def test_second_order(x64, name, dtype):
    check(lambda x: (getattr(jr, name)(x, 0), masked(name, x)), data.normal((3, 4), dtype))


TWO_OPERANDS = {
    "vecdot": lambda a, b: jr.vecdot(a, b),
    "pairwise vecdot": lambda a, b: jr.vecdot(a[:, None], jnp.stack([b, b * b])),
    "distance": lambda a, b: jr.squared_distance(a, b, 1, where=WHERE),
    "logsumexp": lambda a, b: jr.logsumexp(a, 1, b, return_sign=True, where=WHERE),
    "average": lambda a, b: jr.average(a, 1, b + 3),
    "var": lambda a, b: jr.var(a, 0, ddof=1, mean=b[None]),
    "std": lambda a, b: jr.std(a, 0, mean=b[None], where=WHERE),
    "global_norm": lambda a, b: jr.global_norm({"a": a, "b": [b, jnp.arange(2)]}),
    "vector_norm": lambda a, b: [jr.vector_norm(a * b, axis=1, ord=p) for p in (-1, 2.5, np.inf)],
    "broadcast_to": lambda a, b: jr.broadcast_to(b, (2, 3, 4)) ** 2 * a,
    "sum initial": lambda a, b: jr.sum(a, 1, initial=b[0], exact=False) ** 2,
    "prod initial": lambda a, b: jr.prod(a, 0, initial=b[0], where=WHERE),
    "max initial": lambda a, b: jr.max(a, 0, initial=b[0]) ** 2,
    "initial alone": lambda a, b: [
        f(WHERE * 0.1, 0, initial=b[0].real) for f in (jr.sum, jr.prod, jr.max)
    ],
    "mask wider than a": lambda a, b: [
        f(b[None], 1, where=WHERE) for f in (jr.mean, jr.prod, jr.var)
    ],
    "into complex": lambda a, b: jr.sum(a, 0, complex, initial=b[0]),
}


@inexact
@pytest.mark.parametrize("name", TWO_OPERANDS)
def test_second_order_in_two_operands(x64, name, dtype):
    check(TWO_OPERANDS[name], data.normal((3, 4), dtype), data.normal(4, dtype, seed=1))


@pytest.mark.parametrize("zeros", [1, 2, 3])
def test_prod_at_zeros(x64, zeros):
    check(jr.prod, np.array([0.0] * zeros + [2.0, -3.0]))


def test_prod_to_third_order_away_from_zeros(x64):
    check(jr.prod, np.array([0.5, 2.0, -3.0, 1.5]), order=3)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_masked_elements_get_zero_and_poison_nothing(name, poison):
    def loss(x):
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(masked(name, x)))

    clean = data.normal((3, 4))
    for derivative in (jax.jit(jax.grad(loss)), jax.jit(jax.hessian(loss))):
        result = derivative(np.where(WHERE, clean, np.float32(poison)))
        assert np.isfinite(result).all()
        assert_array_equal(result, derivative(clean))
        assert not np.asarray(result)[~WHERE].any()


@pytest.mark.parametrize("function", [jr.mean, jr.var, jr.std, jr.logsumexp, jr.l2_norm])
def test_a_slice_that_is_masked_whole_gets_zero(function):
    assert_array_equal(jax.grad(lambda x: function(x, where=x < 0))(np.float32([1, 2])), [0, 0])


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("nan")])
def test_skipped_elements_get_zero(name):
    x = np.float32([2, np.nan, 6, 1])
    expected = np.insert(jax.grad(getattr(jr, name[3:]))(x[[0, 2, 3]]), 1, 0)
    assert_allclose(jax.grad(getattr(jr, name))(x), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (jr.prod, [1e25, 0, 1e25, 0], [0, 0, 0, 0]),
        (lambda x: 8 * jr.prod(x), [2, 3], [24, 16]),
        (jr.prod, [1e-30, 1e-20], [1e-20, 1e-30]),
        (jr.prod, [1e30, 1e30, 1e-30, 1e-30], [1e-30, 1e-30, 1e30, 1e30]),
        (jr.prod, [0, 1e30, 1e30, 1e-30], [1e30, 0, 0, 0]),
        (jr.prod, [2.0**100, 2.0**100, 2.0**-100], [1, 1, np.inf]),
        (lambda x: jr.logsumexp(x, b=np.float32([3, 1]) * 2.0**-50), [-1e9, -1e9], [0.75, 0.25]),
        (lambda x: jr.logsumexp(x, b=np.float32([2.0**-120, 0])), [0, 200], [1, 0]),
        (lambda x: jr.logsumexp(x.astype(np.complex64)).real, [-np.inf, -np.inf], [0, 0]),
        (lambda x: jr.std(x, mean=-(2.0**127)), [2.0**127] + [-(2.0**127)] * 15, [0.25] + [0] * 15),
        (lambda x: jr.vector_norm(x, ord=0.5), [2.0**-80, 2.0**80], [2.0**80, 1]),
        (jr.l2_norm, [0, 0], [0, 0]),
        (jr.l3_norm, [0, 0], [0, 0]),
        (jr.l1_norm, [0, 0, -2], [0, 0, -1]),
        (jr.l2_norm, [1.5e38, 2e38], [0.6, 0.8]),
        (jr.l2_norm, [3e-30, 4e-30], [0.6, 0.8]),
        (jr.l3_norm, [3e30, -4e30, 5e30], [9 / 36, -16 / 36, 25 / 36]),
        (jr.global_norm, [1.5e38, 2e38], [0.6, 0.8]),
        (jr.global_norm, [0, 0], [0, 0]),
        (jr.max, [1, 3, 3, 2], [0, 0.5, 0.5, 0]),
        (jr.max, [0, 1e-40], [0, 1]),
        (lambda x: jr.min(x, initial=1), [1, 1, 2], [1 / 3, 1 / 3, 0]),
        (jr.logsumexp, [-np.inf, -np.inf], [0, 0]),
        (jr.logsumexp, [-np.inf, 5], [0, 1]),
        (jr.logsumexp, [-1e9] * 4, [0.25] * 4),
        (lambda b: jr.logsumexp(jnp.log(jnp.array([3.0, 4.0])), b=b), [1, 0], [1, 4 / 3]),
        (jr.std, [7, 7, 7, 7], [0, 0, 0, 0]),
        (jr.std, [-3e38, 3e38], [-0.5, 0.5]),
        (jr.var, [2**24, 2**24 + 2], [-1, 1]),
        (lambda x: jr.var(x, where=np.array([True, False, True])), [2, np.nan, 6], [-2, 0, 2]),
    ],
)
def test_gradients_at_hard_points(function, x, expected):
    x = np.float32(x)
    assert_allclose(jax.grad(function)(x), expected, rtol=3e-7)
    assert_allclose(jax.jit(jax.jacfwd(function))(x), expected, rtol=3e-7)


@pytest.mark.parametrize("size", [2.0**-120, 2.0**-30, 1, 2.0**120])
def test_logsumexp_in_both_operands_with_weights_of_any_size(size):
    x, b = np.zeros((2, 3), np.float32), np.float32([3 * size, size, 0])
    for derivative in (jax.grad, jax.jacfwd):
        in_x, in_b = derivative(lambda x, b: jr.logsumexp(x, 1, b).sum(), (0, 1))(x, b)
        assert_allclose(in_x, [[0.75, 0.25, 0]] * 2, rtol=3e-7)
        assert_allclose(in_b, [0.5 / size] * 3, rtol=3e-7)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([0, 2, 3], [[0, 3, 2], [3, 0, 0], [2, 0, 0]]),
        ([0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
        ([1e-30, 1e-30, 1], [[0, 1, 1e-30], [1, 0, 1e-30], [1e-30, 1e-30, 0]]),
        ([1e25, 0, 1e25], [[0, 1e25, 0], [1e25, 0, 1e25], [0, 1e25, 0]]),
    ],
)
def test_hessian_of_prod(x, expected):
    for outer in (jax.jacfwd, jax.jacrev):
        assert_allclose(outer(jax.grad(jr.prod))(np.float32(x)), expected, rtol=5e-7)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_gradients_are_those_of_float32_rounded(name, dtype):
    x = (1 + data.normal(9) / 4).astype(dtype)
    gradient = jax.jit(jax.grad(lambda x: jax.tree.leaves(getattr(jr, name)(x))[-1].ravel()[0]))
    assert gradient(x).dtype == dtype
    expected = gradient(x.astype(np.float32))
    assert_allclose(gradient(x).astype(np.float32), expected, float(jnp.finfo(dtype).eps), 1e-7)


@pytest.mark.parametrize("product", [jr.prod, lambda x: jr.segment_prod(x, np.zeros(3, int), 1)[0]])
def test_hessian_vector_products_do_not_cancel(product):
    x, ones = np.float32([1e-8, 1, 1]), np.ones(3, np.float32)
    assert_allclose(jax.jvp(jax.grad(product), (x,), (ones,))[1], [2, 1, 1], rtol=5e-7)
    assert_allclose(jax.vjp(jax.grad(product), x)[1](ones)[0], [2, 1, 1], rtol=5e-7)


@pytest.mark.parametrize("function", [jr.softmax, jr.log_softmax])
def test_the_cotangent_of_a_masked_output_is_ignored(function):
    _, pull_back = jax.vjp(
        lambda x: function(x, where=np.array([True, True, False])), np.float32([1, 2, 3])
    )
    assert_array_equal(
        pull_back(np.float32([1, 2, np.nan]))[0], pull_back(np.float32([1, 2, 0]))[0]
    )


def test_sums_in_derivatives_are_exact():
    rows = data.cancelling((301, 5), 0, np.float32)
    assert_keeps_promise("sum", jax.jvp(lambda x: jr.sum(x, 0), (rows,), (rows,))[1], rows.T)
    for function, cotangent in (
        (lambda b: jr.broadcast_to(b, rows.shape), rows),
        (lambda w: jr.vecdot(rows, w), np.ones(301, np.float32)),
    ):
        (gradient,) = jax.vjp(function, np.ones(5, np.float32))[1](cotangent)
        assert_keeps_promise("sum", gradient, rows.T)


def test_layer_norm_gradients_keep_their_bits():
    def loss(x, scale, bias, weights):
        def spread(v):
            return jr.broadcast_to(v, x.shape)

        mean, variance = jr.mean_var(x, -1, keepdims=True)
        y = (x - spread(mean)) * spread(jax.lax.rsqrt(variance + 1e-5))
        return jr.sum((y * spread(scale) + spread(bias)) * weights)

    gradients = jax.jit(jax.grad(loss, (0, 1, 2)))
    x, weights = data.normal((200, 768)), data.normal((200, 768), seed=1)
    scale, bias = data.normal((2, 768), seed=2)
    order = data.generator().permutation(200)
    dx, *parameters = gradients(x, scale, bias, weights)
    jax.tree.map(
        assert_same_bits, list(gradients(x[order], scale, bias, weights[order])[1:]), parameters
    )
    for row in (0, 77, 199):
        assert_same_bits(
            gradients(x[row : row + 1], scale, bias, weights[row : row + 1])[0], dx[row]
        )
