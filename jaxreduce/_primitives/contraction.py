"""The primitive of matrix products and convolutions. It transposes to itself."""

import functools
from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.interpreters import ad, mlir

from jaxreduce import _compat
from jaxreduce._kernels.labels import Labels, Result, Signature
from jaxreduce._lowering.contraction import Contraction
from jaxreduce._lowering.windows import Window
from jaxreduce._primitives import labelled
from jaxreduce._primitives.elementwise import add_all
from jaxreduce._primitives.linear import on_each_device


def contract(
    lhs: Array,
    left: Labels,
    rhs: Array,
    right: Labels,
    result: Result,
    spec: Sequence[Any] | None = None,
    windows: Sequence[Window] = (),
    devices: tuple[Any, ...] = (),
) -> Array:
    """The exact sums of lhs * rhs. Under one label, both operands have one size."""
    whole = tuple(label for w in windows for label in (w.image, w.output, w.filter))
    signature = Signature((left, right), (result,), whole, devices)
    specs = None if spec is None else (tuple(spec),)
    return labelled.bind(contraction_p, Contraction(tuple(windows)), signature, [lhs, rhs], specs)[
        0
    ]


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    (lhs, rhs), (dlhs, drhs) = primals, tangents
    pairs = [pair for pair in ((dlhs, rhs), (lhs, drhs)) if ad.Zero not in map(type, pair)]
    shares = [contraction_p.bind(*pair, **params)[0] for pair in pairs]
    return contraction_p.bind(lhs, rhs, **params), [add_all(shares)]


def _transpose(
    cotangents: Sequence[Any], *values: Any, operation: Contraction, signature: Signature, **_: Any
) -> list[Array | None]:
    """The result and the unknown operand change places."""
    (cotangent,), at = cotangents, int(ad.is_undefined_primal(values[1]))
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    aval = values[at].aval
    share = contract(
        on_each_device(cotangent, aval, signature.devices),
        signature.results[0].labels,
        values[1 - at],
        signature.operands[1 - at],
        Result(signature.operands[at], aval.shape, aval.dtype.name),
        aval.sharding.spec,
        operation.windows,
    )
    return [None, share] if at else [share, None]


def _lower(ctx: Any, *values: Any, signature: Signature, **params: Any) -> Any:
    """In `x @ w.T`, the kernel reads `w` where it lies. XLA would copy it for a custom call."""
    sources, avals, operands = [], [], []
    for value, aval, labels in zip(values, ctx.avals_in, signature.operands, strict=True):
        value, order = _compat.before_transposing(value, aval)
        sources.append(value)
        avals.append(_compat.changed(aval, shape=tuple(aval.shape[d] for d in order)))
        operands.append(tuple(labels[d] for d in order))
    signature = signature._replace(operands=tuple(operands))
    bind = functools.partial(_in_place_p.bind, signature=signature, **params)
    return _compat.lower_unchecked(bind, ctx.replace(avals_in=avals), sources)


_in_place_p = labelled.new_labelled("contraction_in_place")
contraction_p = labelled.without_lowering("contraction")
# JAX lowers a cached rule apart from its program, where it cannot see what made its operands.
mlir.register_lowering(contraction_p, _lower, cacheable=False)
ad.primitive_jvps[contraction_p] = _jvp
ad.primitive_transposes[contraction_p] = _transpose
