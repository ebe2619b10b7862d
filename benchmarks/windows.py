"""Moving windows, beside the faster of bottleneck and numbagg."""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from harness import Cell, Contest, jitted

import jaxreduce as jr

LAYOUTS = {"series": ((-1,), 0), "rows": ((-1, 4000), 1), "columns": ((4000, -1), 0)}


def _contest(op: str, dtype: str, layout: str, window: int, size: int) -> Contest:
    import bottleneck
    import numbagg

    (shape, axis), rng = LAYOUTS[layout], np.random.default_rng(0)
    x = (288 + rng.normal(size=size // np.dtype(dtype).itemsize // 4000 * 4000)).astype(dtype)
    x = np.where(rng.random(x.size) < 0.1, np.nan, x).astype(dtype).reshape(shape)
    name, options = f"move_{op}", {"window": window, "min_count": 1, "axis": axis}
    contenders = {
        "ours": jitted(functools.partial(getattr(jr, name), **options), jnp.asarray(x)),
        "the faster peer:bottleneck": functools.partial(getattr(bottleneck, name), x, **options),
    }
    if hasattr(numbagg, name):
        contenders["the faster peer:numbagg"] = functools.partial(
            getattr(numbagg, name), x, **options
        )
    return Contest(
        x.nbytes, contenders, getattr(bottleneck, name)(x.astype(float), **options), 1e-3
    )


def windows(size: int, peers: bool) -> Iterator[Cell]:
    """With a tenth of the elements NaN."""
    cases = [*((layout, 30) for layout in LAYOUTS), ("series", 1000), ("series", 100_000)]
    for op in ("sum", "mean", "std", "max"):
        for dtype in ("float32", "float64"):
            for layout, window in cases:
                label = f"move_{op} {dtype} {layout}/{window}"
                yield label, functools.partial(_contest, op, dtype, layout, window, size // 4)
