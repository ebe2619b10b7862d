"""Expected values from exact arithmetic. Nothing here calls jaxreduce."""

import functools
import math
from fractions import Fraction

import jax.numpy as jnp
import mpmath
import numpy as np

mpmath.mp.prec = 300

FLOATS = [jnp.dtype(name) for name in ("float16", "bfloat16", "float32", "float64")]
COMPLEX = [jnp.dtype(name) for name in ("complex64", "complex128")]
INTEGERS = [jnp.dtype(f"{u}int{bits}") for u in ("", "u") for bits in (8, 16, 32, 64)]
ALL = [jnp.dtype(bool), *INTEGERS, *FLOATS, *COMPLEX]


def doubles(x):
    return np.asarray(x).astype(np.float64).ravel()


def exact_sum(values):
    """A Fraction, or a float if the terms hold infinities or NaN."""
    values = doubles(values)
    if not np.isfinite(values).all():
        return sum(values[~np.isfinite(values)].tolist())
    fraction, exponent = np.frexp(values)
    mantissa = np.ldexp(fraction, 53).astype(np.int64)
    total = 0
    for shift, piece in ((0, mantissa & (2**26 - 1)), (26, mantissa >> 26)):
        bins = np.bincount(exponent + 1100, piece)  # exact below 2^26 terms
        total += sum(int(bins[e]) << int(e) + shift for e in np.flatnonzero(bins))
    return Fraction(total, 2**1153)


def exact_dot(x, y):
    x, y = doubles(x), doubles(y)
    special = ~(np.isfinite(x) & np.isfinite(y))
    if special.any():
        return sum(a * b for a, b in zip(x[special].tolist(), y[special].tolist(), strict=True))
    (x, x_exponent), (y, y_exponent) = np.frexp(x), np.frexp(y)
    mantissas = (np.ldexp(v, 53).astype(np.int64).tolist() for v in (x, y))
    terms = zip(*mantissas, (x_exponent + y_exponent + 2200).tolist(), strict=True)
    return Fraction(sum(a * b << e for a, b, e in terms), 2**2306)


def _binade(value):
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    return exponent - (Fraction(2) ** exponent > value)


def ulp(value, dtype):
    info = jnp.finfo(dtype)
    exponent = max(_binade(abs(Fraction(value))), info.minexp) if value else info.minexp
    return Fraction(2) ** (exponent - info.nmant)


def nearest(value, dtype):
    """`value` rounded to nearest, ties to even, as a Python float."""
    if isinstance(value, float):
        return value
    step = ulp(value, dtype)
    size = round(abs(value) / step) * step
    size = math.inf if size > Fraction(float(jnp.finfo(dtype).max)) else float(size)
    return -size if value < 0 else size


def sticky_root(value):
    """A Fraction that rounds as sqrt(value) does."""
    if isinstance(value, float):
        return value
    scaled = value * 4**1300
    root = math.isqrt(math.floor(scaled))
    return Fraction(2 * root + (root * root != scaled), 2**1301)


def to_fraction(value):
    """Of an mpmath number, clipped to a range far beyond float64's."""
    sign, mantissa, exponent, length = mpmath.mpf(value)._mpf_
    exponent = min(max(exponent, -3000 - length), 3000)
    return (-1) ** sign * Fraction(int(mantissa)) * Fraction(2) ** int(exponent)


def exact_mean(values):
    return exact_sum(values) / len(values) if len(values) else math.nan


def exact_variance(values, ddof=0):
    if len(values) <= ddof or not np.isfinite(doubles(values)).all():
        return math.nan
    return (exact_dot(values, values) - exact_sum(values) ** 2 / len(values)) / (len(values) - ddof)


def exact_std(values):
    return sticky_root(exact_variance(values))


def exact_l2_norm(values):
    return sticky_root(exact_dot(values, values))


def exact_product(values):
    values = doubles(values)
    if not np.isfinite(values).all() or not values.all():
        return math.prod(np.where(np.isfinite(values), np.sign(values), values).tolist())
    return to_fraction(mpmath.fprod(values.tolist()))


def exact_l3_norm(values):
    values = abs(doubles(values))
    if not np.isfinite(values).all():
        return sum(values[~np.isfinite(values)].tolist())
    return to_fraction(mpmath.cbrt(mpmath.fsum(mpmath.mpf(v) ** 3 for v in values.tolist())))


def exact_logsumexp(values):
    values = doubles(values)
    peak = values.max(initial=-np.inf)
    if not np.isfinite(peak):
        return float(peak)
    distinct, counts = np.unique(values[values >= peak - 1000], return_counts=True)
    terms = zip(distinct.tolist(), counts.tolist(), strict=True)
    total = mpmath.fsum(n * mpmath.exp(mpmath.mpf(v) - float(peak)) for v, n in terms)
    return Fraction(float(peak)) + to_fraction(mpmath.log(total))


class PerOutput(list):
    """Something for each output, in their order. It knows the shape that the outputs have."""

    def __init__(self, items, shape):
        super().__init__(items)
        self.shape = tuple(shape)


def shape_of(expected):
    """A plain list stands for a vector."""
    return expected.shape if isinstance(expected, PerOutput) else (len(expected),)


@functools.lru_cache(1 << 15)
def _remembered(truth, terms):
    return truth(np.frombuffer(terms))


def true_values(truth, rows):
    """Each instruction set asks for the same ones."""
    found = [
        _remembered(truth, doubles(row).tobytes()) if row.size < 2000 else truth(doubles(row))
        for row in rows
    ]
    return PerOutput(found, rows.shape) if isinstance(rows, PerOutput) else found


def slices(x, axis, where=None):
    """Each output's terms."""
    x = np.asarray(x)
    axes = tuple(range(x.ndim)) if axis is None else tuple(np.atleast_1d(axis).astype(int))
    shape = [size for d, size in enumerate(x.shape) if d not in np.mod(axes, x.ndim or 1)]

    def rows(v):
        moved = np.moveaxis(np.broadcast_to(v, x.shape), axes, range(-len(axes), 0))
        return moved.reshape(math.prod(shape), math.prod(x.shape[d] for d in axes))

    if where is None:
        return PerOutput(rows(x), shape)
    return PerOutput((row[kept] for row, kept in zip(rows(x), rows(where), strict=True)), shape)


def grouped(x, ids, segments):
    """Each output's terms, for a segment reduction."""
    columns = x.reshape(len(x), math.prod(x.shape[1:])).T
    terms = (column[ids == s] for s in range(segments) for column in columns)
    return PerOutput(terms, (segments, *x.shape[1:]))


def assert_same_bits(actual, expected):
    """An expected array must have the dtype too. Python's numbers must be exact in it."""
    actual, typed = np.asarray(actual), hasattr(expected, "dtype")
    given = np.asarray(expected)
    expected = given.astype(actual.dtype)
    assert (actual.shape, actual.dtype) == (given.shape, given.dtype if typed else actual.dtype)
    np.testing.assert_array_equal(expected.astype(complex), given.astype(complex))
    if jnp.issubdtype(actual.dtype, jnp.floating):
        expected = np.where(np.isnan(expected), actual.dtype.type("nan"), expected)
    if actual.tobytes() != expected.tobytes():
        np.testing.assert_array_equal(actual.astype(complex), expected.astype(complex))
        raise AssertionError(f"the bits differ: {actual!r} against {expected!r}")


def _fitting(actual, true_values):
    """The shape that the result must have. A scalar may answer a plain list of one."""
    scalar = actual.shape == () and not isinstance(true_values, PerOutput) and len(true_values) == 1
    return () if scalar else shape_of(true_values)


def assert_rounded(actual, true_values):
    rounded = [nearest(value, actual.dtype) for value in true_values]
    assert_same_bits(
        actual, np.reshape(rounded, _fitting(actual, true_values)).astype(actual.dtype)
    )


def assert_within(actual, true_values, ulps=None, scales=None):
    """Within the promised ulps, of the true value or of the larger of it and its scale."""
    assert actual.shape == _fitting(actual, true_values)
    ulps = ulps or (4 if actual.dtype == np.float64 else 1)
    largest = Fraction(float(jnp.finfo(actual.dtype).max))
    scales = scales or [0] * len(true_values)
    for got, true, scale in zip(doubles(actual).tolist(), true_values, scales, strict=True):
        if isinstance(true, float) or not math.isfinite(got):
            expected = nearest(true, actual.dtype)
            assert got == expected or (math.isnan(got) and math.isnan(expected)), (got, expected)
        else:
            unit = ulp(min(max(abs(true), Fraction(scale)), largest), actual.dtype)
            error = abs(Fraction(got) - true) / unit
            assert error <= ulps, (got, nearest(true, np.float64), float(min(error, 10**9)))


def fractions(values):
    return [Fraction(v) for v in doubles(values).tolist()]


def exact_squared_distance(x, y):
    return exact_dot(x, x) - 2 * exact_dot(x, y) + exact_dot(y, y)


def exact_average(x, weights):
    return exact_dot(x, weights) / exact_sum(weights)


def exact_prefixes(values):
    """Floats from the first infinity or NaN on."""
    total, prefixes = Fraction(0), []
    for value in doubles(values).tolist():
        if not math.isfinite(value):
            total = value + (total if isinstance(total, float) else 0)
        elif not isinstance(total, float):
            total += Fraction(value)
        prefixes.append(total)
    return prefixes


def exact_quantile(values, q):
    """Linear, for a q whose position is exact in a double."""
    ordered, place = np.sort(doubles(values)), Fraction(q) * (np.size(values) - 1)
    a, b = fractions(ordered[[math.floor(place), math.ceil(place)]])
    return a + (place - math.floor(place)) * (b - a)
