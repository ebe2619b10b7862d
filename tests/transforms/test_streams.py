"""map_reduce, and accumulators on meshes."""

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import programs
import pytest
from jax import P
from jax.sharding import AxisType
from meshes import make_mesh, put
from numpy.testing import assert_allclose
from oracle import assert_same_bits

import jaxreduce as jr
from jaxreduce import Accumulator

OPS = ["sum", "mean", "sum_squares", "l2_norm", "var", "std", "min", "max", "logsumexp"]
every_op = pytest.mark.parametrize("op", OPS)
either_mesh = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name
)


def same_leaves(a, b):
    jax.tree.map(assert_same_bits, a, b)


@pytest.mark.sweep
@every_op
@pytest.mark.parametrize(
    ("axis", "batch_size"), [(0, 7), (None, 9), ((0, -1), 1), (0, None)], ids=str
)
def test_map_reduce_has_the_bits_of_the_one_shot_function(op, axis, batch_size):
    xs = {"x": data.normal((23, 4, 30)) * 9, "y": data.cancelling((23, 3), 0, jnp.bfloat16)}

    def f(row):
        return 2 * row["x"], [row["y"], (row["x"] * 9).astype(np.int16)]

    found = jax.jit(lambda xs: jr.map_reduce(f, xs, op, axis=axis, batch_size=batch_size))(xs)
    same_leaves(found, jax.tree.map(lambda y: getattr(jr, op)(y, axis), jax.vmap(f)(xs)))


@pytest.mark.parametrize("length", [0, 1, 4, 5, 8])
def test_any_length(length):
    x = np.arange(length, dtype=np.float32)
    value, gradient = jax.value_and_grad(lambda x: jr.map_reduce(jnp.square, x, batch_size=4))(x)
    same_leaves((value, gradient), ((x * x).sum(), 2 * x))


def plainly(f, xs, op, axis, **_):
    y = jax.vmap(f)(xs)
    named = {
        "sum_squares": lambda y, axis: jnp.sum(abs(y) ** 2, axis),
        "l2_norm": lambda y, axis: jnp.linalg.vector_norm(y, axis=axis),
        "logsumexp": jax.nn.logsumexp,
    }
    return (named.get(op) or getattr(jnp, op))(y, axis)


@pytest.mark.sweep
@every_op
def test_derivatives_of_map_reduce(x64, op):
    x, w, ids = (
        data.normal((11, 3), np.float64),
        data.normal((3, 2), np.float64, 1),
        np.arange(11) % 2,
    )

    def derivatives(reduce):
        def loss(x, w):
            found = reduce(
                lambda row: jnp.sin(row[0] @ w) + row[1], (x, ids), op, axis=0, batch_size=4
            )
            return found @ jnp.array([1.0, -2.0])

        first = jax.grad(loss, (0, 1))(x, w), jax.jvp(loss, (x, w), (x, w))[1]
        return (
            first,
            jax.hessian(loss, 1)(x, w),
            jax.vmap(jax.grad(loss), (None, 0))(x, jnp.stack([w, -w])),
        )

    found, expected = (jax.jit(derivatives, static_argnums=0)(f) for f in (jr.map_reduce, plainly))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-11, 1e-13), found, expected)


@pytest.mark.sweep
@pytest.mark.parametrize("op", OPS[:4])
def test_derivatives_of_complex_values(op):
    def derivatives(reduce):
        def loss(x):
            found = reduce(lambda v: jnp.exp(1j * v) * v, x, op, axis=0, batch_size=4)
            return found.real - 2 * found.imag

        return jax.grad(loss)(data.normal(9)), jax.jacfwd(loss)(data.normal(9))

    assert_allclose(derivatives(jr.map_reduce), derivatives(plainly), 1e-5)


def test_gradients_merge_exactly_across_blocks():
    x = np.float32([3e8, 1, -3e8])
    assert jax.grad(lambda w: jr.map_reduce(lambda v: w * v, x, batch_size=1))(1.0) == 1


@every_op
def test_a_nan_reaches_the_gradient(op):
    x = np.float32([1, np.nan, 2])
    assert np.isnan(jax.grad(lambda x: jr.map_reduce(jnp.square, x, op))(x)).any()


def test_pair_energies_take_little_memory(cpu):
    def energy(x):
        return jr.map_reduce(lambda p: jax.lax.rsqrt(((p - x) ** 2).sum(1) + 0.01), x, axis=None)

    bodies = jax.ShapeDtypeStruct((50_000, 3), np.float32)
    assert programs.temporaries(programs.compiled(jax.value_and_grad(energy), bodies)) <= 32 << 20


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.complex64])
def test_the_rows_are_never_copied_whole(cpu, dtype):
    def total(w, x):
        return jr.map_reduce(lambda v: abs(v * w), x)

    program = programs.compiled(
        jax.value_and_grad(total), np.float32(1), jax.ShapeDtypeStruct((1 << 28,), dtype)
    )
    assert programs.temporaries(program) <= 32 << 20


@pytest.mark.sweep
@pytest.mark.parametrize("op", ["sum", "std", "max", "logsumexp"])
@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "shard_map"])
def test_sharded_rows_stay_where_they_are(op, manual):
    x, w, mesh = data.normal((4000, 3)), data.normal(3, seed=1), make_mesh((4,), AxisType.Explicit)

    def loss(x, w, **options):
        return jr.map_reduce(lambda row: row * w, x, op, axis=None, batch_size=300, **options)

    spread = jax.shard_map(
        lambda *a: loss(*a, axis_name="a"), mesh=mesh, in_specs=(P("a"), P()), out_specs=P()
    )
    expected = jax.jit(jax.value_and_grad(loss, (0, 1)))(x, w)
    with jax.set_mesh(mesh):
        placed = put(x, mesh, "a"), put(w, mesh)
        program = (
            jax.jit(jax.value_and_grad(spread if manual else loss, (0, 1))).lower(*placed).compile()
        )
        value, gradients = program(*placed)
    assert_same_bits(value, expected[0])
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-7), gradients, expected[1])
    assert max(programs.collective_bytes(program)) < 1000


@pytest.mark.sweep
@either_mesh
@pytest.mark.parametrize("op", ["sum", "var", "min"])
@pytest.mark.parametrize("spec", [("a", "b"), (("a", "b"), None), (None, "a")], ids=str)
def test_an_accumulator_has_the_same_bytes_on_a_mesh(kind, op, spec):
    x, mesh = data.cancelling((96, 12), 0, np.float32), make_mesh((2, 4), kind)
    add = jax.jit(lambda acc, x: acc.add(x, 0).add(x[:8], 0).merge(acc))
    expected = add(Accumulator.zeros_like(x[0], op), x)
    with jax.set_mesh(mesh):
        start = Accumulator.zeros_like(put(x[0], mesh, spec[1]), op)
        assert {leaf.sharding.shard_shape(leaf.shape)[0] for leaf in jax.tree.leaves(start)} == {
            {None: 12, "a": 6, "b": 3}[spec[1]]
        }
        found = add(start, put(x, mesh, *spec))
        same_leaves((found, found.result()), (expected, jax.device_get(expected).result()))


@pytest.mark.parametrize("devices", [1, 2, 8])
@pytest.mark.parametrize("op", ["mean", "l2_norm", "max"])
def test_an_accumulator_in_a_scan_inside_shard_map(devices, op):
    x, mesh = data.cancelling((32, 11), 0, np.float32), make_mesh((devices,), AxisType.Auto)

    @jax.shard_map(mesh=mesh, in_specs=P("a"), out_specs=P())
    def run(x):
        acc, _ = jax.lax.scan(lambda a, v: (a.add(v), None), Accumulator.zeros_like(x[0], op), x)
        return acc.result(axis_name="a")

    assert_same_bits(jax.jit(run)(x), getattr(jr, op)(x, 0))
    if op == "mean":
        assert_same_bits(jax.jit(jax.grad(lambda x: run(x).sum()))(x), np.full_like(x, 1 / 32))


@either_mesh
def test_tree_vdot_of_leaves_that_are_sharded_differently(kind):
    x, mesh = data.cancelling((129,), 0, np.float32), make_mesh((2, 4), kind)
    with jax.set_mesh(mesh):
        a = put(x[:64].reshape(8, 8), mesh, "a", "b"), put(x[64:128], mesh, "b"), put(x[128], mesh)
        found = jr.tree_vdot(a, jax.tree.map(jnp.ones_like, a))
    oracle.assert_rounded(found, [oracle.exact_sum(x)])


@pytest.mark.parametrize(
    ("xs", "options", "message"),
    [
        (np.ones(3), {"op": "prod"}, "`op` is 'prod'"),
        ([np.ones(3), np.ones(4)], {}, "first axis of one known length"),
        (1.0, {}, "first axis"),
        (np.ones((3, 2)), {"axis": 1}, "Include 0"),
        (np.ones(3), {"batch_size": 0}, "`batch_size` is 0"),
        (np.ones(0), {"op": "max"}, "no identity"),
    ],
)
def test_bad_input(xs, options, message):
    with pytest.raises(ValueError, match=message):
        jr.map_reduce(lambda row: row, xs, **options)
