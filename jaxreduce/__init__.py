"""Correctly rounded, reproducible and fast reductions for JAX, with jax.numpy's signatures."""

from jaxreduce._backend import FallbackWarning, export_checks
from jaxreduce._extremes import max, min, nanmax, nanmin
from jaxreduce._logical import all, any, count_nonzero
from jaxreduce._logsumexp import log_softmax, logsumexp, softmax
from jaxreduce._norms import global_norm, l1_norm, l2_norm, l3_norm, sum_squares, vector_norm
from jaxreduce._pairwise import average, squared_distance, vecdot
from jaxreduce._positions import argmax, argmin, nanargmax, nanargmin
from jaxreduce._products import nanprod, prod
from jaxreduce._reduce import reduce
from jaxreduce._segments import (
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_sum,
    take,
)
from jaxreduce._sums import broadcast_to, mean, nanmean, nansum, pmean, psum, sum
from jaxreduce._variance import mean_var, nanstd, nanvar, std, var

__all__ = [
    "FallbackWarning",
    "all",
    "any",
    "argmax",
    "argmin",
    "average",
    "broadcast_to",
    "count_nonzero",
    "export_checks",
    "global_norm",
    "l1_norm",
    "l2_norm",
    "l3_norm",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "mean_var",
    "min",
    "nanargmax",
    "nanargmin",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanprod",
    "nanstd",
    "nansum",
    "nanvar",
    "pmean",
    "prod",
    "psum",
    "reduce",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_prod",
    "segment_softmax",
    "segment_sum",
    "softmax",
    "squared_distance",
    "std",
    "sum",
    "sum_squares",
    "take",
    "var",
    "vecdot",
    "vector_norm",
]
