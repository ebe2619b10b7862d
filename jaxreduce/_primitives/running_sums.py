"""The primitive of cumulative sums. It transposes to itself, in the other direction."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.dtypes import DType
from jaxreduce._kernels.labels import Signature
from jaxreduce._lowering.running_sums import RunningSums
from jaxreduce._primitives import labelled
from jaxreduce._primitives.elementwise import by_parts, converted, keep


def running_sums(x: Array, axis: int, dtype: DType, reverse: bool, skip_nan: bool = False) -> Array:
    """For real or complex floats, each prefix rounded once to `dtype`."""
    if dtypes.is_complex(x.dtype):
        x = keep(~jnp.isnan(x), x) if skip_nan else x
        return by_parts(lambda part: running_sums(part, axis, dtypes.real_of(dtype), reverse), x)
    x = converted(x, dtype) if dtype.itemsize == 8 else x
    result = labelled.along(x.shape, (), dtype)
    signature = Signature((result.labels,), (result,))
    return labelled.bind(running_sums_p, RunningSums(axis, reverse, skip_nan), signature, [x])[0]


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, operation: RunningSums, **params: Any
) -> Any:
    (x,), (dx,) = primals, tangents
    dx = keep(~jnp.isnan(x), dx) if operation.skip_nan else dx
    linear = dataclasses.replace(operation, skip_nan=False)
    return running_sums_p.bind(x, operation=operation, **params), running_sums_p.bind(
        dx, operation=linear, **params
    )


def _transpose(
    cotangents: Sequence[Any], x: Any, *, operation: RunningSums, signature: Signature, **_: Any
) -> list[Array]:
    (labels,), (result,) = signature.operands, signature.results
    cotangent = lax.transpose(
        ad.instantiate_zeros(cotangents[0]), [result.labels.index(n) for n in labels]
    )
    return [
        running_sums(cotangent, labels.index(operation.along), x.aval.dtype, not operation.reverse)
    ]


running_sums_p = labelled.new_labelled("running_sums")
ad.primitive_jvps[running_sums_p] = _jvp
ad.primitive_transposes[running_sums_p] = _transpose
