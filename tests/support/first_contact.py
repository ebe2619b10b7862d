"""One call of every function, by family, for comparing back ends."""

import collections
import pickle
from pathlib import Path

import catalogue
import data
import jax
import numpy as np

import jaxreduce as jr
from jaxreduce import _reference

PROMISES = {name: promise for names, _, promise in _reference.FUNCTIONS for name in names.split()}

FAMILIES = collections.defaultdict(list)
for _case in catalogue.CASES:
    FAMILIES[getattr(jr, _case.name).__module__.split(".")[-1].strip("_")].append(_case)


def results(family, compiler_options=None):
    """By a label and whether the bits are promised. Three calls bring new data to one program."""
    found = {}
    for case in FAMILIES[family]:

        def run(x, case=case):
            def loss(x):
                return sum(v.ravel()[::3].sum() for v in jax.tree.leaves(case(x)))

            return [case(x, 0), case(x, 1)], jax.grad(loss)(x) if case.formula else None

        program = jax.jit(run, compiler_options=compiler_options)
        calls = [program(1 + data.normal((37, 130), seed=seed) / 8) for seed in range(3)]
        values, gradients = (jax.tree.leaves(part) for part in zip(*calls, strict=True))
        is_fixed = PROMISES.get(case.name) in ("exact", "selects", "repeats")
        found[str(case), is_fixed and str(case) != "logsumexp weighted"] = [
            *map(np.asarray, values)
        ]
        found[f"the gradient of {case}", False] = [*map(np.asarray, gradients)]
    return found


def save(family, path):
    Path(path).write_bytes(pickle.dumps(results(family)))
