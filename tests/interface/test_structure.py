"""The layers depend on each other one way, and the catalogue knows every function."""

import ast
import re
from pathlib import Path

import catalogue
import numpy as np
import oracle
import pytest

import jaxreduce as jr

ROOT = Path(__file__).parents[2]

# From the bottom up. Each may use itself and those before it.
PYTHON = ["_cpu", "_compat", "_kernels", "_lowering", "_primitives"]
PYTHON += ["_elementary", "_families", "_functions", "_map_reduce", "_rewrite"]
REDUCERS = ["core", "lanes", "math", "reducers"]
CHAINS = [
    ["core", "ffi"],
    [*REDUCERS, "sequences", "cuda"],
    [*REDUCERS, "sequences", "cpu/runtime", "cpu/vector"],
    [*REDUCERS, "cpu/runtime", "cpu/dense", "cpu/segments"],
    [*REDUCERS, "cpu/runtime", "cpu/dense", "cpu/matmul"],
    [*REDUCERS, "sequences", "cpu/runtime", "cpu/sequences"],
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


@pytest.mark.parametrize("layer", PYTHON[1:])
def test_python_imports_point_down(layer):
    paths = [*(ROOT / "jaxreduce").glob(f"{layer}.py"), *(ROOT / "jaxreduce" / layer).rglob("*.py")]
    names = {name for path in paths for name in imports_of(path)}
    assert paths
    ours = {name.split(".")[1] for name in names if name.startswith("jaxreduce")}
    assert ours <= set(PYTHON[: PYTHON.index(layer) + 1])
    assert layer == "_compat" or not [name for name in names if name.startswith("jax._src")]


@pytest.mark.parametrize("layer", sorted({layer for chain in CHAINS for layer in chain}))
def test_includes_point_down(layer):
    allowed = {used for c in CHAINS if layer in c for used in c[: c.index(layer) + 1]}
    folder = ROOT / layer if layer == "cuda" else ROOT / "cpp" / layer
    text = "".join(path.read_text() for path in folder.glob("*.[ch]*") if path.name != "module.cc")
    used = set(re.findall(r'#include "(?!xla/)(.*)/', text))
    assert used and used <= allowed
    assert layer == "ffi" or not re.search(r"#include .(xla|nanobind)/", text)


def test_functions_hold_only_signatures_and_checks():
    for path in (ROOT / "jaxreduce" / "_functions").glob("*.py"):
        assert not re.search(
            r"@differentiable|Primitive\(|new_primitive|\(Operation\)", path.read_text()
        )


def test_the_catalogue_has_every_public_function():
    assert set(catalogue.BY_NAME) == set(jr.__all__) - catalogue.NOT_FUNCTIONS


@pytest.mark.parametrize("wrong", [np.ones(2, np.float16), np.ones((2, 1), np.float32)], ids=str)
def test_the_oracle_minds_dtypes_and_shapes(wrong):
    with pytest.raises(AssertionError):
        oracle.assert_same_bits(wrong, np.ones(2, np.float32))
    for name in ("sum", "prod"):
        with pytest.raises(AssertionError):
            catalogue.assert_keeps_promise(name, wrong, np.ones((2, 1), np.float32))
