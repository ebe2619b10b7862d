"""Runs Python in a fresh process, by default on the CPU."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PRELUDE = "import jax, jax.numpy as jnp, numpy as np\n"


def start(code, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What it printed. A deadlock ends as a time-out."""
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output.strip()


def run(code, *arguments, **environment):
    return finish(start(code, *arguments, **environment))
