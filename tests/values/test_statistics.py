"""Variances, distances and weighted means are rounded once, and softmaxes keep their bits."""

import os
import sys
from fractions import Fraction

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import processes
import pytest
from jax.sharding import AxisType
from meshes import make_mesh, put
from oracle import FLOATS, PerOutput, assert_rounded, assert_same_bits, slices
from promises import check

import jaxreduce as jr
from jaxreduce import _cpu
from jaxreduce._kernels import call, catalogue, ffi

LAYOUTS = [((5, 777), 1), ((70, 3), 1), ((41, 50), 0), ((3, 5, 2, 40), (0, 2, 3))]
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)


def each(truth, axis, *arrays, where=None):
    rows = [slices(np.broadcast_to(x, arrays[0].shape), axis, where) for x in arrays]
    return PerOutput(map(truth, *rows), rows[0].shape)


def hard_data(shape, axis, dtype, seed=0):
    eps, noise = float(jnp.finfo(dtype).eps), data.normal(shape, np.float64, seed)
    yield noise.astype(dtype)
    yield (1 + noise * eps**0.5).astype(dtype)
    yield (100 + np.round(noise) * 64 * eps).astype(dtype)
    yield np.round(noise * 20).astype(dtype)
    yield np.full(shape, 0.1, dtype)
    yield data.full_range(shape, dtype, seed)
    yield data.cancelling(shape, axis, dtype, seed)
    yield (noise * float(jnp.finfo(dtype).tiny) ** 0.5).astype(dtype)


@every_float
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
def test_mean_var_and_std(kernels, dtype, shape, axis):
    run = jax.jit(lambda x: (*jr.mean_var(x, axis, ddof=1), jr.std(x, axis, ddof=0.5)))
    for x in hard_data(shape, axis, dtype):
        mean, variance, std = run(x)
        assert_rounded(mean, each(oracle.exact_mean, axis, x))
        assert_rounded(variance, each(lambda v: oracle.exact_variance(v, 1), axis, x))
        assert_rounded(
            std,
            each(lambda v: oracle.sticky_root(oracle.exact_variance(v, Fraction(1, 2))), axis, x),
        )


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_the_gradient_of_a_variance_does_not_depend_on_the_order(kernels, dtype):
    gradient = jax.jit(jax.grad(lambda x, axis: jr.var(x, axis).sum()), static_argnums=1)
    for x in hard_data((6, 1000), 1, dtype):
        order = data.generator().permutation(1000)
        assert_same_bits(gradient(x.T[order], 0).T, gradient(x, 1)[:, order])


@pytest.mark.parametrize("op", ["var", "std"])
@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_both_paths_of_the_variance_give_the_same_outputs(kernels, op, dtype):
    kernel = catalogue.find(op, dtype)
    wanted = call.Call(kernel, (1,), ()).giving(**dict.fromkeys(kernel.outputs, dtype))
    platform = "cuda" if kernels == "cuda" else "cpu"
    both = jax.jit(
        lambda x: [ffi.reduce(platform, wanted, call.Operands(x), s) for s in (False, True)]
    )
    for length in (64, 37):
        for x in hard_data((200, length), 1, dtype):
            jax.tree.map(assert_same_bits, *both(x))


def test_ordinary_variances_take_the_fast_path(cpu, x64):
    before = _cpu.counters()["redone"]
    for dtype in (np.float32, np.float64):
        for x in (data.normal((64, 4096), dtype), 1000 + data.normal((64, 4096), dtype)):
            jax.block_until_ready(jax.grad(lambda v: jr.std(v, 1).sum())(x))
    jax.block_until_ready(jr.var(np.full((64, 4096), 0.1, np.float32), 1))
    assert _cpu.counters()["redone"] - before < 4


@every_float
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS[:3], ids=str)
def test_distances(kernels, dtype, shape, axis):
    run = jax.jit(lambda x, y: (jr.squared_distance(x, y, axis), jr.std(x, axis, ddof=1, mean=y)))
    for x, y in zip(*(hard_data(shape, axis, dtype, seed) for seed in (0, 1)), strict=True):
        distance, spread = run(x, y)
        truth = each(oracle.exact_squared_distance, axis, x, y)
        assert_rounded(distance, truth)
        roots = (oracle.sticky_root(v / (shape[axis] - 1)) for v in truth)
        assert_rounded(spread, PerOutput(roots, truth.shape))


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_a_tie_in_a_distance_is_broken_by_a_tiny_difference(kernels, dtype):
    half = float(jnp.finfo(dtype).eps) / 2
    roots = [half**0.5] if np.log2(half) % 2 == 0 else [(half / 2) ** 0.5] * 2
    x = np.array([[1, *roots]] * 3).astype(dtype)
    y = np.zeros_like(x)
    y[:, 0] = np.array([0, 1, -1]) * float(jnp.finfo(dtype).tiny)
    assert_same_bits(jr.squared_distance(x, y, 1), [1, 1, 1 + 2 * half])


@every_float
@pytest.mark.parametrize(("shape", "axis"), LAYOUTS, ids=str)
def test_weighted_means(kernels, dtype, shape, axis):
    run = jax.jit(lambda x, w: jr.average(x, axis, w, returned=True))
    positive = abs(data.normal(shape, dtype, 2)) + dtype.type(0.125)
    others = abs(data.full_range(shape, dtype, 3)), data.cancelling(shape, axis, dtype, 4)
    for x in hard_data(shape, axis, dtype):
        for w in (positive, np.ones(shape, dtype), *others):
            if 0 in (totals := each(oracle.exact_sum, axis, w)):
                continue
            mean, weight = run(x, w)
            assert_rounded(mean, each(oracle.exact_average, axis, x, w))
            assert_rounded(weight, totals)


@pytest.mark.parametrize("scale", [1, np.exp(82), np.exp(-82)])
def test_the_scale_of_the_weights_does_no_harm(scale):
    w = (data.generator().uniform(0.5, 2, (50, 4000)) * scale).astype(np.float32)
    x = np.full(w.shape, 0.3, np.float32)
    assert_same_bits(jr.average(x, 1, w), x[:, 0])
    gradient = jax.grad(lambda x: jr.average(x, 1, w).sum())(x)
    np.testing.assert_allclose(gradient, w / w.sum(1, np.float64, keepdims=True), 1e-6)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_weighted_means_of_special_values(kernels, dtype):
    inf, nan = np.inf, np.nan
    x = np.array([[inf, 1], [inf, 1], [1, 2], [1, 2], [nan, 1], [1, 1], [inf, 1], [0, 0]], dtype)
    w = np.array([[1, 1], [1, -2], [0, 0], [1, -1], [0, 1], [inf, 1], [0, 1], [-1, -1]], dtype)
    assert_same_bits(jr.average(x, 1, w), [inf, -inf, nan, -inf, nan, nan, nan, 0])


def test_weights_that_broadcast_with_a_mask_and_gaps(kernels):
    x, w, where = data.normal((4, 30, 50)), abs(data.normal((30, 1), seed=1)), data.mask((50,))
    x[x > 1] = np.nan
    found = jr.average(x, (1, 2), w, where=where, skip_nan=True)
    assert_rounded(found, each(oracle.exact_average, (1, 2), x, w, where=where & ~np.isnan(x)))
    gradients = jax.grad(lambda *a: jr.average(a[0], (1, 2), a[1], skip_nan=True).sum(), (0, 1))(
        x, w
    )
    assert all(np.isfinite(g).all() for g in gradients) and not gradients[0][np.isnan(x)].any()


def layers(x, axis, where=None):
    labels = jnp.argmax(x if where is None else jnp.where(where, x, -np.inf), axis)
    return [
        jnp.expand_dims(jr.logsumexp(x, axis, where=where), axis),
        jnp.expand_dims(jr.cross_entropy(x, labels, axis, where), axis),
        jr.softmax(x, axis, where),
        jr.log_softmax(x, axis, where),
    ]


def logits(length, dtype):
    return (data.normal((20, length), np.float64) * np.linspace(0.1, 30, 20)[:, None]).astype(dtype)


@pytest.mark.sweep
@every_float
@pytest.mark.parametrize("length", [3, 70, 1003])
def test_layers_have_the_same_bits_in_every_arrangement(kernels, dtype, length):
    x, run = logits(length, dtype), jax.jit(layers, static_argnums=1)
    order = data.generator().permutation(length)
    expected = run(x, 1)

    def check(found, rows=slice(None), columns=slice(None)):
        for actual, wanted in zip(found, expected, strict=True):
            wanted = wanted[rows, columns if wanted.shape[1] > 1 else slice(None)]
            assert_same_bits(actual[:, : wanted.shape[1]], wanted)

    check(run(x[7:8], 1), rows=slice(7, 8))
    check([v.T for v in run(x.T[order], 0)], columns=order)
    check(run(np.pad(x, ((0, 0), (0, 300)), constant_values=-np.inf), 1))
    check(
        run(
            np.pad(x, ((0, 0), (0, 5)), constant_values=np.nan),
            1,
            np.arange(length + 5)[None] < length,
        )
    )
    ids = np.repeat(np.arange(20), length)
    assert_same_bits(jr.segment_logsumexp(x.ravel(), ids), expected[0][:, 0])
    assert_same_bits(jr.segment_softmax(x.ravel(), ids), expected[2].ravel())


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_layers_and_variances_have_the_same_bits_on_a_mesh(kind):
    x, mesh = logits(1000, np.float32), make_mesh((2, 4), kind)
    run = jax.jit(
        lambda x: [jr.logsumexp(x, 1), jr.softmax(x), jr.log_softmax(x), jr.std(x + 99, 1)]
    )
    expected = run(x)
    with jax.set_mesh(mesh):
        jax.tree.map(assert_same_bits, run(put(x, mesh, "a", "b")), expected)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_layers_have_the_same_bits_with_every_fused_multiply_add(kernels, dtype):
    """x86-64's baseline has no such instruction, so there they only agree within their bounds."""
    x = logits(1003, dtype)
    found, before = jax.block_until_ready(layers(x, 1)), _cpu.instruction_set()
    if kernels == "cuda" and jax.default_backend() == "cpu":
        reference = hand_over_to_the_cpu(x)
    else:
        _cpu.use_instruction_set(_cpu.available_instruction_sets()[-1])
        reference = jax.block_until_ready(layers(jax.device_put(x, jax.devices("cpu")[0]), 1))
        _cpu.use_instruction_set(before)
    for actual, wanted in zip(found, reference, strict=True):
        if kernels == "baseline":
            np.testing.assert_allclose(actual, wanted, 8 * jnp.finfo(dtype).eps)
        else:
            assert_same_bits(actual, wanted)


def hand_over_to_the_cpu(x):
    """The emulator has taken the CPU's place in this process."""
    code = f"""
        import jaxreduce as jr, sys, test_statistics
        jax.config.update("jax_enable_x64", True)
        x = test_statistics.logits({x.shape[1]}, "{x.dtype}")
        print(*(np.asarray(v).tobytes().hex() for v in test_statistics.layers(x, 1)))
    """
    folders = os.pathsep.join(sys.path)
    words = processes.run(code, PYTHONPATH=folders).split()
    return [np.frombuffer(bytes.fromhex(word), x.dtype).reshape(len(x), -1) for word in words]


def test_many_small_terms_all_count(kernels):
    x = np.full(1 << 21, -25, np.float32)
    x[[5, 70_000]] = 0
    oracle.assert_within(jr.logsumexp(x), [oracle.exact_logsumexp(x)], 1)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_variance_at_an_offset_and_with_a_wild_first_element(kernels, dtype, axis):
    eps = float(np.finfo(dtype).eps)
    noise = data.normal((4, 60_000), np.float64)
    rows = np.stack([noise[0] + 0.1 / eps, noise[1] * eps + 1, noise[2], np.sort(noise[3])])
    rows[2, 0] = 1 / eps
    check(["var", "std"], np.moveaxis(rows, 1, axis).astype(dtype), axis)


@every_float
@pytest.mark.parametrize(("shape", "axis"), data.LAYOUTS, ids=str)
def test_variance_of_constant_data_is_zero(kernels, dtype, shape, axis):
    for value in (1000.1, 1 / 3, jnp.finfo(dtype).max):
        x = np.full(shape, value, dtype)
        mean, variance = jr.mean_var(x, axis)
        assert not np.asarray(variance).any()
        assert (np.asarray(mean) == x.flat[0]).all()


@pytest.mark.parametrize("offset", [1, 10**6, 10**7])
def test_numerical_accuracy_sets(kernels, offset):
    """Built as NIST's NumAcc sets are: the mean is offset + 0.2, and the deviation 0.1."""
    x = np.array([float(f"{offset}.{digit}") for digit in [2] + [1, 3] * 500])
    check(["mean", "std"], x)
    assert_rounded(jr.std(x, ddof=1), [oracle.sticky_root(oracle.exact_variance(x, 1))])
    assert abs(jr.std(x, ddof=1) / 0.1 - 1) < max(offset, 10) * 1e-15


@every_float
def test_variance_arguments(kernels, dtype):
    x, where = data.normal((6, 40), dtype), data.mask((6, 40))
    rows = slices(x, 1, where)
    assert_rounded(jr.var(x, 1, ddof=1, where=where), [oracle.exact_variance(r, 1) for r in rows])
    half = [oracle.exact_variance(r, Fraction(1, 2)) for r in rows]
    assert_rounded(jr.var(x, 1, correction=0.5, where=where), half)
    about_zero = [oracle.exact_dot(r, r) / (len(r) - 1) for r in rows]
    assert_rounded(jr.var(x, 1, ddof=1, where=where, mean=0.0), about_zero)
    assert_rounded(
        jr.std(x, 1, ddof=1, where=where, mean=0.0), [*map(oracle.sticky_root, about_zero)]
    )
    assert_rounded(jr.mean_var(x, 1, where=where)[0], [oracle.exact_mean(r) for r in rows])
    assert np.isnan(jr.var(x, 1, ddof=40)).all()


@every_float
@pytest.mark.parametrize(("shape", "axis"), data.LAYOUTS, ids=str)
def test_squared_distance(kernels, dtype, shape, axis):
    for scale in (1, float(jnp.finfo(dtype).tiny) ** 0.5 / 8):
        a, b = ((data.normal(shape, np.float64, seed) * scale).astype(dtype) for seed in (0, 1))
        dot = oracle.exact_dot
        expected = slices(a, axis)
        rows = zip(expected, slices(b, axis), strict=True)
        expected[:] = [dot(x, x) - 2 * dot(x, y) + dot(y, y) for x, y in rows]
        assert_rounded(jr.squared_distance(a, b, axis), expected)
