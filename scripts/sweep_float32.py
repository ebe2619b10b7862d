"""Prints the greatest error, in ulps, of reproducible's float32 functions over all 2^32 inputs.

The reference is XLA's function in float64. Results that are not normal numbers must be the
reference's, with subnormals as zeros. Name some functions to sweep only those.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxreduce as jr

NAMES = "exp expm1 log log1p sin cos tan tanh atan erf"
CHUNK = 1 << 20
INFO = jnp.finfo(np.float32)


def worst_error(name: str) -> tuple[float, float]:
    """The error, and an input that has it."""
    function = getattr(lax, name)

    @jax.jit
    def in_chunk(first: Array) -> tuple[Array, Array]:
        x = lax.bitcast_convert_type(first + lax.iota(np.uint32, CHUNK), np.float32)
        found, true = jr.reproducible(function)(x), function(x.astype(np.float64))
        binade = lax.bitcast_convert_type(true, np.uint64) & np.uint64(0x7FF << 52)
        error = abs(found - true) / (lax.bitcast_convert_type(binade, np.float64) * INFO.eps)
        is_flushed = (found == 0) & (abs(true) < float(INFO.tiny) * (1 + 2 * float(INFO.eps)))
        is_same = (found == true.astype(np.float32)) & ~jnp.isfinite(found)
        error = jnp.where(is_flushed | is_same | jnp.isnan(found) & jnp.isnan(true), 0, error)
        error = jnp.nan_to_num(error, nan=np.inf)
        return jr.max(error), x[jr.argmax(error)]

    chunks = (in_chunk(np.uint32(first)) for first in range(0, 1 << 32, CHUNK))
    return max((float(error), float(x)) for error, x in chunks)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name in sys.argv[1:] or NAMES.split():
        print("{:8} {:.2f} at {:.9g}".format(name, *worst_error(name)), flush=True)
