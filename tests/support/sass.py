"""Reads from a GPU's machine code which loads are in flight together.

Each instruction has control bits. A load names one of six counters, which falls when its data has
come, and any instruction can wait for some of the counters to reach 0.
"""

import importlib.metadata
import re
import subprocess

INSTRUCTION = re.compile(r"\*/ +(.*);\s+/\* 0x\w{16} \*/\s+/\* 0x(\w{16}) \*/")
COUNTER_SHIFT, WAIT_SHIFT = 46, 52


def _flights(code):
    flights, counters, loads = [], 0, 0
    for text, word in INSTRUCTION.findall(code):
        control = int(word, 16)
        if control >> WAIT_SHIFT & counters:
            flights.append(loads)
            counters = loads = 0
        if re.search(r"LDG\S*CONSTANT", text):  # terms, masks and rows are read so
            counters |= 1 << (control >> COUNTER_SHIFT & 7) & 0x3F
            loads += 1
    return flights


def flights_of_loads(cubin):
    """For each kernel, in the order of its code: how many loads are issued before each wait."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    (program,) = (file.locate() for file in files if file.name == "nvdisasm")
    listing = subprocess.check_output([program, "-c", "-hex", "-ndf", cubin], text=True)
    _, *parts = re.split(r"^\.text\.(\S+):$", listing, flags=re.MULTILINE)
    return {name: _flights(code) for name, code in zip(parts[::2], parts[1::2], strict=True)}


def are_chained(flights):
    """Whether four waits in a row, or all on average, are for few loads."""
    fewest = min(sum(flights[i : i + 4]) for i in range(len(flights) - 3))
    return fewest < 8 or sum(flights) < 4 * len(flights)
