"""Trains a classifier on scikit-learn's digits, with our reductions under jit, vmap and grad."""

import jax
import jax.numpy as jnp
from jax import Array
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxreduce as jr

Parameters = dict[str, Array]


def logits(parameters: Parameters, image: Array) -> Array:
    mean, variance = jr.mean_var(image)
    pixels = (image - mean) / jnp.sqrt(variance)
    return jr.vecdot(parameters["weights"], pixels) + parameters["bias"]


def loss(parameters: Parameters, images: Array, labels: Array) -> Array:
    losses = jr.cross_entropy(jax.vmap(logits, (None, 0))(parameters, images), labels)
    return jr.mean(losses) + 1e-4 * jr.sum_squares(parameters["weights"])


@jax.jit
def step(parameters: Parameters, images: Array, labels: Array) -> Parameters:
    gradient = jax.grad(loss)(parameters, images, labels)
    return jax.tree.map(lambda p, g: p - 0.5 * g, parameters, gradient)


def gradient_error(parameters: Parameters, images: Array, labels: Array) -> float:
    """The relative gap between the gradient's norm and a central difference along it."""
    with jax.enable_x64(True):
        parameters, images = jax.tree.map(lambda x: x.astype(jnp.float64), (parameters, images))
        gradient = jax.grad(loss)(parameters, images, labels)
        norm, distance = jr.global_norm(gradient), 1e-4
        ahead, behind = (
            loss(
                jax.tree.map(lambda p, g, d=d: p + d * g / norm, parameters, gradient),
                images,
                labels,
            )
            for d in (distance, -distance)
        )
        return float(abs((ahead - behind) / (2 * distance) / norm - 1))


def main() -> None:
    split = train_test_split(*load_digits(return_X_y=True), random_state=0)
    images, test_images, labels, test_labels = map(jnp.asarray, split)
    parameters = {"weights": jnp.zeros((10, 64)), "bias": jnp.zeros(10)}
    for _ in range(300):
        parameters = step(parameters, images, labels)
    guesses = jr.argmax(jax.vmap(logits, (None, 0))(parameters, test_images), -1)
    print(f"test accuracy: {jr.mean(guesses == test_labels):.3f}")
    print(f"gradient against finite differences: {gradient_error(parameters, images, labels):.1e}")


if __name__ == "__main__":
    main()
