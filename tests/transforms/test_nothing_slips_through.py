"""Under `reproducible`, a result is JAX's or better and repeats, or the program is refused."""

import math

import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import processes
import pytest
from jax import P, lax
from jax.experimental import checkify, jet, sparse
from jax.sharding import AxisType
from meshes import make_mesh, put
from numpy import float32 as f32
from numpy import inf, nan
from oracle import assert_same_bits

import jaxreduce as jr

X, TWICE, TINY = f32([3e8, 1, -3e8]), np.int32([0, 0]), float(f32(1e-40))


def exactly(function, *arguments, **options):
    return jax.jit(jr.reproducible(function, **options))(*arguments)


def on_a_ref(change):
    def run(x, *others):
        change(ref := jax.new_ref(x), *others)
        return ref[...]

    return run


def window_sum(z):
    return lax.reduce_window(z, np.complex64(0), lax.add, (2,), (1,), "VALID")


# The function, its arguments, and the right bits.
RESULTS = {
    "the operand is a term": (lambda x, u: x.at[TWICE].add(u), f32([-1e8]), f32([1e8, 1]), [1]),
    "in half precision": (
        lambda x, u: x.at[TWICE].add(u),
        np.float16([-60000]),
        np.float16([40000] * 2),
        [20000],
    ),
    "untouched": (lambda x: x.at[TWICE].add(1), f32([1, -0.0, TINY]), [3, -0.0, TINY]),
    "the last update": (lambda x, u: x.at[TWICE].set(u), f32([5, 6]), f32([1, 2]), [2, 6]),
    "of integers": (lambda x, u: x.at[TWICE].set(u), TWICE, np.int32([1, 2]), [2, 0]),
    "adding to a ref": (
        on_a_ref(lambda ref, u: jax.ref.addupdate(ref, TWICE, u)),
        f32([-1e8, 2]),
        f32([1e8, 1]),
        [1, 2],
    ),
    "setting one": (
        on_a_ref(lambda ref, u: jax.ref.set(ref, TWICE, u)),
        X[:2],
        f32([7, 8]),
        [8, 1],
    ),
    "complex variance": (jr.var, np.complex64([1e7, 1e7 + 1]), 0.25),
    "in segments": (
        lambda z: jr.segment_std(z, TWICE, 1),
        np.complex64([1e7j, 6 + 10000008j]),
        [5],
    ),
    "large weights": (
        lambda b: jr.logsumexp(jnp.zeros(2), b=b),
        f32([3e38] * 2),
        f32(math.log(6e38)),
    ),
    "not exact": (lambda x: jr.sum(x, exact=False), X, 1),
    "a complex window": (lambda z: window_sum(z).imag, np.complex64([inf, 1]), [0]),
    "no float8": (lambda x: lax.reduce_max(x, (0,)), np.zeros(0, jnp.float8_e4m3fn), -448),
    "padding": (lambda x: jnp.convolve(x, f32([inf, 1])), f32([1, 2, 3]), [inf, inf, inf, 3]),
    "a mask is a factor": (
        lambda x, m: x * m,
        f32([[inf, -1]]),
        np.zeros((1, 2), bool),
        [[nan, -0.0]],
    ),
    "one NaN": (lambda x: jnp.stack([jnp.sinh(x), jnp.arcsinh(x), x + x]), f32(-nan), [nan] * 3),
}


@pytest.mark.parametrize("name", RESULTS)
def test_result(name):
    function, *arguments, right = RESULTS[name]
    assert_same_bits(exactly(function, *arguments), right)


def test_a_complex_product_in_a_wider_dtype(x64):
    z = np.complex64([2.0**100])
    assert exactly(lambda z: lax.mul(z, z, out_dtype=np.complex128), z) == 2.0**200


@pytest.mark.parametrize("dtype", oracle.FLOATS, ids=str)
def test_functions_that_are_only_close_keep_their_bounds(x64, dtype):
    for x in (data.full_range((40, 5), dtype), data.normal((40, 5), dtype)):
        found = exactly(lambda x: jr.l3_norm(x, 1), x)
        oracle.assert_within(found, [*map(oracle.exact_l3_norm, x)])
    reach = -np.log(float(jnp.finfo(dtype).tiny))
    x, b = (data.normal((40, 5)) * reach / 2).astype(dtype), abs(data.full_range((40, 5), dtype))
    true = [
        oracle.to_fraction(
            oracle.mpmath.log(sum(oracle.mpmath.exp(v) * w for v, w in zip(*row, strict=True)))
        )
        for row in zip(x.astype(float).tolist(), b.astype(float).tolist(), strict=True)
    ]
    scales = np.maximum(abs(x.astype(float).max(1)), 1).tolist()
    oracle.assert_within(exactly(lambda x, b: jr.logsumexp(x, 1, b), x, b), true, 3, scales)


def test_numpy_arguments_are_rewritten(capsys):
    total = jr.reproducible(lambda x: x.sum())
    assert total(X) == 1
    total.report(X)
    assert "reduce_sum" in capsys.readouterr().out


def test_transformations_from_outside_see_the_function_as_it_was_written():
    doubled = jax.custom_batching.custom_vmap(lambda x: x)
    doubled.def_vmap(lambda size, mapped, x: (2 * x, True))
    assert jax.vmap(jr.reproducible(doubled))(jnp.ones(2)).tolist() == [2, 2]
    assert jax.vmap(jr.reproducible(lambda x, y: (x, y.sum())), (0, None), (0, None))(X, X)[1] == 1
    assert jax.linear_transpose(jr.reproducible(lambda w: w * X), 1.0)(jnp.ones(3)) == (1,)
    solved, _ = jax.scipy.sparse.linalg.bicgstab(jr.reproducible(lambda v: v * 2), jnp.ones(3))
    assert solved.tolist() == [0.5] * 3
    checked = checkify.checkify(
        jr.reproducible(lambda x, i: x.at[i].add(1).sum()), checkify.index_checks
    )
    error, total = jax.jit(checked)(X, np.int32([5, 5]))
    assert "index 5 is out of bounds" in error.get() and total == 1


MATRIX = jnp.ones((2, 2))
OF_INTEGERS = jax.jit(lambda n: (n * 0.1).sum().astype(np.int32))
REFUSED = {
    "einsum": lambda: jnp.einsum("bi,ij,j->b", MATRIX, MATRIX, MATRIX[0]),
    "einsum of lists": lambda: jnp.einsum(MATRIX, [0, 1], MATRIX, [1, 2], MATRIX, [2, 3]),
    "einsum in multi_dot": lambda: jnp.linalg.multi_dot([MATRIX] * 3),
    "random_bits": lambda: jax.random.uniform(jax.random.key(0, impl="rbg")),
    "call_exported": lambda: jax.export.export(OF_INTEGERS)(TWICE).call(TWICE),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    operation = name.split()[0]
    with pytest.raises(NotImplementedError, match=f"`{operation}` at .*slips_through"):
        jax.eval_shape(jr.reproducible(REFUSED[name]))
    np.testing.assert_array_equal(exactly(REFUSED[name], allow=operation), REFUSED[name]())


def test_einsums_of_two_operands_are_taken_in_a_row():
    def twice(x):
        for _ in range(2):
            x = jnp.einsum(x, [0, 1], x, [1, 2])
        return x.sum()

    assert exactly(jax.hessian(twice), MATRIX).sum() == 4 * 3 * 32


def test_allow_takes_names():
    with pytest.raises(TypeError, match="`allow` is 3"):
        jr.reproducible(jnp.sum, allow=3)


ACROSS_DEVICES = {
    "segment_max": (lambda x: jax.ops.segment_max(x, np.zeros(4, int), 1), [nan, 1, 2, 3], [nan]),
    "cummin": (lax.cummin, [0, -0.0, nan, 1], [0, -0.0, nan, nan]),
    "a negative zero": (lambda x: 1 / x[1], [-0.0] * 4, -inf),
    "gather": (lambda x: x[np.int32([0, 3])], [TINY, 1, 2, -0.0], [TINY, -0.0]),
    "concatenate": (lambda x: jnp.concatenate([x[3:], x[:1]]), [TINY, 1, 2, -0.0], [-0.0, TINY]),
}
OURS = {
    "take": (lambda x: jr.take(x, np.int32([0, 1])), [TINY, -0.0, 1, 2], [TINY, -0.0]),
    "diagonal": (lambda x: jr.einsum("ii->", x), np.eye(4) * TINY, 4 * TINY),
    "blocks": (lambda x: jr.map_reduce(lambda v: v, x, batch_size=1), [TINY] * 4, 4 * TINY),
    "weights": (lambda x: jr.quantile(x, 0.5, weights=x, method="inverted_cdf"), [TINY] * 4, TINY),
    "leaves": (lambda x: jr.global_norm([x, f32([4, 4, 4])]), [1, 0, 0, 0], 7),
}


@pytest.mark.parametrize("name", [*ACROSS_DEVICES, *OURS])
@pytest.mark.parametrize("devices", [1, 2, 4])
def test_devices_change_no_bit(name, devices):
    function, x, right = (ACROSS_DEVICES | OURS)[name]
    function = function if name in OURS else jr.reproducible(function)
    x = put(f32(x), make_mesh((devices,), AxisType.Auto), "a")
    assert_same_bits(jax.jit(function)(x), right)


@pytest.mark.parametrize("x", [[nan, 1], [1, nan]])
def test_a_nan_wins_a_collective(x):
    mesh, peak = make_mesh((2,), AxisType.Auto), lambda x: lax.pmax(x.max(), "a")
    assert np.isnan(exactly(jax.shard_map(peak, mesh=mesh, in_specs=P("a"), out_specs=P()), f32(x)))


@pytest.mark.parametrize("name", ["sum", "cumsum", "softmax"])
def test_a_transformation_without_a_rule_names_the_function(name):
    function, x = getattr(jr, name), jnp.ones(3)
    with pytest.raises(KeyError, match=f"jr.{name}"):
        jet.jet(function, (x,), ((x,),))
    with pytest.raises(NotImplementedError, match=f"jr.{name}"):
        sparse.sparsify(function)(sparse.BCOO.fromdense(x))


def test_a_hit_in_the_persistent_cache_prints_nothing(tmp_path):
    code = """
        import meshes, jaxreduce as jr
        mesh = meshes.make_mesh((2,), jax.sharding.AxisType.Auto)
        x = meshes.put(np.ones(64, np.float32), mesh, "a")
        print(jax.jit(jr.var)(x))
    """
    settings = {
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for _ in range(2):
        output, errors = processes.start(code, **settings).communicate()
        assert output == "0.0\n" and "stack_frame_id" not in errors
    assert any(tmp_path.iterdir())


@pytest.mark.parametrize("at", [1, slice(1, 3), np.int32([1, 2, 1])], ids=str)
@pytest.mark.parametrize("function", [jnp.negative, lambda v: v, lambda v: f32(7)])
def test_apply_is_no_set(at, function):
    def run(x):
        return x.at[at].apply(function)

    x = jnp.arange(1.0, 5)
    assert_same_bits(exactly(run, put(x, make_mesh((4,), AxisType.Auto), "a")), run(x))
