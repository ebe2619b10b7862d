"""Seeded programs of element-wise operations and reductions, on a batch of rows."""

import json
import os

import data
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxreduce as jr

WIDTH = 7
MATRIX = data.normal((WIDTH, WIDTH))
UNARY = [jnp.tanh, jnp.sin, lax.erf, jax.nn.sigmoid, jax.nn.gelu, jax.nn.softplus, jnp.square]
STEPS = [
    *(lambda a, b, f=f: f(a) + b for f in UNARY),
    lambda a, b: a * b + 0.3,
    lambda a, b: a * 0.7 * 1.3 - b,
    lambda a, b: a / 3 + b / (abs(a) + 1) / 1.1,
    lambda a, b: a / jnp.sqrt((b * b).mean(-1, keepdims=True) + 0.1),
    lambda a, b: a * lax.rsqrt(b.var(-1, keepdims=True) + 0.1) + b,
    lambda a, b: jnp.exp(-abs(a)) + jnp.log(b**2 + 1) ** 3,
    lambda a, b: a[:, :1] / (abs(MATRIX[0, 0]) + 1) + b,
    lambda a, b: jax.nn.softmax(a) - jax.nn.log_softmax(b),
    lambda a, b: a @ MATRIX.astype(a.dtype) + jnp.cumsum(b, -1),
    lambda a, b: (a.astype(jnp.bfloat16) * 1.1 + 0.2).astype(a.dtype) * b,
    lambda a, b: ((a + 1j * b) * (b - 1j * a)).real.astype(a.dtype),
]


def program(seed, x):
    rng, values = data.generator(seed), [x, x[:, ::-1]]
    for at in rng.permutation(len(STEPS))[:9]:
        values.append(STEPS[at](values[-1], values[rng.integers(len(values))]).astype(x.dtype))
    return jnp.stack(values, 1)


def main():
    """Prints the seeds at which a row's bits change with its batch: with our line, and without."""
    changed = [], []
    for seed in range(60 if os.environ.get("JAXREDUCE_LONG_TESTS") else 4):
        x = data.normal(
            (130, WIDTH), [np.float32, jnp.bfloat16, np.float32, np.float16][seed % 4], seed
        )
        for seeds, transform in zip(changed, (jr.reproducible, lambda f: f), strict=True):
            run = jax.jit(transform(program), static_argnums=0)
            whole = np.asarray(run(seed, x))
            batches = (slice(at, at + size) for size in (1, 3, 17) for at in range(0, 100, 9))
            if (transform is jr.reproducible or not seeds) and any(
                np.asarray(run(seed, x[rows])).tobytes() != whole[rows].tobytes()
                for rows in batches
            ):
                seeds.append(seed)
    print(json.dumps(changed))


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
