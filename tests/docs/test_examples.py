"""The examples, benchmarks and documentation all run, and say what is true."""

import doctest
import inspect
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from numpy.testing import assert_allclose

import jaxreduce as jr
from jaxreduce import _reference

ROOT = Path(__file__).parents[2]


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


@pytest.mark.long
def test_digits():
    accuracy, gradient_error = numbers(run_script("examples/digits.py"))
    assert accuracy > 0.95
    assert gradient_error < 1e-5


@pytest.mark.long
def test_data_parallel():
    ours, plain = (
        re.findall("[0-9a-f]{8}", line)
        for line in run_script("examples/data_parallel.py").splitlines()
    )
    assert len(ours) == len(plain) == sum(n <= jax.device_count() for n in (1, 2, 8))
    assert len(set(ours)) == 1
    assert len(set(plain)) >= min(len(plain), 2)


@pytest.mark.long
def test_embedding():
    our_error, _, plain_error, _ = numbers(run_script("examples/embedding.py"))
    assert our_error < 2**-8 < 0.1 < plain_error


@pytest.mark.long
def test_language_model():
    first, last = numbers(run_script("examples/language_model.py"))
    assert last < first / 20


@pytest.mark.long
def test_n_body():
    energy, net_force, _ = (
        float(line.split(": ")[1].split()[0])
        for line in run_script("examples/n_body.py", 900).splitlines()
    )
    x = np.random.default_rng(0).standard_normal((3, 900), np.float32).astype(float)
    pairs = (((x[:, None] - x[..., None]) ** 2).sum(0) + 0.01) ** -0.5
    assert_allclose(energy, -np.triu(pairs, 1).sum(), 1e-6)
    assert net_force < 1e-7


@pytest.mark.long
def test_gridded_field():
    assert run_script("examples/gridded_field.py").count("True") == 12


@pytest.mark.long
def test_lorenz_posterior():
    ours, _ = run_script("examples/lorenz_posterior.py").splitlines()
    assert ours.split()[1] == "2cc2c9fb"
    sigma, _, rho, _, beta, _ = map(float, re.findall(r"\d+\.\d+", ours))
    assert_allclose([sigma, rho, beta], [10, 28, 8 / 3], 0.1)


@pytest.mark.long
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
    suites = "cumsum", "quantiles", "group_by", "weighted_means", "families"
    cells = "cumsum full|median mid|var sorted.* 10$|average cols3|^cross_entropy"
    output = run_script("benchmarks/run.py", *suites, "--mib=1", "--rounds=1", f"--only={cells}")
    assert output.count("geometric mean") == 5


@pytest.mark.long
def test_the_bytes_received_do_not_grow_with_the_devices():
    rows = run_script("benchmarks/traffic.py").splitlines()[2:]
    assert len(rows) == 3
    for row in rows:
        assert len(set(row.split("|")[2:-1])) == 1


@pytest.mark.long
def test_the_sweep_draws_every_function():
    code = f"""
        import sys; sys.path.insert(0, {str(ROOT / "benchmarks")!r})
        import harness, sweep
        jax.config.update("jax_enable_x64", True)
        cells, missing = [], set(map(str, sweep.CASES))
        for cell in sweep.sweep(1 << 17, False):
            cells.append(cell)
            if not (missing := {{name for name in missing if f"{{name}} " not in cell[0]}}):
                break
        print(list(missing))
        for cell in cells[:10]:
            harness.measure(cell, 1)
    """
    assert processes.run(code) == "[]"


@pytest.mark.parametrize("wrong", [np.float32([1, 2.01]), np.float32([1, np.nan])])
def test_a_benchmark_refuses_a_wrong_result(monkeypatch, wrong):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import harness

    contest = harness.Contest(8, {"ours": lambda: wrong}, np.float32([1, 2]), 1e-3)
    with pytest.raises(AssertionError, match="our result is wrong"):
        harness.best_times("cell", contest, 1)


def assert_examples_hold(text, name):
    test = doctest.DocTestParser().get_doctest(
        text, {"jax": jax, "jnp": jnp, "jr": jr, "np": np}, name, None, 0
    )
    assert doctest.DocTestRunner().run(test).failed == 0
    return len(test.examples)


@pytest.mark.parametrize("name", sorted(set(jr.__all__) - {"FallbackWarning"}))
def test_docstring(name):
    assert assert_examples_hold(getattr(jr, name).__doc__, name) > 0


def test_documentation(cpu):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    pages.remove(ROOT / "docs" / "architecture.md")  # its example is of a function yet to be added
    assert (
        sum(assert_examples_hold(page.read_text().replace("```", ""), page.name) for page in pages)
        > 10
    )


def test_the_table_of_promises_has_every_function_where_its_docstring_puts_it():
    table = (ROOT / "docs" / "functions.md").read_text()
    rows = re.findall(r"^\| `([\w ]+)` \|.*\| (exact|selects|repeats|close|varies) \|", table, re.M)
    listed = {name: promise for names, promise in rows for name in names.split()}
    assert set(listed) == set(jr.__all__) - {"FallbackWarning", "export_checks", "reproducible"}
    for names, _, promise in _reference.FUNCTIONS:
        assert {listed[name] for name in names.split()} == {promise or "varies"}


def test_help_describes_the_arguments_and_the_result():
    for name in set(jr.__all__) - {"Accumulator", "FallbackWarning", "export_checks"}:
        function = getattr(jr, name)
        listed = re.findall(r"^    (\w+): \S", inspect.getdoc(function), re.M)
        assert listed == list(inspect.signature(function).parameters), name
    text = inspect.getdoc(jr.logsumexp)
    assert "b: A factor for each exponential" in text and "without the reduced axes" in text
