"""Accumulators as users store them. Those in values/stored/ were written by past releases."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from jaxreduce import Accumulator

LARGEST = 2**31 - 1
# Each name is an op and the dtype of its terms. All have two outputs, and these terms for each.
TERMS = {
    "sum int32": [LARGEST, LARGEST],
    "sum int8": [-100, -100],
    "sum uint32": [7, 2**31],
    "sum bool": [True, True],
    "sum_squares int32": [LARGEST, 3],
    "sum_squares int16": [-300, 400],
    "mean int32": [LARGEST, -LARGEST + 2],
    "max int32": [-5, LARGEST],
    "max bfloat16": [1.5, -3],
    "sum float32": [3e8, 1, -3e8],
    "sum complex64": [3e8j, 1 + 1j, -3e8j],
    "mean float16": [1, 2],
    "l2_norm float32": [3, 4],
    "var float32": [1e7, 1e7 + 2],
    "sum int64": [2**40, 5],
    "std int64": [2**40, 2**40 + 6],
    "max float64": [1e300, 0],
    "sum float64": [1e300, 1, -1e300],
}


def names(x64):
    return [name for name in TERMS if x64 or not name.endswith(("int64", "float64"))]


def terms(name):
    return np.stack([np.array(TERMS[name], jnp.dtype(name.split()[1]))] * 2, 1)


def empty(name):
    return Accumulator.zeros_like(terms(name)[0], name.split()[0])


def write(folder):
    held = {name: empty(name).add(terms(name), 0) for name in names(jax.enable_x64.value)}
    folder.mkdir()
    (folder / "jax.pickle").write_bytes(pickle.dumps(held))
    (folder / "numpy.pickle").write_bytes(pickle.dumps(jax.device_get(held)))
    leaves = {jax.tree_util.keystr(path): v for path, v in jax.tree.leaves_with_path(held)}
    np.savez_compressed(folder / "leaves.npz", **leaves)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", held)
