"""Every element reaches the right output exactly once. Integers make equality exact."""

import functools
import itertools

import data
import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxreduce as jr


def integers(shape, dtype=np.int32):
    return data.generator().integers(-1000, 1000, shape).astype(dtype)


@functools.cache
def program_for(function, **options):
    """One for all the instruction sets."""
    return jax.jit(functools.partial(function, jr, **options))


def assert_as_numpy(function, *arrays, **options):
    actual = program_for(function, **options)(*arrays)
    jax.tree.map(assert_array_equal, actual, function(np, *arrays, **options))


def all_subsets(module, x, where):
    return [
        (module.sum(x, axes), module.max(x, axes), module.sum(x, axes, where=where))
        for axes in subsets(x.ndim)
    ]


def subsets(rank):
    return [c for size in range(rank + 1) for c in itertools.combinations(range(rank), size)]


@pytest.mark.parametrize(
    "shape",
    [(), (37,), (19, 35), (5, 18, 7), (3, 1, 20, 9), (2, 3, 5, 4, 17), (17, 4, 3, 5, 2)],
    ids=str,
)
def test_every_subset_of_axes(kernels, shape):
    x, where = integers(shape), data.mask(shape)

    assert_as_numpy(all_subsets, x, where)


@pytest.mark.parametrize("axes", [(0, 2, 4, 6, 8, 10), (1, 3, 5, 7, 9), (0, 1, 9), None], ids=str)
def test_rank_past_eight(kernels, axes):
    x = integers((2, 3, 2, 2, 1, 3, 2, 2, 3, 2, 2))
    assert_array_equal(jr.sum(x, axes), x.sum(axes))


def sums_and_positions(module, arrays, axis):
    return [(module.sum(x, axis), module.argmax(x, axis)) for x in arrays]


# Vectors of 4, 8 and 16 lanes, blocks of 64 vectors, tiles of 1024 lanes and 16 KiB.
EDGES = [n + d for n in (4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096) for d in (-1, 0, 1)]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.float64])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("other", [1, 3, 18])
def test_lengths_around_every_edge(kernels, dtype, axis, other):
    shapes = [shape for n in [1, 2, *EDGES] for shape in ((n, other), (other, n))]
    arrays = [integers(shape, dtype) for shape in shapes]
    assert_as_numpy(sums_and_positions, arrays, axis=axis)


def few_term_reductions(module, arrays, masks, axis):
    return [
        (
            module.sum(x, axis, np.float32, where=where),
            module.min(x, axis),
            module.argmax(x, axis),
            module.nansum(x, axis, np.float32),
        )
        for x, where in zip(arrays, masks, strict=True)
    ]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
@pytest.mark.parametrize("axis", [1, 2])
def test_outputs_of_few_terms(kernels, dtype, axis):
    """Every length with shuffles of its own, over whole tiles and the partial one at the end."""
    lengths = [*range(2, 10), 16, 17, 32, 33, 64]
    arrays = [integers((2, n, 1100), dtype).swapaxes(1, axis).copy() for n in lengths]
    masks = [data.mask(x.shape[-1]) for x in arrays]
    assert_as_numpy(few_term_reductions, arrays, masks, axis=axis)


LARGE = [
    ((131_071,), 0),
    ((131_073,), 0),
    ((1_000_003,), 0),
    ((3, 300_001), 1),
    ((300_001, 3), 0),
    ((300_001, 3), 1),
    ((700, 1500), 0),
    ((700, 1500), 1),
    ((5, 3001, 50), 1),
    ((101, 7, 1000), (0, 2)),
    ((30_001, 5, 7), (0, 2)),
]


@pytest.mark.parametrize(("shape", "axis"), LARGE, ids=str)
def test_inputs_large_enough_to_split(kernels, shape, axis):
    x, where = integers(shape), data.mask(shape[-1:])
    assert_array_equal(jr.sum(x, axis), x.sum(axis))
    assert_array_equal(jr.sum(x, axis, where=where, initial=5), x.sum(axis, where=where, initial=5))
    if isinstance(axis, int):
        assert_array_equal(jr.argmin(x, axis), x.argmin(axis))


def masked_sums_and_distances(module, x, others, axis):
    def distance(y, where):
        if module is jr:
            return jr.squared_distance(y, x, axis, where=where)
        return ((x - y) ** 2).sum(axis, where=where)

    return [(module.sum(x, axis, where=where), distance(y, where)) for where, y in others]


@pytest.mark.parametrize(("shape", "axis"), data.LAYOUTS, ids=str)
def test_operands_broadcast_along_any_axes(kernels, shape, axis):
    x = integers(shape, np.float32) // 50
    shapes = [tuple(1 if d in s else n for d, n in enumerate(shape)) for s in subsets(len(shape))]
    others = [(data.mask(s), integers(s, np.float16) // 100) for s in shapes]
    assert_as_numpy(masked_sums_and_distances, x, others, axis=axis)


def test_a_mask_that_changes_within_a_gathered_tile(kernels):
    x, where = integers((3, 700, 2, 3)), np.array([True, False, True]).reshape(3, 1, 1, 1)
    assert_array_equal(jr.sum(x, 2, where=where), x.sum(2, where=where))


def test_random_shapes(kernels):
    rng = data.generator(5)
    for _ in range(120):
        shape = tuple(int(2 ** rng.uniform(0, 9)) for _ in range(rng.integers(1, 5)))
        if np.prod(shape) > 400_000:
            continue
        axes = tuple(np.flatnonzero(rng.random(len(shape)) < 0.5).tolist())
        x = integers(shape, rng.choice([np.int16, np.float32, np.int64, np.complex64]))
        where = (
            data.mask([n if rng.random() < 0.7 else 1 for n in shape])
            if rng.random() < 0.5
            else None
        )
        expected = x.astype(complex).sum(axes, where=True if where is None else where)
        assert_array_equal(jr.sum(x, axes, where=where), expected, err_msg=f"{shape} {axes}")


@pytest.mark.parametrize("shape", [(70, 3, 5), (3, 4, 200), (6, 20, 9)], ids=str)
def test_positions_count_over_separated_axes(kernels, shape):
    x = integers(shape) // 10
    expected = np.moveaxis(x, 1, 0).reshape(shape[1], -1).argmax(1)
    assert_array_equal(jax.vmap(jr.argmax, 1)(x), expected)


@pytest.mark.parametrize("shape", [(0,), (0, 5), (5, 0), (0, 0), (3, 0, 40), (200, 0, 3)], ids=str)
def test_empty_arrays(kernels, shape):
    x = np.zeros(shape, np.float32)
    for axes in subsets(len(shape)):
        assert_array_equal(jr.sum(x, axes, initial=2), x.sum(axes, initial=2))
        assert_array_equal(jr.prod(x, axes, where=x > 0), x.prod(axes))
        assert_array_equal(jr.all(x, axes), x.all(axes))
        assert_array_equal(jr.logsumexp(x, axes), x.max(axes, initial=-np.inf))
        assert np.isnan(jr.mean(x, axes)).all()
        assert np.isnan(jr.var(x.astype(complex), axes)).all()
