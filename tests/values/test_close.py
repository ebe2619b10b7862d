"""Reductions that are close keep their bounds, and nothing overflows on the way."""

import functools
from fractions import Fraction

import catalogue
import data
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import oracle
import pytest
from catalogue import assert_keeps_promise
from oracle import (
    FLOATS,
    assert_same_bits,
    assert_within,
    slices,
    to_fraction,
)
from promises import check

import jaxreduce as jr

SKIPPING = [name for name in catalogue.CLOSE if name.startswith("nan")]
PLAIN = [name for name in catalogue.CLOSE if name not in SKIPPING]
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
wide_floats = pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
every_layout = pytest.mark.parametrize(("shape", "axis"), data.LAYOUTS, ids=str)


@pytest.mark.sweep
@every_float
@every_layout
def test_every_layout(kernels, dtype, shape, axis):
    x = (1 + data.normal(shape) / 8).astype(dtype)
    check(PLAIN, x, axis)
    check(PLAIN, data.full_range(shape, dtype), axis, data.mask(shape))
    x[~data.mask(shape)] = np.nan
    check(SKIPPING, x, axis)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_runs_of_the_least_and_the_greatest_factors(kernels, dtype):
    info = jnp.finfo(dtype)
    low, high = info.minexp - info.nmant, info.maxexp - 1
    factors = np.ldexp(1.0, [low] * high + [high] * -low).astype(dtype)
    assert_same_bits(jr.prod(np.tile(factors[:, None], 32), 0), np.ones(32, dtype))


def check_unsplit(name, x):
    """With enough outputs, one lane takes a whole column. A mask repeats them, in no memory."""
    results = getattr(jr, name)(x[None], 1, where=np.ones((65, 1, 1), bool))
    assert_keeps_promise(name, results[-1, :4], x.T[:4])


def test_logsumexp_keeps_what_subtracting_the_peak_rounds_away(kernels):
    x = np.tile(np.linspace(-8.5, -8.6, 16, dtype=np.float32), (31_000, 1))
    x[0] = 0.99 * 2.0**-21
    check_unsplit("logsumexp", x)


@every_float
def test_special_values(kernels, dtype):
    big, least = float(jnp.finfo(dtype).max), float(jnp.finfo(dtype).smallest_subnormal)
    values = [0, -1, big, -big, least, np.inf, -np.inf, np.nan]
    x = np.array([[a, b, c] for a in values for b in values for c in values[:4]], dtype)
    check(PLAIN, x, 1)
    check(PLAIN, np.repeat(x[::3], 101, 1), 1)


@every_float
def test_products_leave_the_range_and_come_back(kernels, dtype):
    sizes = abs(data.full_range(2000, dtype)).astype(np.float64)
    sizes = sizes[
        (sizes > 1 / float(jnp.finfo(dtype).max)) & (sizes < 1 / float(jnp.finfo(dtype).tiny))
    ]
    x = np.sort(np.concatenate([sizes, 1 / sizes])).astype(dtype)
    assert 0.01 < jr.prod(x) < 100
    check(["prod"], x)
    assert np.signbit(jr.prod(np.array([0, -2], dtype)))


def test_long_float64_products_are_compensated(kernels):
    factor, count = 1 + 2.0**-26 + 2.0**-51, 3_000_000
    assert_within(jr.prod(np.full(count, factor)), [to_fraction(mpmath.mpf(factor) ** count)])


def test_variance_of_complex_parts_that_differ_in_size(kernels):
    assert jr.var(np.array([1e200 + 1j, 1e200 - 1j])) == 1
    assert jr.std(np.array([1 + 2.0**-600 * 1j, 1 - 2.0**-600 * 1j])) == 2.0**-600


def test_a_deviation_from_a_given_mean_may_overflow(kernels):
    x = np.array([2.0**1023] + [-(2.0**1023)] * 15)
    assert jr.std(x, mean=-(2.0**1023)) == 2.0**1022


@pytest.mark.parametrize(("value", "order", "norm"), [(1e-30, 0.05, 1e10), (1e30, -0.05, 1e-10)])
def test_vector_norm_of_a_small_order(kernels, value, order, norm):
    np.testing.assert_allclose(
        jr.vector_norm(np.full(100, value, np.float32), ord=order), norm, 1e-4
    )


def test_variance_of_large_integers(kernels):
    assert jr.var(np.int32([2**31 - 1, 2**31 - 3])) == 1


@wide_floats
@pytest.mark.parametrize("kind", ["rising", "plateau", "wide"])
def test_logsumexp_of_long_inputs(kernels, dtype, kind):
    if kind == "rising":  # the maximum moves a little in every block
        x = np.repeat(np.linspace(-12.5, -12.4, 3000), 100)
    elif kind == "plateau":  # all the terms make the same rounding error
        x = np.append(np.full(2_000_000, -14.3), 1e-3)
    else:
        x = np.tile(data.normal(1000, np.float64) * 30, 300)
    check(["logsumexp"], x.astype(dtype))


@wide_floats
@pytest.mark.parametrize("shape", [(30, 3), (3, 400)], ids=str)
def test_weighted_logsumexp(kernels, dtype, shape):
    b = data.full_range(shape, dtype)
    a = (data.normal(shape) * 3 - np.log(abs(b).astype(np.float64))).astype(dtype)
    a[0, 0], b[0, 0] = np.nan, 0
    value, sign = jr.logsumexp(a, 1, b, return_sign=True)
    for got, got_sign, a_row, b_row in zip(value, sign, a, b, strict=True):
        terms = [float(w) * mpmath.exp(float(v)) for v, w in zip(a_row, b_row, strict=True) if w]
        total = mpmath.fsum(terms)
        condition = float(mpmath.fsum(terms, absolute=True) / abs(total))
        scale = max(abs(float(np.nanmax(a_row))), 1)
        assert_within(got, [to_fraction(mpmath.log(abs(total)))], 3 * condition, [scale])
        assert got_sign == int(mpmath.sign(total))


@pytest.mark.parametrize(
    ("a", "b", "value", "sign"),
    [
        ([0, 0], [1, -1], -np.inf, 0),
        ([np.inf, 1], [-2, 1], np.inf, -1),
        ([np.inf, np.inf], [1, -1], np.nan, np.nan),
        ([np.inf, 0], [0, 1], 0, 1),
        ([-np.inf, -np.inf], [1, 1], -np.inf, 0),
        ([1, 2], [np.inf, 1], np.inf, 1),
        ([1, 2], [np.nan, 1], np.nan, np.nan),
        ([1e30, 1e30], [3e38, 3e38], 1e30, 1),
        ([-1e9, -1e9], [1e-12, -1e-15], -1e9, 1),
    ],
)
def test_weighted_logsumexp_of_special_values(kernels, a, b, value, sign):
    result = jr.logsumexp(np.float32(a), b=np.float32(b), return_sign=True)
    np.testing.assert_array_equal(result, np.float32([value, sign]))


@pytest.mark.parametrize("dtype", oracle.COMPLEX, ids=str)
@pytest.mark.parametrize(("shape", "axis"), [((9, 200), 1), ((40, 3), 1), ((200, 3), 0)], ids=str)
def test_complex(kernels, dtype, shape, axis):
    huge = float(np.finfo(dtype).max) ** 0.75
    x = (data.normal(shape, dtype) * huge).astype(dtype)
    rows = [[mpmath.mpc(complex(z)) for z in row] for row in slices(x, axis)]
    assert_within(jr.l1_norm(x, axis), [to_fraction(mpmath.fsum(r, absolute=True)) for r in rows])
    cubes = [mpmath.fsum(abs(z) ** 3 for z in r) for r in rows]
    assert_within(jr.l3_norm(x, axis), [to_fraction(mpmath.cbrt(c)) for c in cubes])
    variances = [
        oracle.exact_variance(r.real) + oracle.exact_variance(r.imag) for r in slices(x, axis)
    ]
    assert_within(jr.std(x, axis), [*map(oracle.sticky_root, variances)])

    first, second = np.array_split(np.moveaxis(x, axis, 0), [shape[axis] // 2])
    first /= np.sqrt(np.abs(first.astype(complex)).max()) ** 0.5
    x = np.moveaxis(np.concatenate([first, 1 / first, second[len(first) :] / huge]), 0, axis)
    result = np.asarray(jr.prod(x, axis, initial=2j))
    products = [2j * mpmath.fprod(complex(z) for z in row) for row in slices(x, axis)]
    moduli = [to_fraction(abs(p)) for p in products]
    assert_within(result.real, [to_fraction(p.real) for p in products], scales=moduli)
    assert_within(result.imag, [to_fraction(p.imag) for p in products], scales=moduli)


@pytest.mark.parametrize("scale", [1e-42, 1, 1e30])
def test_global_norm(kernels, scale):
    for seed in range(10):
        leaves = [
            data.normal(n, np.float32, seed) * np.float32(scale) for n in (1, 3, (5, 7), 300, 0)
        ]
        tree = {"a": leaves[:2], "b": (leaves[2:], leaves[3].astype(jnp.bfloat16))}
        flat = np.concatenate([oracle.doubles(leaf) for leaf in jax.tree.leaves(tree)])
        expected = [oracle.exact_l2_norm(flat)]
        assert jr.global_norm(tree).dtype == np.float32
        assert_within(jr.global_norm(tree), expected)
        assert_within(jr.global_norm(tree, dtype=np.float64), expected)
    assert jr.global_norm({}) == 0
    assert jr.global_norm([np.complex64(3j), np.int32(4)]) == 5
    assert np.isnan(jr.global_norm([np.float32([np.nan]), np.float32([1])]))
    assert jr.global_norm([np.float32([np.inf]), np.float32([1])]) == np.inf


@pytest.mark.parametrize("order", [0.5, 1, 2, 3, 4, 7.5, -1, -2])
@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_vector_norm(kernels, order, scale):
    x = data.normal((3, 50)) * np.float32(scale)
    powers = [mpmath.fsum(abs(mpmath.mpf(v)) ** order for v in row.tolist()) for row in x]
    expected = [to_fraction(p ** (1 / mpmath.mpf(order))) for p in powers]
    assert_within(jr.vector_norm(x, axis=1, ord=order), expected, 8)


@functools.cache
def softmax_case(dtype, axis):
    x = (data.normal((20, 150)) + 40).astype(dtype)
    logs = [
        Fraction(v) - total
        for row in slices(x, axis)
        for total in [oracle.exact_logsumexp(row)]
        for v in oracle.doubles(row).tolist()
    ]
    return x, logs, [to_fraction(mpmath.exp(mpmath.mpf(v.numerator) / v.denominator)) for v in logs]


@functools.cache
def logits_of_every_scale(dtype):
    """Rows of 5 whose centres and spreads go from tiny to the edge of underflow, of both signs."""
    rng, reach = data.generator(), -np.log(float(jnp.finfo(dtype).tiny)) - 3
    spread = np.concatenate([np.geomspace(1e-3, reach, 100), rng.uniform(0, reach, 200)])[:, None]
    top = rng.choice([-1, 1], (300, 1)) * reach * 2.0 ** rng.uniform(-9, 2, (300, 1))
    x = (top - spread * rng.uniform(0, 1, (300, 5)) * (np.arange(5) > 0)).astype(dtype)
    powers = [[mpmath.exp(v) for v in row] for row in x.astype(float).tolist()]
    return x, [to_fraction(p / mpmath.fsum(row)) for row in powers for p in row]


@every_float
def test_the_bound_of_softmax_holds_at_every_scale(kernels, dtype):
    x, probabilities = logits_of_every_scale(dtype)
    ids, labels = np.arange(x.size) // 5, np.zeros(len(x), int)
    for found in (jr.softmax(x), jr.softmax(x.T, 0).T, jr.segment_softmax(x.ravel(), ids)):
        assert_within(found.ravel(), probabilities, 4 if dtype.itemsize >= 4 else 1)
    gradient = jax.grad(lambda x: jr.cross_entropy(x, labels).sum())(x)
    others = [p for at, p in enumerate(probabilities) if at % 5]
    assert_within(gradient[:, 1:].ravel(), others, 6)


@every_float
@pytest.mark.parametrize("axis", [0, 1])
def test_softmaxes(kernels, dtype, axis):
    x, logs, probabilities = softmax_case(dtype, axis)
    assert_within(np.moveaxis(jr.log_softmax(x, axis), axis, 1).ravel(), logs, 3)
    assert_within(np.moveaxis(jr.softmax(x, axis), axis, 1).ravel(), probabilities, 4)
    classes = x.shape[axis]
    labels = np.arange(x.shape[1 - axis]) * 7 % classes
    losses = [-logs[row * classes + label] for row, label in enumerate(labels)]
    assert_within(jr.cross_entropy(x, labels, axis), losses, 3)
