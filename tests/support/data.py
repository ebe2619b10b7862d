"""Seeded inputs."""

import jax.numpy as jnp
import numpy as np

# (shape, axis): one or more for each kind of kernel, with tails on every side.
LAYOUTS = [
    ((1003,), None),
    ((5, 777), 1),
    ((37, 130), 1),
    ((301, 3), 1),
    ((70, 8), 1),
    ((35, 67), 1),
    ((333, 3), 0),
    ((150, 20), 0),
    ((41, 300), 0),
    ((4, 50, 19), 1),
    ((90, 4, 3), 1),
    ((3, 5, 2, 150), (0, 2, 3)),
    ((70, 6, 5), (0, 2)),
    ((3, 4, 5, 6, 2), (1, 3)),
]


def generator(seed=0):
    return np.random.default_rng(seed)


def normal(shape, dtype=np.float32, seed=0):
    rng = generator(seed)
    if np.dtype(dtype).kind == "c":
        return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)
    return rng.normal(size=shape).astype(dtype)


def full_range(shape, dtype, seed=0):
    """Finite values whose exponents are uniform over the format, subnormals included."""
    rng, info = generator(seed), jnp.finfo(dtype)
    exponents = rng.integers(info.minexp - info.nmant, info.maxexp, shape)
    return np.ldexp(rng.uniform(1, 1.99, shape) * rng.choice([-1, 1], shape), exponents).astype(
        dtype
    )


def cancelling(shape, axis, dtype, seed=0):
    """Full-range values of which all but a few small ones cancel along `axis`."""
    axis = int(np.atleast_1d(0 if axis is None else axis)[-1])
    x = np.moveaxis(full_range(shape, dtype, seed), axis, 0).copy()
    pairs = (len(x) - 1) // 2
    x[pairs + 1 : 2 * pairs + 1] = -x[:pairs]
    x[pairs] = (normal(x[pairs].shape, np.float64, seed) / 1024).astype(dtype)
    x[2 * pairs + 1 :] = 0
    return np.moveaxis(x, 0, axis)


def of_any_dtype(shape, dtype, seed=0):
    """Small whole numbers, which every dtype holds and every order of work adds up exactly."""
    rng = generator(seed)
    low = 0 if np.dtype(dtype).kind in "bu" else -3
    values = rng.integers(low, 2 if np.dtype(dtype).kind == "b" else 4, shape)
    return (
        values + 1j * rng.integers(-3, 4, shape) if np.dtype(dtype).kind == "c" else values
    ).astype(dtype)


def mask(shape, seed=1):
    return generator(seed).random(shape) < 0.7
