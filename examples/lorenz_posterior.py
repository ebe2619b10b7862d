"""Samples the parameters of Lorenz's chaotic system from noisy observations of one orbit.

The chain magnifies any change in a last bit. With `jr.reproducible` it has one hash everywhere.
It is Metropolis's sampler, with steps that are shaped by the Cholesky factor of the curvature.
"""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxreduce as jr

TRUTH, NOISE, DT = np.float32([10, 28, 8 / 3]), 0.5, 0.01


def orbit(parameters: Array) -> Array:
    """Three units of time, by the midpoint rule."""
    sigma, rho, beta = parameters

    def velocity(point: Array) -> Array:
        x, y, z = point
        return jnp.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z])

    def step(point: Array, _: None) -> tuple[Array, Array]:
        return point + DT * velocity(point + DT / 2 * velocity(point)), point

    return lax.scan(step, jnp.array([-8.0, 7.0, 27.0]), length=300)[1][::10].ravel()


def chain(key: Array) -> Array:
    noise_key, step_key, choice_key = jax.random.split(key, 3)
    seen = orbit(TRUTH) + NOISE * jax.random.normal(noise_key, (90,))
    slopes = jax.jacfwd(orbit)(TRUTH) / NOISE
    shape = jnp.linalg.cholesky(jnp.linalg.inv(slopes.T @ slopes))

    def log_density(parameters: Array) -> Array:
        return -jnp.sum(((orbit(parameters) - seen) / NOISE) ** 2) / 2

    def step(state: tuple[Array, Array], draws: tuple[Array, Array]) -> tuple:
        proposal = state[0] + 1.3 * shape @ draws[0]
        density = log_density(proposal)
        state = lax.cond(draws[1] > state[1] - density, lambda: (proposal, density), lambda: state)
        return state, state[0]

    draws = jax.random.normal(step_key, (4000, 3)), jax.random.exponential(choice_key, (4000,))
    return lax.scan(step, (jnp.asarray(TRUTH), log_density(TRUTH)), draws)[1]


if __name__ == "__main__":
    for name, run in (("reproducible", jr.reproducible(chain)), ("plain JAX", chain)):
        samples = jax.jit(run)(jax.random.key(0))
        digest = hashlib.sha256(np.asarray(samples).tobytes()).hexdigest()[:8]
        means = zip(("sigma", "rho", "beta"), *jr.mean_var(samples, 0), strict=True)
        print(
            f"{name:12} {digest}",
            *(f"{n} = {m:.2f} ± {v**0.5:.2f}" for n, m, v in means),
            sep="   ",
        )
