"""Convolves a dilated image without making it, and without multiplying its zeros.

Outputs that lie a period apart meet real elements with the same taps of the filter. They are one
*phase*, which is an ordinary convolution with those taps. Phases that differ only in their taps go
into one product, under a new label. For a filter's gradient, outputs and taps change places.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxreduce._families.matmul.windows import Window
from jaxreduce._kernels import ffi
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering.bits import as_bits, from_bits

Convolve = Callable[[Signature, Sequence[Window], Array, Array], Array]


class Phases(NamedTuple):
    """Neighbouring phases, whose first outputs begin at one element of the image."""

    start: int
    taps: np.ndarray  # for each phase, as many as for the others


def _phases(w: Window, length: int, outputs: range) -> list[Phases]:
    def of(output: int) -> tuple[int, np.ndarray]:
        places = output * w.stride + np.arange(length) * w.dilation - w.low
        (taps,) = np.nonzero(places % w.spacing == 0)
        return int(places[taps[0]]) // w.spacing if len(taps) else 0, taps

    runs = itertools.groupby(map(of, outputs), lambda phase: (phase[0], len(phase[1])))
    return [Phases(start, np.stack([taps for _, taps in run])) for (start, _), run in runs]


def _swapped(w: Window) -> Window:
    return w._replace(output=w.filter, filter=w.output, stride=w.dilation, dilation=w.stride)


def by_phases(
    convolve: Convolve, signature: Signature, windows: Sequence[Window], lhs: Array, rhs: Array
) -> Array:
    """`convolve`, for windows that face forward. With known sizes, it gets no spacing."""
    given = next((w for w in windows if w.spacing > 1), None)
    (result,), (lhs_labels, rhs_labels) = signature.results, signature.operands
    if given is None or not ffi.is_static((*result.shape, *rhs.shape)):
        return convolve(signature, windows, lhs, rhs)
    orient = _swapped if given.filter in result.labels else lambda w: w
    w, label = orient(given), signature.new_label()
    at, along = result.labels.index(w.output), rhs_labels.index(w.filter)
    stride, dilation = (step // math.gcd(step, w.spacing) for step in (w.stride, w.dilation))
    period, outputs = w.spacing // math.gcd(w.stride, w.spacing), result.shape[at]
    # Some outputs before the first may be made and dropped, so that fewer products are needed.
    early = next(
        (k for k in range(period) if len(_phases(w, rhs.shape[along], range(-k - 1, -k + 1))) > 1),
        0,
    )
    early, period = (early, period) if outputs > period else (0, outputs)
    periods = -(-(outputs + early) // period)

    def shape_with(*sizes: int) -> tuple[int, ...]:
        return (*result.shape[:at], *sizes, *result.shape[at + 1 :])

    def run(phases: Phases) -> Array:
        shape = shape_with(periods, len(phases.taps))
        if phases.taps.size == 0:
            return as_bits(jnp.zeros(shape, result.dtype))
        labels = (*result.labels[: at + 1], label, *result.labels[at + 1 :])
        own = signature._replace(
            operands=(lhs_labels, (*rhs_labels[:along], label, *rhs_labels[along:])),
            results=(result._replace(labels=labels, shape=shape),),
        )
        plain = orient(w._replace(stride=stride, dilation=dilation, spacing=1, low=-phases.start))
        taps = from_bits(jnp.take(as_bits(rhs), phases.taps, along, mode="clip"), rhs.dtype)
        others = [plain if each == given else each for each in windows]
        return as_bits(by_phases(convolve, own, others, lhs, taps))

    parts = map(run, _phases(w, rhs.shape[along], range(-early, period - early)))
    whole = lax.concatenate([*parts], at + 1).reshape(shape_with(periods * period))
    return from_bits(
        lax.slice_in_dim(whole, early, early + outputs, axis=at), jnp.dtype(result.dtype)
    )
