"""Products that cancel, underflow or are very small, against exact arithmetic."""

import functools

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import programs
import pytest
from counters import counting
from jax import lax
from numpy.testing import assert_array_equal
from oracle import assert_rounded, assert_same_bits

import jaxreduce as jr
from jaxreduce import _cpu

N = 136
APART = np.subtract.outer(np.arange(N), np.arange(N)).astype(float)


def noise(seed, shape=(N, N)):
    return data.normal(shape, np.float64, seed)


def orthogonal():
    return np.linalg.qr(noise(0))[0]


def kernel(dtype):
    """Its entries span the whole range of the dtype."""
    return np.exp2(jnp.finfo(dtype).minexp * (APART / 60) ** 2)


def with_specials(a):
    a[::3, 5], a[1::9, 6], a[4, 7] = np.inf, -np.inf, np.nan
    return a


def banded():
    return noise(0) * (abs(APART) < 3) + 6 * np.eye(N)


def cosines():
    return np.cos(2 * np.pi / N * np.outer(np.arange(N), np.arange(N)))


def large(dtype):
    return float(jnp.finfo(dtype).max) ** 0.5


def small(dtype):
    return float(jnp.finfo(dtype).tiny) ** 0.5


STRUCTURES = {
    "orthogonal": lambda _: (orthogonal(), orthogonal().T),
    "tiny orthogonal": lambda t: (orthogonal() * small(t) * 2**20, orthogonal().T * small(t)),
    "huge orthogonal": lambda t: (orthogonal() * large(t), orthogonal().T * large(t) * 2),
    "subnormal": lambda t: (noise(0) * small(t), noise(1) * small(t) / 2**9),
    "inverse": lambda _: (noise(0), np.linalg.inv(noise(0))),
    "cosines": lambda _: (cosines(), cosines()),
    "kernel": lambda t: (kernel(t), kernel(t)),
    "signed kernel": lambda t: (kernel(t) * noise(0), kernel(t) * noise(1)),
    "banded": lambda _: (banded(), np.linalg.inv(banded())),
    "triangles": lambda _: (np.tril(noise(0)), np.tril(noise(1))),
    "infinities": lambda _: (with_specials(noise(0)), np.tril(noise(1))),
    "infinities that cancel": lambda _: (with_specials(orthogonal()), orthogonal().T),
    "infinities beside overflow": lambda t: (
        with_specials(noise(0) * large(t)),
        noise(1) * large(t),
    ),
}


def assert_exact(found, a, b, samples=40):
    """Some outputs against fractions, and all against the dot product, which is other code."""
    rng = data.generator()
    rows, columns = (rng.integers(size, size=samples) for size in found.shape)
    exact = [oracle.exact_dot(a[i], b[:, j]) for i, j in zip(rows, columns, strict=True)]
    assert_rounded(np.asarray(found)[rows, columns], exact)
    assert_same_bits(found, jr.vecdot(a[:, None], b.T[None]))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("name", STRUCTURES)
def test_structured_matrices(kernels, name, dtype):
    a, b = (x.astype(dtype) for x in STRUCTURES[name](dtype))
    for rows in (a, a[:5], a[20:50]):
        assert_exact(jr.matmul(rows, b), rows, b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["orthogonal", "inverse", "kernel", "triangles", "infinities"])
def test_tiles_leave_few_outputs_to_fixed_point(cpu, kernels, name, dtype):
    before = _cpu.counters()["redone"]
    jr.matmul(*(x.astype(dtype) for x in STRUCTURES[name](dtype))).block_until_ready()
    assert _cpu.counters()["redone"] - before < N * N // 50


@pytest.mark.parametrize(
    ("dtype", "result"), [(np.float32,) * 2, (np.float64,) * 2, (np.float32, np.float64)]
)
def test_a_long_contraction_that_cancels_is_split_among_threads(kernels, dtype, result):
    x, y = noise(0, (9000, 24)), noise(1, (9000, 20))
    a, b = x.T.astype(dtype), (y - x @ np.linalg.lstsq(x, y)[0]).astype(dtype)
    a[3, :4500], b[4500:, 2] = 0, 0
    found = jr.matmul(a, b, preferred_element_type=result)
    assert_exact(found, a.astype(result), b.astype(result), 4)


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("nk,km->nm", [(1031, 3), (3, 3)]),
        ("nk,mk->nm", [(300, 16), (5, 16)]),
        ("bnk,bkm->bnm", [(517, 3, 3), (517, 3, 3)]),
        ("bkn,bmk->bnm", [(37, 2, 8), (37, 7, 2)]),
        ("nk,bk->bn", [(4, 4), (130, 4)]),
    ],
)
def test_many_small_products(kernels, subscripts, shapes, dtype):
    a, b = (data.normal(shape, dtype, seed) for seed, shape in enumerate(shapes))
    longer = a if len(a) >= len(b) else b
    longer[20:24], longer[30] = data.full_range(longer[20:24].shape, dtype), np.inf
    with counting(kernels, "small", True):
        found = np.asarray(jr.einsum(subscripts, a, b))
    operands, kept = subscripts.split("->")
    sizes = dict(zip(operands.replace(",", ""), (*a.shape, *b.shape), strict=True))
    whole = [sizes[label] for label in kept + "k"]

    def terms(x, labels):
        x = x.transpose([labels.index(label) for label in kept + "k" if label in labels])
        x = x.reshape([sizes[label] if label in labels else 1 for label in kept + "k"])
        return np.broadcast_to(x, whole).reshape(-1, sizes["k"])

    left, right = map(terms, (a, b), operands.split(","))
    assert_same_bits(found.ravel(), jr.vecdot(left, right))
    some = np.r_[: len(left) : 29, len(left) - 1]
    assert_rounded(found.ravel()[some], [*map(oracle.exact_dot, left[some], right[some])])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [2, 3, 16])
def test_tiny_calls_in_a_loop(kernels, n, dtype):
    """One place in the program meets ordinary, tied, subnormal, huge and special terms in turn."""
    info = np.finfo(dtype)
    rows = [data.normal((6, n), dtype), data.full_range((12, n), dtype), np.zeros((6, n), dtype)]
    rows[2][:, :2] = [
        [1, info.eps / 2],
        [info.smallest_subnormal] * 2,
        [info.max, info.max],
        [np.inf, -np.inf],
        [np.nan, 1],
        [-0.0, -0.0],
    ]
    rows, matrix = np.vstack([*rows, data.cancelling((6, n), 1, dtype)]), data.normal((2, n), dtype)

    def step(v):
        return jr.sum(v), jr.max(v), jr.vdot(v, v), jr.matmul(matrix, v), jr.matmul(v, matrix.T)

    with counting(kernels, "tiny", True):
        found = jax.block_until_ready(jax.jit(lambda x: lax.map(step, x))(rows))
    assert_rounded(found[0], [*map(oracle.exact_sum, rows)])
    assert_array_equal(found[1], rows.max(1))
    assert_rounded(found[2], [*map(oracle.exact_dot, rows, rows)])
    for product in found[3:]:
        assert_rounded(product.ravel(), [oracle.exact_dot(v, w) for v in rows for w in matrix])


def test_a_remembered_call_is_told_from_all_others(kernels):
    """A program's attributes may get the address of those of one that has been freed."""
    x, y = np.arange(12.0).reshape(3, 4), np.arange(12.0).reshape(3, 4)[::-1].copy()
    for _ in range(3):
        for name in ("sum", "max", "min"):
            for v, axis in ((x, 0), (x, 1), (x.T.copy(), 1), (x.astype(np.int64), 1)):
                found = jax.jit(lambda v, name=name, axis=axis: getattr(jr, name)(v, axis))(v)
                assert_array_equal(found, getattr(v, name)(axis))
    dot, same = jax.jit(jr.vdot), jnp.asarray(x)
    assert (dot(same, same), dot(same, y)) == (np.vdot(x, x), np.vdot(x, y))


@pytest.mark.parametrize("seed", range(4))
def test_random_dilations(seed):
    rng = data.generator(seed)
    for _ in range(6):
        stride, spacing, dilation, size, length = rng.integers(1, [5, 7, 4, 6, 8]).tolist()
        padding = rng.integers(-1, 6, 2) + [0, (size - 1) * dilation + 1]
        x, w = (data.of_any_dtype(s, np.float32, 1) for s in ((2, 3, length + 1), (2, 3, size)))

        settings = (stride,), [padding.tolist()], (spacing,), (dilation,)

        def run(module, x, w, settings=settings):
            y, back = jax.vjp(lambda *v: module.conv_general_dilated(*v, *settings), x, w)
            return y, back(data.of_any_dtype(y.shape, np.float32, 2))

        found, expected = (jax.jit(functools.partial(run, m))(x, w) for m in (jr, lax))
        jax.tree.map(assert_array_equal, found, expected)


def test_no_dilated_copy_is_made(cpu):
    x, w = (jax.ShapeDtypeStruct(s, np.float32) for s in ((4, 3, 224, 224), (384, 3, 16, 16)))

    def input_gradient(x, w, cotangent):
        embed = functools.partial(jr.conv_general_dilated, window_strides=(16, 16), padding="VALID")
        return jax.vjp(embed, x, w)[1](cotangent)[0]

    cotangent = jax.ShapeDtypeStruct((4, 384, 14, 14), np.float32)
    assert programs.temporaries(programs.compiled(input_gradient, x, w, cotangent)) < 3 * 4 * x.size
