"""Whether elements are nonzero. A subnormal is."""

import numpy as np
from jax import Array, lax

from jaxreduce._kernels import dtypes
from jaxreduce._kernels.call import Call, Operands, Outputs
from jaxreduce._kernels.catalogue import find
from jaxreduce._primitives.groups import Along, Groups
from jaxreduce._primitives.stand_ins import XlaReductions, stands_in_for


@stands_in_for("any", "all", "count_nonzero")
def _(xla: XlaReductions, call: Call, operands: Operands[Array]) -> Outputs:
    nonzero = operands.x.astype(bool)
    if call.kernel.lowest:
        return {"value": xla.sum((~nonzero).astype(np.float32)) == 0}
    return {"value": xla.sum(nonzero.astype(dtypes.default_int()))}


def any_of(groups: Groups, x: Array) -> Array:
    kernel = find("any", dtypes.INT32)
    return groups.reduce(kernel, {"value": dtypes.BOOL}, lax.stop_gradient(x))["value"]


def _real(x: Array) -> Array:
    """A real array that is nonzero where `x` is."""
    return any_of(Along(()), x) if dtypes.is_complex(x.dtype) else lax.stop_gradient(x)


def all_of(groups: Groups, x: Array) -> Array:
    return groups.reduce(find("all", dtypes.INT32), {"value": dtypes.BOOL}, _real(x))["value"]


def count_nonzero(groups: Groups, x: Array) -> Array:
    dtype = dtypes.default_int()
    return groups.reduce(find("count_nonzero", dtype), {"value": dtype}, _real(x))["value"]
