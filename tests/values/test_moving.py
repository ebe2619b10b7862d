"""Moving windows, against exact arithmetic."""

import functools

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from catalogue import assert_keeps_promise
from jax.sharding import AxisType
from meshes import make_mesh, put
from numpy import inf, nan
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_bits

import jaxreduce as jr
from jaxreduce import _cpu

OPS = pytest.mark.parametrize("op", ["sum", "mean", "var", "std", "min", "max"])


def move(op, *arguments, **options):
    return getattr(jr, f"move_{op}")(*arguments, **options)


def windows(x, window, axis):
    """With NaN before the start, and a window along the last axis."""
    widths = [(window - 1, 0) if d == axis else (0, 0) for d in range(x.ndim)]
    return sliding_window_view(np.pad(x, widths, constant_values=nan), window, axis)


def with_gaps(x):
    return np.where(data.generator(5).random(x.shape) < 0.1, x.dtype.type(nan), x)


def assert_exact(op, x, window, min_count, axis, samples=60):
    found, terms = np.asarray(move(op, x, window, min_count, axis)), windows(x, window, axis)
    counts = windows(~np.isnan(x) * 1.0, window, axis)
    enough = np.nansum(counts, -1) >= min_count
    assert found.dtype == x.dtype and np.isnan(found[~enough]).all()
    places = np.argwhere(enough)
    places = [tuple(p) for p in places[np.linspace(0, len(places) - 1, samples).astype(int)]]
    picked, rows = np.array([found[p] for p in places]), [terms[p] for p in places]
    if op in ("min", "max"):
        assert_array_equal(picked, [getattr(np, f"nan{op}")(row.astype(float)) for row in rows])
    else:
        assert_keeps_promise(f"nan{op}", picked, rows)
    # All the others are held against the plain function, which the line above shows to be exact.
    plain = np.asarray(getattr(jr, f"nan{op}")(np.ascontiguousarray(terms), -1))
    assert found[enough].tobytes() == plain[enough].tobytes()


# A shape, an axis and a window, for each way to fill the lanes and to cut the window.
LAYOUTS = [
    ((2500,), 0, 1),
    ((2500,), 0, 7),
    ((2500,), 0, 130),
    ((3000,), 0, 901),
    ((2, 700), 1, 384),
    ((70, 150), 1, 2),
    ((67, 300), 1, 300),
    ((301, 5), 1, 3),
    ((290, 37), 0, 31),
    ((3, 400, 3), 1, 260),
    ((2, 40, 19), 1, 33),
]


@pytest.mark.sweep
@OPS
@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16], ids=lambda d: d.__name__)
@pytest.mark.parametrize(("shape", "axis", "window"), LAYOUTS, ids=str)
def test_each_output_is_rounded_once(kernels, op, dtype, shape, axis, window):
    x = with_gaps((data.normal(shape, float) + 288 * (op == "std")).astype(dtype))
    assert_exact(op, x, window, max(window // 3, 1), axis, samples=12)


@OPS
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16], ids=lambda d: d.__name__)
@pytest.mark.parametrize("window", [4, 300])
def test_terms_that_cancel_or_overflow(kernels, op, dtype, window):
    x = data.full_range((3, 700), dtype)
    x[:, 1::2] = -x[:, ::2]
    x[:, 8::10], x[:, 9::10] = data.normal((3, 70), dtype), 0
    x[1, [5, 350, 352]], x[2, 100:500] = [inf, -inf, nan], 0.1
    redone = _cpu.counters()["redone"]
    assert_exact(op, x, window, 1, 1, samples=20)
    if (op, dtype) == ("sum", np.float32) and kernels != "cuda":
        assert _cpu.counters()["redone"] > redone


def test_threads(cpu):
    x, tasks = data.generator().integers(-999, 999, 400_000), _cpu.counters()["tasks"]
    for window in (50, 70_001):
        totals = np.cumsum(np.pad(x, (window, 0)))
        found = jr.move_sum(np.float32(x), window, 1)
        assert_array_equal(found, totals[window:] - totals[:-window])
    assert _cpu.counters()["tasks"] > tasks


def test_integers_keep_their_digits():
    x = np.int32([2**30, 2**30 + 2, -(2**31), 1])
    assert_same_bits(jr.move_sum(x, 3), np.float32([nan, nan, 2, -(2**30) + 3]))
    assert_same_bits(jr.move_var(x, 2)[1], np.float32(1))
    assert_same_bits(jr.move_mean(np.array([True, False]), 2), np.float32([nan, 0.5]))


def test_too_few_degrees_of_freedom():
    found = jr.move_var(np.float32([1, nan, 3, 7]), 2, 1, ddof=1)
    assert_same_bits(found, np.float32([nan, nan, nan, 8]))


def exact_gradient(op, x, window, cotangent):
    gradient = np.zeros(len(x))
    for t, weight in enumerate(cotangent):
        places = [i for i in range(max(t + 1 - window, 0), t + 1) if x[i] == x[i]]
        v, n = np.array(oracle.fractions(x[places])), len(places)
        if n < 2:
            continue
        deviations = (v - sum(v) / n).astype(float)
        size = np.sqrt((deviations**2).mean())
        slopes = {"sum": 1, "mean": 1 / n, "var": 2 * deviations / n}
        slopes |= {"std": deviations / (n * size) if size else 0}
        slopes |= {e.__name__: (v == e(v)) / sum(v == e(v)) for e in (min, max)}
        gradient[places] += float(weight) * np.float64(slopes[op])
    return gradient


@OPS
@pytest.mark.parametrize("window", [2, 7])
def test_gradients_at_an_offset_and_after_an_outlier(op, window):
    x = with_gaps(288 + data.generator().integers(0, 9, 60).astype(np.float32) / 512)
    x[10], x[40:50] = 1e12, 5
    cotangent = data.normal(60) * (np.arange(60) >= 10 + window)
    function = functools.partial(move, op, window=window, min_count=2)
    (found,) = jax.jit(lambda x, c: jax.vjp(function, x)[1](c))(x, cotangent)
    right = exact_gradient(op, x, window, cotangent)
    for part in (slice(0, 30), slice(30, 60)):
        assert_allclose(found[part], right[part], 0, 2e-6 * abs(right[part]).max())


@OPS
def test_a_nan_cotangent_reaches_its_window_alone(op):
    x, cotangent = np.float32([1, 2, 4, 4, 8, 9]), np.float32([0, 0, 0, nan, 0, 1])
    (found,) = jax.vjp(lambda x: move(op, x, 2), x)[1](cotangent)
    assert np.isnan(found).tolist() == [False, False, True, True, False, False]


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
@pytest.mark.parametrize("spec", [("a", None), (None, "a")], ids=str)
def test_sharding_changes_no_bit(kind, spec):
    def run(x):
        value, pull_back = jax.vjp(lambda x: jr.move_std(x, 5, 2) + jr.move_max(x, 3, 1), x)
        return value, pull_back(jnp.ones_like(value))

    x = with_gaps(data.normal((4, 40)))
    expected = jax.jit(jr.reproducible(run))(x)
    with jax.set_mesh(mesh := make_mesh((4,), kind)):
        jax.tree.map(assert_same_bits, jax.jit(jr.reproducible(run))(put(x, mesh, *spec)), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0,), ValueError, "`window` is 0. Pass from 1 to 4"),
        ((5,), ValueError, "`window` is 5. Pass from 1 to 4, the length"),
        ((2.0,), TypeError, "`window` is 2.0. Pass an integer"),
        ((2, 3), ValueError, "`min_count` is 3. Pass from 1 to 2"),
        ((2, 0), ValueError, "`min_count` is 0"),
        ((2, 1, 1), ValueError, "`axis` 1 is out of bounds"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"jr.move_mean: {message}"):
        jr.move_mean(np.ones(4, np.float32), *arguments)
