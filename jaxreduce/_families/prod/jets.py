"""Higher derivatives of cofactors, by multiplying polynomials. Nothing divides or cancels.

With k directions v, a factor becomes x + v_1 e_1 + ... + v_k e_k, where each e squares to zero. The
derivative of a product is then its coefficient of e_1 ... e_k. A jet holds a coefficient for each
subset of the e, numbered by its bits, as a mantissa and an exponent.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._primitives.elementwise import keep, ldexp, split


class Jets(NamedTuple):
    """[subsets, rows, columns]."""

    mantissa: Array
    exponent: Array


def _multiply(a: Jets, b: Jets) -> Jets:
    whole, part = np.indices((len(a.mantissa),) * 2)
    within = jnp.asarray(part & ~whole == 0)[..., None, None]
    mantissa = keep(within, a.mantissa[part] * b.mantissa[whole ^ part])
    lowest = jnp.finfo(a.exponent.dtype).min
    exponent = keep(mantissa != 0, a.exponent[part] + b.exponent[whole ^ part], lowest)
    top = exponent.max(1)
    total, excess = split(ldexp(mantissa, exponent - top[:, None]).sum(1))
    return Jets(total, keep(total != 0, top + excess))


def _products_before(factors: Jets, ids: Array) -> Jets:
    """For each row, the product of the earlier rows with its id."""
    one = (np.arange(len(factors.mantissa)) == 0).astype(factors.mantissa.dtype)[:, None, None]
    rows = lax.iota(np.int32, ids.shape[0])

    def earlier(jets: Jets, by: Array | int) -> Jets:
        source = jnp.maximum(rows - by, 0)
        exists = ((rows >= by) & (ids[source] == ids))[None, :, None]
        return Jets(
            keep(exists, jets.mantissa[:, source], one), keep(exists, jets.exponent[:, source])
        )

    def double(carry: tuple[Array, Jets]) -> tuple[Array, Jets]:
        span, jets = carry
        return 2 * span, _multiply(jets, earlier(jets, span))

    start = (jnp.int32(1), earlier(factors, 1))
    return lax.while_loop(lambda carry: carry[0] < ids.shape[0], double, start)[1]


def product_of_others(x: Array, directions: Sequence[Array], ids: Array) -> Array:
    """The derivative of each row's cofactor along all the directions. Equal ids are neighbours."""
    given = {0: x} | {1 << bit: v for bit, v in enumerate(directions)}
    subsets = range(2 ** len(directions))
    factors = Jets(*split(jnp.stack([given.get(s, jnp.zeros_like(x)) for s in subsets])))

    def flipped(jets: Jets) -> Jets:
        return jax.tree.map(lambda v: v[:, ::-1], jets)

    after = flipped(_products_before(flipped(factors), ids[::-1]))
    others = _multiply(_products_before(factors, ids), after)
    return ldexp(others.mantissa[-1], others.exponent[-1])
