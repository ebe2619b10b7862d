"""Signatures, shapes, dtypes and weak types are jax.numpy's. Values come from NumPy, on small whole
numbers, where it is exact or nearly so."""

import functools
import inspect
import warnings

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest

import jaxreduce as jr

PEERS = {name: case.namesake for name, case in catalogue.BY_NAME.items() if case.namesake}
# Those that take an array and an axis, and of them, those that NumPy has too.
ALONG = [name for name in PEERS if catalogue.BY_NAME[name].takes("keepdims")]
NUMPY = [name for name in ALONG if hasattr(np, name)]
SPREADS = [name for name in NUMPY if catalogue.BY_NAME[name].takes("ddof")]
TYPED = [name for name in NUMPY if catalogue.BY_NAME[name].takes("dtype") and name not in SPREADS]
STARTED = [name for name in NUMPY if catalogue.BY_NAME[name].takes("initial")]

pytestmark = pytest.mark.filterwarnings(
    "ignore::numpy.exceptions.ComplexWarning", "ignore:Casting from complex to real"
)


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
def dtypes(request):
    with jax.enable_x64(request.param):
        yield [dtype for dtype in oracle.ALL if jax.dtypes.canonicalize_dtype(dtype) == dtype]


def outcome(function, *args, **options):
    return outcomes(function, [args], **options)[0]


def outcomes(function, calls, **options):
    """For each list of arguments, the result's type or the error's. One trace serves them all."""
    found = []
    with warnings.catch_warnings(action="ignore"):
        jax.eval_shape(
            lambda calls: found.extend(_outcome(function, c, options) for c in calls), calls
        )
    return found


def _outcome(function, args, options):
    try:
        result = function(*args, **options)
    except (TypeError, ValueError) as error:
        return type(error)
    except IndexError:  # from a few of JAX's functions, for an axis that a scalar lacks
        return ValueError
    return [(leaf.shape, leaf.dtype, leaf.weak_type) for leaf in jax.tree.leaves(result)]


def assert_close(actual, expected):
    inexact = jnp.issubdtype(actual.dtype, jnp.inexact)
    tolerance = 8 * float(jnp.finfo(actual.dtype).eps) if inexact else 0
    np.testing.assert_allclose(np.asarray(actual).astype(complex), expected, tolerance, tolerance)


def on_each(function, arrays):
    """In one program, since compiling takes most of these tests' time."""
    return jax.jit(lambda arrays: [function(x) for x in arrays])(arrays)


def widened(x):
    return x.astype(complex if x.dtype.kind == "c" else float)


@pytest.mark.parametrize("name", PEERS)
def test_parameters(name):
    """We have all of theirs, in their order. Newer versions say None for a `ddof` of 0."""
    ours, theirs = (inspect.signature(f).parameters for f in (getattr(jr, name), PEERS[name]))

    def described(parameters):
        shared = [p for p in parameters.values() if p.name in theirs]
        return [(p.name, p.default or 0 if p.name == "ddof" else p.default) for p in shared]

    assert described(ours) == [p for p in described(theirs) if p[0] != "axis_index_groups"]


@pytest.mark.sweep
@pytest.mark.parametrize("name", ALONG)
def test_result_types(dtypes, name):
    inputs = [*(jax.ShapeDtypeStruct((3, 4), dtype) for dtype in dtypes), 1, 1.5, 1j, True]
    for options in ({}, {"axis": -1, "keepdims": True}):
        ours, theirs = (
            outcomes(f, [*zip(inputs)], **options) for f in (getattr(jr, name), PEERS[name])
        )
        assert ours == theirs


@pytest.mark.sweep
@pytest.mark.parametrize("name", NUMPY)
def test_values_in_every_dtype(dtypes, name):
    refused = "c" * ("median" in name or catalogue.BY_NAME[name].takes("q")) + "b" * (name == "ptp")
    dtypes = [dtype for dtype in dtypes if dtype.kind not in refused]  # by JAX too
    arrays = [data.of_any_dtype((20, 4), dtype) for dtype in dtypes]
    for x, result in zip(arrays, on_each(lambda x: getattr(jr, name)(x, 1), arrays), strict=True):
        assert_close(result, getattr(np, name)(widened(x), 1))


@pytest.mark.sweep
@pytest.mark.parametrize("name", [*TYPED, *SPREADS])
def test_any_result_dtype_from_any_input(x64, name):
    """With x64 off, the pairs are some of these."""
    function, dtypes = getattr(jr, name), oracle.ALL
    arrays = [abs(data.of_any_dtype((5, 2), dtype)).real.round().astype(dtype) for dtype in dtypes]
    # jnp.nanvar checks less than jnp.var does, and jnp.var gives floats for an integer dtype.
    peer, pairs = PEERS[name.removeprefix("nan") if name in SPREADS else name], []
    for wanted in dtypes:
        if wanted.kind == "b" and name not in STARTED:
            continue  # jax.numpy fails inside lax, in several ways
        found, expected = (
            outcomes(f, [*zip(arrays)], axis=1, dtype=wanted) for f in (function, peer)
        )
        if name in SPREADS and not jnp.issubdtype(wanted, jnp.inexact):
            expected = [[((5,), wanted, False)] if isinstance(v, list) else v for v in expected]
        assert found == expected
        pairs += [(at, wanted) for at, v in enumerate(found) if isinstance(v, list)]
    results = jax.jit(lambda v: [function(v[at], axis=1, dtype=d) for at, d in pairs])(arrays)
    for (at, wanted), result in zip(pairs, results, strict=True):
        expected = getattr(np, name)(widened(arrays[at].astype(wanted)), 1)
        assert_close(result, expected.astype(wanted).astype(complex))


@pytest.mark.parametrize("name", ["l1_norm", "l2_norm", "l3_norm", "sum_squares"])
def test_norms(dtypes, name):
    power, root = {"l1_norm": (1, 1), "l2_norm": (2, 2), "l3_norm": (3, 3), "sum_squares": (2, 1)}[
        name
    ]
    arrays, wanted = (
        [data.of_any_dtype((5, 4), d) for d in dtypes],
        [None, "float16", "float32", "complex64"],
    )
    results = on_each(lambda x: [getattr(jr, name)(x, 1, dtype=d) for d in wanted], arrays)
    for x, found in zip(arrays, results, strict=True):
        ((_, default, _),) = outcome(
            lambda x: jnp.sum(abs(x)) if root == 1 else jnp.linalg.norm(x), x
        )
        assert [result.dtype for result in found] == [default, *wanted[1:]]
        for result in found:
            assert_close(result, (abs(widened(x)) ** power).sum(1) ** (1 / root))


@pytest.mark.parametrize("name", STARTED)
def test_where_and_initial(dtypes, name):
    options = {"initial": 2, "where": data.mask((6, 3))}
    arrays = [data.of_any_dtype((6, 3), dtype) for dtype in dtypes[1:]]
    results = on_each(lambda x: getattr(jr, name)(x, 1, **options), arrays)
    for x, result in zip(arrays, results, strict=True):
        assert_close(result, getattr(np, name)(widened(x), 1, **options))


@pytest.mark.sweep
@pytest.mark.parametrize("right", [np.int8, jnp.bfloat16, np.float32, np.complex64])
def test_two_operands_promote(dtypes, right):
    arrays, y = (
        [data.of_any_dtype((5, 3), left) for left in dtypes],
        data.of_any_dtype(3, right, seed=1),
    )
    weights = abs(y).real.round().astype(right) + right(1)

    def run(module, x):
        return (jr.vecdot if module is jr else jnp.linalg.vecdot)(x, y), module.average(
            x, 1, weights, returned=True
        )

    ours, theirs = (outcomes(functools.partial(run, m), [*zip(arrays)]) for m in (jr, jnp))
    assert ours == theirs
    results = on_each(lambda x: (*run(jr, x), jr.squared_distance(x, y, 1)), arrays)
    for x, (dot, average, distance) in zip(arrays, results, strict=True):
        assert_close(dot, (widened(x).conj() * widened(y)).sum(1))
        assert_close(distance, (abs(widened(x) - widened(y)) ** 2).sum(1))
        jax.tree.map(
            assert_close, average, np.average(widened(x), 1, widened(weights), returned=True)
        )


@pytest.mark.parametrize(
    "shapes", [((4, 3, 2), (3, 2), -2), ((3, 4), (3, 2, 1), 0), ((3,), (3, 5), 0)]
)
def test_vecdot_counts_the_axis_within_each_operand(shapes):
    x, y = (data.of_any_dtype(shape, np.float32) for shape in shapes[:2])
    expected = (np.moveaxis(x, shapes[2], -1) * np.moveaxis(y, shapes[2], -1)).sum(-1)
    np.testing.assert_array_equal(jr.vecdot(x, y, axis=shapes[2]), expected, strict=True)


def test_weights_follow_the_order_of_the_axes():
    x, weights = data.of_any_dtype((2, 3, 4), np.float32), 1 + data.of_any_dtype((4, 2), np.uint8)
    assert_close(jr.average(x, (2, 0), weights), np.average(x, (2, 0), weights))


@pytest.mark.parametrize("order", [0, np.inf, -np.inf, None, 4, -1])
def test_vector_norm_with_zeros(order):
    x = np.float32([[0, 3, -4], [0, 0, 0], [1, 2, np.inf]])
    with np.errstate(divide="ignore"):
        assert_close(jr.vector_norm(x, axis=1, ord=order), np.linalg.norm(widened(x), order, 1))


def test_complex_logsumexp_and_masked_softmax():
    z, b = data.normal((3, 5), np.complex64), data.normal(5)
    total = (b * np.exp(widened(z))).sum(1)
    assert_close(jr.logsumexp(z, 1, b), np.log(total))
    jax.tree.map(
        assert_close,
        jr.logsumexp(z, 1, b, return_sign=True),
        (np.log(abs(total)), total / abs(total)),
    )
    x, where = np.float32([[0, np.nan, 0], [1, 2, 3]]), np.array([[1, 0, 1], [0, 0, 0]], bool)
    np.testing.assert_array_equal(jr.softmax(x, where=where), [[0.5, 0, 0.5], [0, 0, 0]])
    np.testing.assert_array_equal(np.isneginf(jr.log_softmax(x, where=where)), ~where)
    assert np.isnan(jr.logsumexp(x[1], b=-x[1]))


def test_the_newest_arguments():
    x = np.float32([1, np.nan, 3])
    assert (jr.nanvar(x, ddof=None), jr.nanvar(x, correction=1)) == (1, 2)
    assert jr.nanstd(x, ddof=None, correction=1.5) == 2
    assert jr.sum(np.float32([3e8, 1, -3e8]), reduction_order="linear") == 1
    assert jr.max(x[::2], reduction_order="linear") == 3


@pytest.mark.parametrize("name", ["take", "broadcast_to"])
@pytest.mark.parametrize("value", [1, 1.5, 1j])
def test_weak_types_stay_weak(name, value):
    assert catalogue.BY_NAME[name](jnp.full((2, 3), value)).weak_type


@pytest.mark.parametrize(
    ("shape", "labels", "axis", "where"),
    [
        ((2, 3, 4), [[0, -1, 2], [3, 9, -9]], -1, None),
        ((2, 3, 4), [[0, 1, 2, 0]], 1, None),
        ((2, 3, 4), [7, 0, 5], (2, 0), data.mask((2, 3, 4))),
        ((3, 4), [1, 2, 3], 1, np.array([True, False, True])),
        ((3, 4), [0, 2, 3], 1, np.arange(12).reshape(3, 4) > 4),
    ],
)
def test_cross_entropy_takes_the_arguments_of_optax(shape, labels, axis, where):
    def run(function, x):
        loss, pull_back = jax.vjp(lambda x: function(x, np.int32(labels), axis, where), x)
        return loss, pull_back(jnp.isfinite(loss).astype(x.dtype))

    twin = pytest.importorskip("optax").softmax_cross_entropy_with_integer_labels
    assert list(inspect.signature(jr.cross_entropy).parameters) == list(
        inspect.signature(twin).parameters
    )
    ours, theirs = jax.jit(lambda x: [run(f, x) for f in (jr.cross_entropy, twin)])(
        data.normal(shape)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6, 1e-6), ours, theirs)


def test_traced_ddof():
    x = data.of_any_dtype((3, 6), np.float32)
    assert_close(jax.jit(lambda d: jr.std(x, 1, ddof=d))(2), widened(x).std(1, ddof=2))


@pytest.mark.parametrize(
    "axes", [[0, -1, 2], np.int32([2, 0]), np.int64([-3, -1]), jnp.array([0, 2])], ids=str
)
def test_reduce_takes_lists_and_arrays_of_axes(axes):
    x = data.of_any_dtype((2, 3, 4), np.float32)
    np.testing.assert_array_equal(jax.jit(lambda x: jr.reduce(x, "sum", axes))(x), x.sum((0, 2)))


def test_reduce_with_empty_axes_and_dtype():
    x = data.of_any_dtype((2, 3), np.float16)
    np.testing.assert_array_equal(jr.reduce(x, "max", []), x)
    np.testing.assert_array_equal(jr.reduce(x, "l1_norm", np.int32([])), abs(x))
    assert jr.reduce(x, "min", [], noop_with_empty_axes=False) == jr.reduce(x, "min") == x.min()
    for op in ("sum", "max", "any", "logsumexp", "l2_norm"):
        result = jr.reduce(x, op, [1], dtype=np.float32, keepdims=True)
        assert (result.shape, result.dtype) == ((2, 1), np.float32)
    assert_close(jr.reduce(x, "logsumexp", dtype=np.float32), np.log(np.exp(widened(x)).sum()))
