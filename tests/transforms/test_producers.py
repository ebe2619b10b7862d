"""Inside a program, XLA computes an operand again for the code beside a kernel, and rounds it less.

Each function must give what it gives on the operand as it is stored. The other tests hold that.
"""

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from meshes import make_mesh
from numpy.testing import assert_allclose

import jaxreduce as jr

bf16 = jnp.bfloat16
NOISE = data.normal((4, 6))
# A scaling, a cast and an added bias. The values are so large that their rounding errors show.
PRODUCERS = [
    (lambda x: x / 0.7, 9.1e6 + NOISE),
    (lambda x: x.astype(bf16) + NOISE.astype(bf16), 400 + 3 * NOISE),
]


def optimised(function):
    """Only an optimising compiler merges a multiplication with an addition."""
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 3})


def produce(inputs):
    return [producer(x) for (producer, _), x in zip(PRODUCERS, inputs, strict=True)]


produce_apart = optimised(produce)


def assert_agree(actual, expected):
    tolerance = 4 * float(jnp.finfo(actual.dtype).eps) if actual.dtype.kind not in "bi" else 0
    assert_allclose(np.float64(actual), np.float64(expected), tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize("case", catalogue.CASES, ids=str)
def test_behind_a_producer(case):
    def run(x):
        if not case.formula:
            return case(x)
        result, pull_back = jax.vjp(case, x)
        return result, pull_back(jax.tree.map(lambda v: data.normal(v.shape, v.dtype), result))

    inputs = [x for _, x in PRODUCERS]
    fused = optimised(lambda inputs: [*map(run, produce(inputs))])(inputs)
    alone = optimised(lambda operands: [*map(run, operands)])(produce_apart(inputs))
    jax.tree.map(assert_agree, fused, alone)


@pytest.mark.parametrize("function", [jr.softmax, jr.log_softmax])
@pytest.mark.parametrize("dtype", [bf16, np.float32])
def test_with_a_producer_of_the_cotangent(function, dtype):
    x, weights = np.array([9, 0, 0], dtype), np.array([1.7, 0, 0], dtype)

    def pull_back(x, cotangent):
        return jax.vjp(function, x)[1](cotangent)[0]

    fused = optimised(lambda x, w: pull_back(x, w / 0.7))(x, weights)
    assert_agree(fused, optimised(pull_back)(x, optimised(lambda w: w / 0.7)(weights)))


def test_a_narrowing_dtype_is_a_producer_too():
    gradient = optimised(jax.grad(lambda x: jr.reduce(x, "logsumexp", dtype=bf16)))
    assert_allclose(gradient(np.float32([400.9, 0])), [1, 0])


def first_probability(x):
    return jr.softmax(x / 0.7)[..., 0]


SURE = np.tile(np.float32([9.1e9, 1e9, -2e9]), (4, 1))


@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
def test_on_a_mesh(kind):
    mesh = make_mesh((4,), kind)
    x = jax.device_put(SURE, jax.NamedSharding(mesh, jax.P("a")))
    assert_allclose(optimised(first_probability)(x), 1, 0)


def test_in_an_exported_function():
    exported = jax.export.export(jax.jit(first_probability), disabled_checks=jr.export_checks())(
        SURE
    )
    assert_allclose(optimised(exported.call)(SURE), 1, 0)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: jr.softmax(x / 0.07)[0], np.array([31.7, 1, 2], bf16), 1),
        (lambda x: jr.softmax(x + np.array([0.06, 0, 0], bf16))[0], np.array([20, 1, 2], bf16), 1),
        (first_probability, SURE[0], 1),
        (lambda x: jr.softmax((x - 1e9) / 48**0.5), np.float32([1, 2, 3]), 1 / 3),
        # The stored products are 1604937 and 1604938.375.
        (jax.grad(lambda x: jr.var(1.3 * x)), np.float32([1234567, 1234568]), [-0.89375, 0.89375]),
    ],
)
def test_known_values(function, x, expected):
    assert_allclose(np.float64(optimised(function)(x)), expected, 2e-7)


@pytest.mark.parametrize("dtype", [bf16, jnp.float16])
def test_half_precision_subnormals_pass_through_reshapes(dtype):
    """XLA computes half precision in float32, which flushes the subnormals of bfloat16."""
    units = np.full((4, 30, 100), 1, np.uint16)  # of the smallest subnormal

    @optimised
    def run(x):
        total = jr.Accumulator.zeros_like(x[0]).add(x, axis=0)
        return jr.cumsum(x, 2), jr.median(x, (0, 2)), jr.logsumexp(x[..., None], 3), total.result()

    expected = np.cumsum(units, 2), 1, 1, 4
    for found, wanted in zip(run(units.view(dtype)), expected, strict=True):
        assert (np.asarray(found).view(np.uint16) == wanted).all()
