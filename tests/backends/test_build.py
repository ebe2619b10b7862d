"""With JAXREDUCE_CUDA=AUTO, an nvcc that will not do costs the CUDA kernels and not the install."""

import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

MODULE = Path(__file__).parents[2] / "cuda" / "usable.cmake"


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs cmake on the PATH")
@pytest.mark.parametrize(
    ("version", "cards", "reason"),
    [
        ("11.8", "80", "nvcc is version 11.8, and 12.0 or later is needed"),
        ("12.4", "90;120", "nvcc 12.4 does not know this card, sm_120"),
        ("12.4", "80;90", ""),
    ],
)
def test_why_nvcc_will_not_do(tmp_path, version, cards, reason):
    nvcc, script = tmp_path / "nvcc", tmp_path / "ask.cmake"
    answers = f'echo "release {version}, V{version}.1" || printf "sm_80\\nsm_90\\n"'
    nvcc.write_text(f"#!/bin/sh\n[ $1 = --version ] && {answers}")
    nvcc.chmod(0o755)
    script.write_text(
        f'include({MODULE})\nwhy_cuda_is_unusable(why "{cards}")\nmessage("${{why}}")'
    )
    command = ["cmake", f"-DCMAKE_CUDA_COMPILER={nvcc}", "-DLEAST_CUDA_VERSION=12.0", "-P", script]
    assert subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).strip() == reason


def test_the_plugin_is_built_and_asked_for_in_our_version():
    ours, plugin = (
        tomllib.loads((MODULE.parent / folder / "pyproject.toml").read_text())
        for folder in ("..", "plugin")
    )
    version, wanted = ours["project"]["version"], ours["project"]["optional-dependencies"]["cuda"]
    assert plugin["project"]["version"] == version
    assert f"{plugin['project']['name']}=={version}" in wanted
    assert plugin["build-system"] == ours["build-system"]
