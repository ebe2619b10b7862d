"""Derivatives, against finite differences and, at the hard points, against known values."""

import functools
import itertools
import math

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from catalogue import assert_keeps_promise
from derivatives import check_derivatives as check
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_bits

import jaxreduce as jr

WHERE = np.array([[1, 0, 1, 1, 1], [1, 1, 1, 0, 1], [0, 1, 1, 1, 0]], bool)
DOUBT = 1 / (1 + np.exp(18))
inexact = pytest.mark.parametrize("dtype", [np.float64, np.complex128])


def masked(case, x, where=WHERE):
    result = case(x, 1, where)
    return jnp.where(where, result, 0) if case.name == "log_softmax" else result


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("case", "dtype"),
    [(case, float) for case in catalogue.DIFFERENTIABLE]
    + [(case, complex) for case in catalogue.DIFFERENTIABLE if case.takes_complex],
    ids=lambda v: getattr(v, "__name__", str(v)),
)
def test_second_order(x64, case, dtype):
    both_ways = case.takes("where") and not case.name.startswith("nan") and dtype is float
    check(
        lambda x: (masked(case, x), case(x, 0) if both_ways else ()),
        data.normal(WHERE.shape, dtype),
    )


TWO_OPERANDS = {
    "vecdot": lambda a, b: jr.vecdot(a, b),
    "pairwise vecdot": lambda a, b: jr.vecdot(a[:, None], jnp.stack([b, b * b])),
    "distance": lambda a, b: jr.squared_distance(a, b, 1, where=WHERE),
    "logsumexp": lambda a, b: jr.logsumexp(a, 1, b, return_sign=True, where=WHERE),
    "average": lambda a, b: jr.average(a, 1, b + 3),
    "var": lambda a, b: jr.var(a, 0, ddof=1, mean=b[None]),
    "std": lambda a, b: jr.std(a, 0, mean=b[None], where=WHERE),
    "global_norm": lambda a, b: jr.global_norm({"a": a, "b": [b, jnp.arange(2)]}),
    "vector_norm": lambda a, b: jr.vector_norm(a * b, axis=1, ord=2.5),
    "traced ddof": lambda a, b: jr.std(a, 1, ddof=b[0].real),
    "broadcast_to": lambda a, b: jr.broadcast_to(b, (2, *a.shape)) ** 2 * a,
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


@pytest.mark.sweep
@inexact
@pytest.mark.parametrize("name", TWO_OPERANDS)
def test_second_order_in_two_operands(x64, name, dtype):
    check(TWO_OPERANDS[name], data.normal(WHERE.shape, dtype), data.normal(5, dtype, seed=1))


PRODUCTS = {
    "prod": jr.prod,
    "initial": lambda x: jr.prod(x[1:], initial=x[0]),
    "segment": lambda x: jr.segment_prod(jnp.insert(x, 1, 7), np.int32([0, 1, 0, 0, 0, 0]), 2)[0],
}
FACTORS = [[2, -3, 0.5, 1.5, 4], [1e-8, 1, 1, 1, 1], [1e-30, 1e30, 1e-30, 1e30, 3]]
FACTORS += [[0] * zeros + [2, -3, 5, 7, 9][zeros:] for zeros in range(1, 6)]


@pytest.mark.parametrize(
    ("name", "modes"),
    [("prod", m) for m in ("rr", "fr", "rrr", "ffr", "rfrr")]
    + [("segment", "frr"), ("initial", "rrr")],
)
def test_prod_to_any_order(name, modes):
    """The derivative in s of prod(x + s) is the sum of the products that leave out k factors."""
    function = lambda s, x: PRODUCTS[name](x + s)  # noqa: E731
    for mode in reversed(modes):
        function = (jax.grad if mode == "r" else jax.jacfwd)(function)
    x, order = np.float32(FACTORS), len(modes)
    sums = [sum(map(math.prod, itertools.combinations(row, 5 - order))) for row in x.tolist()]
    with np.errstate(over="ignore"):
        expected = np.float32(math.factorial(order) * np.array(sums))
    assert_allclose(jax.jit(jax.vmap(function))(np.zeros(len(x), np.float32), x), expected, 2e-6)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_prod_to_third_order_in_any_direction(x64, dtype):
    x = data.normal((4, 4), dtype) * np.tri(4, dtype=dtype)
    check(jax.grad(lambda x: jr.sum(jr.prod(x, 1)).real), x)


@pytest.mark.sweep
@pytest.mark.parametrize("case", catalogue.MASKABLE, ids=str)
def test_masked_elements_get_zero_and_poison_nothing(case):
    def loss(x):
        return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(masked(case, x)))

    derivatives = jax.jit(lambda x: (jax.grad(loss)(x), jax.hessian(loss)(x)))
    clean = data.normal(WHERE.shape)
    # As in Optax, a label counts even if it is masked.
    hidden = ~WHERE & ~((case.name == "cross_entropy") & (np.arange(5) == 0))
    for poison in (np.nan, np.inf):
        results = derivatives(np.where(hidden, np.float32(poison), clean))
        for result, expected in zip(results, derivatives(clean), strict=True):
            assert np.isfinite(result).all()
            assert_array_equal(result, expected)
            assert not np.asarray(result)[hidden].any()


@pytest.mark.parametrize("function", [jr.mean, jr.var, jr.std, jr.logsumexp, jr.l2_norm])
def test_a_slice_that_is_masked_whole_gets_zero(function):
    assert_array_equal(jax.grad(lambda x: function(x, where=x < 0))(np.float32([1, 2])), [0, 0])


@pytest.mark.parametrize(
    "name", [case.name for case in catalogue.MASKABLE if case.name.startswith("nan")]
)
def test_skipped_elements_get_zero(name):
    x = np.float32([2, np.nan, 6, 1])
    plain, skipping = (
        jax.jit(jax.grad(lambda x, n=n: catalogue.BY_NAME[n](x[None]).sum()))
        for n in (name[3:], name)
    )
    assert_allclose(skipping(x), np.insert(plain(x[[0, 2, 3]]), 1, 0), rtol=1e-6)


@pytest.mark.sweep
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
        (jr.logsumexp, [np.nan, 2, 4], [np.nan] * 3),
        (jr.logsumexp, [np.inf, 1], [np.nan] * 2),
        (lambda x: jr.logsumexp(x, b=np.float32([np.inf, 1])), [1, 2], [np.nan] * 2),
        (jr.max, [np.nan, 2, 4], [np.nan] * 3),
        (jr.nanmax, [np.nan, np.nan], [0, 0]),
        (lambda x: jr.vector_norm(x, ord=4), [np.nan, 2, 4], [np.nan] * 3),
        (lambda x: jr.vector_norm(x, ord=np.inf), [0, 0, 0], [0, 0, 0]),
        (lambda x: jr.var(x, ddof=2), [1, 2], [np.nan] * 2),
        (jr.prod, [np.inf, 2, 3], [6, np.inf, np.inf]),
        (
            lambda x: jr.segment_prod(x, np.int32([0] * 3), 1)[0],
            [np.inf, 2, 3],
            [6, np.inf, np.inf],
        ),
        (jr.l2_norm, [3e38, 3e38], [0.5**0.5] * 2),
        (jr.global_norm, [3e38, 3e38], [0.5**0.5] * 2),
        (jr.l3_norm, [3e38, 3e38], [0.25 ** (1 / 3)] * 2),
        (lambda x: jr.l1_norm(jax.lax.complex(*x)), [3e38, 3e38], [0.5**0.5] * 2),
        (lambda x: jr.l3_norm(jax.lax.complex(*x)), [3e38, 3e38], [0.5**0.5] * 2),
        (lambda x: jr.std(x, ddof=1), [-3e38, 3e38], [-(0.5**0.5), 0.5**0.5]),
        (jr.l2_norm, [3 * 2.0**-140, 4 * 2.0**-140], [0.6, 0.8]),
        (lambda x: jr.softmax(x)[0], [18, 0], [DOUBT, -DOUBT]),
        (lambda x: jr.softmax(x)[0], [0, -60], [np.exp(-60), -np.exp(-60)]),
        (lambda x: jr.log_softmax(x)[0], [18, 0], [DOUBT, -DOUBT]),
        (lambda x: jr.segment_softmax(x, np.int32([0, 0]), 1)[0], [18, 0], [DOUBT, -DOUBT]),
        (lambda x: jr.softmax(x + 0j)[0].real, [18, 0], [DOUBT, -DOUBT]),
        (lambda x: jr.log_softmax(x + 0j)[0].real, [18, 0], [DOUBT, -DOUBT]),
        (lambda x: jr.cross_entropy(x, 0), [18, 0], [-DOUBT, DOUBT]),
        (lambda x: jax.grad(jr.logsumexp)(x)[0], [18, 0], [DOUBT, -DOUBT]),
        (jr.std, [7, 7, 7, 7], [0, 0, 0, 0]),
        (jr.std, [-3e38, 3e38], [-0.5, 0.5]),
        (jr.var, [2**24, 2**24 + 2], [-1, 1]),
        (lambda x: jr.var(x, where=np.array([True, False, True])), [2, np.nan, 6], [-2, 0, 2]),
    ],
)
def test_gradients_at_hard_points(function, x, expected):
    x = np.float32(x)
    for gradient in jax.jit(lambda x: [d(function)(x) for d in (jax.grad, jax.jacfwd)])(x):
        assert_allclose(gradient, expected, rtol=3e-7)


def test_a_nan_factor_has_the_others_for_its_derivative():
    assert_array_equal(jax.grad(jr.prod)(np.float32([np.nan, 2])), [2, np.nan])


@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_logsumexp_in_both_operands_with_weights_of_any_size(derivative):
    gradients = jax.jit(derivative(lambda x, b: jr.logsumexp(x, 1, b).sum(), (0, 1)))
    for size in (2.0**-120, 2.0**-30, 1, 2.0**120):
        in_x, in_b = gradients(np.zeros((2, 3), np.float32), np.float32([3 * size, size, 0]))
        assert_allclose(in_x, [[0.75, 0.25, 0]] * 2, rtol=3e-7)
        assert_allclose(in_b, [0.5 / size] * 3, rtol=3e-7)


HESSIANS = [jax.jit(outer(jax.grad(jr.prod))) for outer in (jax.jacfwd, jax.jacrev)]


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([0, 2, 3], [[0, 3, 2], [3, 0, 0], [2, 0, 0]]),
        ([0, 0, 3], [[0, 3, 0], [3, 0, 0], [0, 0, 0]]),
        ([1e-30, 1e-30, 1], [[0, 1, 1e-30], [1, 0, 1e-30], [1e-30, 1e-30, 0]]),
        ([1e25, 0, 1e25], [[0, 1e25, 0], [1e25, 0, 1e25], [0, 1e25, 0]]),
        ([-np.inf, 2, 3], [[0, 3, 2], [3, 0, -np.inf], [2, -np.inf, 0]]),
    ],
)
def test_hessian_of_prod(x, expected):
    for hessian in HESSIANS:
        assert_allclose(hessian(np.float32(x)), expected, rtol=5e-7)


@pytest.mark.sweep
@pytest.mark.parametrize("case", catalogue.DIFFERENTIABLE, ids=str)
def test_half_precision_gradients_are_those_of_float32_rounded(case):
    x = (1 + data.normal((1, 9)) / 4).astype(jnp.bfloat16)  # float16 holds these too
    gradient = jax.grad(lambda x: jax.tree.leaves(case(x))[-1].ravel()[0])
    dtypes = (np.float32, jnp.float16, jnp.bfloat16)
    expected, *halves = jax.jit(lambda *v: [*map(gradient, v)])(*map(x.astype, dtypes))
    for half, dtype in zip(halves, dtypes[1:], strict=True):
        assert half.dtype == dtype
        assert_allclose(half.astype(np.float32), expected, float(jnp.finfo(dtype).eps), 1e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "axis"), [*data.LAYOUTS[1:9:2], ((2, 300_000), 1)], ids=str)
def test_the_softmax_kernel_keeps_the_sure_class_apart(kernels, dtype, shape, axis):
    """With two classes of one half each, or one sure class, the true gradient is exact."""
    x = np.moveaxis(np.full(shape, -np.inf, dtype), axis, -1)
    cotangent = np.moveaxis(data.of_any_dtype(shape, dtype), axis, -1)
    x[..., -1], x[::2, ..., 0], x[1::2, ..., 1] = 0, 0, -50
    other = np.where(np.isfinite(x), np.exp(x.astype(float)), 0)[..., :-1]
    weights = (
        other
        / (1 + other.sum(-1, keepdims=True)) ** 2
        * (cotangent[..., :-1] - cotangent[..., -1:])
    )
    expected = np.concatenate([weights, -weights.sum(-1, keepdims=True)], -1)
    found = softmax_pull_back(*(np.moveaxis(v, -1, axis) for v in (x, cotangent)), axis)
    assert_allclose(
        np.moveaxis(found, axis, -1), expected, 8 * np.finfo(dtype).eps, 1e-5 * np.exp(-50)
    )


@functools.partial(jax.jit, static_argnums=2)
def softmax_pull_back(x, cotangent, axis):
    return jax.vjp(lambda x: jr.softmax(x, axis), x)[1](cotangent)[0]


@pytest.mark.parametrize("product", [jr.prod, lambda x: jr.segment_prod(x, np.zeros(3, int), 1)[0]])
def test_hessian_vector_products_do_not_cancel(product):
    x, ones = np.float32([1e-8, 1, 1]), np.ones(3, np.float32)
    assert_allclose(
        jax.jit(lambda x: jax.jvp(jax.grad(product), (x,), (ones,))[1])(x), [2, 1, 1], rtol=5e-7
    )
    assert_allclose(
        jax.jit(lambda x: jax.vjp(jax.grad(product), x)[1](ones)[0])(x), [2, 1, 1], rtol=5e-7
    )


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_the_hessian_of_logsumexp_over_the_axis_of_a_vmap(outer, inner):
    def total(x):
        return jax.vmap(lambda row: jr.logsumexp(row, axis_name="a"), axis_name="a")(x)[0]

    shares = np.float32([[1, 2], [5, 8]]) / 16
    found = jax.jit(outer(inner(total)))(np.log(shares)).reshape(4, 4)
    assert_allclose(found, np.diag(shares.ravel()) - np.outer(shares, shares), 1e-6)


def test_a_second_derivative_passes_through_the_value_of_log_softmax():
    """At n equal logits, the Hessian of half the sum of squares is (1 + log n)(I - 1 / n)."""
    found = jax.jit(jax.hessian(lambda x: (jr.log_softmax(x) ** 2).sum() / 2))(jnp.zeros(4))
    assert_allclose(found, (1 + math.log(4)) * (np.eye(4) - 1 / 4), 1e-6)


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
            gradients(x[row : row + 1], scale, bias, weights[row : row + 1])[0][0], dx[row]
        )
