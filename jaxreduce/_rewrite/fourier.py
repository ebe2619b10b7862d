"""Fourier transforms, by steps that depend on the length alone.

A length is split into two factors near its root, so most steps run along long rows of memory. An
array has the shape (2, ..., n, width), with its real and imaginary parts first. The transform is
along n.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._elementary.coefficients import TWO_OVER_PI
from jaxreduce._functions.matmul import dot_general
from jaxreduce._lowering import specs
from jaxreduce._primitives.stored import stored
from jaxreduce._rewrite.elementwise import computed, divide, operand, rounded

LONGEST_BUTTERFLY, LONGEST_PRODUCT = 5, 128  # a longer prime becomes a convolution
PLACES = 128  # of the whole numbers that hold the roots of unity


@functools.lru_cache(16)
def _roots(n: int) -> np.ndarray:
    """The parts of exp(-2 pi i k / n). Python's integers make them the same on every machine."""
    angle, term, step = (4 << 1280 + PLACES) // (TWO_OVER_PI * n), 1 << PLACES, [0, 0]
    for k in range(100):
        step[k % 2] += term if k % 4 in (0, 3) else -term
        term = term * angle // (k + 1) >> PLACES

    def times_step(a: Any, b: Any) -> list[Any]:
        return [a * step[0] - b * step[1] >> PLACES, a * step[1] + b * step[0] >> PLACES]

    table: np.ndarray = np.array([[1 << PLACES], [0]], object)
    while table.shape[1] < n:
        table = np.hstack([table, times_step(*table[:, : n - table.shape[1]])])
        step = times_step(*step)
    # Their last places are dropped, so that a zero is one.
    return (table + (1 << 47) >> 48).astype(np.float64) * 2.0 ** (48 - PLACES)


def _constant(table: np.ndarray, like: Array) -> Array:
    return specs.vary_alike([stored(jnp.asarray(table, like.dtype)), like])[0]


def _as_matrix(parts: Any) -> Any:
    """What multiplies a pair of real and imaginary parts as this complex number does."""
    stack: Any = np.stack if isinstance(parts, np.ndarray) else jnp.stack
    return stack([stack([parts[0], -parts[1]]), parts[::-1]])


def _combined(weights: Sequence[Array], terms: Sequence[Array], is_exact: bool = False) -> Array:
    """The sum of their products, by pairs. An exact product may be fused with an addition."""

    def times(weight: Array, x: Array) -> Array:
        product = x * lax.expand_dims(weight, [*range(1, x.ndim - weight.ndim), x.ndim - 1])
        return product if is_exact else rounded(product, inexact=True)

    sums = [*map(times, weights, terms)]
    while sums[1:]:
        sums = [operand(functools.reduce(lax.add, sums[i : i + 2])) for i in range(0, len(sums), 2)]
    return stored(sums[0])


def _rotated(x: Array, factors: Array) -> Array:
    """Times complex numbers, given as matrices, for the axes before its last."""
    return _combined([factors[:, 0], factors[:, 1]], [x[:1], x[1:]])


def _directly(x: Array) -> Array:
    n = x.shape[-2]
    matrix = _constant(_as_matrix(_roots(n)[:, np.outer(range(n), range(n)) % n]), x)
    if n > LONGEST_BUTTERFLY:
        found = dot_general(matrix, x, (([1, 3], [0, x.ndim - 2]), ([], [])))
        return jnp.moveaxis(operand(found), 1, -2)
    # The terms that are half a turn apart come side by side, so they cancel first.
    places = [(part, j) for part in range(2) for j in ([0, 2, 1, 3] if n == 4 else range(n))]
    terms = [x[part : part + 1, ..., j : j + 1, :] for part, j in places]
    return _combined([matrix[:, part, :, j] for part, j in places], terms, is_exact=n in (2, 4))


def _by_convolution(x: Array) -> Array:
    """Bluestein's way: jk = (j^2 + k^2 - (k - j)^2) / 2."""
    n, size = x.shape[-2], 1 << (2 * x.shape[-2] - 2).bit_length()
    chirp = _roots(2 * n)[:, np.arange(n, dtype=np.int64) ** 2 % (2 * n)]
    around = np.hstack([chirp, np.zeros((2, size - 2 * n + 1)), chirp[:, :0:-1]]) * [[1], [-1]]
    response = _as_matrix(_transform(_constant(around[..., None] / size, x))[..., 0])
    factors = _constant(_as_matrix(chirp), x)
    padded = jnp.pad(_rotated(x, factors), [*[(0, 0)] * (x.ndim - 2), (0, size - n), (0, 0)])
    spectrum = _rotated(_transform(padded), response)
    return _rotated(_transform(spectrum[::-1])[::-1, ..., :n, :], factors)


def _transform(x: Array) -> Array:
    *batch, n, width = x.shape
    divisors = [d for d in range(2, math.isqrt(n) + 1) if n % d == 0]
    if n <= LONGEST_BUTTERFLY or not divisors:
        return x if n == 1 else (_directly if n <= LONGEST_PRODUCT else _by_convolution)(x)
    # A factor of 2 costs a step, as one of 4 does, so twos stay in pairs.
    rows = max(divisors, key=lambda d: ((d & -d).bit_length() % 2, d))
    columns = n // rows
    x = _transform(x.reshape(*batch, rows, columns * width)).reshape(*batch, rows, columns, width)
    twiddles = _roots(n)[:, np.outer(range(columns), range(rows))]
    x = _rotated(x.swapaxes(-3, -2), _constant(_as_matrix(twiddles), x))
    return _transform(x.reshape(*batch, columns, rows * width)).reshape(*batch, n, width)


def _along(x: Array, axis: int, is_inverse: bool) -> Array:
    """The inverse transform is the other one with the two parts exchanged."""
    turn, rows = -1 if is_inverse else 1, (*x.shape[: axis + 1], math.prod(x.shape[axis + 1 :]))
    return _transform(stored(x[::turn].reshape(rows))).reshape(x.shape)[::turn]


def _of_reals(x: Array) -> Array:
    """Half the spectrum of an even count of reals. Each two of them are one complex number."""
    half = x.shape[-1] // 2
    z = _along(jnp.moveaxis(x.reshape(*x.shape[:-1], half, 2), -1, 0), x.ndim, False)
    z = jnp.concatenate([z, z[..., :1]], -1)[..., None]
    cosine, sine = _roots(2 * half)[:, : half + 1]
    own, mirrored = (_as_matrix(np.stack([1 + s * sine, -s * cosine]) / 2) for s in (1, -1))
    weights = _constant(np.stack([own[:, 0], own[:, 1], mirrored[:, 0], -mirrored[:, 1]]), x)
    back = z[..., ::-1, :]
    return _combined([*weights], [z[:1], z[1:], back[:1], back[1:]])[..., 0]


def _mirrored(x: Array, n: int) -> Array:
    """The whole spectrum of n real numbers, from its first half."""
    real, imaginary = x[..., : n // 2 + 1]
    place = lax.broadcasted_iota(np.int32, imaginary.shape, imaginary.ndim - 1)
    imaginary = jnp.where((place == 0) | (2 * place == n), 0, imaginary)
    back = jnp.stack([real, -imaginary])[..., (n - 1) // 2 : 0 : -1]
    return jnp.concatenate([jnp.stack([real, imaginary]), back], -1)


def fft(out: Any, z: Array, *, fft_type: Any, fft_lengths: Sequence[int]) -> Array:
    if not z.size:
        return jnp.zeros_like(z, out.dtype, out.shape)
    x, is_inverse = operand(jnp.stack([z.real, z.imag])), fft_type.name in ("IFFT", "IRFFT")
    axes, last = range(x.ndim - len(fft_lengths), x.ndim), x.ndim - 1
    for axis in axes if is_inverse else reversed(axes):
        x = _mirrored(x, fft_lengths[-1]) if (fft_type.name, axis) == ("IRFFT", last) else x
        is_real = (fft_type.name, axis, fft_lengths[-1] % 2) == ("RFFT", last, 0)
        x = _of_reals(x[0]) if is_real else _along(x, axis, is_inverse)
        x = x[..., : out.shape[-1]] if axis == last else x
    if is_inverse:
        x = computed(divide, x, stored(jnp.asarray(math.prod(fft_lengths), x.dtype)))
    # A move between devices may have changed the sign of a zero.
    x = rounded(jnp.where(x == 0, 0, x))
    return x[0] if fft_type.name == "IRFFT" else lax.complex(x[0], x[1])
