"""Sees which paths of the CPU kernels ran."""

import contextlib

from jaxreduce import _cpu


@contextlib.contextmanager
def counting(kernels, counter, grows):
    before = _cpu.counters()[counter]
    yield
    assert kernels == "cuda" or (_cpu.counters()[counter] > before) == grows
