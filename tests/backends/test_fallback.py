"""On a platform without our kernels, XLA's operations stand in, with one warning."""

import warnings

import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import compiled, kernel_calls

import jaxreduce as jr
from jaxreduce._kernels import backend

WHERE, IDS = data.mask((6, 5)) | np.eye(6, 5, dtype=bool), np.array([0, 2, 2, -1, 0, 9])
MASKED = [*data.MASKABLE, "all", "any"]


def everything(x):
    found = {name: getattr(jr, name)(x, 0, where=WHERE) for name in MASKED}
    found |= {f.__name__: f(x, 1, initial=2) for f in (jr.sum, jr.prod, jr.max, jr.nanmin)}
    found |= {f.__name__: f(x, 1) for f in (jr.min, jr.argmax, jr.nanargmin, jr.count_nonzero)}
    found["pairs"] = jr.vecdot(x, x[0]), jr.squared_distance(x, x[0], 1), jr.std(x, 0, mean=x[:1])
    found["weighted"] = jr.logsumexp(x, 1, abs(x[0]) + 1), jr.global_norm([x, x[0]])
    names = ["sum", "mean", "prod"] + ["min", "max", "logsumexp", "softmax"] * (x.dtype.kind != "c")
    found["segments"] = [getattr(jr, f"segment_{name}")(x, IDS, 3) for name in names]
    return found


def with_gradient(x):
    def loss(x):
        return sum(jnp.sum(jnp.arctan(v.real * 1.0)) for v in jax.tree.leaves(everything(x)))

    return everything(x), jax.grad(loss)(x) if x.dtype == np.float32 else None


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int32, jnp.bfloat16])
def test_stand_ins_agree_with_the_kernels(monkeypatch, dtype):
    x = data.of_any_dtype((6, 5), dtype) if dtype == np.int32 else data.normal((6, 5), dtype)
    expected = jax.jit(with_gradient)(x)

    monkeypatch.setattr(backend, "platforms", set())
    backend.warn_of_fallback.cache_clear()
    jax.clear_caches()
    with warnings.catch_warnings(record=True, action="always") as caught:
        program = compiled(with_gradient, x)
    jax.clear_caches()

    (warning,) = [w for w in caught if w.category is jr.FallbackWarning]
    assert "no kernels for" in str(warning.message)
    assert kernel_calls(program) == 0
    tolerance = 2**-7 if dtype == jnp.bfloat16 else 2e-5

    def compare(path, actual, wanted):
        assert actual.dtype == wanted.dtype
        pair = (np.asarray(v).astype(complex) for v in (actual, wanted))
        np.testing.assert_allclose(*pair, tolerance, 1e-5, err_msg=str(path))

    jax.tree.map_with_path(compare, program(x), expected)


@pytest.mark.parametrize(
    ("platform", "remedy"), [("tpu", "Run on a CPU"), ("cuda", "JAXREDUCE_CUDA=ON")]
)
def test_the_warning_says_how_to_get_the_kernels(monkeypatch, platform, remedy):
    monkeypatch.setattr(backend, "platforms", {"cpu"})
    backend.warn_of_fallback.cache_clear()
    with pytest.warns(jr.FallbackWarning, match=f"{platform}.*{remedy}"):
        lowered = (
            jax.jit(lambda x: jr.sum(x)).trace(np.ones(3)).lower(lowering_platforms=(platform,))
        )
    assert "custom_call" not in lowered.as_text()
