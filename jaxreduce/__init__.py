"""Correctly rounded, reproducible and fast reductions for JAX, with jax.numpy's signatures."""

from jaxreduce._functions.contractions import conv_general_dilated, dot_general, matmul
from jaxreduce._functions.einsum import einsum
from jaxreduce._functions.extremes import max, min, nanmax, nanmin
from jaxreduce._functions.indices import take
from jaxreduce._functions.logical import all, any, count_nonzero
from jaxreduce._functions.logsumexp import cross_entropy, log_softmax, logsumexp, softmax
from jaxreduce._functions.norms import (
    global_norm,
    l1_norm,
    l2_norm,
    l3_norm,
    sum_squares,
    vector_norm,
)
from jaxreduce._functions.pairwise import average, squared_distance, vdot, vecdot
from jaxreduce._functions.positions import argmax, argmin, nanargmax, nanargmin
from jaxreduce._functions.products import nanprod, prod
from jaxreduce._functions.reduce import reduce
from jaxreduce._functions.segments import (
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_min,
    segment_prod,
    segment_softmax,
    segment_sum,
)
from jaxreduce._functions.sums import broadcast_to, mean, nanmean, nansum, pmean, psum, sum
from jaxreduce._functions.variance import mean_var, nanstd, nanvar, std, var
from jaxreduce._kernels.backend import FallbackWarning, export_checks

__all__ = [
    "FallbackWarning",
    "all",
    "any",
    "argmax",
    "argmin",
    "average",
    "broadcast_to",
    "conv_general_dilated",
    "count_nonzero",
    "cross_entropy",
    "dot_general",
    "einsum",
    "export_checks",
    "global_norm",
    "l1_norm",
    "l2_norm",
    "l3_norm",
    "log_softmax",
    "logsumexp",
    "matmul",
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
    "vdot",
    "vecdot",
    "vector_norm",
]
