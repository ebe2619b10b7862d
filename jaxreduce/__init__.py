"""Correctly rounded, reproducible and fast reductions for JAX, with jax.numpy's signatures."""

import importlib.metadata

from jaxreduce import _reference
from jaxreduce._functions.accumulator import Accumulator
from jaxreduce._functions.average import average
from jaxreduce._functions.covariance import corrcoef, cov
from jaxreduce._functions.cumsum import cumsum, cumulative_sum, nancumsum
from jaxreduce._functions.einsum import einsum
from jaxreduce._functions.extremes import amax, amin, max, min, nanmax, nanmin, ptp
from jaxreduce._functions.histogram import histogram
from jaxreduce._functions.indices import take
from jaxreduce._functions.logical import all, any, count_nonzero
from jaxreduce._functions.logsumexp import (
    cross_entropy,
    log_softmax,
    logmeanexp,
    logsumexp,
    softmax,
)
from jaxreduce._functions.matmul import conv_general_dilated, dot_general, matmul
from jaxreduce._functions.moving import move_max, move_mean, move_min, move_std, move_sum, move_var
from jaxreduce._functions.norms import (
    l1_norm,
    l2_norm,
    l3_norm,
    sum_squares,
    vector_norm,
)
from jaxreduce._functions.pairwise import squared_distance, vdot, vecdot
from jaxreduce._functions.positions import argmax, argmin, nanargmax, nanargmin
from jaxreduce._functions.prod import nanprod, prod
from jaxreduce._functions.quantile import (
    median,
    nanmedian,
    nanpercentile,
    nanquantile,
    percentile,
    quantile,
)
from jaxreduce._functions.reduce import reduce
from jaxreduce._functions.segments import (
    bincount,
    segment_argmax,
    segment_argmin,
    segment_logsumexp,
    segment_max,
    segment_mean,
    segment_median,
    segment_min,
    segment_prod,
    segment_quantile,
    segment_softmax,
    segment_std,
    segment_sum,
    segment_var,
)
from jaxreduce._functions.sums import broadcast_to, mean, nanmean, nansum, pmean, psum, sum
from jaxreduce._functions.trees import global_norm, tree_vdot
from jaxreduce._functions.variance import mean_var, nanstd, nanvar, standardize, std, var
from jaxreduce._kernels.backend import FallbackWarning, export_checks
from jaxreduce._map_reduce import map_reduce
from jaxreduce._rewrite.reproducible import reproducible

__version__ = importlib.metadata.version("jaxreduce")
__all__ = [
    "Accumulator",
    "FallbackWarning",
    "all",
    "amax",
    "amin",
    "any",
    "argmax",
    "argmin",
    "average",
    "bincount",
    "broadcast_to",
    "conv_general_dilated",
    "corrcoef",
    "count_nonzero",
    "cov",
    "cross_entropy",
    "cumsum",
    "cumulative_sum",
    "dot_general",
    "einsum",
    "export_checks",
    "global_norm",
    "histogram",
    "l1_norm",
    "l2_norm",
    "l3_norm",
    "log_softmax",
    "logmeanexp",
    "logsumexp",
    "map_reduce",
    "matmul",
    "max",
    "mean",
    "mean_var",
    "median",
    "min",
    "move_max",
    "move_mean",
    "move_min",
    "move_std",
    "move_sum",
    "move_var",
    "nanargmax",
    "nanargmin",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmedian",
    "nanmin",
    "nanpercentile",
    "nanprod",
    "nanquantile",
    "nanstd",
    "nansum",
    "nanvar",
    "percentile",
    "pmean",
    "prod",
    "psum",
    "ptp",
    "quantile",
    "reduce",
    "reproducible",
    "segment_argmax",
    "segment_argmin",
    "segment_logsumexp",
    "segment_max",
    "segment_mean",
    "segment_median",
    "segment_min",
    "segment_prod",
    "segment_quantile",
    "segment_softmax",
    "segment_std",
    "segment_sum",
    "segment_var",
    "softmax",
    "squared_distance",
    "standardize",
    "std",
    "sum",
    "sum_squares",
    "take",
    "tree_vdot",
    "var",
    "vdot",
    "vecdot",
    "vector_norm",
]

_reference.complete_docstrings(globals())
