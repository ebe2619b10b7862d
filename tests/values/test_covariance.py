"""Covariances, weighted variances, histograms and the quantiles of segments."""

import functools
from fractions import Fraction

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_bits

import jaxreduce as jr

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=lambda d: d.__name__)


def exact_covariance(x, weights, ddof=1):
    rows, w = np.array([*map(oracle.fractions, x)]), np.array(oracle.fractions(weights))
    deviations = rows - (rows @ w)[:, None] / sum(w)
    return (deviations * w) @ deviations.T / (sum(w) - ddof)


def variables(dtype, count):
    """At every kind of offset, down to a spread of one ulp, and some nearly collinear."""
    x, info = data.normal((7, count), float), jnp.finfo(dtype)
    x[1], x[2] = 288 + x[1] / 100, 1 + (np.arange(count) % 9 == 0) * float(info.eps)
    x[3], x[4] = 1e4 - x[0] * 3, x[4] * 2.0 ** (info.maxexp // 2 - 3)
    x[5], x[6] = np.exp(5 * x[5]), x[6] * 2.0 ** (info.minexp // 3)
    return x.astype(dtype)


def root_of(fraction):
    return oracle.to_fraction(
        oracle.mpmath.sqrt(oracle.mpmath.mpf(fraction.numerator) / fraction.denominator)
    )


@DTYPES
@pytest.mark.parametrize("count", [2, 3, 300])
def test_covariances_and_correlations_are_within_two_ulps(kernels, dtype, count):
    x = variables(dtype, count)
    true = exact_covariance(x, np.ones(count))
    scales = np.vectorize(root_of)(np.outer(true.diagonal(), true.diagonal()))
    found, correlations = jax.jit(lambda x: (jr.cov(x), jr.corrcoef(x.T, rowvar=False)))(x)
    oracle.assert_within(found.ravel(), [*true.ravel()], 2, [*scales.ravel()])
    oracle.assert_within(correlations.ravel(), [*(true / scales).ravel()], 2, [1] * true.size)
    for matrix in (found, correlations):
        assert_same_bits(matrix, matrix.T)
    assert abs(correlations).max() == 1 and (correlations.diagonal() == 1).all()


@DTYPES
def test_weights_are_frequencies(kernels, dtype):
    x, w = variables(dtype, 50), data.generator().integers(0, 5, 50, np.int32)
    true, w[0] = exact_covariance(x[:, 1:], w[1:]), 0
    x[:, 0] = nan  # it has no weight
    scales = np.vectorize(root_of)(np.outer(true.diagonal(), true.diagonal()))
    found = jr.cov(x, fweights=w)
    oracle.assert_within(found.ravel(), [*true.ravel()], 4, [*scales.ravel()])
    assert_same_bits(found, found.T)
    oracle.assert_within(jr.var(x, 1, ddof=1, weights=w), [*true.diagonal()], 4)
    oracle.assert_within(jr.std(x.T, 0, ddof=1, weights=w), [*map(root_of, true.diagonal())], 4)


def test_weighted_variances_at_the_edges():
    x, ones = np.float32([-3e38, 3e38]), np.ones(2, np.float32)
    assert jr.std(x, weights=ones * 3e38) == x[1]
    assert jr.var(ones * 0.1, weights=np.float32([0.3, 0.7])) == 0
    assert jr.var(np.int32([2**30, 2**30 + 2]), weights=ones) == 1
    assert jr.var(np.complex64([1j, 2 + 3j]), weights=ones) == 2
    assert np.isnan([jr.var(x, weights=0 * ones), jr.var(x, weights=ones, ddof=2)]).all()
    assert np.isnan(jax.jit(lambda w: jr.var(ones, weights=w))(np.float32([2, -1])))
    assert jax.grad(lambda x: jr.std(x, weights=ones))(ones).tolist() == [0, 0]


def test_an_element_without_weight_takes_no_digits_from_integers():
    x, w = np.int32([0, 1700000001, 1700000003]), np.int32([0, 1, 1])
    assert jr.var(x, where=x > 0, weights=np.ones(3)) == jr.var(x, weights=w) == 1
    assert jr.cov(x, fweights=w) == jr.cov(-x, aweights=w) == 2
    assert jr.std(np.int32([-(2**31), 2**31 - 1]), weights=w[1:]) == 2.0**31


@pytest.mark.parametrize("ddof", [0, 1])
@pytest.mark.parametrize(
    "a", [[1e20, 2e20, 3e20], [1e-20, 2e-20, 3e-20], [1e-44] * 3, [1, 1e-3, 1e-3], [1e8, 1, 1]]
)
def test_weights_of_any_size(a, ddof):
    x, a = np.float32([[1, 2, 4]]), np.float32(a)
    w = np.array(oracle.fractions(a))
    true = exact_covariance(x, a, ddof * (w @ w) / sum(w))[0]
    oracle.assert_within(jr.cov(x, ddof=ddof, aweights=a)[None], [*true], 4)
    if sum(w) > ddof:
        oracle.assert_within(
            jr.var(x, 1, ddof=ddof, weights=a), [*exact_covariance(x, a, ddof)[0]], 4
        )


@pytest.mark.parametrize(
    ("x", "w"),
    [
        ([1000, 1001], [1, 3e-33]),
        ([1e7, 1e7 + 1], [1, 1e-25]),
        ([1, 2, 1e20], [1e20, 1e20, 1e-20]),
        ([1, 2, 1e19], [1, 1, 1e-38]),
    ],
)
def test_a_spread_that_a_tiny_weight_makes(x, w):
    x, w = np.float32([x]), np.float32(w)
    (true,) = exact_covariance(x, w, 0)[0]
    found = [jr.var(x, weights=w), jr.cov(x, aweights=w, ddof=0), jr.std(x, weights=w)]
    oracle.assert_within(np.array(found), [true, true, root_of(true)], 4)
    terms, shares = (np.array(oracle.fractions(v)) for v in (x[0], w))
    slopes = shares * (terms - terms @ shares / sum(shares)) / sum(shares) / root_of(true)
    found = jax.grad(lambda x: jr.std(x, weights=w))(x)[0]
    assert_allclose(found, slopes.astype(float), 0, 1e-6 * float(max(slopes)))


def test_degrees_of_freedom_with_weights():
    x = np.float32([1, 2, 4])
    assert jr.cov(x, fweights=np.array([0, 1, 1]), aweights=np.float32([1e30, 1, 1])) == 2
    many = {"fweights": np.full(3000, 2**30), "aweights": np.full(3000, 1e30)}
    assert_allclose(jr.cov(np.resize(x, 3000), **many), 14 / 9, 1e-6)
    assert_allclose(jr.var(x, weights=np.float32([1e-9, 0, 1e-9]), ddof=-1), 4.5e-9, 1e-6)


def test_a_density_whose_weights_overflow_when_summed():
    for dtype, weight, count in ((np.float16, 6e4, 4), (np.float32, 3e38, 2)):
        x, w = np.linspace(0, 1, count, dtype=dtype), np.full(count, weight, dtype)
        assert jr.histogram(x, 2, weights=w, density=True)[0].tolist() == [1, 1]


def test_the_derivative_in_a_weight_of_zero():
    x, w = np.float32([1, 2, 5, nan, 3e38]), np.float32([1, 1, 0, 0, 0])
    assert jax.grad(lambda w: jr.var(x, weights=w))(w).tolist() == [0, 0, 6, 0, 0]
    assert jax.grad(lambda w: jr.var(x, weights=w * 2.0**-100))(w).tolist() == [0, 0, 6, 0, 0]
    assert_allclose(jax.grad(lambda w: jr.cov(x[:3], aweights=w))(w[:3]), [0, 0, 11.5], 0, 1e-6)


def test_gradients_of_weighted_variances(x64):
    x, w = data.normal((3, 6), float), abs(data.normal(6, float, 1))
    w[2] = 0

    def plain(x, w):
        return jnp.sqrt(((x - (x @ w)[:, None] / w.sum()) ** 2 @ w) / (w.sum() - 1)).sum()

    found = jax.hessian(lambda x, w: jr.std(x, 1, ddof=1, weights=w).sum(), (0, 1))(x, w)
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, 0, 1e-13), found, jax.hessian(plain, (0, 1))(x, w)
    )


FORMS = [
    {},
    {"bias": True},
    {"ddof": 2, "y": data.normal(6, float, 3)},
    {"rowvar": False, "y": data.normal((4, 2), float, 3)},
    {"aweights": np.arange(6) / 3},
    {"aweights": np.arange(6) / 3, "fweights": np.arange(6) % 3 + 1, "ddof": 0},
]


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("options", FORMS, ids=lambda options: " ".join(options))
def test_cov_takes_numpys_arguments(x64, options, dtype):
    x = data.normal((4, 6), dtype)
    assert_allclose(jr.cov(x, **options), np.cov(x, **options), 0, 1e-14)
    assert_allclose(jr.corrcoef(x[0], x[1]), np.corrcoef(x[0], x[1]), 0, 1e-14)
    assert jr.cov(x[0]).shape == jr.corrcoef(x[0]).shape == ()


def test_a_bad_variable_spoils_only_its_own_entries():
    x = np.float32([[1, 2, 4], [1, inf, 0], [5, 5, 5], [nan, 1, 2]])
    spoilt = np.array([False, True, False, True])
    assert_array_equal(np.isnan(jr.cov(x)), spoilt | spoilt[:, None])
    spoilt[2] = True
    assert_array_equal(np.isnan(jr.corrcoef(x)), spoilt | spoilt[:, None])
    assert np.isnan(jr.cov(x[0, :1])) and np.isnan(jr.cov(x[0, :0]))


@pytest.mark.parametrize(
    "bins", [1, 7, 100, "sqrt", "sturges", [-1.0, -0.25, 0.0, 0.0, 2.0]], ids=str
)
def test_histograms(kernels, bins):
    x, w = data.normal((20, 50)), data.full_range((20, 50), np.float32)
    x[0, :3] = -1, 0, 2
    counts, edges = jr.histogram(x, bins)
    assert_array_equal(counts, np.histogram(x, np.asarray(edges))[0])
    assert counts.dtype.kind == "i" and len(edges) == len(np.histogram(x, bins)[1])
    ids = np.where(x == edges[-1], len(counts), np.searchsorted(edges, x, "right")) - 1
    terms = [w[ids == at] for at in range(len(counts))]
    catalogue.assert_keeps_promise("sum", jr.histogram(x, bins, weights=w)[0], terms)
    density = jax.jit(lambda x: jr.histogram(x, bins, density=True)[0])(x)
    with np.errstate(all="ignore"):
        assert_allclose(density, np.histogram(x, np.asarray(edges), density=True)[0], 1e-6)


def test_the_edges_of_a_histogram():
    ends = np.float32([-3e38, 2.9e38])
    low, high = oracle.fractions(ends)
    true = [low + (high - low) * Fraction(i, 7) for i in range(8)]
    oracle.assert_rounded(jr.histogram(ends, 7)[1], true)
    assert jr.histogram(np.float32([2, 2]), 2)[1].tolist() == [1.5, 2, 2.5]
    assert jr.histogram(np.float32([]), 2)[1].tolist() == [0, 0.5, 1]
    odd = np.float32([nan, -nan, inf, -1e-45, -0.0, 1e-45, 1])
    assert jax.jit(lambda top: jr.histogram(odd, 2, (-1, top))[0])(1.0).tolist() == [1, 3]


def test_a_histogram_takes_large_integers_for_its_edges():
    x = np.float32([1e9, 3e9, 9e9])
    assert jr.histogram(x, jnp.array(2), (0, 10**10))[0].tolist() == [2, 1]
    assert jr.histogram(x, np.array([0, 2, 4]) * 10**9)[0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("weights", "total"),
    [
        (np.full(3, 100, np.uint8), 300),
        (np.int32([2**31 - 1, 2**31 - 1, 2**31 - 1, -(2**31), -(2**31), -(2**31)]), -3),
        (np.full(5, 2**30, np.int32), 5 * 2**30),
        (np.full(5, 2e4, np.float16), 1e5),
        (np.ones(301, jnp.bfloat16), 301),
    ],
)
def test_a_histogram_promotes_its_weights_with_its_data(weights, total):
    assert jr.histogram(np.zeros(len(weights), np.float32), 1, weights=weights)[0].item() == total
    found = jr.histogram(np.float16([1]), [0, 1.0004, 2], weights=np.float32([3]))[0]
    assert found.tolist() == [3, 0]


def test_a_count_goes_beyond_what_a_float_holds(cpu):
    assert jr.histogram(jnp.zeros(2**24 + 1, jnp.bfloat16), 1)[0].tolist() == [2**24 + 1]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32], ids=lambda d: d.__name__)
def test_quantiles_of_segments(kernels, dtype):
    ids = data.generator().integers(-1, 7, 90, np.int32)
    x = (
        data.generator().integers(-(2**31), 2**31, (90, 2))
        if dtype == np.int32
        else data.full_range((90, 2), dtype)
    )
    x, q = x.astype(dtype), [0, 0.125, 0.5, 1]
    groups = oracle.grouped(x, ids, 6)
    true = [oracle.exact_quantile(terms, share) for share in q for terms in groups]
    found = jr.segment_quantile(x, ids, q, 6)
    oracle.assert_rounded(found.ravel(), true)
    assert_same_bits(jr.segment_median(x.T, ids, 6, axis=-1), found[2].T)


@pytest.mark.parametrize(
    "method", ["linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=lambda d: d.__name__)
def test_a_segment_has_the_quantiles_that_it_has_alone(method, dtype):
    x, q = data.normal(43), np.arange(21, dtype=dtype) / 20
    found = jr.segment_quantile(x, np.repeat([1, 0, 2], [21, 20, 2]), q, method=method)
    for at, part in enumerate((x[21:41], x[:21], x[41:])):
        assert_same_bits(found[:, at], jr.quantile(part, q, method=method))


def test_segments_with_nans_or_nothing():
    x, ids = np.float32([1, nan, 3, 5, inf, -inf, 1e-45]), np.int32([0, 0, 0, 1, 1, 3, 4])
    assert_same_bits(jr.segment_median(x, ids), np.float32([nan, inf, nan, -inf, 1e-45]))
    found = jr.segment_median(x, ids, skip_nan=True, fill_value=9, where=x != 5)
    assert_same_bits(found, np.float32([2, inf, 9, -inf, 1e-45]))
    assert np.isnan(jr.segment_median(x[:0], ids[:0], 2)).all()


@pytest.mark.parametrize("name", [name for name in jr.__all__ if name.startswith("segment_")])
def test_segments_along_any_axis(name):
    function, q = getattr(jr, name), (0.3,) * (name == "segment_quantile")
    x, ids, where = data.normal((2, 6, 3)), np.int32([0, 2, 2, -1, 0, 1]), data.mask((2, 6, 3))
    expected = function(x.swapaxes(0, 1), ids, *q, 3, where=where.swapaxes(0, 1))
    assert_same_bits(function(x, ids, *q, 3, where=where, axis=-2), expected.swapaxes(0, 1))
    planes = np.arange(18).reshape(6, 3) % 4
    found = function(x, planes, *q, 4, axis=1)
    assert_same_bits(found, jnp.stack([function(plane, planes, *q, 4) for plane in x]))


X = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jr.var(X, weights=np.float32([1, -2, 1])), "var: `weights` has -2.0"),
        (lambda: jr.std(X, weights=X, mean=1), "std: .*no `mean`"),
        (lambda: jr.cov(X, None, True, False, None, jnp.array([1, -1, 1])), "`fweights` has -1"),
        (lambda: jr.cov(X, aweights=X[:2]), "`aweights` is float32 of shape .2,.*3 observations"),
        (lambda: jr.cov(X, X[:2]), "`y` has 2 observations"),
        (lambda: jr.corrcoef(X[None, None]), "`x` has shape .*Pass a vector or a matrix"),
        (lambda: jr.histogram(X, 0), "`bins` is 0. Pass a positive integer"),
        (lambda: jr.histogram(X, "fd"), "`bins` is 'fd'"),
        (lambda: jr.histogram(X, [2, 1]), "`bins` is .*ascending"),
        (lambda: jr.histogram(X, 2, (1, 2, 3)), "`range` is .*Pass two ascending"),
        (lambda: jr.histogram(X, weights=X[:2]), "`weights` has shape .2,"),
        (lambda: jr.segment_quantile(X, np.zeros(3, int), 2), "`q` is 2"),
        (lambda: jr.segment_sum(X[None], np.zeros(3, int), axis=2), "`axis` 2 is out of bounds"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("name", ["cov", "corrcoef"])
def test_a_nan_reaches_only_the_gradients_of_its_own_entries(name):
    x, function = np.float32([[1, 2, 4], [0, 3, 1], [5, np.nan, 1]]), getattr(jr, name)
    clean, spoilt = (jax.grad(lambda x, at=at: function(x)[0, at])(x) for at in (1, 2))
    right = jax.grad(lambda x: getattr(jnp, name)(x)[0, 1])(x[:2])
    np.testing.assert_allclose(clean, [*right, [0, 0, 0]], 1e-5, 1e-7)
    assert np.isnan(spoilt[0]).all() and np.isnan(spoilt[2]).all() and not spoilt[1].any()


@pytest.mark.parametrize("scale", [0, 2.0**-100, 1, 2.0**100])
def test_derivatives_at_any_scale(scale):
    x, other = np.float32([1, 2, 6]) * np.float32(scale), np.float32([2, 0, 1]) / 2**60
    weighted = functools.partial(jr.var, weights=np.float32([2, 2, 2]))
    cases = [
        (lambda x: jr.cov(x, other)[0, 1], np.array([1, -1, 0]) / 2**61),
        (jr.cov, np.array([-2, -1, 3]) * scale),
        (weighted, np.array([-2, -1, 3]) * scale * 2 / 3),
    ]
    for function, right in cases:
        np.testing.assert_allclose(jax.jit(jax.grad(function))(x), right, 1e-6)
    for function, factor in ((jr.cov, 1), (weighted, 2 / 3)):
        np.testing.assert_allclose(
            jax.jit(jax.hessian(function))(x), (np.eye(3) - 1 / 3) * factor, 1e-6
        )
