"""An identity that XLA does not fuse through, even after it has dropped its barriers."""

from typing import Any

from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


def _lower(ctx: Any, x: Any) -> Any:
    """A dependency on nothing. It is the same buffer, so it costs nothing."""
    return ir.Operation.create(
        "mhlo.add_dependency", [x.type], [x, stablehlo.after_all([])]
    ).results


pin_p = Primitive("jaxreduce_pin")
pin_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(pin_p, _lower)
