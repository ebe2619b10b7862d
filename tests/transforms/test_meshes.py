"""What works with jax.numpy on a mesh works with ours: abstract meshes, several, deferred sums."""

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import processes
import pytest
from catalogue import assert_keeps_promise
from jax import P
from jax.experimental import serialize_executable
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jaxlib.xla_client import HloSharding, OpSharding
from meshes import make_mesh, put
from numpy.testing import assert_allclose, assert_array_equal
from programs import collective_bytes, compiled

import jaxreduce as jr
from jaxreduce._lowering import tilings

pytestmark = pytest.mark.usefixtures("cpu")
X = data.cancelling((64, 8), 0, np.float32)


@pytest.mark.parametrize("form", ["explicit", "auto", "manual"])
def test_an_abstract_mesh(form):
    kind = AxisType.Explicit if form == "explicit" else AxisType.Auto
    mesh = AbstractMesh((4,), ("a",), axis_types=(kind,))
    function = lambda x: jr.sum(x, 0, axis_name="a" if form == "manual" else None)  # noqa: E731
    if form == "manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=P("a"), out_specs=P())
    x, function = (
        jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=NamedSharding(mesh, P("a"))),
        jax.jit(function),
    )
    assert "jaxreduce" in function.trace(x).lower(lowering_platforms=("cpu",)).as_text()
    exported = jax.export.export(function, platforms=("cpu",), disabled_checks=jr.export_checks())(
        x
    )
    assert_keeps_promise("sum", jax.jit(exported.call)(put(X, make_mesh((4,), kind), "a")), X.T)


def test_two_meshes_in_one_program():
    x, square = put(X, make_mesh((4,), AxisType.Auto), "a"), make_mesh((2, 2), AxisType.Auto)
    program = jax.jit(lambda x: jr.sum(x, 0), out_shardings=NamedSharding(square, P("b")))
    assert_keeps_promise("sum", program(x), X.T)
    local = jax.shard_map(
        lambda v: jr.sum(v, 0, axis_name="a"), mesh=square, in_specs=P("a", "b"), out_specs=P("b")
    )
    program = compiled(lambda x: (local(x), jr.sum(x, 0)), x)
    for result in program(x):
        assert_keeps_promise("sum", result, X.T)
    assert X.nbytes not in collective_bytes(program)


def test_a_serialised_executable():
    mesh = make_mesh((4,), AxisType.Auto)
    x = put(X, mesh, "a")
    stored = serialize_executable.serialize(compiled(lambda x: jr.mean(x, 0), x))
    loaded = serialize_executable.deserialize_and_load(
        *stored, execution_devices=list(mesh.devices)
    )
    assert_keeps_promise("mean", loaded(x), X.T)


AUTOMATIC = """
    jax.config.update("jax_num_cpu_devices", 2)
    hits = []
    jax.monitoring.register_event_listener(lambda name, **_: hits.append("cache_hits" in name))
    import jaxreduce as jr, meshes
    mesh = meshes.make_mesh((2,), jax.sharding.AxisType.Auto)
    x = meshes.put(np.arange(1, 65, dtype=np.float32), mesh, "a")
    calls = [jr.sum, jr.mean, jr.max, jr.min, jr.var, lambda x: jr.var(x, ddof=1)]
    print(*(jax.jit(lambda x: call(x))(x).item() for call in calls), sum(hits))
"""
RIGHT = [2080, 32.5, 64, 1, 341.25, np.float32(64 * 65 / 12)]


def test_the_persistent_cache_tells_reductions_apart_on_an_automatic_mesh(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
    }
    for hits in (0, 6):
        assert_array_equal(np.float32(processes.run(AUTOMATIC, **cache).split()), [*RIGHT, hits])


def test_the_older_partitioner():
    """Where JAX no longer has the choice, this runs the newer one again."""
    output = processes.run(
        AUTOMATIC, JAX_USE_SHARDY_PARTITIONER=str(int(jax.__version_info__ >= (0, 12)))
    )
    assert_array_equal(np.float32(output.split()), [*RIGHT, 0])


def tiling(shape, devices):
    proto = OpSharding()
    proto.type = OpSharding.Type.OTHER
    proto.tile_assignment_dimensions, proto.tile_assignment_devices = shape, devices
    return HloSharding.from_proto(proto)


@pytest.mark.parametrize(
    ("found", "sizes", "splits"),
    [
        ([([3, 2], [0, 3, 1, 4, 2, 5])], (2, 3), [[[1], [3]]]),
        ([([4, 2], [0, 3, 1, 7, 2, 6, 5, 4])], (4, 2), [[[2], [1]]]),  # no mesh has this order
        ([([2, 3], range(6)), ([3, 2], range(6))], (2, 3), [[[3], [1]], [[], []]]),
        ([([8, 1], range(8)), ([2, 4], range(8))], (2, 4), [[[4, 1], []], [[4], [1]]]),
    ],
)
def test_tilings_become_specs(found, sizes, splits):
    """An axis of the mesh is named for its stride among the device numbers."""
    mesh, specs = tilings.as_specs(
        [tiling(shape, list(devices)) for shape, devices in found], [2] * len(found)
    )
    assert mesh.axis_sizes == sizes
    assert specs == [
        [tuple(f"jaxreduce_{n}" for n in d) or None for d in split] for split in splits
    ]


SMALL = data.of_any_dtype((4, 6), np.float32)
REDUCED, UNREDUCED = P("b", None, reduced={"a"}), P("b", None, unreduced={"a"})


def deferred(spec):
    """SMALL with that spec. The parts of the unreduced one differ."""
    if spec == REDUCED:
        return jax.sharding.reshard(jnp.asarray(SMALL), spec)
    left, right = jax.sharding.reshard(
        (jnp.asarray(SMALL), jnp.eye(6)), (P("b", "a"), P("a", None))
    )
    return jnp.einsum("ij,jk->ik", left, right, out_sharding=spec)


def plain(x):
    return np.asarray(jax.sharding.reshard(x, P()))


@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "manual"])
@pytest.mark.parametrize(
    ("name", "spec"), [("sum", REDUCED), ("max", REDUCED), ("sum", UNREDUCED)], ids=str
)
def test_deferred_sums_keep_their_types(name, spec, manual):
    def run(reduction, x):
        function = lambda v: reduction(v, 1, keepdims=True)  # noqa: E731
        function = jax.shard_map(function, in_specs=spec, out_specs=spec) if manual else function
        return function(x)

    with jax.set_mesh(make_mesh((2, 2), AxisType.Explicit)):
        both = (getattr(jr, name), jnp.sum)  # the oldest JAX's own max takes no reduced operand
        ours, theirs = jax.jit(lambda: [run(reduction, deferred(spec)) for reduction in both])()
        assert ours.sharding.spec == theirs.sharding.spec
        assert_array_equal(plain(ours), getattr(SMALL, name)(1, keepdims=True))


@pytest.mark.parametrize("manual", [False, True], ids=["explicit", "manual"])
@pytest.mark.parametrize("spec", [REDUCED, UNREDUCED], ids=["reduced", "unreduced"])
def test_any_function_of_a_deferred_sum_and_its_gradient(spec, manual):
    def function(x):
        return jr.var(x, 1, keepdims=True)

    if manual:
        function = jax.shard_map(
            function, in_specs=spec, out_specs=spec if spec == REDUCED else P("b")
        )

    @jax.jit
    def run():
        value, pull_back = jax.vjp(lambda x: jax.sharding.reshard(function(x), P()), deferred(spec))
        return value, *pull_back(jnp.ones_like(value))

    with jax.set_mesh(make_mesh((2, 2), AxisType.Explicit)):
        value, gradient = map(plain, run())
    oracle.assert_within(value[:, 0], [oracle.exact_variance(row) for row in SMALL])
    assert_allclose(gradient, (SMALL - SMALL.mean(1, keepdims=True)) / 3, 1e-6, 1e-7)


def test_out_sharding():
    mesh = make_mesh((2, 2), AxisType.Explicit)
    with jax.set_mesh(mesh):
        x = put(SMALL, mesh, "a")
        results = [
            jr.sum(x, 0, out_sharding=P("b")),
            jr.max(x, 0, out_sharding=P("b")),
            jr.take(x, 1, 0, out_sharding=P("b")),
            jr.segment_sum(x[:, :1].ravel(), np.arange(4), 6, out_sharding=P("b")),
        ]
        assert_array_equal(results, [SMALL.sum(0), SMALL.max(0), SMALL[1], [*SMALL[:, 0], 0, 0]])
        assert {result.sharding.spec for result in results} == {P("b")}
        pending = jr.sum(x, 0, out_sharding=P(unreduced={"a"}))
        assert pending.sharding.spec.unreduced == {"a"}
        assert_array_equal(plain(pending), SMALL.sum(0))
