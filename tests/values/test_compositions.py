"""The products, factorisations and FFTs of `reproducible`, against exact arithmetic."""

import functools
import itertools

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import P, lax
from jax.sharding import AxisType
from meshes import make_mesh, put
from mpmath import mp
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_bits

import jaxreduce as jr
from jaxreduce._rewrite import factorisations


def exactly(function, *arguments):
    return jax.jit(jr.reproducible(function))(*arguments)


def dtypes(*names):
    return pytest.mark.parametrize("dtype", map(np.dtype, names), ids=str)


ALL = dtypes("float32", "float64", "complex64", "complex128")


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_real_products_are_within_an_ulp(x64, dtype):
    x = data.full_range((9, 6), dtype)
    with np.errstate(all="ignore"):  # the partial products leave the range, and most come back
        x = np.hstack([x, (1.1 / x.astype(float)).clip(-60000, 60000).astype(dtype)[:, 1:]])
    x = np.hstack([x, (1 + data.normal((9, 300)) / 9).astype(dtype)])
    ids = np.zeros(x.shape[1], np.int32)

    def run(x):
        scattered = x[:, :1].at[:, ids[1:]].multiply(x[:, 1:])[:, 0]
        rest = jr.prod(x[:, 1:], 1, where=True, initial=x[0, 0])[0]
        ours = jr.prod(x, 1), jr.nanprod(jnp.pad(x, 1, constant_values=nan), 1)[1:-1]
        plain = lax.reduce_prod(x, (1,)), lax.cumprod(x, 1)[:, -1], scattered
        return rest, *ours, jr.segment_prod(x.T, ids, 1)[0], *plain

    rest, first, *others = exactly(run, x)
    oracle.assert_within(first, [*map(oracle.exact_product, x)], 1)
    assert_same_bits(rest, first[0])
    for found in others:
        assert_same_bits(found, first)


@dtypes("float32", "float64")
def test_products_that_a_float_holds_are_exact(x64, dtype):
    least, most = float(jnp.finfo(dtype).smallest_subnormal), float(jnp.finfo(dtype).max)
    rows = {
        (2, 3, 7): 42,
        (-1.5, 127, 8191): -1560385.5,
        (most, 4, 0.25): most,
        (least, 3, -2): -6 * least,
        (-0.0, 1, 5): -0.0,
        (-least, least, 1): -0.0,
        (most, -most, 1): -inf,
        (inf, -2, 1): -inf,
        (inf, 0, 1): nan,
        (nan, 1, 1): nan,
    }
    found = exactly(lambda x: x.prod(1), np.array([*rows], dtype))
    assert_same_bits(found, np.array([*rows.values()], dtype))
    assert exactly(jnp.prod, np.ones(0, dtype)) == 1


@dtypes("bfloat16", "float32", "float64", "complex64")
@pytest.mark.parametrize("initial", [2, -3.0, True, np.int8(-1), np.float16(0.5)], ids=repr)
def test_a_product_of_mixed_dtypes(x64, dtype, initial):
    def run(x):
        given = x.astype(dtype), x, x.astype(np.uint8), x.astype(np.float16)
        return [jr.prod(v, dtype=dtype, initial=initial) for v in given]

    for found in exactly(run, np.int32([1, 2, 7])):
        assert (found.dtype, found) == (dtype, 14 * initial)


@dtypes("complex64", "complex128")
def test_complex_products(x64, dtype):
    z = data.normal((5, 16), dtype) * np.repeat([1e30, 1e-30], 8).astype(dtype)
    with mp.workprec(200):
        right = np.array([complex(mp.fprod(row)) for row in z.tolist()])
    for found in exactly(lambda z: (z.prod(1), jr.prod(z, 1)), z):
        assert_allclose(found, right, 8 * jnp.finfo(dtype).eps)
    untouched = exactly(lambda z: z.at[np.int32([0, 0])].multiply(1j), z)[1:]
    assert_array_equal(untouched, z[1:])


def _exact(x):
    """As whole numbers times 2^-200, in two parts."""
    whole = np.vectorize(lambda v: int(np.ldexp(v, 200)), [object])
    return whole(np.real(x).astype(float)), whole(np.imag(x).astype(float))


def residual(a, b, c):
    """The norm of a @ b - c, in a few rows."""
    (p, q), (r, s), (u, v) = map(_exact, (np.asarray(a)[::5], b, np.asarray(c)[::5]))
    parts = p @ r - q @ s - (u << 200), p @ s + q @ r - (v << 200)
    return np.linalg.norm(np.array(parts).astype(float) * 2.0**-400)


def _cholesky(a):
    return (factor := jnp.linalg.cholesky(a)), factor.conj().T, a


def _lu(a):
    p, lower, upper = jax.scipy.linalg.lu(a)
    return lower, upper, a[p.real.argmax(0)]


FACTORS = {
    "cholesky": _cholesky,
    "lu": _lu,
    "qr": lambda a: (*jnp.linalg.qr(a), a),
    "complete qr": lambda a: (*jnp.linalg.qr(a, "complete"), a),
    "solve": lambda a: (a, jnp.linalg.solve(a, a[::-1]), a[::-1]),
}
SHAPES = [(name, (37, 37)) for name in ("cholesky", "lu", "qr", "solve")]
SHAPES += [(name, shape) for name in ("lu", "complete qr") for shape in ((50, 19), (19, 50))]


@pytest.mark.sweep
@ALL
@pytest.mark.parametrize(("name", "shape"), SHAPES, ids=str)
def test_factors_are_lapacks_and_at_least_as_accurate(x64, name, shape, dtype):
    a = data.normal(shape, dtype)
    if name == "cholesky":
        a = a @ a.conj().T
        a = (a + a.conj().T) + np.eye(len(a), dtype=dtype)
    ours, theirs = exactly(FACTORS[name], a), jax.jit(FACTORS[name])(a)
    for found, expected in zip(ours, theirs, strict=True):
        assert_allclose(found, expected, 0, 2000 * jnp.finfo(dtype).eps * abs(expected).max())
    assert residual(*ours) <= residual(*theirs)


@pytest.mark.long
@pytest.mark.parametrize("name", FACTORS)
def test_several_panels(x64, name):
    a = data.normal((2 * factorisations.PANEL + 21,) * 2, float)
    a = a @ a.T + np.eye(len(a)) if name == "cholesky" else a
    for found, expected in zip(exactly(FACTORS[name], a), FACTORS[name](a), strict=True):
        assert_allclose(found, expected, 0, 1e-10)


@pytest.mark.sweep
@pytest.mark.parametrize("flags", [*itertools.product([False, True], repeat=5)], ids=str)
def test_a_triangular_solve_reads_only_its_triangle(x64, flags):
    names = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
    solve = functools.partial(lax.linalg.triangular_solve, **dict(zip(names, flags, strict=True)))
    a, b = (
        data.normal((2, 5, 5), complex),
        data.normal((2, 5, 3) if flags[0] else (2, 3, 5), complex),
    )
    read = np.tri(5, k=-flags[4], dtype=bool)
    a = np.where(read if flags[1] else read.T, a, nan)
    assert_allclose(exactly(solve, a, b), solve(np.nan_to_num(a), b), 1e-12)


AWKWARD = {
    "not positive definite": (jnp.linalg.cholesky, [[[1, 2], [2, 1]], [[4, 2], [2, 2]]]),
    "semidefinite": (jnp.linalg.cholesky, [[1, 1], [1, 1]]),
    "tied pivots": (lax.linalg.lu, [[1, 1, 0, 1], [0, -1, 1, 1], [2, 0, 0, 4], [-2, 1, 1, 0]]),
    "singular": (lambda a: (lax.linalg.lu(a), jnp.linalg.slogdet(a)), np.tri(4, k=-1).T),
    "a determinant": (jnp.linalg.det, np.eye(4)[[1, 0, 2, 3]] * 3),
    "triangular already": (jnp.linalg.qr, [[2, 1], [0, -3], [0, 0]]),
    "zeros": (jnp.linalg.qr, np.zeros((3, 2))),
    "huge": (jnp.linalg.qr, np.array([[0], [-(2.0**120)]])),
    "empty": (
        lambda a: (jnp.linalg.qr(a), lax.linalg.lu(a), jnp.linalg.cholesky(a @ a.T)),
        np.ones((0, 2)),
    ),
    "a zero on the diagonal": (
        lambda a: lax.linalg.tridiagonal_solve(*a, a.T),
        [[0, 2, 1], [0, 1, 4], [1, 2, 0]],
    ),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_matrices_give_what_lapack_gives(cpu, name):
    function, a = AWKWARD[name]
    jax.tree.map(assert_array_equal, exactly(function, np.float32(a)), function(np.float32(a)))


def test_a_nan_is_no_pivot_where_there_is_a_number():
    a = np.eye(4, dtype=np.float32) * 2 + 0.5
    a[3, 0] = np.nan
    assert jr.reproducible(lax.linalg.lu)(a)[1][0] == 0
    assert np.isnan(jr.reproducible(jax.grad(jnp.linalg.det))(a)).any()


def test_a_complex_power_that_overflows_has_the_reciprocal_zero():
    found = jr.reproducible(lambda z: [z**-2, z**-3, 1 / (z * z)])(np.complex64([1e30 + 1e30j]))
    assert not np.any(found)


def test_a_nan_in_a_matrix_is_never_lost():
    def run(a):
        factors = jnp.linalg.cholesky(a), jnp.linalg.qr(a)[1]
        return *factors, jnp.linalg.solve(a, a[0]), jnp.linalg.slogdet(a)[1]

    broken = np.eye(5) + np.where(np.eye(25).reshape(25, 5, 5), nan, 0)
    for found in exactly(jax.vmap(run), np.float32(broken)):
        assert np.isnan(found).reshape(25, -1).any(1).all()


def exact_dft(x, sign=-1):
    with mp.workprec(100):
        n, x = len(x), x.tolist()
        roots = [mp.expjpi(mp.mpf(2 * sign * k) / n) for k in range(n)]
        return [
            mp.fdot((v, roots[j * k % n]) for j, v in enumerate(x))
            for k in range(0, n, 1 + n // 99)
        ]


@pytest.mark.sweep
@dtypes("complex64", "complex128")
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 7, 8, 30, 97, 131, 256, 262, 1000, 1031, 2048])
def test_an_fft_is_as_accurate_as_jaxs(x64, n, dtype):
    z = data.normal((max(1, 100 // n), n), dtype)
    right = [exact_dft(row) for row in z]

    def error(found):
        with mp.workprec(100):
            return mp.norm((np.asarray(found, object)[:, :: 1 + n // 99] - right).ravel().tolist())

    assert error(exactly(jnp.fft.fft, z)) <= 1.25 * error(jnp.fft.fft(z))


@pytest.mark.parametrize("shape", [(6, 10), (3, 4, 7), (1, 1), (0, 4, 4)], ids=str)
def test_real_and_inverse_transforms_over_several_axes(x64, shape):
    def run(z):
        fft, axes = jnp.fft, (-2, -1)
        return fft.ifft2(z), fft.rfft2(z.real), fft.irfftn(z, shape[-2:], axes), fft.fft(z, 5, -2)

    z = data.normal(shape, complex)
    for found, expected in zip(exactly(run, z), run(z), strict=True):
        assert found.dtype == expected.dtype
        assert_allclose(found, expected, 0, 1e-14)


def test_the_spectrum_of_a_constant_has_exact_zeros():
    assert_array_equal(
        exactly(jnp.fft.rfft, np.full(512, 0.1, "f")), [np.float32(0.1) * 512] + [0] * 256
    )


def _mixture(a):
    spd, key = a @ a.T + jnp.eye(len(a)), jax.random.key(a.argmax())
    spectrum = jnp.fft.irfft(jnp.exp(jnp.fft.rfft(a) / 9) / abs(a[:, :1] + 1j))
    ways = jnp.linalg.cholesky(spd), jnp.linalg.solve(spd, a), jnp.linalg.qr(a)[0], spectrum
    scans = jnp.cumprod(a, 1), lax.cumlogsumexp(a), jax.random.gamma(key, spd[0, 0]) * a.prod(0)
    return sum(ways) + sum(scans)


@pytest.mark.parametrize(
    "kind",
    [AxisType.Auto, pytest.param(AxisType.Explicit, marks=pytest.mark.long), "manual"],
    ids=str,
)
def test_they_repeat_in_any_batch_on_any_devices(optimised, kind):
    a, each = data.normal((4, 6, 6)), jr.reproducible(_mixture)
    mesh = make_mesh((2,), AxisType.Auto if kind == "manual" else kind)
    alone = optimised(each)
    expected = np.stack([alone(matrix) for matrix in a])
    assert_allclose(expected, jax.jit(jax.vmap(_mixture))(a), 1e-4, 1e-5)
    spread = jax.vmap(each)
    if kind == "manual":
        spread = jax.shard_map(spread, mesh=mesh, in_specs=P("a"), out_specs=P("a"))
    with jax.set_mesh(mesh):
        assert_same_bits(optimised(spread)(put(a, mesh, "a")), expected)


@pytest.mark.long
def test_their_gradients_from_inside_and_outside(x64):
    def loss(a):
        return jnp.sin(_mixture(a)).sum()

    a = data.normal((6, 6), float)
    expected = jax.grad(loss)(a)
    assert_allclose(exactly(jax.grad(loss), a), expected, 1e-9)
    assert_allclose(jax.jit(jax.grad(jr.reproducible(loss)))(a), expected, 1e-9)


def test_a_ragged_product_is_exact():
    x, w = (
        np.float32([[3e8, 1, -3e8]] * 3),
        np.ones((2, 3, 1), np.float32) * np.float32([[[1]], [[2]]]),
    )
    assert exactly(lax.ragged_dot, x, w, np.int32([1, 2])).ravel().tolist() == [1, 2, 2]
