"""What users write in plain JAX, for those of our functions that it has no namesake of."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._kernels import dtypes


def moving(reduction):
    def move(x, window, min_count, axis):
        x = jnp.moveaxis(x, axis, 0).astype(dtypes.inexact_of(x.dtype))
        padded = jnp.concatenate([jnp.full_like(x[: window - 1], np.nan), x])
        windows = jnp.stack([padded[at : at + len(x)] for at in range(window)])
        found = jnp.where(jnp.isnan(windows).all(0), np.nan, reduction(windows, 0))
        return jnp.moveaxis(found, 0, axis)

    return move


def segment_quantile(x, ids, q, segments, method="linear"):
    belongs = ids[:, None] == np.arange(segments)[:, None, None]
    x = x.astype(dtypes.inexact_of(x.dtype))
    found = jnp.nanquantile(jnp.where(belongs, x, np.nan), q, 1, method=method)
    return jnp.where((belongs & jnp.isnan(x)).any(1), np.nan, found)


def norm(order):
    return lambda a, axis: jnp.linalg.vector_norm(a, axis=axis, ord=order)


def segment_mean(x, ids, segments):
    return jax.ops.segment_sum(x, ids, segments) / jax.ops.segment_sum(
        jnp.ones_like(x), ids, segments
    )


def segment_var(x, ids, segments):
    return segment_mean(abs(x - segment_mean(x, ids, segments)[ids]) ** 2, ids, segments)


def segment_position(extreme):
    def position(x, ids, segments):
        rows = jnp.where(
            (x == extreme(x, ids, segments)[ids]) | jnp.isnan(x),
            jnp.arange(len(x))[:, None],
            len(x),
        )
        first = jax.ops.segment_min(rows, ids, segments)
        return jnp.where(first < len(x), first, -1)

    return position


def segment_prod(x, ids, segments):
    """`jax.ops.segment_prod` has no gradient."""
    return jnp.prod(jnp.where(ids[:, None] == np.arange(segments)[:, None, None], x, 1), 1)


def segment_logsumexp(x, ids, segments):
    peak = jax.lax.stop_gradient(jax.ops.segment_max(x, ids, segments))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    return peak + jnp.log(jax.ops.segment_sum(jnp.exp(x - peak[ids]), ids, segments))


def segment_softmax(x, ids, segments):
    terms = jnp.exp(x - jax.lax.stop_gradient(jax.ops.segment_max(x, ids, segments))[ids])
    return jnp.where(ids[:, None] >= 0, terms / jax.ops.segment_sum(terms, ids, segments)[ids], 0)


def cross_entropy(x, labels, axis):
    chosen = jnp.take_along_axis(x, jnp.expand_dims(labels, axis), axis).squeeze(axis)
    return jax.nn.logsumexp(x, axis) - chosen
