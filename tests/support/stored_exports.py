"""Exports of every kernel family. Those in backends/exported/ were written by past releases.

`python tests/support/stored_exports.py FOLDER` writes them with the jaxreduce that is installed.
Write them with the oldest JAX that we support, so that every later one loads them.
"""

import lzma
import sys
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import artefacts
import data
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import oracle

import jaxreduce as jr

ROWS, COLUMNS = 1200, 2
IDS = np.zeros(ROWS, np.int32)
WEIGHTS = (np.arange(ROWS) % 7 + 1)[:, None]


class Entry(NamedTuple):
    needs: str  # the function without which a release cannot export it
    call: Callable  # from a matrix to a value for each column
    truth: Callable  # from a column
    # The bound of a result that is not exact, in ulps. It is for the first release, and for later.
    ulps: tuple = (0, 0)


def weights(x):
    return jnp.asarray(WEIGHTS, x.dtype)


def ids(x):
    return jnp.zeros_like(x[:, 0], np.int32)


def along(name, truth, ulps=(0, 0), **options):
    return Entry(name, lambda x: getattr(jr, name)(x, 0, **options), truth, ulps)


def by_id(name, truth, ulps=(0, 0), weighted=False):
    def call(x):
        options = {"weights": jnp.zeros_like(x) + weights(x)} if weighted else {}
        return getattr(jr, name)(x, ids(x), 1, **options)[0]

    return Entry("segment_var" if weighted else name, call, truth, ulps)


def about_one(name, truth):
    return Entry(
        name, lambda x: getattr(jr, name)(x, 0, mean=jnp.ones((1, 1), x.dtype)), truth, (4, 0)
    )


def accumulated(op, truth):
    def call(x):
        empty = jr.Accumulator.zeros_like(jnp.zeros(COLUMNS, x.dtype), op)
        return empty.add(x, 0).merge(empty.add(jnp.ones(COLUMNS, x.dtype), where=False)).result()

    return Entry("Accumulator", call, truth)


def distance(v):
    return oracle.exact_squared_distance(v, np.ones(ROWS))


def dot(v):
    return oracle.exact_dot(v, WEIGHTS)


def average(v):
    return oracle.exact_average(v, WEIGHTS)


def real(formula):
    return lambda v: oracle.to_fraction(formula([mpmath.mpf(x) for x in v.tolist()]))


def log_sum(v, factors=None):
    return mpmath.log(mpmath.fdot(map(mpmath.exp, v), factors or [1] * len(v)))


def top_probability(v):
    return mpmath.exp(max(v) - log_sum(v))


def of_complex(name, truth):
    """The two parts are 3 x and 4 x, which are exact."""
    return Entry(name, lambda x: getattr(jr, name)(jax.lax.complex(3 * x, 4 * x), 0), truth, (4, 4))


CLOSE = (4, 4)
ENTRIES = {
    "sum": along("sum", oracle.exact_sum),
    "mean": along("mean", oracle.exact_mean),
    "inexact sum": along("sum", oracle.exact_sum, (16, 16), exact=False),
    "inexact mean": along("mean", oracle.exact_mean, (16, 16), exact=False),
    "l1_norm": along("l1_norm", oracle.exact_sum),
    "l2_norm": along("l2_norm", oracle.exact_l2_norm),
    "l3_norm": along("l3_norm", oracle.exact_l3_norm, CLOSE),
    "sum_squares": along("sum_squares", lambda v: oracle.exact_dot(v, v)),
    "prod": along("prod", oracle.exact_product, CLOSE),
    "max": along("max", lambda v: Fraction(float(v.max()))),
    "min": along("min", lambda v: Fraction(float(v.min()))),
    "argmax": along("argmax", np.argmax),
    "argmin": along("argmin", np.argmin),
    "any": along("any", np.any),
    "all": along("all", np.all),
    "count_nonzero": along("count_nonzero", np.count_nonzero),
    "var": along("var", oracle.exact_variance, (4, 0)),
    "std": along("std", oracle.exact_std, (4, 0)),
    "var about": about_one("var", lambda v: distance(v) / ROWS),
    "std about": about_one("std", lambda v: oracle.sticky_root(distance(v) / ROWS)),
    "squared_distance": Entry(
        "squared_distance",
        lambda x: jr.squared_distance(x, jnp.ones((1, 1), x.dtype), 0),
        distance,
        (4, 0),
    ),
    "vecdot": Entry("vecdot", lambda x: jr.vecdot(x, weights(x), axis=0), dot),
    "average": Entry("average", lambda x: jr.average(x, 0, weights(x)[:, 0]), average, (4, 0)),
    "global_norm": Entry(
        "global_norm",
        lambda x: jnp.stack([jr.global_norm([x[:, at]]) for at in range(COLUMNS)]),
        oracle.exact_l2_norm,
        CLOSE,
    ),
    "logsumexp": along("logsumexp", oracle.exact_logsumexp, (3, 3)),
    "its rows": Entry("logsumexp", lambda x: jr.logsumexp(x.T, 1), oracle.exact_logsumexp, (3, 3)),
    "its weights": Entry(
        "logsumexp",
        lambda x: jr.logsumexp(x, 0, weights(x)),
        real(lambda v: log_sum(v, WEIGHTS.ravel().tolist())),
        (3, 3),
    ),
    "softmax": Entry("softmax", lambda x: jr.softmax(x, 0).max(0), real(top_probability), (6, 6)),
    "its gradient": Entry(
        "matmul",
        lambda x: jax.vjp(lambda v: jr.softmax(v, 0), x)[1]((x == x.max(0)).astype(x.dtype))[0].max(
            0
        ),
        real(lambda v: top_probability(v) * (1 - top_probability(v))),
        (8, 8),
    ),
    "complex var": of_complex("var", lambda v: 25 * oracle.exact_variance(v)),
    "complex std": of_complex("std", lambda v: 5 * oracle.exact_std(v)),
    "complex l1_norm": of_complex("l1_norm", lambda v: 5 * oracle.exact_sum(v)),
    "complex l3_norm": of_complex("l3_norm", lambda v: 5 * oracle.exact_l3_norm(v)),
    "complex prod": Entry("prod", lambda x: jr.prod(x + 0j, 0).real, oracle.exact_product, (8, 8)),
    "integers": Entry(
        "sum", lambda x: jr.sum((x * 64).astype(np.int32), 0), lambda v: np.int32(v * 64).sum()
    ),
    "segment_sum": by_id("segment_sum", oracle.exact_sum),
    "segment_mean": by_id("segment_mean", oracle.exact_mean),
    "segment_max": by_id("segment_max", lambda v: Fraction(float(v.max()))),
    "segment_var": by_id("segment_var", oracle.exact_variance),
    "segment_logsumexp": by_id("segment_logsumexp", oracle.exact_logsumexp, (3, 3)),
    "weighted segment_sum": by_id("segment_sum", dot, weighted=True),
    "weighted segment_mean": by_id("segment_mean", average, weighted=True),
    "segment_softmax": Entry(
        "segment_softmax",
        lambda x: jr.segment_softmax(x, ids(x), 1).max(0),
        real(top_probability),
        (6, 6),
    ),
    "matmul": Entry(
        "matmul", lambda x: jr.einsum("ij,ik->j", x, weights(x), out_sharding=whole(x)), dot
    ),
    "cumsum": Entry("cumsum", lambda x: jr.cumsum(x, 0).max(0), oracle.exact_sum),
    "move_sum": Entry("move_sum", lambda x: jr.move_sum(x, ROWS, 1, 0).max(0), oracle.exact_sum),
    "quantile": Entry(
        "quantile", lambda x: jr.quantile(x, 0.25, 0), lambda v: oracle.exact_quantile(v, 0.25)
    ),
    "accumulated sum": accumulated("sum", oracle.exact_sum),
    "accumulated norm": accumulated("l2_norm", oracle.exact_l2_norm),
    "accumulated var": accumulated("var", oracle.exact_variance),
    "blocks": Entry(
        "map_reduce",
        lambda x: jr.map_reduce(lambda row: row, x, "logsumexp", batch_size=100),
        oracle.exact_logsumexp,
        (3, 3),
    ),
}


def whole(x):
    sharding = jax.typeof(x).sharding
    return None if sharding.mesh.empty else sharding.update(spec=jax.P())


def operand(dtype, placement):
    """Around 1, with so few digits that small multiples are exact."""
    x = np.exp(data.normal((ROWS, COLUMNS), np.float64) / 4)
    step = 8 * float(np.finfo(dtype).eps)
    x = (np.round(x / step / 4) * step * 4).astype(dtype)
    return x if placement == "single" else artefacts.shard(x)


@jax.enable_x64(True)
def write(folder):
    entries = {name: entry for name, entry in ENTRIES.items() if hasattr(jr, entry.needs)}
    for placement in ("single", "sharded"):
        for dtype in ("float32", "float64"):
            exported = artefacts.export(
                lambda x: {name: entry.call(x) for name, entry in entries.items()},
                operand(dtype, placement),
            )
            (folder / f"{placement}_{dtype}.xz").write_bytes(lzma.compress(exported.serialize()))


def load(path):
    return jax.export.deserialize(bytearray(lzma.decompress(path.read_bytes())))


@jax.enable_x64(True)
def check(path, is_first_release):
    placement, dtype = path.stem.split("_")
    columns = operand(dtype, "single").T
    for name, found in jax.jit(load(path).call)(operand(dtype, placement)).items():
        true, ulps = [*map(ENTRIES[name].truth, columns)], ENTRIES[name].ulps[not is_first_release]
        try:
            if found.dtype.kind != "f":
                assert found.tolist() == true
            elif ulps:
                oracle.assert_within(found, true, ulps)
            else:
                oracle.assert_rounded(found, true)
        except AssertionError as error:
            raise AssertionError(f"{name} in {path.name}") from error


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")  # no folders are stored
    write(Path(sys.argv[1]))
