"""Times contenders in turn, and checks ours."""

import ctypes
import functools
import importlib.util
import math
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tables import Timing

ON_GPU = jax.default_backend() == "gpu"
HAS_TORCH = importlib.util.find_spec("torch") is not None


@dataclass
class Contest:
    """The first contender is ours, and `expected` is what it must give, within `tolerance`."""

    size: int | None  # bytes of input, if they measure the work
    contenders: dict[str, Callable[[], Any]]
    expected: Any  # None if there is no quick way to know
    tolerance: float
    note: str = ""


# A label, and what sets the contest up when its turn comes.
Cell = tuple[str, Callable[[], Contest]]


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    source = Path(__file__).with_name(name)
    gpu, cpu = "nvcc -arch=native -Xcompiler -fPIC", "c++ -march=native -pthread -fPIC -w"
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder) / f"{source.stem}.so"
        flags = ["-std=c++20", "-O3", "-shared", "-I", jax.ffi.include_dir(), source, "-o", target]
        subprocess.run([*(gpu if source.suffix == ".cu" else cpu).split(), *flags], check=True)
        return ctypes.CDLL(str(target))


@functools.cache
def _bare_target() -> str:
    jax.ffi.register_ffi_target("bare", jax.ffi.pycapsule(_library("bare.cc").bare))
    return "bare"


def bare_handler(shape: tuple[int, ...]) -> Callable[..., Any]:
    """The custom call of bare.cc, for a result of this shape."""
    return jax.ffi.ffi_call(_bare_target(), jax.ShapeDtypeStruct(shape, np.float32))


def native(function: str, *arrays: jax.Array) -> Callable[[], Any]:
    """A function of read.cc or read.cu, over the arrays' own memory."""
    call = getattr(_library("read.cu" if ON_GPU else "read.cc"), function)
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


def reads(*arrays: jax.Array) -> dict[str, Callable[[], Any]]:
    """Contenders that only read. Of names that differ after a colon, the quickest counts."""
    ways = ["plain_read", *["read_4_streams", "read_8_streams"] * (not ON_GPU)]
    return {f"read:{way}": native(way, *arrays) for way in ways}


def jitted(function: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[[], Any]:
    compiled = jax.jit(function, **options)
    if ON_GPU:  # calls queue up, so that the clock measures the card and not the dispatch
        return lambda: compiled(*arguments)
    return lambda: jax.block_until_ready(compiled(*arguments))


def with_torch(function: Callable[..., Any], *arrays: jax.Array) -> Callable[[], Any]:
    import torch

    return functools.partial(function, torch, *map(torch.from_dlpack, arrays))


def _repeated(contender: Callable[[], Any], count: int) -> None:
    for _ in range(count - 1):
        contender()
    last = contender()
    if ON_GPU:
        jax.block_until_ready(last)
        if error := _library("read.cu").synchronize():
            raise RuntimeError(f"CUDA error {error}")


def _check(label: str, actual: Any, contest: Contest) -> None:
    if contest.expected is None:
        return
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(contest.expected), strict=True):
        wide = np.complex128 if np.iscomplexobj(wanted) else np.float64
        wanted = np.asarray(wanted, wide)
        slack = contest.tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        got = np.asarray(got, wide).reshape(wanted.shape)
        if not np.allclose(got, wanted, 0, slack, equal_nan=True):
            raise AssertionError(f"{label}: our result is wrong")


def best_times(label: str, contest: Contest, rounds: int) -> dict[str, float]:
    """The least time of each contender. They take turns, so that noise hits all alike."""
    _check(label, next(iter(contest.contenders.values()))(), contest)
    best = dict.fromkeys(contest.contenders, math.inf)
    repeats = max(1, min(200, (8 << 20) // contest.size)) if contest.size else 1
    repeats = max(repeats, 10 * ON_GPU)
    for turn in range(rounds + 1):
        for name, contender in contest.contenders.items():
            if turn > 2 and best[name] * repeats > 0.15:
                continue  # slow enough for noise not to matter
            start = time.perf_counter()
            _repeated(contender, repeats)
            best[name] = min(best[name], (time.perf_counter() - start) / repeats)
            if name == "torch":
                time.sleep(0.01)  # its threads spin for a while
    return best


def measure(cell: Cell, rounds: int) -> Timing:
    label, prepare = cell
    contest = prepare()
    (_, ours), *others = best_times(label, contest, rounds).items()
    label = f"{label}: {contest.note}" if contest.note else label
    ratios: dict[str, float] = {}
    for name, seconds in others:
        rival = name.partition(":")[0]
        ratios[rival] = min(ratios.get(rival, math.inf), seconds / ours)
    return Timing(label, contest.size, ours, ratios)
