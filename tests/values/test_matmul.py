"""Matrix products and convolutions, against exact arithmetic."""

import functools
import itertools

import data
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import programs
import pytest
from jax import lax
from oracle import FLOATS, assert_rounded, assert_same_bits

import jaxreduce as jr
from jaxreduce import _cpu


def assert_exact_product(actual, a, b):
    dots = [oracle.exact_dot(row, column) for row in a for column in b.T]
    assert_rounded(actual, oracle.PerOutput(dots, (len(a), b.shape[1])))


def counted(counter, function, *arguments):
    before = _cpu.counters()[counter]
    result = jax.block_until_ready(function(*arguments))
    return result, _cpu.counters()[counter] - before


def whole_numbers(shape, seed, dtype=np.float32):
    return data.of_any_dtype(shape, dtype, seed)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(1, 150, 37), (5, 131, 21), (19, 140, 35), (2, 3, 2)], ids=str)
def test_ordinary_cancelling_and_extreme_terms(kernels, dtype, shape):
    m, k, n = shape
    pairs = [
        (data.normal((m, k), dtype), data.normal((k, n), dtype, 1)),
        (data.full_range((m, k), dtype), data.full_range((k, n), dtype, 1)),
        (data.cancelling((m, k), 1, dtype), np.ones((k, 1), dtype) * data.normal(n, dtype)),
    ]
    for a, b in pairs:
        found = jr.matmul(a, b)
        assert_exact_product(found, a, b)
        assert_same_bits(jr.einsum("km,nk->mn", a.T.copy(), b.T.copy()), found)


@pytest.mark.parametrize("depth", [3, 20])
def test_rows_and_columns_of_every_scale(kernels, depth):
    exponents = [-1070, -1040, -1030, -1026, -1022, -1000, -520, -60, 0, 100, 490, 1000, 1019]
    scales = np.ldexp(1.0, np.resize(exponents, 52))
    a, b = data.normal((52, depth), float), data.normal((depth, 52), float, 1)
    a, b = a * scales[:, None], b * scales
    for left, right in ((a, b), (a, b / scales * 1e30), (a / scales[:, None] * 1e30, b)):
        found = jr.matmul(left, right)
        assert_exact_product(found, left, right)
        assert_same_bits(jr.vecdot(left[:, None], right.T), found)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_ties_and_what_breaks_them(kernels, dtype):
    info = jnp.finfo(dtype)
    half, least = float(info.eps) / 2, float(info.smallest_subnormal)
    rows = [
        [sign * head, sign * half, nudge] + [0] * 29
        for sign, head, nudge in itertools.product((1, -1), (1, 1 + 2 * half), (0, least, -least))
    ]
    a, b = np.array(rows).astype(dtype), np.ones((32, 20), dtype)
    b[2, 1::2] = least
    found, redone = counted("redone", jr.matmul, a, b)
    assert_exact_product(found, a, b)
    assert redone or kernels == "cuda" or dtype == np.float16


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_special_values(kernels, dtype):
    a, b = data.normal((18, 40), dtype), data.normal((40, 19), dtype, 1)
    a[0, 3], a[1, 3], a[2, :2], a[3], a[4, :2] = np.inf, np.nan, [np.inf, -np.inf], -0.0, 0
    a[5], a[6] = jnp.finfo(dtype).max, jnp.finfo(dtype).smallest_subnormal
    b[3, 0], b[0, 1], b[:, 2], b[:, 3] = 0, np.inf, 0, np.resize([2, -2], 40)
    for rows in (a, a[:1], a[3:7]):
        assert_exact_product(jr.matmul(rows, b), rows, b)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_a_wider_result(kernels, dtype):
    a, b = data.normal((20, 64), dtype), data.normal((64, 30), dtype, 1)
    wider = np.float64 if dtype == jnp.float32 else np.float32
    found = jr.matmul(a, b, preferred_element_type=wider)
    assert found.dtype == wider
    assert_exact_product(found, a, b)


@pytest.mark.parametrize("dtype", oracle.COMPLEX, ids=str)
def test_complex_parts(kernels, dtype):
    a, b = data.normal((9, 50), dtype), data.normal((50, 7), dtype, 1)
    found, left = jr.matmul(a, b), np.hstack([a.real, a.imag])
    assert_exact_product(found.real, left, np.vstack([b.real, -b.imag]))
    assert_exact_product(found.imag, left, np.vstack([b.imag, b.real]))


def test_integers_wrap():
    assert_same_bits(jr.matmul(np.int8([[100, 100]]), np.int8([[2], [1]])), np.int8([[44]]))


def structured(kind, m, k, n):
    a, b = data.normal((m, k)), data.normal((k, n), seed=1)
    if kind == "orthogonal":
        b = np.linalg.qr(b.astype(np.float64))[0].astype(np.float32)
        a = b.T.copy()
    elif kind == "triangles":
        a, b = np.tril(a), np.tril(b)
    elif kind == "sparse":
        a, b = a * (data.generator(2).random(a.shape) < 0.02), b * (b > 1.5)
    elif kind == "whole":
        a, b = whole_numbers(a.shape, 0), whole_numbers(b.shape, 1)
    return a, b


@pytest.mark.parametrize("kind", ["normal", "orthogonal", "triangles", "sparse", "whole"])
@pytest.mark.parametrize("shape", [(300, 310, 290), (3, 1100, 1090), (20, 9000, 24)], ids=str)
def test_large_products_agree_with_vecdot(kernels, kind, shape):
    a, b = structured(kind, *shape)
    a = a[:300]
    found, tiles = counted("tiles", jr.matmul, a, b)
    assert tiles or kernels == "cuda"
    assert_same_bits(found[::7], jr.vecdot(a[::7, None], b.T[None]))
    assert_exact_product(found[-2:, -3:], a[-2:], b[:, -3:])


def test_doubles_whose_contraction_is_split_among_threads(kernels):
    a, b = data.normal((9, 30_000), np.float64), data.normal((30_000, 17), np.float64, 1)
    assert_exact_product(jr.matmul(a, b)[:2, :4], a[:2], b[:, :4])


def test_whole_numbers_too_large_for_a_double_to_add(kernels):
    a, b = np.zeros((20, 32), np.float32), np.full((32, 20), 2**28, np.float32)
    a[:, 0], a[:, 1], a[:, -1], b[1] = 2**28, np.arange(20), -(2**28), 1
    assert_same_bits(jr.matmul(a, b), np.broadcast_to(a[:, 1:2], (20, 20)))


def test_outputs_that_cancel_are_summed_again(cpu):
    a, b = structured("orthogonal", 64, 300, 64)
    assert counted("retried", jr.matmul, a, b)[1]
    assert not counted("retried", jr.matmul, *structured("whole", 64, 300, 64))[1]


def test_a_row_has_the_same_bits_wherever_it_stands(kernels):
    a, b = data.normal((70, 200)), data.normal((200, 90), seed=1)
    expected = jr.matmul(a, b)
    assert_same_bits(jr.matmul(a[3], b), expected[3])
    assert_same_bits(jr.matmul(a[:8], b), expected[:8])
    assert_same_bits(jr.matmul(b.T, a.T).T, expected)
    assert_same_bits(jr.matmul(np.pad(a, ((0, 0), (9, 4))), np.pad(b, ((9, 4), (0, 0)))), expected)
    assert_same_bits(jax.vmap(jr.matmul, (0, None))(a, b), expected)
    assert_same_bits(jax.vmap(jr.matmul, (None, 1), 1)(a, b), expected)


def assert_like_twin(ours, twin, *operands):
    """On small whole numbers, JAX makes no error. The same goes for two orders of derivatives."""

    def with_derivatives(function, *values):
        result, pull_back = jax.vjp(function, *values)
        seed = whole_numbers(result.shape, 9, result.dtype)
        second = jax.jvp(lambda *v: jax.vjp(function, *v)[1](seed), values, values)[1]
        return result, pull_back(seed), second

    found, expected = (
        jax.jit(with_derivatives, static_argnums=0)(f, *operands) for f in (ours, twin)
    )
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(x, y, strict=True)


@pytest.mark.parametrize(
    "subscripts, shapes",
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 17, 9), (2, 3, 18, 9)]),
        ("qbd,dkb->kbq", [(17, 2, 9), (9, 18, 2)]),
        ("ijk,kjl->li", [(17, 5, 6), (6, 5, 19)]),
        ("...i,...i->...", [(4, 1, 7), (3, 7)]),
        ("i,j", [(20,), (30,)]),
        ("ij,kl->ik", [(4, 3), (5, 2)]),
        ("iij,jk->ik", [(4, 4, 3), (3, 5)]),
        ("ii", [(5, 5)]),
        ("ijk->kj", [(2, 3, 4)]),
        ("ij,jk,kl->il", [(4, 5), (5, 6), (6, 2)]),
        ("ij,jk", [(3, 0), (0, 4)]),
        (",i->i", [(), (3,)]),
    ],
)
def test_einsum(subscripts, shapes):
    operands = [whole_numbers(shape, seed) for seed, shape in enumerate(shapes)]
    assert_like_twin(*(functools.partial(m.einsum, subscripts) for m in (jr, jnp)), *operands)


@pytest.mark.parametrize(
    "shapes", [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 1, 4, 5), (3, 5, 6)), ((2, 4, 5), (5,))]
)
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_matmul_broadcasts(shapes, dtype):
    operands = [whole_numbers(shape, seed, dtype) for seed, shape in enumerate(shapes)]
    assert_like_twin(jr.matmul, jnp.matmul, *operands)


NHWC = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}


@pytest.mark.parametrize(
    "image, kernel, strides, padding, options",
    [
        ((2, 9, 8, 5), (3, 3, 5, 18), (1, 1), "SAME", NHWC),
        ((2, 3, 11, 10), (4, 3, 3, 2), (2, 3), "VALID", {}),
        ((2, 3, 11), (4, 3, 3), (2,), [(-1, 3)], {"rhs_dilation": (2,)}),
        ((2, 3, 5, 4), (4, 3, 3, 2), (1, 2), [(2, 1), (0, -1)], {"lhs_dilation": (2, 3)}),
        ((2, 7, 6, 6), (3, 2, 2, 9), (1, 1), "SAME", NHWC | {"feature_group_count": 3}),
        ((2, 7, 6, 20), (3, 3, 1, 20), (2, 1), "SAME", NHWC | {"feature_group_count": 20}),
        ((4, 3, 7), (6, 3, 2), (1,), "SAME", {"batch_group_count": 2}),
        ((2, 3, 2), (4, 3, 5), (1,), "VALID", {}),
        ((2, 3), (4, 3), (), "VALID", {}),
    ],
)
def test_convolutions(image, kernel, strides, padding, options):
    ours, twin = (
        lambda x, w, m=m: m.conv_general_dilated(x, w, strides, padding, **options)
        for m in (jr, lax)
    )
    assert_like_twin(ours, twin, whole_numbers(image, 0), whole_numbers(kernel, 1))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_convolution_is_rounded_once(kernels, dtype):
    x, w = data.normal((2, 6, 5, 7), dtype), data.normal((3, 3, 7, 17), dtype, 1)
    x[0] = data.full_range(x[0].shape, dtype)
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    patches = np.lib.stride_tricks.sliding_window_view(padded, (3, 3, 7), (1, 2, 3))
    found = jr.conv_general_dilated(x, w, (1, 1), "SAME", **NHWC)
    assert_exact_product(found.reshape(60, 17), patches.reshape(60, 63), w.reshape(63, 17))


def test_gradients_are_rounded_once(kernels):
    a, b, seed = data.cancelling((31, 20), 0, np.float32), data.normal((20, 18)), np.ones((31, 18))
    for_a, for_b = jax.vjp(jr.matmul, a, b)[1](seed.astype(np.float32))
    assert_exact_product(for_a, seed, b.T)
    assert_exact_product(for_b, a.T, seed)


def test_flax_layers_take_them():
    x = whole_numbers((2, 6, 6, 3), 0)
    for layer, option in (
        (nn.Dense(4), "dot_general"),
        (nn.Conv(4, (3, 3)), "conv_general_dilated"),
    ):
        ours = layer.clone(**{option: getattr(jr, option)})
        weights = jax.tree.map(
            lambda v: whole_numbers(v.shape, 1), layer.init(jax.random.key(0), x)
        )
        np.testing.assert_array_equal(ours.apply(weights, x), layer.apply(weights, x))
        ways = 1 if option == "dot_general" else 2  # padding is masked if a weight is not finite
        assert programs.kernel_calls(programs.compiled(ours.apply, weights, x)) == ways


def test_weights_and_patches_are_not_copied(cpu):
    row, weights = (jax.ShapeDtypeStruct(s, np.float32) for s in ((1, 2048), (2048, 2048)))
    for function in (jr.matmul, lambda x, w: jr.matmul(x, w.T)):
        assert programs.temporaries(programs.compiled(function, row, weights)) < 1 << 16
    x, w = (jax.ShapeDtypeStruct(s, np.float32) for s in ((8, 56, 56, 64), (3, 3, 64, 64)))
    convolve = functools.partial(jr.conv_general_dilated, window_strides=(1, 1), padding="SAME")
    program = programs.compiled(functools.partial(convolve, **NHWC), x, w)
    assert programs.temporaries(program) < 2 * 4 * x.size


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.matmul(np.ones((2, 3)), np.ones((4, 2))),
        lambda m: m.matmul(np.ones(()), np.ones(2)),
        lambda m: m.einsum("ij,jk", np.ones((2, 3)), np.ones((4, 2))),
        lambda m: m.einsum("ij->k", np.ones((2, 3))),
    ],
)
def test_bad_shapes_get_the_errors_of_jax(call):
    with pytest.raises((TypeError, ValueError)) as expected:
        call(jnp)
    with pytest.raises(expected.type) as found:
        call(jr)
    assert str(found.value).splitlines()[0] == str(expected.value).splitlines()[0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_padding_and_dilation_add_no_terms(kernels, dtype):
    x, w = np.array([[[1, 2, 3]]], dtype), np.array([[[1, np.inf]]], dtype)

    def run(x, w, spacing=1):
        return jr.conv_general_dilated(x, w, (1,), [(0, 1)], (spacing,))

    assert run(x, w).ravel().tolist() == [np.inf, np.inf, 3]
    assert run(x, w, 2).ravel().tolist() == [1, np.inf, 2, np.inf, 3]
    _, pull_back = jax.vjp(run, x, w)
    in_x, in_w = pull_back(np.array([[[1, 1, np.inf]]], dtype))
    assert (in_x.ravel().tolist(), in_w.ravel().tolist()) == ([1, np.inf, np.inf], [np.inf, 5])


@pytest.mark.parametrize(
    ("stride", "size", "message"),
    [(-1, 2, "`window_strides`"), (0, 2, "`window_strides`"), (1, 0, "empty filter")],
)
def test_a_convolution_that_jax_refuses(stride, size, message):
    with pytest.raises(ValueError, match=message):
        jr.conv_general_dilated(jnp.ones((1, 1, 4)), jnp.ones((1, 1, size)), (stride,), "VALID")
