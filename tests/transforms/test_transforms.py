"""vmap, control flow and checkpoint, and what the compiled program holds."""

import functools
import itertools

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from programs import compiled, kernel_calls, temporaries

import jaxreduce as jr


def unbatched(x, axis, i):
    return x if axis is None else np.take(x, i, axis)


@pytest.mark.parametrize("name", ["sum", "prod", "max"])
@pytest.mark.parametrize(
    "in_axes",
    [a for a in itertools.product([None, 0, 1, 2], [None, 0, 2], [None, 0]) if a != (None,) * 3],
    ids=str,
)
def test_vmap_over_any_operands(name, in_axes):
    def with_batch(shape, axis):
        return shape if axis is None else (*shape[:axis], 5, *shape[axis:])

    shapes = [with_batch(s, axis) for s, axis in zip([(20, 6), (20, 6), ()], in_axes, strict=True)]
    arguments = [
        data.of_any_dtype(shapes[0], np.float32),
        data.mask(shapes[1]),
        data.of_any_dtype(shapes[2], np.float32, 3),
    ]

    def reduce(module, x, where, initial):
        return getattr(module, name)(x, 1, where=where, initial=initial)

    program = compiled(jax.vmap(lambda *v: reduce(jr, *v), in_axes), *arguments)
    expected = [reduce(np, *map(unbatched, arguments, in_axes, [i] * 3)) for i in range(5)]
    assert_array_equal(program(*arguments), expected)
    assert kernel_calls(program) == 1


@pytest.mark.parametrize("in_axes", [(1, 1), (0, 2), (2, 0), (1, None)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.inspects
def test_nested_vmap_makes_no_transposed_copy(in_axes, axis):
    x, where = data.of_any_dtype((24, 24, 24, 24), np.float32), data.mask((24, 24, 24, 24))
    where = where[0] if in_axes[1] is None else where
    function = jax.vmap(jax.vmap(lambda x, m: jr.sum(x, axis, where=m), (2, 1)), in_axes)
    program = compiled(function, x, where)
    mask = where[None] if in_axes[1] is None else np.moveaxis(where, in_axes[1], 0)
    expected = (np.moveaxis(x, (in_axes[0], 3), (0, 1)) * np.moveaxis(mask, 2, 1)).sum(2 + axis)
    assert_array_equal(program(x, where), expected)
    assert kernel_calls(program) == 1
    assert temporaries(program) < where.size / 2 + 2 * expected.nbytes


@pytest.mark.sweep
@pytest.mark.parametrize("case", catalogue.CASES, ids=str)
def test_vmap_matches_a_loop(case):
    def run(x):
        first = jax.grad(lambda v: jax.tree.leaves(case(v))[-1].ravel()[0])
        return case(x), first(x) if case.formula else ()

    x = data.normal((4, 5, 6))
    mapped, looped = jax.jit(lambda x: (jax.vmap(run, 1)(x), lax.map(run, x.swapaxes(0, 1))))(x)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-6, 1e-7), mapped, looped)


def test_second_derivatives_through_a_scan():
    def loss(module, x):
        step = lambda c, _: (module.softmax(c) * module.logsumexp(c) + c, None)  # noqa: E731
        return lax.scan(step, x, length=2)[0][0]

    x = data.normal(3)
    ours, theirs = (jax.jit(jax.hessian(functools.partial(loss, m)))(x) for m in (jr, jax.nn))
    assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_scan_cond_and_checkpoint():
    def loss(logsumexp, norm, rows):
        @jax.checkpoint
        def step(carry, row):
            return carry + lax.cond(row[0] > 0, logsumexp, norm, row * carry), None

        return lax.scan(step, 1.0, rows)[0]

    rows = data.normal((6, 40)) / 8
    ours = jax.jit(jax.value_and_grad(lambda r: loss(jr.logsumexp, jr.l2_norm, r)))(rows)
    theirs = jax.jit(jax.value_and_grad(lambda r: loss(jax.nn.logsumexp, jnp.linalg.norm, r)))(rows)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5), ours, theirs)


def test_linear_transpose():
    x = np.zeros((2, 4), np.float32)
    (cotangent,) = jax.linear_transpose(lambda x: jr.mean(x, 1), x)(np.float32([4, 8]))
    assert_array_equal(cotangent, [[1] * 4, [2] * 4])


SQUARE, ROW = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((2048, 2048), (2048,)))
POINTS = jax.ShapeDtypeStruct((256, 64), np.float32)
BROADCASTING = {
    "mask": (lambda x, w: jr.mean(x, 1, where=w > 0), SQUARE, ROW),
    "weights": (lambda x, w: jr.average(x, 1, w), SQUARE, ROW),
    "logsumexp": (lambda x, b: jr.logsumexp(x, 1, b), SQUARE, ROW),
    "vecdot": (jr.vecdot, SQUARE, ROW),
    "unmapped": (jax.vmap(jr.squared_distance, (0, None)), SQUARE, ROW),
    "pairwise distance": (
        lambda a, b: jr.squared_distance(a[:, None], b[None], -1),
        POINTS,
        POINTS,
    ),
    "pairwise vecdot": (lambda a, b: jr.vecdot(a[:, None], b[None]), POINTS, POINTS),
}


@pytest.mark.parametrize("name", BROADCASTING)
@pytest.mark.inspects
def test_broadcast_operands_need_no_temporary(name):
    function, *arguments = BROADCASTING[name]
    gradient = jax.grad(lambda *v: jr.sum_squares(function(*v)), (0, 1))
    broadcast_bytes = 4 * 2048 * 2048
    assert temporaries(compiled(function, *arguments)) < broadcast_bytes / 100
    assert temporaries(compiled(gradient, *arguments)) < broadcast_bytes / 8


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint32, np.complex64])
@pytest.mark.inspects
def test_vecdot_of_any_dtype_needs_no_temporary(dtype):
    square, row = (jax.ShapeDtypeStruct(x.shape, dtype) for x in (SQUARE, ROW))
    assert temporaries(compiled(jr.vecdot, square, row)) < 2048 * 64
    assert temporaries(compiled(jr.vecdot, row, square)) < 2048 * 64


@pytest.mark.parametrize("function", [jr.sum, jr.mean, jr.prod, jr.l2_norm, jr.var])
@pytest.mark.inspects
def test_widening_makes_no_copy(function):
    x = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
    assert temporaries(compiled(lambda x: function(x, 0, dtype=np.float32), x)) < 1024 * 16


def test_the_headline_example():
    x = data.normal((8, 100))
    gradient = jax.jit(jax.vmap(jax.grad(lambda x: jr.logsumexp(x) + jr.l2_norm(x))))
    wide = x.astype(np.float64)
    expected = np.exp(wide) / np.exp(wide).sum(1, keepdims=True)
    expected += wide / np.linalg.norm(wide, axis=1, keepdims=True)
    assert_allclose(gradient(x), expected, atol=1e-7)
    assert kernel_calls(gradient.lower(x).compile()) == 3  # the peak, the softmax and the norm


@pytest.mark.parametrize("name", ["sum", "var", "logsumexp"])
@pytest.mark.inspects
def test_an_inner_vmap_copies_nothing(name):
    cube = jax.ShapeDtypeStruct((128, 64, 512), np.float32)
    for axis in (0, 1):
        mapped = jax.vmap(lambda x, axis=axis: getattr(jr, name)(x, axis), 1)
        assert temporaries(compiled(mapped, cube)) < cube.size / 2


@pytest.mark.parametrize("axis", [(), 0, 1])
@pytest.mark.parametrize("mapped", [0, 1, 2])
def test_vmap_over_any_axis_of_a_bare_call(axis, mapped):
    x = data.of_any_dtype((2, 3, 4), np.float32)
    assert_array_equal(*(jax.vmap(lambda v, f=f: f(v, axis), mapped)(x) for f in (jr.sum, jnp.sum)))
