"""Finds the products that JAX made of an `einsum` of three operands or more.

It has chosen their order from the shapes before we see them, so another batch may get another.
"""

import re
from collections.abc import Iterator
from typing import Any

REASON = (
    "JAX orders its products by the shapes; use `jr.einsum`, or multiply two operands at a time"
)
_THREE_OPERANDS = re.compile(r"[A-Za-z. ]*(,[A-Za-z. ]*){2,}(->[A-Za-z. ]*)?")


def _is_in_einsum(origin: Any) -> bool:
    frames = origin.traceback.frames if origin.traceback else ()
    return any(frame.function_name == "einsum" for frame in frames)


def of_many_operands(jaxpr: Any) -> Iterator[Any]:
    """Their scope is named after the subscripts. Else a product feeds another in one call."""
    calls: dict[int, Any] = {}  # for what comes of a product, the traceback that it shares with it
    for equation in jaxpr.eqns:
        origin = equation.source_info
        follows = any(calls.get(id(name), ...) is origin.traceback for name in equation.invars)
        is_product = equation.primitive.name == "dot_general"
        if is_product:
            scopes = [scope.name for scope in origin.name_stack.stack]
            chained = follows and "transpose" not in scopes and _is_in_einsum(origin)
            if chained or any(map(_THREE_OPERANDS.fullmatch, scopes)):
                yield equation
        if is_product or follows:
            calls |= dict.fromkeys(map(id, equation.outvars), origin.traceback)
