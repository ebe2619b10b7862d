"""Hashes of what `reproducible` computes, which must be the same on every machine and every JAX.

`python tests/support/hashes.py [GROUP ...]` prints the names of those that differ from the stored
ones. They prove sameness; other tests prove the values. `--write` stores them anew, and `--export`
makes the training programs, which must be done on the oldest JAX.
"""

import functools
import hashlib
import json
import lzma
import sys
from pathlib import Path

import elementary
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxreduce as jr
from jaxreduce._elementary import FUNCTIONS
from jaxreduce._rewrite import complex_functions, elementwise

FOLDER = Path(__file__).parents[1] / "backends" / "anywhere"
COUNT = 2003


def operands(dtype):
    """Every pair of special numbers, and then numbers of every size."""
    info = jnp.finfo(dtype)
    tiny, least = float(info.tiny), float(info.smallest_subnormal)
    special = [0, least, tiny - least, tiny, tiny * 1.5, 0.5, 1 - float(info.epsneg), 1, 2, 3]
    special = np.array([*special, float(info.max), np.inf, np.nan], dtype)
    pairs = np.meshgrid(*[np.concatenate([special, -special])] * 2)
    others = elementary.arguments("atan2", dtype, COUNT)
    return [np.concatenate([a.ravel(), b]) for a, b in zip(pairs, others, strict=True)]


def uniform(shape, dtype, seed=0):
    words = np.random.PCG64(seed).random_raw((2, *shape)) >> np.uint64(11)
    real, imaginary = words.astype(np.float64) * 2.0**-52 - 1
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def functions(dtype):
    """An old JAX lacks some of the primitives, so this calls what they are rewritten to."""

    def run(x, y):
        given = {name: (x, y)[: 1 + (name in elementary.BINARY)] for name in FUNCTIONS}
        return {name: elementwise.elementary(name, *values) for name, values in given.items()}

    return jax.jit(run)(*operands(dtype))


def arithmetic(dtype):
    def run(x, y, wide):
        return {
            **{
                name: getattr(lax, name)(x, y) for name in ("add", "mul", "div", "rem", "max", "lt")
            },
            **{name: getattr(lax, name)(x) for name in ("sqrt", "rsqrt", "floor", "sign")},
            "a product and a sum": x * y + x,
            "a negative power": lax.integer_pow(x, -3),
            "narrowing": [x.astype(np.float32).astype(dtype) for x in wide],
        }

    wide = [operands(np.float32)[0], operands(dtype)[0]]
    return jax.jit(jr.reproducible(run))(*operands(dtype), wide)


def reductions(dtype):
    def run(x):
        names = "sum var l2_norm l3_norm prod cumsum logsumexp softmax log_softmax"
        found = {name: getattr(jr, name)(x, axis=1) for name in names.split()}
        for name in ("var", "l2_norm", "max", "logsumexp"):
            pull_back = jax.vjp(functools.partial(getattr(jr, name), axis=1), x)[1]
            found[f"the gradient of {name}"] = pull_back(x[:, 0])
        return found | {"cumprod": lax.cumprod(x, 1), "dot": lax.dot(x, x.T)}

    return jax.jit(jr.reproducible(run))(uniform((37, 45), dtype) * dtype(4))


def compositions(dtype):
    def run(a, z, x, y):
        w, solve = lax.complex(x, y), lax.linalg.triangular_solve
        known = [name for name in complex_functions.FUNCTIONS if name not in ("div", "pow")]
        return {
            **{
                name: getattr(lax, name)(w)
                for name in known
                if not name.startswith(("exp2", "log2"))
            },
            "div": lax.div(w, w[::-1]),
            "pow": lax.pow(w, w[::-1]),
            "cholesky": lax.linalg.cholesky(lax.dot(a, a.T), symmetrize_input=False),
            "triangular_solve": solve(z, z[::-1], lower=True),
            "lu": lax.linalg.lu(a),
            "qr": lax.linalg.qr(z[:, :5], full_matrices=False),
            "fft": [lax.fft(z.ravel()[:n], lax.FftType.FFT, (n,)) for n in (131, 840)],
            "polygamma": lax.polygamma(jnp.ones_like(x), x),
        }

    matrices = uniform((32, 32), dtype), uniform((32, 32), jnp.result_type(dtype, 1j))
    return jax.jit(jr.reproducible(run))(*matrices, *operands(dtype))


def training(model):
    program = jax.export.deserialize(
        bytearray(lzma.decompress((FOLDER / f"{model}.xz").read_bytes()))
    )
    return dict(zip(("weights", "losses"), jax.jit(program.call)(), strict=True))


def export(model):
    """100 steps, since a difference may take many to reach a rounding."""
    import flax_models

    step, state, batch = getattr(flax_models, model)(np.float32)
    leaves, tree = jax.tree.flatten(state)

    def flat_step(leaves, _):
        state, loss = step(tree.unflatten(leaves), batch)
        return jax.tree.leaves(state), loss

    def run():
        found, losses = lax.scan(flat_step, leaves, length=100)
        return jnp.concatenate([x.ravel() for x in found if x.dtype == np.float32]), losses

    settings = {"platforms": ("cpu", "cuda"), "disabled_checks": jr.export_checks()}
    exported = jax.export.export(jax.jit(jr.reproducible(run)), **settings)()
    (FOLDER / f"{model}.xz").write_bytes(lzma.compress(exported.serialize()))


FLOATS, MODELS = (np.float32, np.float64, jnp.bfloat16, np.float16), ("transformer", "network")
GROUPS = {
    f"{group.__name__}-{getattr(case, '__name__', case)}": functools.partial(group, case)
    for group, cases in {
        functions: FLOATS,
        arithmetic: FLOATS,
        reductions: FLOATS,
        compositions: FLOATS[:2],
        training: MODELS,
    }.items()
    for case in cases
}


def hashes_of(group):
    def digest(arrays):
        data = b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(arrays))
        return hashlib.sha256(data).hexdigest()[:12]

    with jax.enable_x64(group.endswith("float64")):
        return {name: digest(arrays) for name, arrays in GROUPS[group]().items()}


def changed(groups):
    stored = json.loads((FOLDER / "hashes.json").read_text())
    for group in groups:
        found = hashes_of(group)
        names = sorted({*found, *stored[group]})
        yield from (f"{group}: {n}" for n in names if found.get(n) != stored[group].get(n))


if __name__ == "__main__":
    if sys.argv[1:] == ["--export"]:
        for model in MODELS:
            export(model)
    elif sys.argv[1:] == ["--write"]:
        every = {group: hashes_of(group) for group in GROUPS}
        (FOLDER / "hashes.json").write_text(json.dumps(every, indent=1) + "\n")
    else:
        differing = []
        for group in sys.argv[1:] or GROUPS:
            differing += (own := [*changed([group])])
            print(own or f"{group} holds", flush=True)
        sys.exit(bool(differing))
