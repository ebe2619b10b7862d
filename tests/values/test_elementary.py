"""The element-wise functions of `reproducible`, against mpmath and against C's special values."""

import subprocess
import sys
from pathlib import Path

import elementary
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mpmath import mp
from numpy import inf, nan
from oracle import assert_same_bits

import jaxreduce as jr
from jaxreduce._elementary import FUNCTIONS, coefficients
from jaxreduce._rewrite import complex_functions

DTYPES = pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=lambda d: d.__name__)


def test_every_function_has_a_bound():
    assert set(elementary.TRUTHS) == set(FUNCTIONS)


@pytest.mark.sweep
@DTYPES
@pytest.mark.parametrize("name", FUNCTIONS)
def test_error(x64, name, dtype):
    values = elementary.arguments(name, dtype, 1200)
    errors = elementary.errors(name, elementary.ours(name)(*values), values)
    assert len(errors) > 100
    assert max(errors)[0] <= elementary.TRUTHS[name][1], max(errors)


IN_NUMPY = {
    **{n: getattr(np, n) for n in FUNCTIONS if hasattr(np, n)},
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}


@DTYPES
@pytest.mark.parametrize("name", IN_NUMPY)
def test_zeros_infinities_and_poles_are_those_of_c(x64, name, dtype):
    special = np.array([0, 0.5, 1, 2, 3, 1e4, jnp.finfo(dtype).max, inf, nan], dtype)
    values = np.meshgrid(*[np.concatenate([special, -special])] * (1 + (name in elementary.BINARY)))
    with np.errstate(all="ignore"):
        right = IN_NUMPY[name](*values)
    right = np.where(np.isnan(right), dtype(nan), right)
    right = np.where(abs(right) < jnp.finfo(dtype).tiny, right * 0, right)
    found, is_special = (
        np.asarray(elementary.ours(name)(*values)),
        ~np.isfinite(right) | (right == 0),
    )
    assert found[is_special].tobytes() == right[is_special].tobytes()
    np.testing.assert_allclose(found, right, 8 * jnp.finfo(dtype).eps)


OTHERS = {
    "erf": ([-0.0, inf, -inf, nan], [-0.0, 1, -1, nan]),
    "erfc": ([0, inf, -inf, nan], [1, 0, 2, nan]),
    "erf_inv": ([-0.0, 1, -1, 2, nan], [-0.0, inf, -inf, nan, nan]),
    "lgamma": ([1, 2, 0, -0.0, -3, inf, -inf, nan], [0, 0, inf, inf, inf, inf, inf, nan]),
    "digamma": ([0, -0.0, -3, inf, -inf], [-inf, inf, nan, inf, nan]),
    "bessel_i0e": ([0, inf, -inf, nan], [1, 0, 0, nan]),
    "bessel_i1e": ([-0.0, inf, -inf, nan], [-0.0, 0, -0.0, nan]),
    "sinpi": ([-0.0, 1, -1, 0.5, 1e30, inf], [-0.0, 0, -0.0, 1, 0, nan]),
    "cospi": ([0, 0.5, -1.5, 1, 1e30, inf], [1, 0, 0, -1, 1, nan]),
    "exp2": ([-3, 0, 100], [0.125, 1, 2.0**100]),
    "log2": ([0.125, 1, 2.0**100], [-3, 0, 100]),
    "cbrt": ([-27, 0.125], [-3, 0.5]),
}


@DTYPES
@pytest.mark.parametrize("name", OTHERS)
def test_exact_values(x64, name, dtype):
    x, right = (np.array(values, dtype) for values in OTHERS[name])
    assert_same_bits(elementary.ours(name)(x), right)


@DTYPES
def test_arithmetic_takes_subnormals_for_zero_and_moves_keep_them(x64, dtype):
    info = jnp.finfo(dtype)
    x = np.array([info.smallest_subnormal, -info.tiny / 2, info.tiny], dtype)

    def run(x):
        return x + x, x * 1, x * (1 - info.epsneg), x > 0, x[::-1], x.sum(), jnp.sqrt(x[:2])

    doubled, same, rounded_up, positive, moved, total, root = jax.jit(jr.reproducible(run))(x)
    assert_same_bits(doubled, np.array([0, -0.0, 2 * info.tiny], dtype))
    for zeros in (same, rounded_up):
        assert_same_bits(zeros, np.array([0, -0.0, 0], dtype))
    assert_same_bits(root, np.array([0, -0.0], dtype))
    assert positive.tolist() == [False, False, True]
    assert_same_bits(moved, x[::-1])
    assert_same_bits(total, info.tiny / 2 + info.smallest_subnormal)


def test_a_function_is_not_computed_again_for_each_element_of_a_broadcast():
    program = jax.jit(jr.reproducible(lambda x, y: (jnp.exp(x) + 1)[:, None] * y))
    cost = program.lower(np.ones(100, "f"), np.ones((100, 1000), "f")).compile().cost_analysis()
    assert cost["flops"] < 15 * 100 * 1000


@pytest.mark.long
def test_the_coefficients_are_those_that_the_script_derives():
    script = Path(__file__).parents[2] / "scripts" / "derive_coefficients.py"
    exec(subprocess.check_output([sys.executable, script], text=True), derived := {})
    tables = {name: table for name, table in vars(coefficients).items() if name.isupper()}
    assert tables == {name: table for name, table in derived.items() if name.isupper()}


COMPLEX_TRUTHS = {
    **{n: getattr(mp, n) for n in complex_functions.FUNCTIONS if hasattr(mp, n)},
    "abs": abs,
    "div": lambda x, y: x / y,
    "pow": mp.power,
    "square": lambda z: z * z,
    "rsqrt": lambda z: 1 / mp.sqrt(z),
    "logistic": lambda z: 1 / (1 + mp.exp(-z)),
    "exp2": lambda z: 2**z,
    "log2": lambda z: mp.ln(z) / mp.ln2,
}
# These are as sensitive to their argument as it is large.
MODERATE = ("pow", "logistic", "exp2", "square")


@pytest.mark.sweep
@DTYPES
@pytest.mark.parametrize("name", [name for name in COMPLEX_TRUTHS if hasattr(lax, name)])
def test_complex_error(x64, name, dtype):
    a, b = elementary.arguments("atan2", dtype, 400)
    z, info = a + 1j * b, jnp.finfo(dtype)
    z = z[(abs(z) < 3) & (abs(z) > 0.1)] if name in MODERATE else z
    values = (z, z[::-1]) if name in ("div", "pow") else (z,)
    found, errors = jax.jit(jr.reproducible(getattr(lax, name)))(*values), []
    grows = {"exp": a, "expm1": a, "sinh": a, "cosh": a, "tanh": a, "sin": b, "cos": b, "tan": b}
    with mp.workprec(2400):
        for at, (y, *point) in enumerate(zip(*(v.tolist() for v in (found, *values)), strict=True)):
            if name in grows and abs(grows[name][at]) > 1e3:
                continue
            true = COMPLEX_TRUTHS[name](*map(mp.mpc, point))
            if float(info.tiny / info.eps) < abs(true) < float(info.max):
                errors.append((float(abs(y - true) / abs(true) / float(info.eps)), *point))
    assert len(errors) > 50
    assert all(error[0] <= (12 if name in MODERATE else 4) for error in errors), max(
        errors, key=lambda e: e[0]
    )


@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in COMPLEX_TRUTHS if hasattr(np, name)])
def test_complex_branch_cuts_and_infinities(name):
    """Where C gives no NaN and plain JAX agrees with it, so do we. A NaN never becomes finite."""
    parts = np.float32([0, 0.5, 1, 2, 100, 3e38, inf, nan])
    z = lax.complex(*np.meshgrid(*[np.concatenate([parts, -parts])] * 2)).ravel()
    values = (z[:, None], z[~(abs(z) > 3)]) if name == "pow" else (z,)
    with np.errstate(all="ignore"):
        right = getattr(np, name)(*(np.asarray(v, complex) for v in values)).astype(np.complex64)
    ours, plain = (
        np.asarray(jax.jit(f(getattr(jnp, name)))(*values)) for f in (jr.reproducible, lambda f: f)
    )

    def agrees(x):
        with np.errstate(all="ignore"):
            return (x == right) | (abs(x - right) <= 1e-4 * abs(right) + 1e-37) & np.isfinite(right)

    is_nan = np.isnan(right) & np.isnan(plain)
    if name == "pow":  # C leaves those of an infinity open
        is_nan &= ~np.isinf(values[0]) | np.isnan(values[0]) | np.isnan(values[1])
    wrong = agrees(plain) & ~agrees(ours) | is_nan & np.isfinite(ours)
    assert not wrong.any(), [v[wrong][:6] for v in np.broadcast_arrays(*values, ours, right)]


@DTYPES
def test_zeta_and_polygamma(x64, dtype):
    x = np.array([0.01, 0.7, 1, 3.5, 40, 1e6, -0.3, -0.5, -2.25, -31.6, -100.5], dtype)
    with mp.workprec(200):
        for order in (0, 1, 2, 5, 12):
            found = jax.jit(jr.reproducible(lax.polygamma))(np.full_like(x, order), x)
            right = np.array([float(mp.polygamma(order, v)) for v in x.tolist()], dtype)
            np.testing.assert_allclose(found, right, 20 * jnp.finfo(dtype).eps)
        s, q = np.array([[1.25, 2.5, 30, 7, 2, 3], [0.5, 9, 2, 1e3, inf, 1]], dtype)
        right = [
            float(mp.zeta(*p)) if p[1] < inf else 0
            for p in zip(s.tolist(), q.tolist(), strict=True)
        ]
    zeta = jax.jit(jr.reproducible(lax.zeta))
    np.testing.assert_allclose(zeta(s, q), right, 4 * jnp.finfo(dtype).eps)
    poles = np.array([[1, 0.5, 2, 3, 2.5, nan], [1, 1, -1, -1, -0.5, 1]], dtype)
    np.testing.assert_array_equal(zeta(*poles), [inf, nan, inf, nan, nan, nan])
