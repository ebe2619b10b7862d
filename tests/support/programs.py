"""What a compiled program holds."""

import math
import re

import jax

COLLECTIVE = r"all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
compile_elsewhere = None  # set by --compile-for-gpu


def compiled(function, *arguments):
    if compile_elsewhere:
        return compile_elsewhere(function, arguments)
    return jax.jit(function).lower(*arguments).compile()


def kernel_calls(program):
    return len(re.findall(r'custom_call_target="(?:emulated_)?jaxreduce_', program.as_text()))


def temporaries(program):
    """Bytes, beyond the scratch that a CUDA call is given."""
    allowance = 0 if jax.default_backend() == "cpu" and not compile_elsewhere else 1 << 20
    return program.memory_analysis().temp_size_in_bytes - allowance


def collective_bytes(program):
    """The size of each collective's result."""
    results = re.findall(rf"= (.*?) (?:{COLLECTIVE})(?:-done)?\(", program.as_text())
    return [
        sum(
            math.prod(map(int, re.findall(r"\d+", dims))) * int(bits or 8) // 8
            for bits, dims in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", result)
        )
        for result in results
    ]
