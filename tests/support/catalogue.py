"""Every public function, with all that the sweeps need to know of it."""

import dataclasses
import functools
import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import oracle
import rivals

import jaxreduce as jr
from jaxreduce._lowering import specs

NOT_FUNCTIONS = {"Accumulator", "FallbackWarning", "export_checks", "reproducible"}
WEIGHTS = [2, 0.5, 3, 1]


def along(**options):
    return lambda x, axis: ((x, axis), options)


def weights(x, axis, keepdims=True):
    line = np.resize(WEIGHTS, x.shape[axis]).astype(x.dtype)
    return line.reshape([-1 if d == axis else 1 for d in range(x.ndim)]) if keepdims else line


def by_id(x, axis):
    """The first three elements are segment 0. After them come segment 1, and a dropped row."""
    ids = np.resize(np.int32([0, 0, 0, 1, -1, 1]), x.shape[axis])
    return (x.T if axis else x, ids, int(ids.max()) + 1), {}


def labelled(x, axis):
    return (x, np.zeros(np.delete(x.shape, axis), np.int32), axis), {}


def two_columns(x, axis):
    line = weights(x, axis, False)
    return np.stack([line, line[::-1]], 1)


def contracted(x, axis):
    return (x, two_columns(x, axis), (((axis,), (0,)), ((), ()))), {}


def multiplied(x, axis):
    return (x if axis else x.T, two_columns(x, axis)), {}


def subscripted(x, axis):
    return ("ij,jk" if axis else "ji,jk", x, two_columns(x, axis)), {}


def convolved(x, axis):
    """The axis has the channels, and the window is one element."""
    spatial = "HWD"[: x.ndim - 1]
    image = f"N{spatial[:axis]}C{spatial[axis:]}"
    kernel = two_columns(x, axis)[(..., *[None] * len(spatial))]
    numbers = (image, f"IO{spatial}", f"NC{spatial}")
    return (x[None], kernel, (1,) * len(spatial), "VALID"), {"dimension_numbers": numbers}


def at(q, **options):
    return lambda x, axis: ((x, q, axis), options)


def quantile(q):
    def formula(v):
        rank, ordered = int(q * (len(v) - 1)), sorted(v)
        fraction = q * (len(v) - 1) - rank
        return ordered[rank] + (fraction and fraction * (ordered[rank + 1] - ordered[rank]))

    return formula


def binned(x, axis):
    ids = np.ones(x.shape, np.int32)
    ids[(0,) * axis + (slice(None),) + (0,) * (x.ndim - axis - 1)] = 0
    return (ids.ravel(), x.ravel()), {"length": 2}


def trailing(x, axis):
    return (x, min(x.shape[axis], 3), 1, axis), {}


def from_the_end(function):
    """So that the first output has the whole window."""
    return lambda x, *options: jnp.flip(function(x, *options), options[-1])


def variables(x, axis):
    """The first line along the axis, beside one that does not depend on it."""
    (lines,) = specs.shard_rows_alike(jnp.moveaxis(x, axis, 0).reshape(x.shape[axis], -1))
    line = lines[:, 0]  # an explicit mesh cannot slice an axis that it splits
    return (line, np.resize(WEIGHTS, len(line)).astype(x.dtype)), {}


def of_the_pair(function):
    return lambda *given: function(*given)[:, ::-1]


def covariance(v, other=WEIGHTS):
    other = other[: len(v)]
    return mp.fsum((x - mean(v)) * (y - mean(other)) for x, y in zip(v, other, strict=True)) / (
        len(v) - 1
    )


def correlation(v):
    spread = mp.sqrt(covariance(v, v) * covariance(WEIGHTS[: len(v)]))
    return covariance(v) / spread if spread else mp.nan


def weighed_into_bins(x, axis):
    (ids, terms), _ = binned(x, axis)
    return (ids.astype(np.float32), 2, (0, 1), terms), {}


def at_an_eighth(x, axis):
    (rows, ids, segments), _ = by_id(x, axis)
    return (rows, ids, 0.125, segments), {}


def mapped(x, axis):
    return (jnp.moveaxis(x, axis, 0),), {}


def of_the_rows_themselves(function):
    """Any arithmetic in the mapped function would overflow or wrap in one of the sweeps."""
    return lambda xs: function(lambda row: row, xs, batch_size=2 + len(xs) // 4)


def as_devices(function):
    return lambda x, axis: jax.vmap(lambda v: function(v, "i"), axis, None, axis_name="i")(x)


@dataclasses.dataclass(frozen=True)
class Case:
    """One way to call a public function on a matrix."""

    name: str
    # The first element of the result, from a list of mpmath numbers. None if there is no gradient.
    formula: Callable | None
    arguments: Callable = along()  # from the matrix and an axis
    variant: str = ""
    rival: Callable | None = None  # JAX's way to compute it, if it has no function of that name
    exact: Callable | None = None  # the true value from one output's terms, if that is rounded once
    close: Callable | None = None  # the same, if the result is within a few ulps of it
    takes_complex: bool = True
    has_stand_in: bool = True
    # For a composition that subtracts, the sizes to which its value and its gradient are accurate.
    scales: Callable = lambda terms: (0, 0)
    wrap: Callable = lambda function: function

    def __str__(self):
        return f"{self.name} {self.variant}".strip()

    @property
    def namesake(self):
        homes = (jnp.linalg, jnp, jax.nn, jax.ops, jax.lax)
        homes = (jax.nn,) if "softmax" in self.name else (jnp,) if self.name == "matmul" else homes
        found = [getattr(home, self.name, None) for home in homes if self.name != "reduce"]
        return next(filter(None, found), None)

    @property
    def ours(self):
        return self.wrap(getattr(jr, self.name))

    @property
    def twin(self):
        return self.wrap(self.rival or self.namesake)

    def takes(self, parameter):
        return parameter in inspect.signature(getattr(jr, self.name)).parameters

    def __call__(self, x, axis=1, where=None, function=None):
        """A function that takes no mask ignores `where`."""
        arguments, options = self.arguments(x, axis)
        if where is not None and self.takes("where"):
            where = where.T if self.arguments in (by_id, at_an_eighth) and axis else where
            needs_initial = self.takes("initial") and not self.takes("dtype")
            options = options | ({"fill_value": 1} if self.takes("fill_value") else {})
            options = ({"initial": -0.25} if needs_initial else {}) | options | {"where": where}
        return (function or self.ours)(*arguments, **options)


def numbers(v):
    return v[~np.isnan(oracle.doubles(v))]


def mean(v):
    return mp.fsum(v) / len(v)


def variance(v, center=None):
    center = mean(v) if center is None else center
    return mean([(x - center) ** 2 for x in v])


def std(v):
    return mp.sqrt(variance(v))


def dot(v):
    return mp.fdot(v, WEIGHTS)


def norm(order):
    def formula(v):
        if order < 0 and 0 in v:
            return mp.mpf(0)
        return mp.fsum(abs(x) ** order for x in v) ** (1 / mp.mpf(order))

    return formula


def log_softmax(v, factors=(1, 1, 1)):
    """Of the first element."""
    drops = [(x - max(v), factor) for x, factor in zip(v, factors, strict=False)]
    return drops[0][0] - mp.log(mp.fsum(mp.exp(d) * factor for d, factor in drops if d > -9999))


def logsumexp(v, factors=(1, 1, 1)):
    return v[0] - log_softmax(v, factors)


def softmax(v):
    return mp.exp(max(log_softmax(v), -9999))


def ordered(order):
    return lambda x, axis: ((x,), {"axis": axis, "ord": order})


def about_a_mean(x, axis):
    return (x, axis), {"mean": np.ones((1,) * x.ndim, x.dtype)}


def _with_nan_form(case):
    """The case, and the one for the function that skips NaN."""
    skipping = {
        field: lambda v, truth=truth: truth(numbers(v))
        for field in ("exact", "close")
        if (truth := getattr(case, field))
    }
    return case, dataclasses.replace(case, name=f"nan{case.name}", **skipping)


real = functools.partial(Case, takes_complex=False)
CASES = [
    *_with_nan_form(Case("sum", mp.fsum, exact=oracle.exact_sum)),
    *_with_nan_form(Case("mean", mean, exact=oracle.exact_mean)),
    *_with_nan_form(Case("prod", mp.fprod, close=oracle.exact_product)),
    *_with_nan_form(Case("var", variance, exact=oracle.exact_variance)),
    *_with_nan_form(Case("std", std, exact=oracle.exact_std)),
    *_with_nan_form(Case("min", min)),
    *_with_nan_form(Case("max", max)),
    *_with_nan_form(Case("argmin", None)),
    *_with_nan_form(Case("argmax", None)),
    Case("all", None),
    Case("any", None),
    Case("count_nonzero", None),
    Case("prod", lambda v: 2 * mp.fprod(v), along(initial=2), "initial"),
    Case("var", lambda v: variance(v, 1), about_a_mean, "about"),
    Case("std", lambda v: mp.sqrt(variance(v, 1)), about_a_mean, "about"),
    Case("mean_var", mean, rival=lambda a, axis: (jnp.mean(a, axis), jnp.var(a, axis))),
    Case("average", mean),
    Case(
        "average",
        lambda v: dot(v) / sum(WEIGHTS[:3]),
        lambda x, axis: ((x, axis, weights(x, axis, False)), {}),
        "weighted",
    ),
    Case("l1_norm", norm(1), rival=rivals.norm(1), exact=lambda v: oracle.exact_sum(abs(v))),
    Case("l2_norm", norm(2), rival=rivals.norm(2), exact=oracle.exact_l2_norm),
    Case("l3_norm", norm(3), rival=rivals.norm(3), close=oracle.exact_l3_norm),
    Case(
        "sum_squares",
        lambda v: mp.fdot(v, v),
        rival=lambda a, axis: jnp.sum((a * a.conj()).real, axis),
        exact=lambda v: oracle.exact_dot(v, v),
    ),
    *(Case("vector_norm", norm(p), ordered(p), f"{p}") for p in (4, 0.5, -1)),
    Case("vector_norm", lambda v: max(map(abs, v)), ordered(np.inf), "inf"),
    Case(
        "global_norm",
        norm(2),
        lambda x, axis: (([x[..., :1], x[..., 1:]],), {}),
        rival=lambda leaves: jnp.sqrt(sum(jnp.sum(abs(x) ** 2) for x in leaves)),
    ),
    Case("vecdot", dot, lambda x, axis: ((x, weights(x, axis)), {"axis": axis})),
    Case("vdot", dot, lambda x, axis: ((x, np.broadcast_to(weights(x, axis), x.shape)), {})),
    Case(
        "tree_vdot",
        dot,
        lambda x, axis: (([x], [np.broadcast_to(weights(x, axis), x.shape)]), {}),
        rival=lambda a, b: jnp.vdot(*a, *b),
    ),
    Case(
        "map_reduce",
        mp.fsum,
        mapped,
        rival=lambda f, xs, batch_size: jnp.sum(jax.vmap(f)(xs), 0),
        has_stand_in=False,
        wrap=of_the_rows_themselves,
    ),
    Case("amin", min),
    Case("amax", max),
    real("ptp", lambda v: max(v) - min(v)),
    Case("logmeanexp", lambda v: logsumexp(v) - mp.log(len(v)), scales=lambda v: (1, 0)),
    real(
        "standardize",
        lambda v: (v[0] - mean(v)) / mp.sqrt(variance(v) + 1e-5),
        scales=lambda v: (1, (np.var(v, dtype=float) + 1e-5) ** -0.5),
    ),
    *_with_nan_form(Case("cumsum", lambda v: v[0])),
    Case("cumulative_sum", lambda v: v[0], lambda x, axis: ((x,), {"axis": axis})),
    *_with_nan_form(real("median", quantile(0.5))),
    *_with_nan_form(real("quantile", quantile(0.625), at(0.625))),
    *_with_nan_form(real("percentile", quantile(0.125), at(np.float32([12.5, 75])))),
    Case("bincount", mp.fsum, binned),
    Case("dot_general", dot, contracted),
    Case("matmul", dot, multiplied),
    Case("einsum", dot, subscripted),
    Case("conv_general_dilated", dot, convolved),
    Case(
        "squared_distance",
        lambda v: mp.fsum((x - w) ** 2 for x, w in zip(v, WEIGHTS, strict=False)),
        lambda x, axis: ((x, weights(x, axis), axis), {}),
        rival=lambda a, b, axis: jnp.sum(abs(a - b) ** 2, axis),
    ),
    Case(
        "reduce",
        max,
        lambda x, axis: ((x, "max", (axis,)), {}),
        rival=lambda a, op, axes: getattr(jnp, op)(a, axes),
    ),
    Case("logsumexp", logsumexp, close=oracle.exact_logsumexp),
    Case(
        "logsumexp",
        lambda v: logsumexp(v, WEIGHTS),
        lambda x, axis: ((x, axis, weights(x, axis)), {}),
        "weighted",
    ),
    Case("softmax", softmax),
    Case("log_softmax", log_softmax),
    real("cross_entropy", lambda v: -log_softmax(v), labelled, rival=rivals.cross_entropy),
    Case("segment_sum", mp.fsum, by_id),
    Case("segment_mean", mean, by_id, rival=rivals.segment_mean),
    Case("segment_prod", mp.fprod, by_id, rival=rivals.segment_prod),
    real("segment_min", min, by_id),
    real("segment_max", max, by_id),
    Case("segment_var", variance, by_id, rival=rivals.segment_var),
    Case("segment_std", std, by_id, rival=lambda *given: jnp.sqrt(rivals.segment_var(*given))),
    real("segment_argmin", None, by_id, rival=rivals.segment_position(jax.ops.segment_min)),
    real("segment_argmax", None, by_id, rival=rivals.segment_position(jax.ops.segment_max)),
    real("segment_logsumexp", logsumexp, by_id, rival=rivals.segment_logsumexp),
    real("segment_softmax", softmax, by_id, rival=rivals.segment_softmax),
    real(
        "segment_median",
        quantile(0.5),
        by_id,
        rival=lambda x, ids, n: rivals.segment_quantile(x, ids, 0.5, n, "midpoint"),
    ),
    real("segment_quantile", quantile(0.125), at_an_eighth, rival=rivals.segment_quantile),
    *(
        real(
            f"move_{name}",
            formula,
            trailing,
            rival=rivals.moving(getattr(jnp, f"nan{name}")),
            wrap=from_the_end,
            scales=lambda v, name=name: (0, {"var": np.std(v, dtype=float), "std": 1}.get(name, 0)),
        )
        for name, formula in dict(
            sum=mp.fsum, mean=mean, var=variance, std=std, min=min, max=max
        ).items()
    ),
    Case("cov", covariance, variables, wrap=of_the_pair),
    Case(
        "corrcoef",
        correlation,
        variables,
        wrap=of_the_pair,
        scales=lambda v: (0, 1 / np.std(v, dtype=float)),
    ),
    Case("histogram", mp.fsum, weighed_into_bins),
    Case("take", lambda v: v[1], lambda x, axis: ((x, np.int32([1, 1, -1]), axis), {})),
    Case("broadcast_to", lambda v: v[0], lambda x, axis: ((x, (2, *x.shape)), {})),
    Case("psum", mp.fsum, wrap=as_devices),
    Case("pmean", mean, wrap=as_devices),
]
BY_NAME = {case.name: case for case in reversed(CASES)}  # the first case of each function
DIFFERENTIABLE = [case for case in CASES if case.formula]
# The mask of `standardize` is for its statistics alone.
MASKABLE = [c for c in DIFFERENTIABLE if c.takes("where") and c.name != "standardize"]
EXACT = [case.name for case in CASES if case.exact]
CLOSE = [case.name for case in CASES if case.close]


def assert_keeps_promise(name, actual, rows, dtype=None):
    """`rows` has each output's terms. The result has their dtype, unless another is given."""
    case = BY_NAME[name]
    assert not len(rows) or actual.dtype == (dtype or rows[0].dtype)
    truth = oracle.true_values(case.exact or case.close, rows)
    if case.exact:
        return oracle.assert_rounded(actual, truth)
    if case.close is not oracle.exact_logsumexp:
        return oracle.assert_within(actual, truth)
    peaks = [oracle.doubles(row).max(initial=-np.inf) for row in rows]
    oracle.assert_within(actual, truth, 3, [max(abs(p), 1) if np.isfinite(p) else 1 for p in peaks])
