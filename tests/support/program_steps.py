"""The steps that random programs are made of. Each takes two batches of rows, and gives another.

Row i of the result depends on row i of the operands alone. `on` is a `Domain`.
"""

from typing import NamedTuple

import catalogue
import data
import jax
import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint, lax

import jaxreduce as jr

WIDTH = 5
MATRIX, IDS = data.normal((WIDTH, WIDTH)) / 2, np.int32([3, 0, 3, 3, 1])


class Domain(NamedTuple):
    safe: bool  # arguments are moved to where a function is smooth
    ours: bool  # our functions are called, and not their twins in JAX

    def unit(self, a):
        return a / (1 + a * a) if self.safe else a

    def large(self, a):
        return 2 + self.unit(a) if self.safe else a


def _known(names):
    """Some exist only in the newest JAX."""
    return [name for name in names.split() if hasattr(lax, name)]


def _unary(name, domain):
    return lambda a, b, on: getattr(lax, name)(getattr(on, domain)(a))


def _catalogued(case):
    def step(a, b, on):
        function = case.ours if on.ours else case.twin
        found = jax.vmap(lambda *rows: case(jnp.stack(rows), function=function))(on.large(a), b)
        first = jax.tree.leaves(found)[0].reshape(len(a), -1)
        return jnp.stack([first[:, at % first.shape[1]] for at in range(WIDTH)], 1)

    return step


def _pool(a, start, operator):
    return lax.reduce_window(a, np.array(start, a.dtype), operator, (1, 3), (1, 1), "SAME")


def _pool_gradient(a, b, on):
    return jax.vjp(lambda v: _pool(v, -np.inf, lax.max), lax.stop_gradient(a))[1](b)[0]


def _rows(function):
    return lambda a, b, on: jax.vmap(function)(a, b)


def _index(row):
    return jnp.argmax(row).astype(np.int32)


@jax.custom_vjp
def _clipped_gradient(a):
    return a


_clipped_gradient.defvjp(lambda a: (a, None), lambda _, g: (jnp.tanh(g),))


def _noise(dtype):
    key, _ = jax.random.split(jax.random.fold_in(jax.random.key(0), 1))
    return jax.random.uniform(key, (1, WIDTH), dtype) + 0.5


def _loop(a, b, on):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * 0.3 + b), (0, a))[1]


def _at_least_single(a):
    return a.astype(jnp.promote_types(a.dtype, np.float32))


def _complex(a, b, on):
    z = lax.complex(*map(_at_least_single, (a, b)))
    return ((z * z.conj() + z * z).real - jnp.cumsum(z * 1j, 1).imag).astype(a.dtype)


_NEWEST = {
    "atan2pi": lambda a, b, on: lax.atan2pi(a, on.large(b)),
    "tanpi": lambda a, b, on: lax.tanpi(on.unit(a) / 2),
    "fma": lambda a, b, on: lax.fma(*map(_at_least_single, (a, b, a))),  # XLA has no narrower one
    "fmuladd": lambda a, b, on: lax.fmuladd(*map(_at_least_single, (a, b, a))),
}
FUNCTIONS = {
    **{
        name: _unary(name, "unit")
        for name in _known(
            """acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cos cosh cospi
            erf erf_inv erfc exp exp2 exp2m1 expm1 log1p log2p1 logistic sin sinh sinpi tan tanh"""
        )
    },
    **{name: _unary(name, "large") for name in _known("acosh cbrt log log2")},
}
# These have derivatives of the first and the second order, in both modes.
SMOOTH = {
    **FUNCTIONS,
    **{name: _unary(name, "unit") for name in _known("abs neg one_minus_square square")},
    **{name: _unary(name, "large") for name in ("rsqrt", "sqrt")},
    "polyval": lambda a, b, on: jnp.polyval(MATRIX[0, :3].astype(a.dtype), on.unit(a)),
    **{name: _NEWEST[name] for name in _known("atan2pi tanpi fma fmuladd")},
    "comparisons": lambda a, b, on: a * (a >= 0.1) + b * (b <= 0.2),
    "whole columns": lambda a, b, on: lax.dynamic_update_slice_in_dim(
        a, lax.dynamic_slice_in_dim(b, jnp.int32(1), 2, 1), jnp.int32(3), 1
    ),
    "random": lambda a, b, on: a * _noise(a.dtype),
    "named": lambda a, b, on: ad_checkpoint.checkpoint_name(jnp.copy(jax.device_put(a)), "a") * b,
    "psum": lambda a, b, on: jax.vmap(lambda v: v * lax.psum(v, "i"), 1, 1, axis_name="i")(a),
    "nested": lambda a, b, on: (jr.reproducible if on.ours else jax.jit)(
        lambda v: v * v.sum(1)[:, None]
    )(a),
    "add": lambda a, b, on: a + b,
    "constants": lambda a, b, on: (a + 0.1 + 0.2) * 0.7 * 1.3 - b,
    "zeros and ones": lambda a, b, on: a * 1 + 0 + b * 0,
    "mul": lambda a, b, on: a * b + 0.3,
    "div": lambda a, b, on: a / 3 + b / on.large(a) / 1.1,
    "by a broadcast": lambda a, b, on: a / on.large(b[:, :1]),
    "pow": lambda a, b, on: on.large(a) ** on.unit(b),
    "whole powers": lambda a, b, on: on.large(a) ** -2 + on.unit(b) ** 3,
    "array of powers": lambda a, b, on: on.large(a) ** (jnp.arange(WIDTH) + 2)[None] / 64,
    "atan2": lambda a, b, on: jnp.arctan2(a, on.large(b)),
    "rem": lambda a, b, on: lax.rem(a, on.large(b)),
    "max": lambda a, b, on: jnp.maximum(a, b * 0.9),
    "min": lambda a, b, on: jnp.minimum(a, 0.1),
    "clamp": lambda a, b, on: lax.clamp(-on.large(b) / 4, a, on.large(b) / 3),
    "a mask": lambda a, b, on: a * (b > 0.1),
    "where": lambda a, b, on: jnp.where(jnp.isfinite(a) & (a < b * 0.9), a, -b),
    "integers": lambda a, b, on: a * jnp.clip(b * 3.3, -9, 9).astype(np.int8),
    "iota": lambda a, b, on: a * lax.broadcasted_iota(a.dtype, a.shape, 1),
    "steps": lambda a, b, on: (
        a
        + jnp.floor(b * 1.7 + 0.3)
        - jnp.ceil(a * 1.9 + 0.4)
        + jnp.round(b * 1.1) * jnp.sign(a + 0.3)
    ),
    "complex": _complex,
    "sum": lambda a, b, on: a - b.sum(1, keepdims=True),
    "extremes": lambda a, b, on: a.max(1, keepdims=True) * b - b.min(1, keepdims=True),
    "variance": lambda a, b, on: a * lax.rsqrt(b.var(1, keepdims=True) + 0.1),
    "softmax": lambda a, b, on: jax.nn.softmax(a) - jax.nn.log_softmax(b),
    "activations": lambda a, b, on: jax.nn.gelu(a) + jax.nn.softplus(b) * jax.nn.relu(a + 0.3),
    "dot": lambda a, b, on: a @ MATRIX.astype(a.dtype) + b,
    "batched dot": lambda a, b, on: jnp.einsum("bi,bj->bi", on.unit(a), b),
    "convolution": _rows(lambda a, b: jnp.convolve(a, b[:3], "same")),
    "cumsum": lambda a, b, on: lax.cumsum(a, 1) + lax.cumsum(b, 1, reverse=True),
    "products": lambda a, b, on: lax.cumprod(on.unit(a), 1) + on.unit(b).prod(1, keepdims=True),
    "cumlogsumexp": lambda a, b, on: lax.cumlogsumexp(a, 1),
    "fft": lambda a, b, on: jnp.fft.irfft(
        jnp.fft.rfft(_at_least_single(a)) / (1j + on.large(b[:, :3])), WIDTH
    ),
    "window": lambda a, b, on: _pool(a, 0, lax.add),
    "slices": lambda a, b, on: jnp.concatenate([a[:, 3:], b[:, :3]], 1)[:, ::-1],
    "pad": lambda a, b, on: jnp.pad(a[:, 1:], [(0, 0), (1, 0)]),
    "split": lambda a, b, on: jnp.tile(jnp.hstack(jnp.split(a, [2], 1)[::-1]), 2)[:, 1:6],
    "stack": lambda a, b, on: jnp.stack(jnp.unstack(a.T)[::-1], 1),
    "gather": lambda a, b, on: a[:, IDS],
    "at a position": _rows(lambda a, b: b.at[_index(a)].set(a[_index(b)])),
    "dynamic slices": _rows(
        lambda a, b: lax.dynamic_update_slice(a, lax.dynamic_slice(b, [_index(a)], [2]), [1])
    ),
    "scatter-add": lambda a, b, on: a.at[:, IDS].add(b),
    "scatter-sub": lambda a, b, on: jnp.zeros_like(a).at[:, IDS].subtract(b),
    "scatter": lambda a, b, on: a.at[:, IDS].set(b),
    "sort": lambda a, b, on: jnp.sort(a, 1),
    "scan": lambda a, b, on: lax.scan(lambda c, v: (c * 0.5 + v, c * v), b[:, 0], a.T)[1].T,
    "cond": _rows(lambda a, b: lax.cond(a[0] > b[1] + 0.1, jnp.sin, lambda v: v * v.sum(), a)),
    "switch": lambda a, b, on: lax.switch(jnp.int32(1), [jnp.cos, lambda v: v * b], a),
    "remat": lambda a, b, on: jax.checkpoint(lambda v: v * jnp.sin(v).sum(1, keepdims=True))(a),
    "stop_gradient": lambda a, b, on: a * lax.stop_gradient(lax.optimization_barrier(b)),
    "solve": _rows(
        lambda a, b: lax.custom_linear_solve(lambda v: v * 2, a, lambda _, v: v / 2, symmetric=True)
    ),
    **{f"jr.{c}": _catalogued(c) for c in catalogue.DIFFERENTIABLE},
}
# These have a gradient, and perhaps no more.
ONCE = {
    "custom_vjp": lambda a, b, on: _clipped_gradient(a) * b,
    "max pool": lambda a, b, on: _pool(a, -np.inf, lax.max) + _pool(b, np.inf, lax.min),
    "cumulative extremes": lambda a, b, on: lax.cummax(a, 1) - lax.cummin(b, 1),
    "scattered extremes": lambda a, b, on: a.at[:, IDS].max(b * 0.9) + b.at[:, IDS].min(a * 0.9),
    "top_k": lambda a, b, on: lax.top_k(a, WIDTH)[0],
    "lgamma": _unary("lgamma", "large"),
}
# These are used for their values.
PLAIN = {
    **{name: _unary(name, "large") for name in ("digamma",)},
    "while": _loop,
    "scatter-mul": lambda a, b, on: a.at[:, IDS].multiply(b),
    "zeta": lambda a, b, on: lax.zeta(on.large(a), on.large(b)),
    "polygamma": lambda a, b, on: lax.polygamma(jnp.ones_like(a), on.large(b)),
    "pmax": lambda a, b, on: jax.vmap(
        lambda v: lax.pmax(v, "i") - lax.pmin(v, "i") * v, 1, 1, axis_name="i"
    )(a),
    "custom_vmap": lambda a, b, on: jax.custom_batching.sequential_vmap(lambda v: v * 3 + 1)(a),
    "a pool's tangent": lambda a, b, on: jax.jvp(lambda v: _pool(v, -np.inf, lax.max), (a,), (b,))[
        1
    ],
    "its gradient": _pool_gradient,
    "reduce": lambda a, b, on: (
        b + lax.reduce(a, np.array(1, a.dtype), lambda p, q: p + q, [1])[:, None]
    ),
    "general window": lambda a, b, on: _pool(a, 0.5, lambda p, q: lax.max(p, q)),
    "positions": lambda a, b, on: (
        b * (jnp.argmin(a, 1) - jnp.argmax(b, 1))[:, None].astype(a.dtype)
    ),
    "copysign": lambda a, b, on: jnp.copysign(jnp.ones_like(b), a + 0.3),
    "nextafter": lambda a, b, on: lax.nextafter(a, b),
    "reduce_precision": lambda a, b, on: lax.reduce_precision(a + 0.3, 5, 6),
    "a ref": lambda a, b, on: _through_a_ref(a, b),
    **{f"jr.{c}": _catalogued(c) for c in catalogue.CASES if not c.formula},
}
# XLA may leave these unrounded, so plain JAX is no reference for them.
ROUNDING = {
    "bfloat16": lambda a, b, on: (a.astype(jnp.bfloat16) * 1.1 + 0.2).astype(a.dtype) * b,
    "float16": lambda a, b, on: jnp.maximum(a.astype(np.float16), b.astype(np.float16)) / 3,
    "a mixed product": lambda a, b, on: jr.matmul(
        jnp.clip(a * 99, -999, 999).astype(np.int16), MATRIX.astype(a.dtype)
    ),
}


def _through_a_ref(a, b):
    ref = jax.new_ref(a)
    jax.ref.addupdate(ref, (slice(None), IDS), b)
    ref[:, 0] = ref[:, 1] * 2
    return jax.freeze(ref)
