"""Quantiles, against sorting and exact arithmetic."""

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import programs
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracle import FLOATS, PerOutput, assert_rounded, assert_same_bits

import jaxreduce as jr
from jaxreduce import _cpu

Q = [0, 0.125, 0.5, 0.8125, 1]


def assert_true_quantiles(found, x, axis, where=None):
    rows = oracle.slices(x, axis, where)
    truth = [oracle.exact_quantile(row, q) if len(row) else np.nan for q in Q for row in rows]
    assert_rounded(found, PerOutput(truth, (len(Q), *rows.shape)))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((37, 2), 1),
        ((19, 130), 1),
        ((30, 21), 0),
        ((3, 1001), 1),
        ((2, 701, 19), 1),
        ((9001, 3), 0),
        ((3, 4, 50), (0, 2)),
    ],
    ids=str,
)
def test_every_layout(kernels, dtype, shape, axis):
    for x in (data.normal(shape, dtype), data.full_range(shape, dtype)):
        assert_true_quantiles(jr.quantile(x, Q, axis), x, axis)
    where, gaps = data.mask(shape), np.where(data.mask(shape, 2), x, dtype.type("nan"))
    assert_true_quantiles(
        jr.nanquantile(gaps, Q, axis, where=where), x, axis, where & ~np.isnan(gaps)
    )
    x.flat[[0, -1]], where.flat[[0, -1]] = np.nan, [True, False]
    found = np.isnan(jr.median(x, axis, where=where))
    assert_array_equal(found, (np.isnan(x) & where).any(axis) | ~where.any(axis))


def awkward(kind, count, dtype):
    noise = data.normal(count, dtype)
    return {
        "normal": noise,
        "sorted": np.sort(noise),
        "constant": np.ones_like(noise),
        "two values": np.sign(noise),
        "an outlier": np.append(1 + noise[1:] * np.finfo(dtype).eps * 50, dtype(-1e30)),
        "nested": 1 + abs(noise) * 2.0 ** -data.generator().integers(0, 50, count).astype(dtype),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["normal", "sorted", "constant", "two values", "an outlier", "nested"]
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_sequences(kernels, kind, dtype):
    x = jnp.asarray(awkward(kind, 400_002, dtype))
    before = np.array(x)
    assert_true_quantiles(jr.quantile(x, Q), before, None)
    assert_array_equal(x, before)


def test_a_long_sequence_is_not_copied(cpu):
    _cpu.counters()
    jr.median(data.normal(1 << 22)).block_until_ready()
    assert 0 <= _cpu.counters()["largest_heap"] < (4 << 22) // 100


def test_many_quantiles(kernels):
    x, q = data.normal(16_385), np.arange(16_385)[::-7] / 16_384
    assert_same_bits(jr.quantile(x, q), np.sort(x)[::-7])


@pytest.mark.parametrize(
    "method", ["linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf"]
)
def test_methods_as_in_jax(method):
    x, q = data.of_any_dtype((6, 9), np.float32) * 8, np.arange(33, dtype=np.float32) / 32
    for options in ({}, {"axis": 0}, {"axis": (1,), "keepdims": True}):
        expected = jnp.quantile(x, q, method=method, **options)
        assert_array_equal(jr.quantile(x, q, method=method, **options), expected, strict=True)
        assert_array_equal(jr.percentile(x, q * 100, method=method, **options), expected)


def test_a_q_within_its_rounding_of_an_element_means_that_element():
    x = np.append(np.arange(30, dtype=np.float32) ** 3, np.full(71, np.inf, np.float32))
    for q in (0.29, np.float32(0.29), jnp.float32(0.29)):
        for method in ("linear", "lower", "higher"):
            assert jr.quantile(x, q, method=method) == 29**3
    assert jr.quantile(x, np.nextafter(np.float32(0.29), np.float32(1))) == np.inf
    assert jax.jit(jr.percentile)(x, 29) == 29**3


def test_the_position_is_computed_in_double():
    x = np.float32([0, 1e9]) - np.float32(1e8)
    assert_rounded(jr.quantile(x, 0.1), [oracle.exact_quantile(x, 0.1)])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_interpolation(kernels, dtype):
    big, inf = float(jnp.finfo(dtype).max), np.inf
    pairs = np.array(
        [[big, big], [-big, big], [-inf, 1], [1, inf], [-inf, inf], [inf, inf]]
    ).astype(dtype)
    assert_same_bits(jr.median(pairs, 1), [big, 0, -inf, inf, np.nan, inf])
    assert_same_bits(jr.quantile(pairs, [0, 1], 1), pairs.T)
    x, q = data.full_range((9, 2), dtype), np.sort(data.generator().random(40))
    found = jr.quantile(x, q, 1)
    assert_rounded(found, PerOutput([oracle.exact_quantile(v, p) for p in q for v in x], (40, 9)))


def test_weights():
    x, w = data.normal((5, 40)), data.generator().integers(0, 4, (5, 40))
    x[0, :5] = np.arange(5) * 1e-44
    q = [0, 0.125, 0.3, 0.5, 1]
    repeated = [
        np.quantile(np.repeat(*pair), q, method="inverted_cdf") for pair in zip(x, w, strict=True)
    ]
    for scale in (1, 2.0**126):
        found = jr.quantile(x, q, 1, method="inverted_cdf", weights=np.float32(w * scale))
        assert_same_bits(found, np.float32(repeated).T)
    x[0, 0], w[1, 0] = np.nan, -1
    for function, expected in ((jr.quantile, [0, 1]), (jr.nanquantile, [1])):
        found = function(x, 0.5, 1, method="inverted_cdf", weights=w)
        assert np.flatnonzero(np.isnan(found)).tolist() == expected


def test_gradients_go_to_the_chosen_elements():
    x = np.float32([4, 1, 8, 2, 2])
    assert_array_equal(jax.grad(jr.median)(x), [0, 0, 0, 0.5, 0.5])
    for_x, for_q = jax.grad(jr.quantile, (0, 1))(x, np.float32(0.8125))
    assert_array_equal(for_x, [0.75, 0, 0.25, 0, 0])
    assert for_q == 16
    weighted = jax.grad(lambda x: jr.quantile(x, 0.5, method="inverted_cdf", weights=x))
    assert_array_equal(weighted(x), [1, 0, 0, 0, 0])


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (2, None), (1, 1)], ids=str)
def test_vmap_over_q(axes):
    x, q = data.normal((3, 3, 3)), data.generator().random((3, 3)).astype(np.float32)
    q = q[0] if axes[1] is None else q
    found, expected = (
        jax.vmap(lambda x, q, m=m: m.quantile(x, q, 0), axes)(x, q) for m in (jr, jnp)
    )
    assert_allclose(found, expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"q": 1.5}, ValueError, "from 0 to 1"),
        ({"q": [[0.5]]}, ValueError, "number or vector"),
        ({"method": "weibull"}, ValueError, "`method` is 'weibull'"),
        ({"weights": np.ones(3)}, NotImplementedError, "takes no `weights`"),
        ({"a": np.ones(0)}, ValueError, "is empty"),
        ({"a": np.ones(3) * 1j}, ValueError, "has no order"),
        ({"overwrite_input": True}, ValueError, "immutable"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        jr.quantile(**{"a": np.ones(3), "q": 0.5} | options)


def by_weight(x, q, weights):
    return jr.quantile(np.float32(x), q, weights=weights, method="inverted_cdf")


@pytest.mark.parametrize(
    ("x", "q", "weights", "right"),
    [
        ([1, 5, 7], 0, np.float32([1e-20, 1, 1e20]), 1),
        ([1, 5, 7], 1, np.float32([1, 1, 1e-7]), 7),
        ([1, 5, 7], 0.5, np.float32([1e20, 1, 1e20]), 5),
        ([1, 5, 7], 0.5, np.array([1.5e308, 1e-300, 1.5e308]), 5),
        ([1, 5, 7], 0.7, np.array([5e-324, 5e-324, 1e-323]), 7),
        (range(50), 0.1, np.full(50, 0.02, np.float32), 4),
        (range(50), 0.1, np.full(50, 0.02), 4),
        (range(50), np.float32(0.1), np.full(50, 0.02), 4),
        ([1, 5], 0.5, np.int32([20000000, 20000001]), 5),
        ([1, 5], 0.5, np.int64([2**60, 2**60 + 1]), 5),
        ([1, 5], 0.5, np.array([False, True]), 5),
    ],
)
def test_cumulative_weights_are_exact(kernels, x, q, weights, right):
    assert by_weight(x, q, weights) == right


def test_equal_weights_give_what_no_weights_give():
    x, q = data.normal(30), np.arange(61) / 60
    for given in (q, np.float32(q)):
        expected = jr.quantile(x, given, method="inverted_cdf")
        np.testing.assert_array_equal(by_weight(x, given, np.full(30, 0.3, np.float32)), expected)


def test_weights_under_strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert by_weight([1, 5, 7], [0.1, 0.9], np.float32([1, 1, 1])).tolist() == [1, 7]


def test_a_q_that_several_elements_round_to_is_not_moved():
    assert jr.quantile(np.float32(np.arange(4000) >= 2000), np.float16(0.5)) == 0.5
    x = np.float32(np.arange(2**23 + 4) >= 6291459)
    assert jax.jit(jr.quantile)(x, 0.75) == 0.25


def test_the_derivative_in_q():
    in_q = jax.grad(jr.quantile, 1)
    assert [in_q(np.float32([0, 1, 2]), q) for q in (0.0, 0.5, 1.0, 1.5)] == [2, 2, 2, 0]
    x = np.float32([1, 2, 4, 8])
    assert jax.grad(in_q)(x, 0.4).tolist() == [0, -3, 3, 0]
    assert jax.jacfwd(jax.grad(jr.quantile), 1)(x, 0.4).tolist() == [0, -3, 3, 0]


def test_a_known_q_is_checked():
    with pytest.raises(ValueError, match="`q` is 50.* from 0 to 1"):
        jr.quantile(jnp.arange(4.0), jnp.float32(50))


@pytest.mark.parametrize("function", [jr.quantile, jr.nanquantile])
@pytest.mark.parametrize(("axis", "masked"), [(1, False), ((0, 2), True), (None, False)])
def test_the_gradient_of_many_quantiles_is_that_of_each(x64, function, axis, masked):
    x = data.generator().integers(-4, 5, (3, 17, 4)).astype(np.float64)
    x[0, 2, 1], x[1, 3] = np.nan, -0.0
    q, where = np.arange(17) / 16, data.mask((17, 4)) if masked else None

    @jax.jit
    def derivatives(q, cotangent):
        def run(x):
            return function(x, q, axis, where=where)

        return jax.vjp(run, x)[1](cotangent)[0], jax.jvp(run, (x,), (np.nan_to_num(x) ** 2,))[1]

    seed = data.normal(function(x, q, axis, where=where).shape, np.float64)
    gradient, tangent = derivatives(q, seed)
    each = [derivatives(q[i : i + 1], seed[i : i + 1]) for i in range(len(q))]
    np.testing.assert_allclose(gradient, sum(g for g, _ in each), 1e-12, 1e-14)
    np.testing.assert_array_equal(tangent, np.concatenate([t for _, t in each]))


def test_the_gradient_of_many_quantiles_needs_no_mask_for_each(cpu):
    x, q = jax.ShapeDtypeStruct((1_000_000,), np.float32), np.linspace(0, 1, 1000)
    program = programs.compiled(jax.grad(lambda x: jr.quantile(x, q).sum()), x)
    assert programs.temporaries(program) < 8 * 4 * x.size


def test_many_quantiles_are_differentiated_under_vmap():
    x, q = jnp.arange(33.0)[::-1] * jnp.array([[1], [-1]]), np.arange(17) / 16
    found = jax.vmap(jax.grad(lambda v: jr.quantile(v, q) @ jnp.arange(17.0)))(x)
    expected = np.arange(33) / 2 * (np.arange(33) % 2 == 0)
    np.testing.assert_array_equal(found, [expected[::-1], expected])
