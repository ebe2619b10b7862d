"""Times contenders in turn, checks ours, and prints a table."""

import ctypes
import functools
import importlib.util
import math
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

ON_GPU = jax.default_backend() == "gpu"
HAS_TORCH = importlib.util.find_spec("torch") is not None


@dataclass
class Contest:
    """The first contender is ours, and `expected` is what it must give, within `tolerance`."""

    size: int  # bytes of input
    contenders: dict[str, Callable[[], Any]]
    expected: Any
    tolerance: float
    note: str = ""


# A label, and what sets the contest up when its turn comes.
Cell = tuple[str, Callable[[], Contest]]


@functools.cache
def _reference_library() -> ctypes.CDLL:
    source = Path(__file__).with_name("read.cu" if ON_GPU else "read.cc")
    gpu, cpu = "nvcc -arch=native -Xcompiler -fPIC", "c++ -march=native -pthread -fPIC"
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / "read.so"
        flags = ["-std=c++20", "-O3", "-shared", source, "-o", target]
        subprocess.run([*(gpu if ON_GPU else cpu).split(), *flags], check=True)
        return ctypes.CDLL(str(target))


def native(function: str, *arrays: jax.Array) -> Callable[[], Any]:
    """A function of read.cc or read.cu, over the arrays' own memory."""
    call = getattr(_reference_library(), function)
    cores = len(os.sched_getaffinity(0))
    calls = [
        (
            ctypes.c_void_p(x.unsafe_buffer_pointer()),
            ctypes.c_int64(x.nbytes),
            cores if x.nbytes > 1 << 20 else 1,
        )
        for x in arrays
    ]
    return lambda: [call(*arguments) for arguments in calls]


def jitted(function: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], Any]:
    compiled = jax.jit(function, **options)
    return lambda: jax.block_until_ready(compiled(*arguments))


def with_torch(function: Callable[..., Any], x: jax.Array) -> Callable[[], Any]:
    import torch

    tensor = torch.from_dlpack(x)
    return lambda: (function(torch, tensor), ON_GPU and torch.cuda.synchronize())


def _check(label: str, actual: Any, contest: Contest) -> None:
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(contest.expected), strict=True):
        wanted = np.asarray(wanted, np.float64)
        slack = contest.tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        got = np.asarray(got, np.float64).reshape(wanted.shape)
        if not np.allclose(got, wanted, 0, slack, equal_nan=True):
            raise AssertionError(f"{label}: our result is wrong")


def best_times(label: str, contest: Contest, rounds: int) -> dict[str, float]:
    """The least time of each contender. They take turns, so that noise hits all alike."""
    _check(label, next(iter(contest.contenders.values()))(), contest)
    best = dict.fromkeys(contest.contenders, math.inf)
    repeats = max(1, min(200, (8 << 20) // max(contest.size, 1)))
    for turn in range(rounds + 1):
        for name, contender in contest.contenders.items():
            if turn > 2 and best[name] > 0.15:
                continue  # slow enough for noise not to matter
            start = time.perf_counter()
            for _ in range(repeats):
                contender()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats)
            if name == "torch":
                time.sleep(0.01)  # its threads spin for a while
    return best


def report(title: str, cells: Sequence[Cell], rounds: int) -> None:
    """Prints our GB/s and time, and our speed as a multiple of each other contender's."""
    rows: list[tuple[str, float, float, dict[str, float]]] = []
    for label, prepare in tqdm(cells, title, leave=False):
        contest = prepare()
        (_, ours), *others = best_times(label, contest, rounds).items()
        label = f"{label}: {contest.note}" if contest.note else label
        rows.append((label, contest.size / ours / 1e9, ours, {n: t / ours for n, t in others}))
    rivals = list(dict.fromkeys(name for row in rows for name in row[3]))
    table = [[title, "GB/s", "ms", *(f"× {name}" for name in rivals)], ["---"] * (3 + len(rivals))]
    for label, speed, seconds, ratios in rows:
        columns = [f"{ratios[name]:.2f}" if name in ratios else "" for name in rivals]
        table.append([label, f"{speed:.1f}", f"{seconds * 1e3:.3g}", *columns])
    for label, summary in (("geometric mean", statistics.geometric_mean), ("least", min)):
        found = [summary([row[3][name] for row in rows if name in row[3]]) for name in rivals]
        table.append([f"**{label}**", "", "", *(f"{ratio:.2f}" for ratio in found)])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)
