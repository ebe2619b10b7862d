"""Seeded programs over what `reproducible` accepts. Run them with XLA's optimiser on.

`python tests/support/random_programs.py FIRST END` prints the seeds in that range that fail.
"""

import json
import sys

import data
import jax
import jax.numpy as jnp
import meshes
import numpy as np
import program_steps as steps
from jax import lax

import jaxreduce as jr

ROWS, LENGTH = 12, 3
DTYPES = [np.float32, jnp.bfloat16, np.float64, np.float32, np.float16]
SLOW = ("lgamma", "digamma", "zeta", "polygamma")
BY_ORDER = [steps.SMOOTH | steps.ONCE | steps.PLAIN, steps.SMOOTH | steps.ONCE, steps.SMOOTH]


class Program:
    """From a shared row and a batch to several batches. Its loss leaves some of them unused."""

    def __init__(self, seed, choices):
        rng, names = data.generator(seed), sorted(choices)
        # The seeds go through all the steps in turn. Those around it are quick to compile.
        quick = [name for name in names if name not in (*steps.FUNCTIONS, *SLOW)]
        chosen = [names[seed // 6 % len(names)], *rng.choice(quick, LENGTH - 1)]
        self.names = [str(name) for name in rng.permutation(chosen)]
        self.steps = [(choices[name], rng.integers(at + 2)) for at, name in enumerate(self.names)]
        self.used = rng.choice(LENGTH, 2, replace=False)

    def values(self, on, w, x):
        found = [x[:, ::-1] * w, x]
        for step, other in self.steps:
            found.append(step(found[-1], found[other], on).astype(x.dtype))
        return found[2:]

    def loss(self, values):
        return sum(jnp.sum(values[at] * values[at][:, :1]) for at in self.used)

    def derivative(self, function, order):
        """Of a function that gives the values."""
        if order == 0:
            return function
        gradient = jax.grad(lambda *v: self.loss(function(*v)), (0, 1))
        if order == 1:
            return lambda *v: (function(*v), gradient(*v))
        return lambda *v: jax.jvp(gradient, v, tuple(1 / (1 + x * x) for x in v))


def against_jax(seed):
    """What differs from plain JAX in float64, on finite data."""
    order = seed // 2 % 3
    program = Program(seed, BY_ORDER[order])
    operands = data.normal(steps.WIDTH, float, seed), data.normal((3, steps.WIDTH), float, seed + 1)

    def ours(*operands):
        return program.values(steps.Domain(safe=True, ours=True), *operands)

    def theirs(*operands):
        return program.values(steps.Domain(safe=True, ours=False), *operands)

    ways = {"inside": jr.reproducible(program.derivative(ours, order))}
    ways |= {"outside": program.derivative(jr.reproducible(ours), order)} if order else {}
    expected = jax.tree.leaves(jax.jit(program.derivative(theirs, order))(*operands))
    for way, function in ways.items():
        for found, right in zip(
            jax.tree.leaves(jax.jit(function)(*operands)), expected, strict=True
        ):
            finite, size = (
                np.isfinite(right),
                1 + abs(np.nan_to_num(right, posinf=0, neginf=0)).max(),
            )
            if not (abs(found - right) <= 1e-7 * size)[finite].all():
                yield f"order {order} {way}: {program.names}"
                break


def unusual(shape, dtype, seed):
    """Ordinary numbers, with NaNs, infinities, zeros and subnormals in half of the rows."""
    rng, x, tiny = (
        data.generator(seed),
        data.normal(shape, dtype, seed),
        jnp.finfo(dtype).smallest_subnormal,
    )
    odd = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, -0.0, tiny, -3 * float(tiny)], dtype)
    return np.where(
        rng.random(shape) < rng.choice([0, 0, 0.3, 1], (shape[0], 1)), rng.choice(odd, shape), x
    )


def against_itself(seed, transform=jr.reproducible):
    """What changes its bits with the batch or with the devices, on any data."""
    order, dtype = min(seed // 2 % 3, 1), DTYPES[seed // 2 % 5]
    program = Program(seed, BY_ORDER[order] | steps.ROUNDING)
    w, x = data.normal(steps.WIDTH, dtype, seed), unusual((ROWS, steps.WIDTH), dtype, seed)
    on = steps.Domain(safe=bool(seed // 30 % 2), ours=True)
    run = jax.jit(transform(program.derivative(lambda *v: program.values(on, *v), order)))

    def bits(x):
        return [np.asarray(v) for v in jax.tree.leaves(run(w, x))]

    whole, size, devices = bits(x), (1, 1, 2, 3)[seed // 6 % 4], (2, 4)[seed // 12 % 2]
    parts = zip(*(bits(x[at : at + size]) for at in range(0, ROWS, size)), strict=True)
    pairs = zip(whole, map(np.concatenate, parts), strict=True)
    if any(a.tobytes() != b.tobytes() for a, b in pairs if a.ndim == 2):
        yield f"{np.dtype(dtype)}, order {order}, batches of {size}: {program.names}"
    spread = meshes.put(x, meshes.make_mesh((devices,), jax.sharding.AxisType.Auto), "a")
    if any(a.tobytes() != b.tobytes() for a, b in zip(whole, bits(spread), strict=True)):
        yield f"{np.dtype(dtype)}, order {order}, {devices} devices: {program.names}"


def faults(seeds):
    for seed in seeds:
        with jax.enable_x64(seed % 2 == 0 or DTYPES[seed // 2 % 5] == np.float64):
            yield from (
                f"{seed}: {fault}" for fault in (against_jax, against_itself)[seed % 2](seed)
            )
        jax.clear_caches() if seed % 50 == 0 else None


def main(seeds):
    """Prints the faults, and whether the comparison finds one without our line."""
    plain = (fault for seed in range(1, 99, 10) for fault in against_itself(seed, lambda f: f))
    print(json.dumps([list(faults(seeds)), any(plain)]))


def functions():
    """Prints the element-wise functions whose bits change with the shape of their operand."""
    names = """acos asinh atan atanh cbrt cos cosh erf erf_inv erfc exp exp2 expm1 lgamma log log1p
        logistic rsqrt sin sinh tan tanh""".split()  # noqa: SIM905

    @jax.jit
    @jr.reproducible
    def run(x):
        return jnp.stack([getattr(lax, name)(x * 1.1) + x for name in names] + [abs(x) ** x], -1)

    x = data.generator().uniform(-0.9, 0.9, 4096).astype(np.float32)
    whole, changed = np.asarray(run(x)), set()
    for shape in ((), (17, 7), (130, 7), (5, 3, 64)):
        size = int(np.prod(shape))
        found = np.vstack(
            [
                np.reshape(run(v.reshape(shape)), (size, -1))
                for v in x[: 900 // size * size or size].reshape(-1, size)
            ]
        )
        changed |= set(
            np.flatnonzero(
                (found.view(np.int32) != whole[: len(found)].view(np.int32)).any(0)
            ).tolist()
        )
    print([[*names, "pow"][at] for at in sorted(changed)])


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    for fault in faults(range(*map(int, sys.argv[1:]))):
        print(fault, flush=True)
