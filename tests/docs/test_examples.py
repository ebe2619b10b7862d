"""The examples, recipes, benchmarks and documentation all run, and say what is true."""

import doctest
import os
import re
import runpy
from pathlib import Path

import data
import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from numpy.testing import assert_allclose

import jaxreduce as jr

ROOT = Path(__file__).parents[2]
half_precision = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def run_script(path, *arguments):
    code = """
        import os, runpy, sys
        sys.argv = sys.argv[1:]
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
    """
    # As users run it: optimised, and on a GPU if there is one.
    platforms = os.environ.get("JAX_PLATFORMS", "")
    return processes.run(code, ROOT / path, *arguments, XLA_FLAGS="", JAX_PLATFORMS=platforms)


def numbers(text):
    return [float(number) for number in re.findall(r"\d\.\d+(?:e-\d+)?", text)]


def test_digits():
    accuracy, gradient_error = numbers(run_script("examples/digits.py"))
    assert accuracy > 0.95
    assert gradient_error < 1e-5


def test_data_parallel():
    ours, plain = (
        re.findall("[0-9a-f]{8}", line)
        for line in run_script("examples/data_parallel.py").splitlines()
    )
    assert len(ours) == len(plain) == sum(n <= jax.device_count() for n in (1, 2, 8))
    assert len(set(ours)) == 1
    assert len(set(plain)) >= min(len(plain), 2)


def test_embedding():
    our_error, _, plain_error, _ = numbers(run_script("examples/embedding.py"))
    assert our_error < 2**-8 < 0.1 < plain_error


def test_language_model():
    first, last = numbers(run_script("examples/language_model.py"))
    assert last < first / 20


def test_benchmarks_check_their_results():
    cells = (
        "sum (full|rows8)|prod cols3|worst case full|vecdot mid|layer norm|sum float32 sorted.* 10$"
    )
    output = run_script(
        "benchmarks/run.py",
        "core",
        "exactness",
        "fused",
        "steps",
        "sorted_segments",
        "--mib=2",
        "--rounds=1",
        "--no-peers",
        f"--only={cells}",
    )
    assert output.count("geometric mean") == 5


def test_the_bytes_received_do_not_grow_with_the_devices():
    rows = run_script("benchmarks/traffic.py").splitlines()[2:]
    assert len(rows) == 3
    for row in rows:
        assert len(set(row.split("|")[2:-1])) == 1


def test_the_sweep_draws_every_function():
    code = f"""
        import sys; sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        import catalogue, harness, sweep
        jax.config.update("jax_enable_x64", True)
        cells = list(sweep.sweep(1 << 17, False))
        print([c.name for c in catalogue.CASES if not any(f"{{c}} " in cell[0] for cell in cells)])
        print(all(harness.measure(cell, 1).ratios["jax"] > 0 for cell in cells[:10]))
    """
    assert processes.run(code).split() == ["[]", "True"]


@pytest.mark.parametrize("wrong", [np.float32([1, 2.01]), np.float32([1, np.nan])])
def test_a_benchmark_refuses_a_wrong_result(monkeypatch, wrong):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import harness

    contest = harness.Contest(8, {"ours": lambda: wrong}, np.float32([1, 2]), 1e-3)
    with pytest.raises(AssertionError, match="our result is wrong"):
        harness.best_times("cell", contest, 1)


@pytest.fixture(scope="module")
def recipes():
    return runpy.run_path(str(ROOT / "examples" / "recipes.py"))


def doubles(x):
    return np.asarray(x, np.float64)


@half_precision
def test_layer_norm_recipe(recipes, dtype):
    from flax import nnx

    x, layer = (data.normal((5000, 64)) * 300 + 2000).astype(dtype), recipes["LayerNorm"](64, dtype)
    expected = (doubles(x) - doubles(x).mean(1, keepdims=True)) / doubles(x).std(1, keepdims=True)
    assert_allclose(doubles(layer(x)), expected, float(jnp.finfo(dtype).eps), 1e-6)
    gradients = nnx.grad(lambda m: jr.sum(m(x), dtype=np.float32))(layer)
    assert (gradients.bias[...] == dtype(5000)).all()
    assert_allclose(
        doubles(gradients.scale[...]), expected.sum(0), float(jnp.finfo(dtype).eps), 1e-3
    )


@half_precision
def test_embedding_recipe(recipes, dtype):
    from flax import nnx

    layer = recipes["Embed"](3, 2, dtype, nnx.Rngs(0))
    gradients = nnx.grad(lambda m: jr.sum(m(np.ones(5000, np.int32)), dtype=np.float32))(layer)
    np.testing.assert_array_equal(
        gradients.table[...], np.array([[0, 0], [5000, 5000], [0, 0]], dtype)
    )


@half_precision
def test_clipping_recipe(recipes, dtype):
    transform = recipes["clip_by_global_norm"](10.0)
    updates = {"a": np.full(9, 32_768, dtype), "b": np.full(16, 32_768, dtype)}
    clipped, _ = transform.update(updates, transform.init(updates))
    assert (clipped["a"] == 2).all()
    assert clipped["b"].dtype == dtype


def assert_examples_hold(text, name):
    test = doctest.DocTestParser().get_doctest(
        text, {"jax": jax, "jnp": jnp, "jr": jr}, name, None, 0
    )
    assert doctest.DocTestRunner().run(test).failed == 0
    return len(test.examples)


@pytest.mark.parametrize("name", sorted(set(jr.__all__) - {"FallbackWarning"}))
def test_docstring(name):
    assert assert_examples_hold(getattr(jr, name).__doc__, name) > 0


def test_documentation(cpu):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    pages.remove(ROOT / "docs" / "architecture.md")  # its example is of a function yet to be added
    assert (
        sum(assert_examples_hold(page.read_text().replace("```", ""), page.name) for page in pages)
        > 10
    )
    listed = (ROOT / "docs" / "functions.md").read_text()
    assert [name for name in jr.__all__ if not re.search(rf"\b{name}\b", listed)] == []
