"""The custom calls for sequences, which run along the middle axis of [outer, length, inner]."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.call import Shape
from jaxreduce._kernels.dtypes import DType


def _call(
    platform: str,
    target: str,
    results: Sequence[tuple[Shape, DType]],
    arguments: Sequence[Array | None],
    scratch: int = 1,
    **attributes: Any,
) -> list[Array]:
    given = [x for x in arguments if x is not None]
    buffers = [(shape, dtypes.of_buffer(dtype)) for shape, dtype in results]
    ballast = ffi.needs_ballast(given[0].shape)
    found = ffi.custom_call(
        platform, f"jaxreduce_{target}_v1", buffers, given, scratch, ballast, **attributes
    )
    return [x.astype(dtype) for x, (_, dtype) in zip(found, results, strict=True)]


def softmax(
    platform: str, x: Array, peaks: Array, sums: Array, mask: Array | None, dtype: DType
) -> Array:
    return _call(platform, "softmax", [(x.shape, dtype)], [x, peaks, sums, mask])[0]


def segment_softmax(x: Array, peaks: Array, sums: Array, ids: Array) -> Array:
    """On the CPU, the probabilities of a matrix whose rows look their parts up by id."""
    return _call("cpu", "segment_softmax", [(x.shape, peaks.dtype)], [x[None], peaks, sums, ids])[0]


def row_softmax(
    op: str, x: Array, mask: Array | None, result_dtypes: Sequence[DType]
) -> list[Array]:
    """On the CPU, the parts of each row. For the op "softmax", its probabilities come first."""
    shapes = [x.shape] * (op == "softmax") + [x.shape[:1]] * len(result_dtypes)
    return _call(
        "cpu", "row_softmax", [*zip(shapes, result_dtypes, strict=False)], [x, mask], op=op
    )


def cumsum(platform: str, x: Array, starts: Array | None, dtype: DType, **options: bool) -> Array:
    results, scratch = [(x.shape, dtype)], ffi.scratch_bytes(x)
    return _call(
        platform, "cumsum", results, [x, starts], scratch, **options | ffi.rounding(dtype)
    )[0]


def quantiles(
    platform: str,
    x: Array,
    q: Array,
    mask: Array | None,
    result_dtypes: Sequence[DType],
    **options: Any,
) -> list[Array]:
    results = [((q.shape[1], x.shape[0], x.shape[2]), dtype) for dtype in result_dtypes]
    return _call(
        platform, "quantile", results, [x, q, mask], **options | ffi.rounding(result_dtypes[0])
    )
