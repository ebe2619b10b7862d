"""The element-wise functions of `reproducible`: their true values, and their greatest errors."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from mpmath import mp

from jaxreduce._rewrite import elementwise


def _odd(function):
    return lambda x: mp.sign(x) * function(abs(x))


def _in_half_turns(function):
    return lambda *values: function(*values) / mp.pi


def _scaled_bessel(order):
    return lambda x: mp.besseli(order, x) * mp.exp(-abs(x))


# The true function, and the bound in ulps.
TRUTHS = {
    "exp": (mp.exp, 2),
    "expm1": (mp.expm1, 2),
    "log": (mp.ln, 2),
    "log1p": (mp.log1p, 2),
    "sin": (mp.sin, 2),
    "cos": (mp.cos, 2),
    "tan": (mp.tan, 2),
    "tanh": (mp.tanh, 2),
    "atan": (mp.atan, 2),
    "atan2": (mp.atan2, 2),
    "pow": (mp.power, 2),
    "erf": (mp.erf, 2),
    "exp2": (lambda x: mp.exp(x * mp.ln2), 2),
    "exp2m1": (lambda x: mp.expm1(x * mp.ln2), 3),
    "log2": (lambda x: mp.ln(x) / mp.ln2, 3),
    "log2p1": (lambda x: mp.log1p(x) / mp.ln2, 3),
    "logistic": (lambda x: 1 / (1 + mp.exp(-x)), 3),
    "cbrt": (_odd(mp.cbrt), 2),
    "sinh": (mp.sinh, 3),
    "cosh": (mp.cosh, 2),
    "asinh": (mp.asinh, 3),
    "acosh": (mp.acosh, 3),
    "atanh": (mp.atanh, 3),
    "asin": (mp.asin, 3),
    "acos": (mp.acos, 3),
    "sinpi": (mp.sinpi, 2),
    "cospi": (mp.cospi, 2),
    "tanpi": (lambda x: mp.sinpi(x) / mp.cospi(x) if mp.cospi(x) else mp.inf, 4),
    "asinpi": (_in_half_turns(mp.asin), 4),
    "acospi": (_in_half_turns(mp.acos), 4),
    "atanpi": (_in_half_turns(mp.atan), 3),
    "atan2pi": (_in_half_turns(mp.atan2), 3),
    "erfc": (lambda x: mp.erfc(min(max(x, -40), 40)), 6),
    "erf_inv": (lambda x: mp.erfinv(x) if abs(x) < 1 else mp.nan, 5),
    "lgamma": (lambda x: mp.loggamma(x).real if x > 0 or not mp.isint(x) else mp.inf, 6),
    "digamma": (lambda x: mp.digamma(x) if x > 0 or not mp.isint(x) else mp.nan, 6),
    "bessel_i0e": (_scaled_bessel(0), 8),
    "bessel_i1e": (_scaled_bessel(1), 8),
}
BINARY = ("atan2", "atan2pi", "pow")
# Reflection cancels near their negative zeros. There an ulp is that of this, if it is larger.
FLOORS = {"lgamma": 8.0, "digamma": 4.0}


def ours(name):
    """As `reproducible` rewrites the primitive, which an old JAX may lack."""
    return jax.jit(lambda *values: elementwise.elementary(name, *values))


def xlas(name):
    return getattr(lax, name, None)


def spread(dtype, count, seed=0):
    """Numbers of every size, more of them near 1, and some next to the multiples of pi / 2.

    They are made from integers and exact operations, so they are the same on every machine.
    """
    words = np.random.PCG64(seed).random_raw((3, count))
    info, kind = jnp.finfo(dtype), np.arange(count) % 8
    share = (words[0] >> np.uint64(11)).astype(np.float64) * 2.0**-53
    low = np.choose(kind, [info.minexp, -30, -4, -2, -1, -1, 0, 0])
    high = np.choose(kind, [info.maxexp, 30, 10, 3, 2, 0, 1, 1])
    exponent = low + (words[1] >> np.uint64(40)).astype(np.int64) % (high - low)
    x = np.ldexp(1 + share * (1 - 2.0**-7), exponent)
    x = np.where(kind == 6, (1 + np.floor(share * 999)) * (np.pi / 2), x)
    x = np.where(
        kind == 7, 1 + np.ldexp(share - 0.5, -(words[1] % np.uint64(info.nmant)).astype(int)), x
    )
    with np.errstate(over="ignore"):
        return np.where(words[2] % np.uint64(2), -x, x).astype(dtype)


def arguments(name, dtype, count):
    x = spread(dtype, count)
    if name not in BINARY:
        return (x,)
    y = np.roll(spread(dtype, count, 1), 1)[np.arange(count) * 9 // 8 % count]
    return (abs(x) if name == "pow" else x), y


def errors(name, found, values):
    """In ulps, where the true value is a normal number."""
    info, worst = jnp.finfo(found.dtype), []
    with mp.workprec(120):
        for y, *point in zip(
            *(np.asarray(v, np.float64).tolist() for v in (found, *values)), strict=True
        ):
            huge = name in ("exp", "expm1", "exp2", "exp2m1", "sinh", "cosh", "logistic")
            true = TRUTHS[name][0](*(mp.mpf(min(max(v, -2e3), 2e3) if huge else v) for v in point))
            if mp.im(true) or not float(info.tiny) * 1.01 < abs(true) < float(info.max) * 0.99:
                continue
            size = max(abs(true), FLOORS.get(name, 0) if point[0] < 0 else 0)
            ulp = mp.ldexp(1, int(mp.floor(mp.log(size, 2))) - info.nmant)
            worst.append((float(abs(y - true) / ulp) if y == y else np.inf, *point))
    return worst
