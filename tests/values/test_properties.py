"""Seeded comparison with exact arithmetic. JAXREDUCE_LONG_TESTS=1 runs many more examples."""

import catalogue
import data
import jax.numpy as jnp
import numpy as np
import oracle
from catalogue import assert_keeps_promise
from hypothesis import given
from hypothesis import strategies as st
from oracle import slices

import jaxreduce as jr


@st.composite
def arrays(draw, shapes):
    """A background of one kind, with a few chosen values in it."""
    dtype, shape, seed = (
        draw(st.sampled_from(oracle.FLOATS)),
        draw(shapes),
        draw(st.integers(0, 999)),
    )
    info = jnp.finfo(dtype)
    kind = draw(st.sampled_from(["normal", "near one", "full range", "few values", "zeros"]))
    x = {
        "normal": lambda: data.normal(shape, dtype, seed),
        "near one": lambda: 1 + data.of_any_dtype(shape, np.float64, seed) * float(info.eps),
        "full range": lambda: data.full_range(shape, dtype, seed),
        "few values": lambda: data.generator(seed).choice(
            data.cancelling(5, 0, dtype, seed), shape
        ),
        "zeros": lambda: np.zeros(shape),
    }[kind]()
    x = np.array(x, dtype)
    edges = [info.max, info.tiny, info.smallest_subnormal, info.eps / 2, 1, 0, np.inf, np.nan]
    for _ in range(draw(st.integers(0, 4)) if x.size else 0):
        value = float(draw(st.sampled_from(edges))) * draw(st.sampled_from([1, -1]))
        x.flat[draw(st.integers(0, x.size - 1))] = value
    return x


SIZES = st.one_of(st.integers(0, 9), st.integers(10, 300))
SHAPES = (
    st.lists(SIZES, max_size=4).map(tuple).filter(lambda s: np.prod([n or 1 for n in s]) <= 3000)
)


@st.composite
def reductions(draw):
    x = draw(arrays(SHAPES))
    axes = tuple(d for d in range(x.ndim) if draw(st.booleans()))
    mask_shape = [n if draw(st.booleans()) else 1 for n in x.shape]
    return x, axes, np.asarray(data.mask(mask_shape)) if draw(st.booleans()) else None


@given(st.sampled_from(sorted(catalogue.EXACT)), reductions())
def test_exact_reductions(kernels, name, case):
    x, axes, where = case
    assert_keeps_promise(name, getattr(jr, name)(x, axes, where=where), slices(x, axes, where))


@given(st.sampled_from(sorted(catalogue.CLOSE)), reductions())
def test_close_reductions(kernels, name, case):
    x, axes, where = case
    assert_keeps_promise(name, getattr(jr, name)(x, axes, where=where), slices(x, axes, where))


@given(reductions())
def test_extremes(kernels, case):
    x, axes, where = case
    expected = [oracle.doubles(row).max(initial=-np.inf) for row in slices(x, axes, where)]
    np.testing.assert_array_equal(
        oracle.doubles(jr.max(x, axes, initial=-np.inf, where=where)), expected
    )


@given(
    arrays(st.tuples(st.integers(0, 300), st.sampled_from([1, 2, 17]))),
    st.integers(1, 40),
    st.booleans(),
)
def test_segment_sums(kernels, x, segments, in_order):
    ids = data.generator(segments).integers(-1, segments + 1, len(x))
    ids = np.sort(ids) if in_order else ids
    terms = oracle.grouped(x, ids, segments)
    assert_keeps_promise("sum", jr.segment_sum(x, ids, segments), terms)
