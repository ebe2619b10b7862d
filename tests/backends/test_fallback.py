"""A platform without our kernels is an error. On request, XLA stands in, with one warning."""

import contextlib
import types
import warnings

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from programs import compiled, kernel_calls

import jaxreduce as jr
from jaxreduce._kernels import backend

WHERE = data.mask((6, 5)) | np.eye(6, 5, dtype=bool)


@pytest.fixture(autouse=True)
def _stand_ins_allowed(monkeypatch):
    monkeypatch.setenv("JAXREDUCE_FALLBACK", "1")


@pytest.mark.parametrize(
    ("platform", "remedy"), [("tpu", "Run on a CPU"), ("cuda", "JAXREDUCE_CUDA=ON")]
)
@pytest.mark.parametrize("name", ["sum", "matmul", "segment_sum", "cumsum", "global_norm"])
def test_by_default_it_is_an_error(monkeypatch, platform, remedy, name):
    monkeypatch.setattr(backend, "platforms", {"cpu"})
    monkeypatch.delenv("JAXREDUCE_FALLBACK")
    traced = jax.jit(lambda x: catalogue.BY_NAME[name](x)).trace(data.normal((3, 4)))
    with pytest.raises(NotImplementedError, match=f"{remedy}.*JAX_PLATFORMS=cpu.*FALLBACK=1"):
        traced.lower(lowering_platforms=(platform,))


@pytest.mark.parametrize("function", [jnp.sum, lambda x: jax.new_ref(x)[...].sum()])
@pytest.mark.filterwarnings("ignore::jaxreduce.FallbackWarning")
def test_reproducible_never_takes_stand_ins(function):
    traced = jax.jit(jr.reproducible(function)).trace(np.ones(3))
    with pytest.raises(NotImplementedError, match="reproducible needs our kernels"):
        traced.lower(lowering_platforms=("tpu",))


def everything(x):
    cases = [case for case in catalogue.CASES if case.takes_complex or x.dtype.kind != "c"]
    cases = [c for c in cases if c.has_stand_in and (c.name, x.dtype) != ("ptp", np.dtype(bool))]
    found = {str(case): case(x, 0, WHERE) for case in cases}
    found |= {f"{f.__name__} initial": f(x, 1, initial=2) for f in (jr.sum, jr.max, jr.nanmin)}
    if x.dtype.kind != "c":
        found["weighted"] = jr.quantile(x, 0.45, 0, weights=np.arange(6), method="inverted_cdf")
    found["traced ddof"] = jr.var(x, ddof=jnp.int32(2) * (x.real[0, 0] == x.real[0, 0]))
    found["empty segments"] = [f(x, np.arange(6) * 2, 3) for f in (jr.segment_sum, jr.segment_mean)]
    return found


def with_gradient(x):
    def loss(x):
        found = everything(x)
        return sum(jnp.sum(jnp.arctan(v.real * 1.0)) for v in jax.tree.leaves(found)), found

    return jax.grad(loss, has_aux=True)(x) if x.dtype == np.float32 else everything(x)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.complex64, np.int32, jnp.bfloat16, bool])
def test_stand_ins_agree_with_the_kernels(monkeypatch, dtype):
    x = (
        data.of_any_dtype((6, 5), dtype)
        if dtype in (np.int32, bool)
        else data.normal((6, 5), dtype)
    )
    expected = jax.jit(with_gradient)(x)

    monkeypatch.setattr(backend, "platforms", set())
    backend.warn_of_fallback.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        program = compiled(lambda x: with_gradient(x), x)  # a function that is not yet lowered

    (warning,) = [w for w in caught if w.category is jr.FallbackWarning]
    assert "no kernels for" in str(warning.message)
    assert kernel_calls(program) == 0
    tolerance = 2**-7 if dtype == jnp.bfloat16 else 2e-5

    def compare(path, actual, wanted):
        assert actual.dtype == wanted.dtype
        pair = (np.asarray(v).astype(complex) for v in (actual, wanted))
        np.testing.assert_allclose(*pair, tolerance, 1e-5, err_msg=str(path))

    jax.tree.map_with_path(compare, program(x), expected)


@pytest.mark.parametrize("case", [c for c in catalogue.CASES if not c.has_stand_in], ids=str)
@pytest.mark.filterwarnings("ignore::jaxreduce.FallbackWarning")
def test_what_needs_the_kernels_says_so(monkeypatch, case):
    monkeypatch.setattr(backend, "platforms", set())
    with pytest.raises(NotImplementedError, match="need our kernels"):
        jax.jit(case).lower(data.normal((7, 5)))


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


@pytest.mark.parametrize(("driver", "warns"), [(12_080, True), (13_000, False), (0, False)])
def test_a_driver_older_than_the_runtime(monkeypatch, driver, warns):
    module = types.SimpleNamespace(driver_version=lambda: driver, RUNTIME_VERSION=13_010)
    monkeypatch.setattr(backend, "cuda", module)
    monkeypatch.setattr(backend, "platforms", {"cpu", "cuda"})
    backend.warn_of_fallback.cache_clear()
    expected = pytest.warns(jr.FallbackWarning, match="CUDA 13.*driver.*CUDA 12.*Update the driver")
    with expected if warns else contextlib.nullcontext():
        lowered = jax.jit(lambda x: jr.sum(x)).trace(np.ones(3)).lower(lowering_platforms=("cuda",))
    assert ("custom_call" in lowered.as_text()) != warns
