"""Integers keep all their digits beside floats, and half precision is widened between steps."""

from fractions import Fraction

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from numpy import float16 as f16
from numpy import float32 as f32
from oracle import assert_rounded, assert_same_bits

import jaxreduce as jr

PRODUCTS = {
    "matmul": jr.matmul,
    "einsum": lambda x, y, **options: jr.einsum("i,i", x, y, **options),
    "vecdot": jr.vecdot,
    "vdot": jr.vdot,
}
LARGE = [np.dtype(name) for name in ("int32", "uint32", "int64", "uint64")]


def large(shape, dtype, seed=0):
    """Near the ends of the range, where floats of the same size are far apart."""
    rng, info = data.generator(seed), np.iinfo(dtype)
    ends = np.array([info.max - 1000, info.min if info.min else info.max - 1000], dtype)
    return np.resize(ends, shape) + rng.integers(0, 1000, shape).astype(dtype)


def exactly(values):
    return [Fraction(v) for v in np.ravel(values).tolist()]


def dot(x, y):
    return sum(a * b for a, b in zip(exactly(x), exactly(y), strict=True))


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_of_integers_and_floats(kernels, name):
    def run(x, y):
        return PRODUCTS[name](x, y, preferred_element_type=f32)

    assert_same_bits(run(np.int16([257, -256]), np.ones(2, jnp.bfloat16)), f32(1))
    assert_same_bits(run(np.uint16([65535]), f16([1])), f32(65535))
    for dtype in LARGE:
        x = large(6, dtype)
        signs = np.resize([1, 1] if dtype.kind == "i" else [1, -1], 6)
        # JAX refuses a result that is narrower than two integer operands.
        for y in (f32(signs), np.int32(signs) * (2**24 + 1))[: 1 + (dtype == np.int32)]:
            assert_rounded(run(x, y), [dot(x, y)])
            assert_rounded(run(y, x), [dot(x, y)])
        assert run(np.array([1, 2**20], dtype), f32([np.inf, np.inf])) == np.inf


@pytest.mark.parametrize("dtype", LARGE, ids=str)
def test_statistics_of_large_integers(kernels, dtype):
    x, w, ids = large(6, dtype), np.int32([1, 1, 2**24 + 1, 2**24 + 1, 3, 3]), np.zeros(6, int)
    ordered, mean = sorted(exactly(x)), sum(exactly(x)) / 6
    assert_rounded(jr.median(x), [(ordered[2] + ordered[3]) / 2])
    assert_rounded(
        jr.quantile(x, 0.4375), [ordered[2] + (ordered[3] - ordered[2]) * Fraction(3, 16)]
    )
    for weights in (w, f32(w)):
        total, weight = dot(x, weights), sum(exactly(weights))
        average, returned = jr.average(x, weights=weights, returned=True)
        assert_rounded(average, [total / weight])
        assert_rounded(returned, [weight])
        assert_rounded(jr.segment_mean(x, ids, weights=weights), [total / weight])
    assert_rounded(jr.segment_sum(x, ids, weights=f32(w)), [dot(x, f32(w))])
    assert_rounded(jr.tree_vdot([x], [f32(w)]), [dot(x, f32(w))])
    for terms in (x, x[::2]):
        mean = sum(exactly(terms)) / len(terms)
        variance = sum((v - mean) ** 2 for v in exactly(terms)) / len(terms)
        held = jr.Accumulator.zeros_like(terms[0], "var").add(terms, 0)
        for found in (jr.var(terms), jr.segment_var(terms, ids[: len(terms)]), held.result()):
            assert_rounded(found, [variance])
        assert_rounded(jr.std(terms), [oracle.sticky_root(variance)])
    y = large(6, dtype, 1)
    squares = sum((a - b) ** 2 for a, b in zip(exactly(x), exactly(y), strict=True))
    assert_rounded(jr.squared_distance(x, y), [squares])


def test_they_need_no_x64():
    x = np.int32([-2000000001, 2000000003])
    found = jr.median(x), jr.average(x, weights=f32([1, 1])), jr.matmul(x, f32([0.5, 0.5]))
    assert found == (1, 1, 1)
    assert jr.segment_mean(x, np.zeros(2, int), weights=np.ones(2, int)) == 1


def test_boolean_weights_are_counted():
    assert jr.bincount(np.array([0, 0, 1]), np.ones(3, bool)).tolist() == [2, 1]


def test_an_einsum_keeps_wide_intermediates():
    x, small = np.full(4, 200, f16), np.full(4, 0.001, f16)
    found = jr.einsum("i,ij,j", x, np.full((4, 4), 200, f16), small)
    assert_rounded(found, [16 * 40_000 * Fraction(float(small[0]))])


def test_the_order_of_an_einsum_does_not_depend_on_the_batch():
    x, a, b = data.normal((256, 64)), data.normal((64, 64), seed=1), data.normal((64, 64), seed=2)
    alone, among = (jr.einsum("bi,ij,jk->bk", rows, a, b)[0] for rows in (x[:1], x))
    assert_same_bits(alone, among)


def test_complex_weights_do_not_overflow():
    assert jr.average(f32([1, 3]), weights=np.complex64([3e38, 3e38])) == 2
    assert jr.average(f32([3e38, 3e38]), weights=np.complex64([2j, 2j])) == f32(3e38)


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_a_traced_ddof_is_exact(kernels, dtype):
    x, ddofs = data.normal((40, 7), dtype), f32([1, 2.5, -3])
    found = jax.jit(jax.vmap(lambda d: (jr.var(x, 1, ddof=d), jr.std(x, 1, ddof=d))))(ddofs)
    for ddof, variance, std in zip(exactly(ddofs), *found, strict=True):
        true = [oracle.exact_variance(row, ddof) for row in x]
        assert_rounded(variance, true)
        assert_rounded(std, [*map(oracle.sticky_root, true)])


def test_the_derivative_in_ddof():
    x = f32([1, 3, 8])  # the squares of the deviations add up to 26
    for mean in (None, f32(4)):
        in_ddof = jax.grad(lambda d, mean=mean: jr.var(x, ddof=d, mean=mean))
        assert (in_ddof(1.0), jax.grad(in_ddof)(1.0)) == (26 / 4, 26 / 4)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.complex64])
@pytest.mark.parametrize("wrap", [jax.jit, jr.reproducible])
def test_a_narrowing_dtype_keeps_subnormals(x64, dtype, wrap):
    least, tiny = float(jnp.finfo(dtype).smallest_subnormal), float(jnp.finfo(dtype).tiny)
    x = np.array([0.5 * least, 1.5 * least, -2.5 * least, 7 * least, tiny - least / 4, -3, np.inf])
    found = wrap(lambda x: jr.sum(x[:, None], 1, dtype))(x)
    oracle.assert_same_bits(
        found, np.array([0, 2 * least, -2 * least, 7 * least, tiny, -3, np.inf], dtype)
    )
    assert jax.grad(lambda x: jr.sum(x, dtype=dtype).real)(x).tolist() == [1] * 7
