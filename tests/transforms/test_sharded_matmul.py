"""Products have the bits of one device on every mesh."""

import data
import jax
import numpy as np
import oracle
import programs
import pytest
from jax import P
from jax.sharding import AxisType
from meshes import make_mesh, put
from oracle import assert_same_bits

import jaxreduce as jr

KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda k: k.name)


def operands(dtype=np.float32):
    """Some rows cancel across the shards, so that the slow path runs."""
    a, b = data.normal((16, 64), dtype), data.normal((64, 24), dtype, 1)
    a[:3], b[:, :2] = data.cancelling((3, 64), 1, dtype), 1
    dots = [oracle.nearest(oracle.exact_dot(row, column), dtype) for row in a for column in b.T]
    return a, b, np.reshape(dots, (16, 24)).astype(dtype)


@pytest.mark.sweep
@KINDS
@pytest.mark.parametrize(
    "left, right, result",
    [
        ((None, "a"), ("a", None), ()),
        (("a", None), (None, "b"), ("a", "b")),
        (("b", "a"), ("a", None), ("b",)),
        ((None, ("a", "b")), (("a", "b"), None), (None, "a")),
        (("a", None), ("b", None), ("a",)),
    ],
    ids=str,
)
def test_matmul_and_its_gradients(kind, left, right, result):
    (a, b, expected), mesh = operands(), make_mesh((4, 2), kind)
    seed = data.normal(expected.shape, seed=2)

    def both_ways(a, b, seed, sharding=None):
        value, pull_back = jax.vjp(lambda a, b: jr.matmul(a, b, out_sharding=sharding), a, b)
        return value, *pull_back(seed)

    gradients = jax.jit(both_ways)(a, b, seed)[1:]
    with jax.set_mesh(mesh):
        placed = put(a, mesh, *left), put(b, mesh, *right), put(seed, mesh, *result)
        sharding = P(*result) if kind == AxisType.Explicit else None
        found = jax.jit(both_ways, static_argnums=3)(*placed, sharding)
    jax.tree.map(assert_same_bits, found, (expected, *gradients))


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
@pytest.mark.parametrize("devices", [2, 8])
def test_a_sharded_contraction_in_each_dtype(x64, dtype, devices):
    (a, b, expected), mesh = operands(dtype), make_mesh((devices,), AxisType.Auto)
    assert_same_bits(jr.matmul(put(a, mesh, None, "a"), put(b, mesh, "a")), expected)


def test_uneven_shards():
    (a, b, _), mesh = operands(), make_mesh((8,), AxisType.Auto)

    def product(a, b):
        return jr.matmul(a[:, :61] + 1, b[:61] + 1)

    found = jax.jit(product)(put(a, mesh, None, "a"), put(b, mesh, "a"))
    assert_same_bits(found, jax.jit(product)(a, b))


@KINDS
def test_a_convolution_over_a_sharded_batch(kind):
    x, w, mesh = data.normal((8, 4, 9)), data.normal((6, 2, 3), seed=1), make_mesh((4,), kind)

    def loss(x, w):
        return jr.sum_squares(jr.conv_general_dilated(x, w, (2,), "SAME", feature_group_count=2))

    step = jax.jit(jax.value_and_grad(loss, (0, 1)))
    expected = step(x, w)
    with jax.set_mesh(mesh):
        jax.tree.map(assert_same_bits, step(put(x, mesh, "a"), put(w, mesh)), expected)


@pytest.mark.inspects
def test_a_long_contraction_gathers_no_operand():
    mesh = make_mesh((4,), AxisType.Auto)
    x = put(np.ones((1 << 16, 16), np.float32), mesh, "a")
    moved = programs.collective_bytes(programs.compiled(lambda x: jr.matmul(x.T, x), x))
    assert 0 < max(moved) < x.nbytes // 16


REDUCTIONS = {
    "vecdot": lambda v, **k: jr.vecdot(v, v * 3, **k),
    "vdot": lambda v, **k: jr.vdot(v, v * 3, **k),
    **{name: getattr(jr, name) for name in ("l1_norm", "l2_norm", "sum_squares", "min", "max")},
    **{name: getattr(jr, name) for name in ("l3_norm", "vector_norm", "var", "std", "logsumexp")},
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_axis_name(name):
    x, mesh, function = data.normal(64), make_mesh((4,), AxisType.Auto), REDUCTIONS[name]
    expected = jax.value_and_grad(function)(x)
    for spread in (
        jax.shard_map(
            lambda v: function(v, axis_name="a"), mesh=mesh, in_specs=P("a"), out_specs=P()
        ),
        lambda v: jax.vmap(lambda v: function(v, axis_name="a"), 0, None, "a")(v.reshape(4, 16)),
    ):
        value, gradient = jax.jit(jax.value_and_grad(spread))(x)
        assert_same_bits(value, expected[0])
        np.testing.assert_allclose(gradient, expected[1], 1e-6)


def test_export_with_a_symbolic_batch():
    a, b, expected = operands()
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 64"), a.dtype)
    export = jax.export.export(
        jax.jit(jr.matmul), platforms=("cpu", "cuda"), disabled_checks=jr.export_checks()
    )
    loaded = jax.export.deserialize(export(rows, b).serialize(vjp_order=1))
    assert_same_bits(loaded.call(a[:5], b), expected[:5])
