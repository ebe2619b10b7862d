"""JAX's strict settings find nothing to object to in our rules."""

import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreduce as jr

WHERE, IDS = np.array([True, False, True, True]), np.array([0, 2, -1])
CALLS = {
    name: lambda x, name=name: getattr(jr, name)(x, 1, where=WHERE) for name in data.MASKABLE
} | {
    "max": lambda x: jr.max(x, 1, where=WHERE, initial=0),
    "initial": lambda x: (jr.prod(x, 1, initial=2), jr.sum(x, 1, initial=2)),
    "log_softmax": jr.log_softmax,
    "weighted": lambda x: jr.logsumexp(x, 1, abs(x[1]).astype(x.dtype)),
    "vecdot": lambda x: jr.vecdot(x, x[1]),
    "distance": lambda x: (jr.squared_distance(x, x[1], 1, where=WHERE), jr.std(x, 0, mean=x[:1])),
    "average": lambda x: jr.average(x, 1, x[2]),
    "norms": lambda x: (
        jr.global_norm([x, x.real.astype(jnp.float16)]),
        jr.vector_norm(x, axis=1, ord=4),
    ),
    "take": lambda x: jr.take(x, IDS, 0),
    "segments": lambda x: [
        f(x, IDS, 3) for f in (jr.segment_sum, jr.segment_mean, jr.segment_prod)
    ],
    "ordered segments": lambda x: [
        f(x.real, IDS % 2, 2) for f in (jr.segment_max, jr.segment_softmax, jr.segment_logsumexp)
    ],
}


@pytest.mark.parametrize("name", CALLS)
def test_strict_promotion(name):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        for x64 in (False, True):
            for dtype in (jnp.bfloat16, np.float32, np.complex64):
                with jax.enable_x64(x64):
                    x = jax.ShapeDtypeStruct((3, 4), dtype)
                    traced = jax.jit(
                        jax.grad(lambda x: jnp.sum(jax.grad(loss(name))(x).real))
                    ).trace(x)
                    assert traced.lower().out_info.dtype == dtype


def loss(name):
    return lambda x: sum(
        jnp.sum(v.real.astype(np.float32)) for v in jax.tree.leaves(CALLS[name](x))
    )


@pytest.mark.parametrize("name", CALLS)
def test_no_nan_on_the_way_to_a_finite_result(name):
    x = data.normal((3, 4))
    x[0], x[1, 2] = 0, 0
    with jax.debug_nans(True):  # eagerly, so that every step is checked
        value, gradient = jax.value_and_grad(loss(name))(x)
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()
