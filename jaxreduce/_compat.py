"""All that depends on the version of JAX, or on what is private in it."""

from collections.abc import Sequence
from typing import Any


def varying(aval: Any) -> frozenset[Any]:
    """The manual mesh axes over which a value differs."""
    return aval.mat.varying


def invariant_over(aval: Any, names: Sequence[Any]) -> Any:
    if not varying(aval) & set(names):
        return aval
    return aval.update(manual_axis_type=aval.mat.update(varying=varying(aval) - set(names)))


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def lowering_platform(ctx: Any) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]
