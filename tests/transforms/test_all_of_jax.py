"""Traces JAX's public functions, so that what a new version adds cannot be refused unnoticed."""

import inspect
import re
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import jax.scipy.cluster.vq
import jax.scipy.interpolate
import jax.scipy.optimize
import jax.scipy.spatial.transform
import numpy as np
import pytest
from jax import lax

import jaxreduce as jr
from jaxreduce import _compat

STATS = [module for module in vars(jax.scipy.stats).values() if inspect.ismodule(module)]
SCIPY = [
    getattr(jax.scipy, n) for n in ("fft", "integrate", "linalg", "ndimage", "signal", "special")
]
MODULES = [jnp, jnp.fft, jnp.linalg, lax, lax.linalg, jax.nn, jax.random, jax.scipy.stats]
MODULES += [*SCIPY, *STATS, jax.scipy.sparse.linalg, jax.scipy.cluster.vq]
# They touch files or settings, and trace nothing.
SKIPPED = re.compile("load|save.*|from.*|.*printoptions|.*_p")
M, V, Z = np.ones((4, 4), "f"), np.ones(4, "f"), np.ones((4, 4), "F")
KEY, IDS, SHAPE = jax.random.key(0), np.arange(4), (4,)
ARGUMENTS = [
    *((x,) * count for x in (M, V, M[0, 0], IDS) for count in range(1, 7)),
    *((x, other) for x in (M, V) for other in (V, 1, (0,), IDS, SHAPE, [1, 0])),
    *((KEY, *[V] * count) for count in range(4)),
    *[(KEY, SHAPE), (KEY, 4), (KEY, V, M), (KEY, SHAPE, 0, 4), (4,), (M, IDS, 1), (M, V, M)],
    *[(M, IDS, M), ((M, True), V), ((M, IDS), V), (V, V, V, M), (M, 1, 1), (V, V, M), (4, 4)],
]


def traced(function, arguments):
    """NumPy arrays are traced, and the other arguments are static."""
    leaves, tree = jax.tree.flatten(arguments)
    arrays = {at: x for at, x in enumerate(leaves) if isinstance(x, np.ndarray | np.generic)}

    def call(arrays):
        return function(*tree.unflatten((dict(enumerate(leaves)) | arrays).values()))

    try:
        return jax.make_jaxpr(call)(arrays)
    except Exception:
        return None


def kinds(jaxpr):
    """Each primitive, with the kinds of number that it takes."""
    for equation in jaxpr.eqns:
        yield (
            equation.primitive.name,
            *{
                np.dtype(v.aval.dtype).kind if jnp.issubdtype(v.aval.dtype, jnp.number) else ""
                for v in equation.invars
            },
        )
        yield from (kind for inner in _compat.jaxprs_in(equation) for kind in kinds(inner))


def refused_in(program):
    try:
        jax.eval_shape(jr.reproducible(jax.extend.core.jaxpr_as_fun(program)), *program.in_avals)
    except NotImplementedError as error:
        return set(re.findall(r"^  `(\S+)` at", str(error), re.M)) or {str(error)}
    return set()


def listed_in_the_manual():
    text = (Path(__file__).parents[2] / "docs" / "guide" / "science.md").read_text()
    table = text.split("<!-- refused -->")[1].split("<!-- end -->")[0]
    rows = [row.split("|")[1:3] for row in table.strip().splitlines()[2:]]
    return [{name for row in rows for name in re.findall(r"`([\w.]+)`", row[at])} for at in (0, 1)]


@pytest.mark.long
def test_the_manual_lists_what_is_refused():
    accepted, primitives, refused, present, reached = set(), set(), set(), set(), []
    warnings.simplefilter("ignore")
    for module in MODULES:
        for name in dir(module):
            function = None if name[0] == "_" else getattr(module, name)
            if not callable(function) or inspect.isclass(function) or SKIPPED.fullmatch(name):
                continue
            present.add(name)
            tries = ((arguments, traced(function, arguments)) for arguments in ARGUMENTS)
            arguments, program = next((pair for pair in tries if pair[1] is not None), ((), None))
            reached.append(program is not None)
            in_complex = tuple(Z if x is M else Z[0] if x is V else x for x in arguments)
            for each in filter(None, [program, program and traced(function, in_complex)]):
                if (own := set(kinds(each.jaxpr))) <= accepted:
                    continue
                found = refused_in(each)
                primitives |= found
                accepted |= set() if found else own
                refused |= {name} if found and each is program else set()
    assert sum(reached) > 0.85 * len(reached) > 700
    listed_primitives, listed_functions = listed_in_the_manual()
    assert (primitives - listed_primitives, refused) == (set(), listed_functions & present)
