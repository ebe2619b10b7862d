"""An accumulator gives the true result of all its terms, and its bytes depend on nothing else."""

import pickle
from fractions import Fraction

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import FLOATS, assert_rounded, assert_same_bits

import jaxreduce as jr
from jaxreduce import Accumulator

TRUTHS = {
    "sum": oracle.exact_sum,
    "mean": oracle.exact_mean,
    "sum_squares": lambda v: oracle.exact_dot(v, v),
    "l2_norm": oracle.exact_l2_norm,
    "var": oracle.exact_variance,
    "std": oracle.exact_std,
    "min": lambda v: float(v.min()),
    "max": lambda v: float(v.max()),
}
every_op = pytest.mark.parametrize("op", TRUTHS)


def same_leaves(a, b):
    jax.tree.map(assert_same_bits, a, b)


def three_ways(x, where, op):
    empty = Accumulator.zeros_like(x[0], op)
    one_by_one, _ = jax.lax.scan(
        lambda a, v: (a.add(v[0], where=v[1]), None), empty, (x, where), reverse=True
    )
    chunks = empty.add(x[:3], 0, where=where[:3]).merge(empty.add(x[3:].T, 1, where=where[3:].T))
    return empty.add(x, 0, where=where), one_by_one, chunks


@pytest.mark.sweep
@every_op
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_any_chunks_give_the_true_result_and_the_same_bytes(kernels, op, dtype):
    x = np.hstack(
        [f((41, 6), dtype) for f in (data.normal, data.full_range)]
        + [data.cancelling((41, 6), 0, dtype)]
    )
    x[5, :3], x[9, 2], x[7, 3] = [np.inf, -np.inf, np.inf], -np.inf, np.nan
    where = data.mask(x.shape) | (np.arange(18) >= 12) | ~np.isfinite(x)
    first, *others = jax.jit(three_ways, static_argnums=2)(x, where, op)
    for other in others:
        same_leaves(other, first)
    assert_rounded(first.result(), oracle.true_values(TRUTHS[op], oracle.slices(x, 0, where)))


@pytest.mark.sweep
@every_op
def test_integers_and_complex_numbers_as_in_the_one_shot_function(x64, op):
    for dtype in [jnp.dtype(bool), *oracle.INTEGERS[::2], np.int64, np.uint64, *oracle.COMPLEX]:
        kind = np.dtype(dtype).kind
        if kind == "c" and op in ("var", "std", "min", "max"):
            with pytest.raises(TypeError, match="takes no complex"):
                Accumulator.zeros_like(np.zeros(2, dtype), op)
            continue
        x = data.generator().integers(-(2**63), 2**63, (30, 4)).astype(dtype)
        x = data.normal((30, 4), dtype) if kind == "c" else x
        found = Accumulator.zeros_like(x[0], op).add(x[0]).add(x[1:], 0).result()
        assert_same_bits(found, getattr(jr, op)(x, 0))


def test_the_cases_that_plain_sums_fail():
    acc = Accumulator.zeros_like(jnp.float32(0)).add(jnp.float32([3e8, 1]), 0)
    assert_same_bits(acc.add(jnp.float32([-3e8]), None).result(), np.float32(1))
    ones = jnp.ones(600, jnp.bfloat16)
    acc, _ = jax.lax.scan(lambda a, v: (a.add(v), None), Accumulator.zeros_like(ones[0]), ones)
    assert_same_bits(acc.result(), jnp.bfloat16(600))


@every_op
def test_no_terms(op):
    expected = {"mean": np.nan, "var": np.nan, "std": np.nan, "min": np.inf, "max": -np.inf}
    acc = Accumulator.zeros_like(jax.ShapeDtypeStruct((2,), np.float32), op).add(
        np.ones((0, 2), np.float32), 0
    )
    assert_same_bits(acc.result(), np.float32([expected.get(op, 0)] * 2))
    assert Accumulator.zeros_like(np.ones((0, 2)), op).add(np.ones((0, 2))).result().shape == (0, 2)


@pytest.mark.parametrize("dtype", [*FLOATS, jnp.dtype(jnp.float8_e4m3fn)], ids=str)
def test_the_dtype_of_the_result_and_ddof(x64, dtype):
    x = data.normal((100, 5))
    rows = oracle.slices(x, 0)
    found = [Accumulator.zeros_like(x[0], op).add(x, 0) for op in ("sum", "var")]
    assert_rounded(found[0].result(dtype=dtype), [oracle.exact_sum(v) for v in rows])
    assert_rounded(
        found[1].result(dtype=dtype, ddof=1), [oracle.exact_variance(v, 1) for v in rows]
    )


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_it_holds_two_to_the_fifty_of_the_largest_terms(x64, dtype):
    largest = np.finfo(dtype).max
    x = np.array([[largest, -largest, largest], [largest, -largest, -largest]], dtype)

    def doubled(op):
        start = Accumulator.zeros_like(x[0], op).add(x, 0)
        return jax.lax.fori_loop(0, 49, lambda _, acc: acc.merge(acc), start).result()

    assert_same_bits(doubled("mean"), [largest, -largest, 0])
    assert_same_bits(doubled("std"), [0, 0, largest])


@pytest.mark.parametrize(
    ("dtype", "lowest", "words"), [("float32", -149, (11, 19)), ("float64", -1074, (68, 133))]
)
def test_the_stored_layout(x64, dtype, lowest, words):
    """Users store these bytes. Lines may be added here, and never changed."""
    terms = [-1.5, 2.0**-149, 2.0**100, -(2.0**127)]

    def record(count, specials, *sums):
        fields = [(count + (specials << 62)).to_bytes(8, "little")]
        for power, total in sums:
            scaled = int(total * Fraction(2) ** (-power * lowest))
            fields.append(scaled.to_bytes(4 * words[power - 1], "little", signed=True))
        return b"".join(fields)

    first, second = ((power, sum(Fraction(x) ** power for x in terms)) for power in (1, 2))
    layouts = {"sum": [first], "mean": [first], "sum_squares": [second], "l2_norm": [second]}
    for op, sums in (layouts | {"var": [first, second], "std": [first, second]}).items():
        acc = Accumulator.zeros_like({"w": np.zeros((), dtype)}, op).add(
            {"w": np.array(terms, dtype)}, 0
        )
        leaves = {jax.tree_util.keystr(path): v for path, v in jax.tree.leaves_with_path(acc)}
        key = f".tallies['w']['{op}_{dtype}_v1']"
        assert leaves.pop(key).astype("<u4").tobytes() == record(4, 0, *sums)
        assert leaves == ({".tallies['w']['tangent']": 0} if op in ("sum", "mean") else {})
        for special, bits in ((np.inf, 1), (-np.inf, 2 if first in sums else 1), (np.nan, 3)):
            assert jax.tree.leaves(acc.add({"w": special}))[0].tobytes() == record(5, bits, *sums)
    acc = Accumulator.zeros_like(np.zeros((), dtype), "max").add(2.0)
    assert [(jax.tree_util.keystr(path), v) for path, v in jax.tree.leaves_with_path(acc)] == [
        (f".tallies['max_{dtype}_v1']", 2)
    ]


def test_a_float32_sum_takes_56_bytes():
    assert (
        sum(v.nbytes for v in jax.tree.leaves(Accumulator.zeros_like(np.ones(10, np.float32))))
        == 560
    )


def test_it_can_be_stored_and_exported(cpu):
    acc = Accumulator.zeros_like({"w": jnp.zeros(2)}, "mean").add({"w": jnp.float32([3e8, 1])})
    export = jax.export.export(
        jax.jit(lambda a, x: a.add({"w": x})), disabled_checks=jr.export_checks()
    )
    add = jax.export.deserialize(export(acc, jnp.zeros(2)).serialize()).call
    restored = pickle.loads(pickle.dumps(jax.tree.map(np.asarray, acc)))
    assert_same_bits(add(restored, jnp.float32([-3e8, 2])).result()["w"], np.float32([0, 1.5]))


@pytest.mark.sweep
@pytest.mark.parametrize("op", ["sum", "mean"])
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, jnp.bfloat16])
def test_derivatives(op, dtype):
    x, where = data.of_any_dtype((8, 3), dtype), np.arange(8)[:, None] % 2 == np.arange(3) % 2

    def streamed(x):
        return three_ways(x * x, where, op)[1].merge(three_ways(x * x, where, op)[2]).result()

    def at_once(x):
        return getattr(jnp, op)(jnp.vstack([x * x] * 2), 0, where=np.vstack([where] * 2))

    for transform in (
        lambda f: jax.grad(lambda x: (f(x).real + 2 * f(x).imag).sum()),
        lambda f: lambda x: jax.jvp(f, (x,), (x,))[1],
        lambda f: jax.grad(lambda x: jax.grad(lambda v: f(v).real.sum())(x).real.sum()),
    ):
        np.testing.assert_array_equal(*(jax.jit(transform(f))(x) for f in (streamed, at_once)))


@pytest.mark.parametrize("op", list(TRUTHS)[2:])
def test_the_other_ops_refuse_a_derivative(op):
    with pytest.raises(NotImplementedError, match="has no derivative"):
        jax.grad(lambda x: Accumulator.zeros_like(x, op).add(x).result())(1.0)


@pytest.mark.parametrize("axes", [(0, 0), (None, 1), (0, None), (None, 2)], ids=str)
def test_vmap(axes):
    x = data.of_any_dtype((4, 20, 3), np.float32)
    starts, terms = (
        x[:, 0] if axes[0] == 0 else x[0, 0],
        x[0] if axes[1] is None else np.moveaxis(x, 0, axes[1]),
    )

    def run(start, chunk):
        acc = Accumulator.zeros_like(start).add(start)
        return acc.add(chunk, 0).merge(acc).result()

    expected = 2 * starts + (x[0] if axes[1] is None else x).sum(-2)
    assert_same_bits(jax.vmap(run, axes)(starts, terms), expected)


@every_op
def test_a_named_axis_of_vmap(op):
    x = data.cancelling((3, 21, 5), 1, np.float32)

    def run(chunk):
        return Accumulator.zeros_like(chunk[0], op).add(chunk, 0).result(axis_name="i")

    truth = oracle.true_values(TRUTHS[op], oracle.slices(x, (0, 1)))
    assert_rounded(jax.vmap(run, 0, None, "i")(x), truth)


SUM = Accumulator.zeros_like({"w": jax.ShapeDtypeStruct((2,), jnp.bfloat16)})
TERMS = {"w": np.ones(2, jnp.bfloat16)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Accumulator.zeros_like(1.0, "prod"), ValueError, "`op` is 'prod'"),
        (lambda: Accumulator.zeros_like("text"), TypeError, "`outputs` must be an array"),
        (lambda: SUM.add(TERMS["w"]), ValueError, "`terms` has the structure"),
        (lambda: SUM.add(TERMS, 0), ValueError, "has outputs of shape .2,."),
        (lambda: SUM.add({"w": np.ones(2, np.float32)}), TypeError, "was made for bfloat16"),
        (lambda: SUM.add(TERMS, where=np.ones(2)), ValueError, "must be a boolean"),
        (lambda: SUM.merge(Accumulator.zeros_like(TERMS, "mean")), ValueError, "mean of bfloat16"),
        (lambda: SUM.merge(TERMS), ValueError, "`other` is"),
        (lambda: SUM.result(ddof=1), ValueError, "only 'var' and 'std'"),
        (lambda: SUM.result(dtype=np.int32), TypeError, "`dtype` is int32"),
        (lambda: SUM.result(axis_name="i"), NameError, "is unbound"),
        (
            lambda: jax.lax.cond(True, lambda: SUM, lambda: Accumulator.zeros_like(TERMS, "mean")),
            TypeError,
            "mean",
        ),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_tree_vdot(kernels, dtype):
    x = data.cancelling((301,), 0, dtype)
    a = {"matrix": x[:200].reshape(10, 20), "rest": [x[200:300], x[300], x[:0]]}
    b = jax.tree.map(lambda v: np.full_like(v, 0.3), a)
    assert_rounded(jr.tree_vdot(a, b), [oracle.exact_dot(x, np.full_like(x, 0.3))])
    assert_same_bits(jr.tree_vdot([1j, 2], [3, 1 + 1j]), np.complex128(2 - 1j))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_global_norm_is_exact(kernels, dtype):
    leaves = [data.normal((70, 3), dtype), data.normal((), dtype, 1), data.normal(2000, dtype, 2)]
    tie = np.array([2, 1, 2], dtype) * np.array(2.0 ** -(jnp.finfo(dtype).nmant + 1), dtype)
    for each in (leaves, [data.full_range(50, dtype), leaves[1]], [tie[:1], tie[1:]]):
        true = oracle.exact_l2_norm(np.concatenate([x.ravel() for x in each]))
        oracle.assert_rounded(jr.global_norm(each, dtype=dtype), [true])


@pytest.mark.parametrize("op", ["sum", "var"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_blocks_lose_no_bit_however_far_apart_their_terms_lie(kernels, op, dtype):
    """A block is added up in doubles while they can hold its sum. Each width has its own call."""
    empty = Accumulator.zeros_like(np.zeros(16, dtype), op)

    @jax.jit
    def both_ways(x):
        return empty.add(x, 0), jax.lax.scan(lambda a, row: (a.add(row), None), empty, x)[0]

    rng = data.generator()
    for width in range(8, 64):
        x = ((1 + rng.random((64, 16))) * 2.0 ** rng.integers(-20, 20)).astype(dtype)
        x[32:] *= 2.0**-width
        x[3, :3] = [np.nan, np.inf, 0] if width % 2 else 0
        at_once, one_by_one = both_ways(x)
        same_leaves(at_once, one_by_one)
    assert_rounded(at_once.result(), oracle.true_values(TRUTHS[op], oracle.slices(x, 0)))
