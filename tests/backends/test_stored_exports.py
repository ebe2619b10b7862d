"""Past releases' exports still run. Exact results keep their bits, the rest their bounds."""

import json
import re
from pathlib import Path

import pytest
import stored_exports

import jaxreduce as jr
from jaxreduce._kernels.catalogue import KERNELS

STORED = Path(__file__).parent / "exported"
PATHS = sorted(STORED.glob("*/*.xz"))


@pytest.mark.parametrize("path", PATHS, ids=lambda path: f"{path.parent.name} {path.stem}")
def test_it_still_runs(cpu, path):
    stored_exports.check(path, is_first_release=path.parent.name == "d5cf534")


def test_they_reach_every_target_and_every_op():
    text = "".join(stored_exports.load(path).mlir_module() for path in PATHS)
    assert set(re.findall(r"jaxreduce_\w+_v1", text)) == {
        c.is_custom_call() for c in jr.export_checks()
    }
    named = set(re.findall(r'op = "(\w+)"', text))
    assert {KERNELS[name].op for name in named & set(KERNELS)} == {k.op for k in KERNELS.values()}
    retired = "var std logsumexp squared_distance var_about std_about"
    assert {f"{op}_{terms}" for op in retired.split() for terms in ("f32", "f64")} <= named - set(
        KERNELS
    )
    assert {"split_norm_f32", "scaled_norm_f32"} <= named - set(KERNELS)


def test_no_state_has_grown():
    """A sharded export has fixed their sizes, for the kernels of every dtype."""
    released = json.loads((STORED / "state_bytes.json").read_text())
    found = {name: [k.state_bytes, k.slow_state_bytes] for name, k in KERNELS.items()}
    assert found == released
