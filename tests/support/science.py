"""Programs on other people's libraries, which know nothing of jaxreduce.

Each builder takes a size, and gives a function of one array and an argument for it. It imports
its library, so that only the programs that are used need theirs.
"""

from collections.abc import Callable
from typing import NamedTuple

import data
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Program(NamedTuple):
    build: Callable
    library: str
    has_gradient: bool
    tolerance: float  # against plain JAX in float64, as a share of the largest result


PROGRAMS = {}


def program(library="jax", has_gradient=True, tolerance=1e-9):
    def register(build):
        PROGRAMS[build.__name__] = Program(build, library, has_gradient, tolerance)
        return build

    return register


def normal(shape, seed=0):
    return data.normal(shape, jnp.result_type(float), seed)


@program("diffrax", tolerance=1e-6)
def neural_ode(size):
    import diffrax

    first, second = normal((size, size), 1) / size**0.5, normal((size, size), 2) / size**0.5

    def run(y0):
        term = diffrax.ODETerm(lambda t, y, _: second @ jnp.tanh(first @ y) - y * jnp.sin(t))
        steps = diffrax.PIDController(1e-5, 1e-7)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 4, 0.1, y0, stepsize_controller=steps, max_steps=256
        ).ys[0]

    return run, normal(size)


@program("diffrax", tolerance=1e-4)
def stiff_ode(size):
    """Diffusion with a cubic reaction, by an implicit method."""
    import diffrax

    def field(t, y, _):
        return 50 * (jnp.roll(y, 1) - 2 * y + jnp.roll(y, -1)) + y - y**3

    def run(y0):
        steps, solver = diffrax.PIDController(1e-4, 1e-6), diffrax.Kvaerno3()
        return diffrax.diffeqsolve(
            diffrax.ODETerm(field), solver, 0, 1, 0.01, y0, stepsize_controller=steps, max_steps=256
        ).ys[0]

    return run, normal(size)


@program("diffrax")
def stochastic_ode(size):
    import diffrax
    import lineax

    def run(y0):
        path = diffrax.VirtualBrownianTree(0, 1, 1e-2, (size,), jax.random.key(0))
        noise = diffrax.ControlTerm(lambda t, y, _: lineax.DiagonalLinearOperator(y / 4), path)
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: y - y**3), noise)
        return diffrax.diffeqsolve(terms, diffrax.Heun(), 0, 1, 0.02, y0, max_steps=64).ys[0]

    return run, normal(size)


def _iterative(size, solver, is_symmetric):
    import lineax

    a = normal((4 * size, 4 * size), 1) / (4 * size) ** 0.5
    a, tags = (a @ a.T, lineax.positive_semidefinite_tag) if is_symmetric else (a / 2, ())

    def run(b):
        operator = lineax.MatrixLinearOperator(a + jnp.diag(1 + b * b), tags)
        return lineax.linear_solve(operator, b, solver(1e-5, 1e-5)).value

    return run, normal(4 * size)


@program("lineax", tolerance=1e-5)
def conjugate_gradients(size):
    import lineax

    return _iterative(size, lineax.CG, is_symmetric=True)


@program("lineax", tolerance=1e-5)
def gmres(size):
    import lineax

    return _iterative(size, lineax.GMRES, is_symmetric=False)


@program("optimistix", tolerance=1e-4)
def bfgs(size):
    """A logistic regression."""
    import optimistix

    features = normal((8 * size, size), 1)

    def loss(w, prior):
        return jax.nn.softplus(features @ w).mean() + ((w - prior) ** 2).sum() / 20

    def run(prior):
        return optimistix.minimise(loss, optimistix.BFGS(1e-4, 1e-4), prior, prior).value

    return run, normal(size)


@program("optimistix", tolerance=1e-5)
def levenberg_marquardt(size):
    """Fits a damped wave."""
    import optimistix

    t = np.arange(16 * size) / (4 * size)

    def residuals(p, noise):
        true = 2 * jnp.exp(-t / 2) * jnp.cos(3 * t)
        return p[0] * jnp.exp(-p[1] * t) * jnp.cos(p[2] * t + p[3]) - true - noise / 10

    def run(noise):
        solver, start = optimistix.LevenbergMarquardt(1e-5, 1e-5), jnp.array([1, 1, 2.5, 0])
        return optimistix.least_squares(residuals, solver, start, noise).value

    return run, normal(16 * size)


@program("numpyro", has_gradient=False, tolerance=1e-5)
def numpyro_nuts(size):
    """A regression, with a dense mass matrix that the warm-up adapts."""
    import numpyro
    from numpyro import distributions, infer

    features = normal((16 * size, size), 1) / size

    def model(y):
        w = numpyro.sample("w", distributions.Normal(jnp.zeros(size), 1))
        scale = numpyro.sample("scale", distributions.Gamma(2.0, 2.0))
        numpyro.sample("y", distributions.Normal(features @ w, scale), obs=y)

    def run(y):
        kernel = infer.NUTS(model, dense_mass=True, max_tree_depth=4)
        chain = infer.MCMC(kernel, num_warmup=20, num_samples=5, progress_bar=False)
        chain.run(jax.random.key(0), y)
        return chain.get_samples()["w"]

    return run, normal(16 * size)


@program("blackjax", has_gradient=False, tolerance=1e-7)
def blackjax_nuts(size):
    import blackjax

    features = normal((16 * size, size), 1)
    inverse_mass = np.linalg.inv(features.T @ features / 4).round(6)

    def run(start):
        def density(w):
            return -jax.nn.softplus(features @ w).sum() - w @ w / 2

        sampler = blackjax.nuts(density, 0.3, (inverse_mass + inverse_mass.T) / 2)

        def step(state, key):
            state, _ = sampler.step(key, state)
            return state, state.position

        return lax.scan(step, sampler.init(start / 9), jax.random.split(jax.random.key(0), 20))[1]

    return run, normal(size)


@program()
def gaussian_process(size):
    """The log likelihood of its data, and a prediction."""
    x, y = normal(8 * size, 1), normal(8 * size, 2)

    def run(logs):
        length, height, noise = jnp.exp(logs / 4)
        kernel = height * jnp.exp(-(((x[:, None] - x) / length) ** 2))
        factor = jnp.linalg.cholesky(kernel + noise * jnp.eye(len(x)))
        weights = jax.scipy.linalg.cho_solve((factor, True), y)
        return jnp.append(kernel[:4] @ weights, -y @ weights / 2 - jnp.log(factor.diagonal()).sum())

    return run, normal(3)


@program()
def kalman_filter(size):
    moves, sees = normal((size, size), 1) / (2 * size**0.5), normal((size // 2, size), 2)

    def step(state, seen):
        mean, spread = moves @ state[0], moves @ state[1] @ moves.T + jnp.eye(size)
        surprise, expected = seen - sees @ mean, sees @ spread @ sees.T + jnp.eye(size // 2)
        gain = jnp.linalg.solve(expected, sees @ spread).T
        cost = surprise @ jnp.linalg.inv(expected) @ surprise + jnp.linalg.slogdet(expected)[1]
        return (mean + gain @ surprise, spread - gain @ sees @ spread), cost

    def run(observations):
        return lax.scan(step, (jnp.zeros(size), jnp.eye(size)), observations)[1]

    return run, normal((50, size // 2))


@program("mujoco", has_gradient=False, tolerance=1e-6)
def mjx_steps(size):
    """A double pendulum beside a ball that lands on the floor, in several worlds."""
    import mujoco
    from mujoco import mjx

    arm = '<joint axis="0 1 0"/><geom type="capsule" size=".02" fromto="0 0 0 .3 0 0" contype="0"/>'
    model = mjx.put_model(
        mujoco.MjModel.from_xml_string(f"""<mujoco><worldbody><geom type="plane" size="2 2 .1"/>
            <body pos="0 0 1">{arm}<body pos=".3 0 0">{arm}</body></body>
            <body pos="1 1 .101"><freejoint/><geom size=".1"/></body></worldbody></mujoco>""")
    )
    start = mjx.make_data(model)

    def world(speeds):
        state = start.replace(qvel=speeds / 4)
        return lax.fori_loop(0, 20, lambda _, state: mjx.step(model, state), state).qpos

    return jax.vmap(world), normal((size, 8))


@program()
def spectral_solver(size):
    """Two-dimensional turbulence, in vorticity form."""
    n = 4 * size
    kx, ky = jnp.meshgrid(jnp.fft.fftfreq(n, 1 / n), jnp.fft.rfftfreq(n, 1 / n), indexing="ij")
    squared = kx**2 + ky**2

    def step(w, _):
        stream = w / jnp.maximum(squared, 1)
        u, v, wx, wy = jnp.fft.irfft2(1j * jnp.stack([ky * stream, -kx * stream, kx * w, ky * w]))
        return (w - 0.01 * jnp.fft.rfft2(u * wx + v * wy)) * jnp.exp(-1e-4 * squared), None

    def run(vorticity):
        return jnp.fft.irfft2(lax.scan(step, jnp.fft.rfft2(vorticity), length=20)[0])

    return run, normal((n, n))
