"""Every prefix of a cumulative sum is the true one, rounded once."""

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import programs
import pytest
from jax.sharding import AxisType
from meshes import make_mesh, put
from oracle import FLOATS, assert_same_bits

import jaxreduce as jr
from jaxreduce import _cpu


def rounded_prefixes(x, axis, reverse=False, dtype=None):
    dtype, step = dtype or x.dtype, -1 if reverse else 1

    def along(v):
        return np.array([oracle.nearest(p, dtype) for p in oracle.exact_prefixes(v[::step])])[
            ::step
        ]

    return np.apply_along_axis(along, axis, x).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1301,), 0), ((19, 77), 1), ((50, 3), 1), ((21, 37), 0), ((2, 1100, 3), 1), ((9, 4, 5), 1)],
    ids=str,
)
def test_prefixes(kernels, dtype, shape, axis):
    special = data.normal(shape, dtype)
    special.flat[[40, 91, 120]] = np.inf, -np.inf, np.nan
    ties = np.round(data.normal(shape) * 4).astype(dtype) * dtype.type(jnp.finfo(dtype).eps / 2)
    np.moveaxis(ties, axis, 0)[:2].T[...] = [1, jnp.finfo(dtype).smallest_subnormal]
    inputs = [data.normal(shape, dtype), data.cancelling(shape, axis, dtype), special, ties]
    for x, reverse in zip(inputs, [False, True, True, False], strict=True):
        assert_same_bits(jr.cumsum(x, axis, reverse=reverse), remembered(x, axis, reverse))


def remembered(x, axis, reverse, known={}):  # noqa: B006
    """Each instruction set asks for the same ones."""
    key = x.tobytes(), x.shape, x.dtype, axis, reverse
    return known[key] if key in known else known.setdefault(key, rounded_prefixes(x, axis, reverse))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((300_007,), 0),
        ((100_003, 3), 0),
        ((40, 5001), 1),
        ((300, 700), 0),
        ((9000, 20), 0),
        ((70_001, 3), 1),
    ],
    ids=str,
)
@pytest.mark.parametrize("reverse", [False, True])
def test_large_inputs(kernels, shape, axis, reverse):
    """Integers of 30 bits have exact sums in a double, and many ties."""
    x = np.round(data.normal(shape) * 2**20) * 2.0 ** data.generator().integers(0, 8, shape).astype(
        np.float32
    )
    order = (slice(None),) * axis + (slice(None, None, -1 if reverse else 1),)
    expected = np.cumsum(x[order], axis, np.float64)[order].astype(np.float32) + np.float32(0)
    assert_same_bits(jr.cumsum(x, axis, reverse=reverse), expected)


def test_positive_weights_never_decrease_and_end_at_the_sum():
    x = np.exp(4 * data.normal(1_000_000))
    found = np.asarray(jr.cumsum(x))
    assert (np.diff(found) >= 0).all()
    oracle.assert_rounded(found[-1], [oracle.exact_sum(x)])


@pytest.mark.parametrize("terms", [(2.0**60, 1, -(2.0**60)), (1, 2.0**60, -(2.0**60))], ids=str)
def test_a_term_that_a_double_loses_is_kept(kernels, terms):
    assert jr.cumsum(np.float32(terms))[-1] == 1


def test_only_hard_prefixes_are_redone(cpu):
    def redone(x):
        before = _cpu.counters()["redone"]
        jax.block_until_ready(jr.cumsum(x, 1))
        return _cpu.counters()["redone"] - before

    assert redone(data.normal((64, 2000))) == 0 < redone(data.cancelling((64, 2000), 1, np.float32))


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_a_sum_comes_back_from_beyond_the_range(kernels, dtype):
    x = np.array([np.finfo(dtype).max] * 40_000 + [1] + [-np.finfo(dtype).max] * 40_000, dtype)
    assert_same_bits(jr.cumsum(x)[np.array([0, 1, -3, -2, -1])], [x[0], np.inf, np.inf, x[0], 1])


def test_options(kernels):
    x = data.normal((5, 40), jnp.bfloat16)
    for dtype in (np.float32, np.float64):
        assert_same_bits(jr.cumsum(x, 1, dtype), rounded_prefixes(x, 1, dtype=dtype))
    gaps = np.where(x > 1, x.dtype.type("nan"), x)
    assert_same_bits(jr.nancumsum(gaps), rounded_prefixes(np.where(x > 1, 0 * x, x).ravel(), 0))
    found = jr.cumulative_sum(x, axis=0, include_initial=True, reverse=True)
    assert_same_bits(found, rounded_prefixes(np.vstack([x, 0 * x[:1]]), 0, True))
    z = data.normal(50, np.complex64)
    assert_same_bits(jr.cumsum(z).imag, rounded_prefixes(z.imag, 0))
    small = data.normal(50, jnp.float8_e4m3fn)
    assert_same_bits(jr.cumsum(small), rounded_prefixes(small, 0))
    assert_same_bits(jr.cumsum(np.int8([100, 100, 1]), reverse=True), np.int8([-55, 101, 1]))


def test_the_gradient_is_the_reversed_sum():
    seed = data.cancelling((4, 99), 1, np.float32)
    (found,) = jax.vjp(jax.vmap(jr.cumsum, 1), seed.T)[1](seed)
    assert_same_bits(found.T, rounded_prefixes(seed, 1, True))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
@pytest.mark.parametrize("reverse", [False, True])
def test_a_sharded_axis_exchanges_no_terms(kind, reverse):
    x, mesh = data.cancelling((2400, 2), 0, np.float32), make_mesh((4, 2), kind)
    length = 2400 if kind == AxisType.Explicit else 2397  # XLA pads uneven shards
    with jax.set_mesh(mesh):
        placed = put(x, mesh, "a", "b")
        program = (
            jax.jit(lambda x: jr.nancumsum(x[:length], 0, reverse=reverse)).lower(placed).compile()
        )
        assert_same_bits(program(placed), rounded_prefixes(x[:length], 0, reverse))
    assert kind == AxisType.Auto or programs.collective_bytes(program) == [4 * 52]
