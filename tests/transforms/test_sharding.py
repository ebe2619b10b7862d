"""Sharded arrays, on up to eight devices."""

import functools
import re

import catalogue
import data
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import oracle
import pytest
from catalogue import assert_keeps_promise
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import make_mesh, put
from numpy.testing import assert_allclose, assert_array_equal
from oracle import assert_same_bits, slices
from programs import collective_bytes, compiled, kernel_calls, temporaries

import jaxreduce as jr
from jaxreduce._lowering import automatic

either_mesh = pytest.mark.parametrize(
    "kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"]
)


@pytest.mark.sweep
@either_mesh
@pytest.mark.parametrize("devices", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.float64])
@pytest.mark.inspects
def test_exact_on_any_number_of_devices(x64, kind, devices, dtype):
    x = data.normal((240, 300), dtype)
    x[:, [5, 299]] = data.cancelling((240, 2), 0, dtype)
    x[:, 7] = jnp.finfo(dtype).smallest_subnormal
    names = ["sum", "mean", "l2_norm"]
    sharded = put(x, make_mesh((devices,), kind), "a")
    program = compiled(lambda x: [getattr(jr, name)(x, 0) for name in names], sharded)
    for name, result in zip(names, program(sharded), strict=True):
        assert_keeps_promise(name, result, x.T)
    assert kernel_calls(program) >= len(names)


def everything(x, y, where, axis):
    """Every function that is partitioned, and the forms that the catalogue lacks."""
    if axis == 0:
        found = {str(case): case(x, axis, where) for case in PARTITIONED}
    else:  # these go through every kind of state
        found = {
            f.__name__: f(x, axis, where=where)
            for f in (
                jr.sum,
                jr.mean,
                jr.prod,
                jr.l2_norm,
                jr.l3_norm,
                jr.mean_var,
                jr.logsumexp,
                jr.softmax,
                jr.log_softmax,
            )
        }
        found["max"] = jr.max(x, axis, where=where, initial=1.25)
    if axis is not None:
        found["vecdot of two"] = jr.vecdot(x, y, axis=axis)
    found["ties"] = [f(jnp.round(x * 4), axis) for f in (jr.argmax, jr.nanargmin)]
    found["flags"] = [f(x > 1.1, axis) for f in (jr.any, jr.all, jr.count_nonzero, jr.mean)]
    found["sum initial"] = jr.sum(x, axis, initial=3)
    found["two operands"] = jr.squared_distance(x, y, axis), jr.logsumexp(x, axis, y)
    found["complex"] = jr.mean(x * 1j + 1, axis, where=where).imag
    return found


# Segments, convolutions and named axes have tests of their own.
# Slices of an explicit mesh must be even.
PARTITIONED = [
    case
    for case in catalogue.CASES
    if case.arguments is not catalogue.by_id
    and case.name not in ("psum", "pmean", "global_norm", "conv_general_dilated", "bincount")
]


@functools.partial(jax.jit, static_argnums=3)
def everything_and_its_gradient(x, y, where, axis):
    def loss(x, y):
        found = everything(x, y, where, axis), jr.global_norm([x, y])
        floats = [v for v in jax.tree.leaves(found) if v.dtype == np.float32]
        return sum(jnp.sum(jnp.tanh(v / 64)) for v in floats), found

    return jax.grad(loss, (0, 1), has_aux=True)(x, y)


@pytest.mark.sweep
@either_mesh
@pytest.mark.parametrize(
    ("spec", "axis"), [(("a", "b"), 0), ((None, ("a", "b")), 1), (("b", "a"), None)], ids=str
)
def test_every_function_and_its_gradient(kind, spec, axis):
    x, y = (1 + data.normal((16, 24), seed=seed) / 16 for seed in (0, 1))
    where, mesh = data.mask((16, 24)), make_mesh((2, 4), kind)
    expected = everything_and_its_gradient(x, y, where, axis)
    with jax.set_mesh(mesh):
        actual = everything_and_its_gradient(
            put(x, mesh, *spec), put(y, mesh), put(where, mesh, "b"), axis
        )
    jax.tree.map(lambda a, b: assert_allclose(a, b, 2e-6, 1e-6), actual, expected)


@either_mesh
@pytest.mark.inspects
def test_sharded_kept_axes_cost_no_communication(kind):
    x = put(data.normal((8, 64, 32)), make_mesh((2, 4), kind), "a", None, "b")
    program = compiled(lambda x: [jr.sum(x, 1), jr.logsumexp(x, 1), jr.argmax(x, 1)], x)
    assert kernel_calls(program) in (3, 4)  # a GPU finds the peaks in a call of their own
    assert collective_bytes(program) == []
    assert all(tuple(result.sharding.spec) == ("a", "b") for result in program(x))
    assert_keeps_promise("sum", jr.sum(x, 1), slices(x, 1))


@either_mesh
@pytest.mark.inspects
def test_only_states_cross_devices(kind):
    def sent(rows):
        x = put(np.ones((rows, 512), np.float32), make_mesh((8,), kind), "a")
        program = compiled(lambda x: jr.sum(x, 0), x)
        assert_array_equal(program(x), np.full(512, rows))
        return sorted(collective_bytes(program))

    # A state and a result for each output, and a batch of slow states with its list and its flags.
    assert sent(1024) == sent(16_384) == sorted([512 * 24, 512 * 4, 256 * 80, 256 * 4, 4, 4])


@pytest.mark.sweep
@either_mesh
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.complex64])
@pytest.mark.parametrize("shape", [(64, 2500), (1500, 7, 40), (40, 3, 900)], ids=str)
def test_undecided_outputs_are_redone_in_rounds(kind, dtype, shape):
    """Some shares have none, and others more than one round takes."""
    axis, real = (
        int(np.argmax(np.equal(shape, 64) | np.equal(shape, 40))),
        jnp.zeros((), dtype).real.dtype,
    )
    hard = data.cancelling(shape, axis, real)
    kept = np.arange(hard.size // shape[axis]).reshape(np.delete(shape, axis))
    x = np.where(
        np.expand_dims((kept < 900) | (kept % 97 == 0), axis), hard, data.normal(shape, real)
    )
    initial = np.full(kept.shape, 2.0**-60, real)
    whole = x * (1 - 1j) if dtype == np.complex64 else x
    sharded = put(whole, make_mesh((4,), kind), *[None] * axis, "a")
    total = np.asarray(jax.jit(lambda x: jr.sum(x, axis, initial=2.0**-60))(sharded))
    terms = slices(np.concatenate([x, np.expand_dims(initial, axis)], axis), axis)
    assert_keeps_promise("sum", total.real if dtype == np.complex64 else total, terms)
    if dtype == np.complex64:
        assert_keeps_promise("sum", total.imag, slices(-x, axis))


@pytest.mark.sweep
@either_mesh
@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize("segments", [3, 50, 700])
@pytest.mark.inspects
def test_segments_exchange_states_where_those_are_smaller(kind, segments, width):
    ids = data.generator().integers(-1, segments + 1, 2400).astype(np.int32)
    x = data.normal((2400, width))
    for segment in range(0, segments, 2):
        if (count := (ids == segment).sum()) > 2:
            x[ids == segment] = data.cancelling((count, width), 0, np.float32)

    def run(x, ids):
        table = jnp.zeros((segments, width))
        (gradient,) = jax.vjp(lambda t: jr.take(t, ids, 0, fill_value=0), table)[1](x)
        return jr.segment_sum(x, ids, segments), jr.segment_max(x, ids, segments), gradient

    sharded = [put(v, make_mesh((4,), kind), "a") for v in (x, ids)]
    program = compiled(run, *sharded)
    total, greatest, gradient = program(*sharded)
    assert_keeps_promise("sum", total, oracle.grouped(x, ids, segments))
    assert_keeps_promise(
        "sum", gradient, oracle.grouped(x, np.where(ids < 0, segments - 1, ids), segments)
    )
    assert_array_equal(greatest, jax.ops.segment_max(x, ids, segments))
    gathers_rows = bool(re.search(r"\[2400[],].* all-gather", program.as_text()))
    assert gathers_rows == (segments * width * 24 >= x.nbytes + ids.nbytes)


def test_the_rows_of_a_mask_and_of_weights_may_be_split_another_way():
    x, ids, mesh = np.arange(8.0), np.arange(8) % 2, make_mesh((2, 2), AxisType.Explicit)
    with jax.set_mesh(mesh):
        found = jr.segment_sum(
            put(x, mesh, "a"), ids, 2, where=put(x > 1, mesh, "b"), weights=put(x, mesh, "b")
        )
    assert found.tolist() == [4 + 16 + 36, 9 + 25 + 49]


@pytest.mark.parametrize("rows", [7, 9, 1001])
def test_uneven_shards(rows):
    mesh = make_mesh((4, 2), AxisType.Auto)
    x = -1 - abs(data.normal((rows, 5)))

    @jax.jit
    def run(x):
        x = lax.with_sharding_constraint(x - 1, NamedSharding(mesh, P("a", "b")))
        return (
            jr.sum(x, 0),
            jr.mean(x),
            jr.max(x, 0),
            jr.argmax(x),
            jr.var(x, 0),
            jr.sum(x, 1),
            jr.segment_max(x, jnp.arange(rows) % 2, 2),
        )

    total, mean, greatest, position, variance, across, by_id = run(put(x, mesh))
    x = x - 1  # not in place: the program may still be reading it
    assert_keeps_promise("sum", total, x.T)
    assert_keeps_promise("mean", mean, [x.ravel()])
    assert_keeps_promise("var", variance, x.T)
    assert_keeps_promise("sum", across, x)
    assert_array_equal(greatest, x.max(0))
    assert position == x.argmax()
    assert_array_equal(by_id, [x[::2].max(0), x[1::2].max(0)])


@pytest.mark.parametrize(("devices", "outer"), [(8, 2), (6, 2), (6, 3)])
@pytest.mark.inspects
def test_a_mesh_axis_that_a_reshape_splits(devices, outer):
    x = data.normal((96, 50))
    sharded = put(x, make_mesh((devices,), AxisType.Auto), "a")
    program = compiled(lambda x: jr.sum(x.reshape(outer, -1, 50), 1), sharded)
    assert_keeps_promise("sum", program(sharded), slices(x.reshape(outer, -1, 50), 1))
    # A device gets one output row's states from those that share its terms. No terms travel.
    parts = devices // outer
    assert sorted(collective_bytes(program)) == [outer * 50 * 4, parts * 50 * 24, parts * 50 * 80]


@either_mesh
def test_under_vmap_scan_and_checkpoint(kind):
    @jax.jit
    @jax.value_and_grad
    def run(x):
        step = jax.checkpoint(lambda c, rows: (c + jr.sum(jax.vmap(jr.l2_norm, 1)(rows * c)), None))
        return lax.scan(step, 1.0, x)[0]

    x, mesh = data.normal((3, 32, 8)) / 16, make_mesh((2, 4), kind)
    expected = run(x)
    with jax.set_mesh(mesh):
        jax.tree.map(
            functools.partial(assert_allclose, rtol=1e-5),
            run(put(x, mesh, None, "a", "b")),
            expected,
        )


@pytest.mark.parametrize(
    "kinds",
    [(AxisType.Explicit, AxisType.Auto), (AxisType.Auto,) * 2, (AxisType.Explicit,) * 2],
    ids=str,
)
def test_mixed_and_partly_manual_meshes(kinds):
    x, mesh = data.cancelling((64, 32), 0, np.float32), make_mesh((2, 4), kinds)
    sharded = put(x, mesh, "a", "b")
    with jax.set_mesh(mesh):
        assert_keeps_promise("sum", jax.jit(jr.sum)(sharded), [x])
        manual = jax.shard_map(
            lambda v: jr.sum(v, axis_name="a"), axis_names={"a"}, in_specs=P("a"), out_specs=P()
        )
        assert_keeps_promise("sum", jax.jit(manual)(sharded), [x])


def test_without_the_private_hook_the_answer_is_right(monkeypatch):
    monkeypatch.setattr(automatic, "_hook", None)
    x = data.cancelling((88, 3), 0, np.float32)
    with pytest.warns(RuntimeWarning, match="gathered"):
        result = jax.jit(lambda x: jr.sum(x, 0))(put(x, make_mesh((8,), AxisType.Auto), "a"))
    assert_keeps_promise("sum", result, x.T)


def mapped(function, devices, out_specs, check_vma=True):
    mesh = make_mesh((devices,), AxisType.Auto)
    return jax.shard_map(
        function, mesh=mesh, in_specs=P("a"), out_specs=out_specs, check_vma=check_vma
    )


@pytest.mark.parametrize("devices", [1, 3, 8])
@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_psum_and_pmean(x64, devices, dtype):
    tree = {
        "w": data.cancelling((devices, 5, 7), 0, dtype),
        "b": data.full_range((devices,), dtype),
    }
    run = mapped(lambda t: (jr.psum(t, "a"), jr.pmean(t, "a")), devices, P())
    for name, results in zip(("sum", "mean"), jax.jit(run)(tree), strict=True):
        for key, x in tree.items():
            assert_keeps_promise(name, results[key], slices(x[:, None], 0))


def test_psum_of_integers_and_constants():
    run = mapped(
        lambda x: (jr.psum(x, "a"), jr.psum(x > 2, "a"), jr.psum(1, "a"), jr.pmean(x, "a")), 8, P()
    )
    results = jax.jit(run)(np.arange(8, dtype=np.int8))
    assert [(r.dtype, r.item()) for r in results] == [
        ("int8", 28),
        ("int32", 5),
        ("int32", 8),
        ("float32", 3.5),
    ]


@pytest.mark.inspects
def test_psum_keeps_its_temporaries_small():
    x = put(np.ones((8, 100_003), np.float32), make_mesh((8,), AxisType.Auto), "a")
    run = jax.shard_map(
        lambda v: jr.psum(v, "a"),
        mesh=x.sharding.mesh.abstract_mesh,
        in_specs=P("a"),
        out_specs=P(),
    )
    assert temporaries(compiled(run, x)) < 4 * 4 * 100_003


@pytest.mark.parametrize("rows", [8, 16, 800])
def test_axis_name_rounds_once_and_counts_initial_once(rows):
    x, where = data.cancelling((rows, 9), 0, np.float32), data.mask((rows, 9))

    def run(x, where):
        return jr.sum(x, 0, initial=0.5, axis_name="a"), jr.mean(x, 0, where=where, axis_name="a")

    total, mean = jax.jit(mapped(run, 8, P()))(x, where)
    assert_keeps_promise("sum", total, [np.append(column, np.float32(0.5)) for column in x.T])
    assert_keeps_promise("mean", mean, slices(x, 0, where))
    batched = [v.reshape(8, -1, 9) for v in (x, where)]
    for transform in (jax.vmap, functools.partial(jax.pmap, devices=meshes.devices(8))):
        for result, expected in zip(
            transform(run, axis_name="a")(*batched), (total, mean), strict=True
        ):
            assert_same_bits(result, np.broadcast_to(expected, (8, 9)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_inside_shard_map(check_vma):
    def local(x, shift):
        mean = jr.mean(x * shift, 0, where=x > -1, axis_name="a")
        return jr.sum(jr.l2_norm(x - mean, 1), initial=shift, axis_name="a") + jr.psum(
            jr.max(x), "a"
        )

    def whole(x, shift):
        mean = jnp.mean(x * shift, 0, where=x > -1)
        return jnp.linalg.norm(x - mean, axis=1).sum() + shift + x.reshape(4, -1).max(1).sum()

    mesh, x = make_mesh((4,), AxisType.Auto), data.normal((32, 6))
    run = jax.shard_map(
        local, mesh=mesh, in_specs=(P("a"), P()), out_specs=P(), check_vma=check_vma
    )
    actual, expected = (jax.jit(jax.value_and_grad(f, (0, 1)))(x, 0.75) for f in (run, whole))
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5, 1e-5), actual, expected)


def test_gradient_of_psum_under_pmap_is_that_of_lax():
    def gradient(psum):
        return jax.pmap(
            jax.grad(lambda v: jnp.sum(psum(v * v, "a") * v)), "a", devices=meshes.devices(4)
        )(x)

    x = data.of_any_dtype((4, 3), np.float32)
    assert_array_equal(gradient(jr.psum), gradient(lax.psum))
