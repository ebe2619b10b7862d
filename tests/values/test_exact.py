"""Exact reductions give the true result, rounded once."""

import functools
import math
from fractions import Fraction

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from catalogue import assert_keeps_promise
from oracle import FLOATS, assert_rounded, assert_same_bits, slices
from promises import check

import jaxreduce as jr
from jaxreduce import _cpu
from jaxreduce._kernels import ffi
from jaxreduce._kernels.call import Call, Operands
from jaxreduce._kernels.catalogue import KERNELS, find

NAMES = catalogue.EXACT
OPERATIONS = {kernel.op for kernel in KERNELS.values()}
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


@pytest.mark.sweep
@every_float
@pytest.mark.parametrize(("shape", "axis"), data.LAYOUTS, ids=str)
def test_every_layout(kernels, dtype, shape, axis):
    check(NAMES, data.normal(shape, dtype), axis)
    check(NAMES, data.cancelling(shape, axis, dtype), axis)
    x = data.full_range(shape, dtype)
    x[~data.mask(shape, seed=2)] = np.nan
    check(NAMES, x, axis, data.mask(shape))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((400_001,), 0), ((3, 150_001), 1), ((150_001, 3), 0), ((3001, 150), 0)],
    ids=str,
)
def test_slow_path_on_split_outputs(kernels, dtype, shape, axis):
    check(["sum", "mean"], data.cancelling(shape, axis, dtype), axis)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_limbs_of_the_slow_path_carry(kernels, dtype):
    """Many terms of one sign, with their leading bit at each place in a limb."""
    terms = np.ldexp(np.nextafter(dtype(2), dtype(0)), np.arange(-48, 0)).astype(dtype)
    x = np.repeat(terms[:, None], 70_002, 1)
    x[:, :2] = 2.0**127, -(2.0**127)
    x[:, -1] = 2.0**-140
    check(["sum"], x, 1)


def test_subnormals_count_on_every_thread(kernels):
    least = np.finfo(np.float32).smallest_subnormal
    assert_same_bits(
        jr.sum(np.full((16_000, 1000), least), 1), np.full(16_000, least * 1000, np.float32)
    )


def padded(rows, dtype, length):
    """Each row's terms spread over a row of zeros."""
    x = np.zeros((len(rows), length), dtype)
    for out, row in zip(x, rows, strict=True):
        out[np.linspace(0, length - 1, len(row)).astype(int)] = row
    return x


@every_float
@pytest.mark.parametrize("length", [5, 8, 300])
def test_ties_and_overflow(kernels, dtype, length):
    info = jnp.finfo(dtype)
    eps, big, least = float(info.eps), float(info.max), float(info.smallest_subnormal)
    half_step = float(oracle.ulp(big, dtype)) / 2
    rows = [[base, eps / 2, nudge] for base in (1, 1 + eps) for nudge in (-least, 0, least)]
    rows += [[big, half_step, nudge] for nudge in (-least, 0, least)]
    rows += [[big, big, -big], [big, big, least, -big, -big], [least, least], [least], [3 * least]]
    rows += [[4 * least, 8 * least], [1, -1], [-0.0, -0.0], [big, big, big, big, big]]
    rows += [[np.inf, 1], [np.inf, -np.inf], [np.nan, 1], [-np.inf, big, big], [np.inf, np.nan]]
    rows += [[big, big, -np.inf], [big, big, -big, -big, np.inf]]
    x = padded(rows + [[-v for v in row] for row in rows], dtype, length)
    check(NAMES, x, 1)
    check(NAMES, np.ascontiguousarray(x.T), 0)


@every_float
def test_roots_on_and_around_a_tie(kernels, dtype):
    # With m = 1 + eps / 2, m^2 = 1 + eps + eps^2 / 4. Where eps is no square, it is twice one.
    info = jnp.finfo(dtype)
    eps = float(info.eps)
    root = [math.sqrt(eps)] if info.nmant % 2 == 0 else [math.sqrt(eps / 2)] * 2
    rows = [[1, *root, eps / 2, extra] for extra in (0, float(info.smallest_subnormal))]
    rows.append([1, *root, eps / 2 * (1 - eps), 0])
    result = jr.l2_norm(np.array(rows, dtype), 1)
    assert_same_bits(result, [1, 1 + eps, 1])


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_half_precision_is_not_rounded_twice(kernels, dtype):
    # Through float32, the sum lands on the tie and then goes to the even neighbour.
    eps = float(jnp.finfo(dtype).eps)
    assert jr.sum(np.array([1024, 512 * eps, 2.0**-24], dtype)) == 1024 * (1 + eps)


@pytest.mark.parametrize("source", FLOATS, ids=str)
@every_float
def test_dtype_converts_the_terms_and_initial_first(kernels, source, dtype):
    x = data.normal((7, 300), source)
    rows = [
        np.append(row, np.array(0.1, dtype)) for row in np.asarray(jnp.asarray(x).astype(dtype))
    ]
    result = jr.sum(x, 1, dtype, initial=0.1)
    assert result.dtype == dtype
    assert_keeps_promise("sum", result, rows)


def test_initial_is_one_more_term(kernels):
    assert jr.sum(np.float32([3e8, 1]), initial=-3e8) == 1
    assert jr.sum(np.float32([3e38, 1e-38]), initial=-3e38) == np.float32(1e-38)
    assert np.isnan(jr.nansum(np.float32([1]), initial=np.nan))


@pytest.mark.parametrize("dtype", oracle.COMPLEX, ids=str)
@pytest.mark.parametrize(("shape", "axis"), data.LAYOUTS, ids=str)
def test_complex_part_by_part(kernels, dtype, shape, axis):
    real, where = np.finfo(dtype).dtype, data.mask(shape)
    x = np.empty(shape, dtype)
    x.real, x.imag = data.cancelling(shape, axis, real), data.normal(shape, real)
    for name, mask in (("sum", None), ("mean", where)):
        result = np.asarray(getattr(jr, name)(x, axis, where=mask))
        assert_keeps_promise(name, result.real, slices(x.real, axis, mask))
        assert_keeps_promise(name, result.imag, slices(x.imag, axis, mask))
    rows = slices(x, axis, where)
    rows[:] = [row.copy().view(real) for row in rows]
    assert_keeps_promise("l2_norm", jr.l2_norm(x, axis, where=where), rows)


@pytest.mark.parametrize("dtype", [np.dtype(bool), *oracle.INTEGERS], ids=str)
@pytest.mark.parametrize("shape", [(50, 2), (50, 3), (3, 5000)], ids=str)
def test_mean_of_integers_comes_from_their_exact_sum(kernels, dtype, shape):
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = data.generator().integers(low, high, shape, dtype, endpoint=True)
    x[0, :2], x[0, 2:], x[1] = (low, high), 0, high
    assert_rounded(jr.mean(x, 1), [Fraction(sum(map(int, row)), len(row)) for row in x])


@every_float
@pytest.mark.parametrize("shape", [(40, 3), (5, 1000)], ids=str)
def test_vecdot(kernels, dtype, shape):
    for x in (data.normal(shape, dtype), data.cancelling(shape, 1, dtype)):
        for y in (abs(x), data.full_range(shape[1:], dtype, seed=3), data.normal(shape, dtype, 4)):
            rows = zip(x, np.broadcast_to(y, shape), strict=True)
            expected = [oracle.exact_dot(a, b) for a, b in rows]
            assert_rounded(jr.vecdot(x, y), expected)
            assert_rounded(jr.vecdot(x.T, y.T, axis=0), expected)


def test_complex_vecdot_conjugates_its_first_argument(kernels):
    x, y = data.normal(500, np.complex64), data.normal(500, np.complex64, seed=1)
    result = np.asarray(jr.vecdot(x, y))
    dot = oracle.exact_dot
    assert_rounded(result.real, [dot(x.real, y.real) + dot(x.imag, y.imag)])
    assert_rounded(result.imag, [dot(x.real, y.imag) - dot(x.imag, y.real)])


@functools.partial(jax.jit, static_argnums=(0, 1))
def slow_path_alone(platform, call, x):
    return ffi.reduce(platform, call, Operands(x), slow=True)[0]


@every_float
@pytest.mark.parametrize("name", [name for name in NAMES if name in OPERATIONS])
@pytest.mark.parametrize("axis", [0, 1])
def test_slow_path_alone_gives_the_same_bits(kernels, dtype, name, axis):
    x = np.concatenate([data.normal((9, 300), dtype), data.full_range((9, 300), dtype)])
    x[3, 7], x[4, 8] = np.inf, np.nan
    call = Call(find(name, dtype), (axis,), ()).giving(value=dtype)
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    slow = slow_path_alone(platform, call, x).squeeze(axis)
    assert_keeps_promise(name, slow, slices(x, axis))
    assert_same_bits(slow, getattr(jr, name)(x, axis))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_the_outputs_that_need_it_take_the_slow_path(cpu, x64, dtype):
    x = data.normal((64, 5000), dtype)

    def redone():
        before = _cpu.counters()["redone"]
        check(["sum"], x, 1)
        return _cpu.counters()["redone"] - before

    assert redone() == 0
    x[[3, 40]] = data.cancelling((2, 5000), 1, dtype)
    assert redone() == 2


@every_float
def test_bits_do_not_depend_on_batch_layout_order_or_padding(kernels, dtype):
    logits = data.normal((6, 50_257), np.float64)
    x = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    x[:, 11] -= 1
    x = x.astype(dtype)
    expected = jr.sum(x, 1)
    assert_keeps_promise("sum", expected, x)
    assert_same_bits(jnp.stack([jr.sum(row) for row in x]), expected)
    assert_same_bits(jax.vmap(jr.sum)(x), expected)
    assert_same_bits(jr.sum(x.T, 0), expected)
    assert_same_bits(jr.sum(data.generator().permuted(x, axis=1), 1), expected)
    assert_same_bits(jr.sum(np.pad(x, ((0, 0), (13, 1000))), 1), expected)


@functools.lru_cache(1)
def long_positive_terms(dtype, shape, axis):
    x = (data.generator().uniform(0, 1, shape) / 32).astype(dtype)
    return x, [oracle.exact_sum(row) for row in slices(x, axis)]


@every_float
@pytest.mark.parametrize(
    ("shape", "axis"), [((1 << 20, 3), 0), ((2, 1 << 20), 1), ((50_000, 64), 0)]
)
def test_cascade_error_does_not_grow_with_length(kernels, dtype, shape, axis):
    x, sums = long_positive_terms(dtype, shape, axis)
    means = [total / shape[axis] for total in sums]
    for name, expected in (("sum", sums), ("nansum", sums), ("mean", means)):
        oracle.assert_within(getattr(jr, name)(x, axis, exact=False), expected, 1)
