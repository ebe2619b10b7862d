"""Checks derivatives against finite differences, in one compiled program."""

import data
import jax
import numpy as np
from numpy.testing import assert_allclose

STEP = 1e-5


def _like(tree, seed):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        [np.asarray(data.normal(x.shape, x.dtype, seed + i)) for i, x in enumerate(leaves)]
    )


def _pairing(a, b):
    return sum(np.sum(x * y).real for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True))


def check_derivatives(function, *arguments, order=2):
    """Every mix of forward and reverse mode, up to `order`, in double precision."""
    direction = _like(arguments, 100)

    def with_derivatives(f):
        def run(*arguments):
            value, pull_back = jax.vjp(f, *arguments)
            return value, jax.jvp(f, arguments, direction)[1], pull_back(_like(value, 200))

        return run

    for _ in range(order):
        function = with_derivatives(function)
    program = jax.jit(function)
    here, ahead, behind = (
        jax.device_get(program(*jax.tree.map(lambda x, v, s=s: x + s * v, arguments, direction)))
        for s in (0, STEP, -STEP)
    )
    for _ in range(order):
        (here, tangent, cotangent), ahead, behind = here, ahead[0], behind[0]
        slope = jax.tree.map(lambda a, b: (a - b) / (2 * STEP), ahead, behind)
        jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5, 1e-5, False), tangent, slope)
        pairings = _pairing(cotangent, direction), _pairing(_like(here, 200), tangent)
        assert_allclose(*pairings, 1e-10, 1e-10, False)
