"""The primitive that holds a traced function. It is rewritten only when it is run or lowered.

So `vmap`, `grad` and the rest see the function as it was written, with its custom rules, and what
they make of it is rewritten too.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxreduce import _compat
from jaxreduce._kernels import backend, dtypes
from jaxreduce._lowering import platforms
from jaxreduce._primitives.base import new_primitive
from jaxreduce._primitives.derivative import differentiable
from jaxreduce._primitives.stored import opaque
from jaxreduce._rewrite.rules import rule_for
from jaxreduce._rewrite.steps import Note, Walk


class Settings(NamedTuple):
    allow: frozenset[str]
    x64: bool


def traced(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, list[Any], Any]:
    """The program, its flat arguments after what it closed over, and the results' structure."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr, constants = _compat.with_constants_as_arguments(closed)
    return jaxpr, [*constants, *jax.tree.leaves(arguments)], jax.tree.structure(shapes)


def rewrite(
    jaxpr: Any, values: Sequence[Any], settings: Settings, partitioned: bool = False
) -> tuple[list[Array], list[Note]]:
    walk = Walk(rule_for, settings.allow, partitioned)
    with jax.enable_x64(settings.x64):
        return walk.run_to_arrays(jaxpr, [*map(opaque, values)]), walk.notes


def _describe(refused: Sequence[Note]) -> str:
    lines = (
        f"  `{n.operation}` at {n.line()} may not repeat, since {n.remark}.\n" for n in refused
    )
    return (
        f"jr.reproducible refuses this function:\n{''.join(dict.fromkeys(lines))}To run these as "
        f"they are, pass allow={sorted({note.operation for note in refused})}. "
        "jr.reproducible(fn).report(*args) shows what becomes of each operation."
    )


def _unless_refused(jaxpr: Any, settings: Settings, partitioned: bool, *values: Any) -> list[Array]:
    found, notes = rewrite(jaxpr, values, settings, partitioned)
    if refused := [note for note in notes if note.outcome == "refused"]:
        raise NotImplementedError(_describe(refused))
    return [_needs_kernels_p.bind(x) for x in found]


_rewritten: weakref.WeakKeyDictionary[Any, dict[bool, Any]] = weakref.WeakKeyDictionary()


def _rewritten_function(jaxpr: Any, settings: Settings, partitioned: bool) -> Callable[..., Any]:
    known = _rewritten.setdefault(jaxpr, {})
    with jax.enable_x64(settings.x64):
        if partitioned not in known:
            run = functools.partial(_unless_refused, jaxpr, settings, partitioned)
            known[partitioned] = jax.make_jaxpr(run)(*(name.aval for name in jaxpr.invars))
    return jax.enable_x64(settings.x64)(core.jaxpr_as_fun(known[partitioned]))


def run(function: Callable[..., Any], arguments: Sequence[Any], settings: Settings) -> Any:
    """What `function` gives when it is rewritten. Any refusal comes now."""
    jaxpr, values, tree = traced(function, arguments)
    if _compat.has_refs(jaxpr):  # a primitive of ours cannot hold a mutable array
        values = [_without_derivative(None, x) if isinstance(x, Array) else x for x in values]
        return tree.unflatten(_unless_refused(jaxpr, settings, jax.device_count() > 1, *values))
    _rewritten_function(jaxpr, settings, partitioned=False)
    return tree.unflatten(_bind(jaxpr, values, settings))


@differentiable
def _without_derivative(groups: None, x: Array) -> Array:
    return x


@_without_derivative.derivative
def _(groups: None, x: Array, dx: Array) -> tuple[Array, Array]:
    raise NotImplementedError(
        "jr.reproducible: a function that uses a `jax.Ref` cannot be differentiated from outside. "
        "Move the derivative inside, as in jr.reproducible(jax.grad(f))."
    )


def _bind(jaxpr: Any, values: Sequence[Any], settings: Settings) -> list[Any]:
    """An argument that is only passed on stays itself, so a loop need not keep copies of it."""
    found = program_p.bind(*values, jaxpr=jaxpr, settings=settings)
    given = {id(name): x for name, x in zip(jaxpr.invars, values, strict=True)}
    passed = [given.get(id(name)) for name in jaxpr.outvars]
    return [x if isinstance(x, Array) else y for x, y in zip(passed, found, strict=True)]


def _call(function: Callable[..., Any], arguments: Sequence[Any], settings: Settings) -> Any:
    jaxpr, values, tree = traced(function, arguments)
    return tree.unflatten(_bind(jaxpr, values, settings))


def _call_linear(function: Callable[..., Any], arguments: list[Any], settings: Settings) -> Any:
    """A result that no argument reaches is None. As zeros, it could make NaN of an infinity."""
    jaxpr, values, _ = traced(function, arguments)
    reached = set(map(id, jaxpr.invars[len(values) - len(arguments) :]))
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    found = zip(jaxpr.outvars, _bind(jaxpr, values, settings), strict=True)
    return [x if id(name) in reached else None for name, x in found]


def _of_some(jaxpr: Any, values: Sequence[Any], places: Sequence[int], *changed: Any) -> list[Any]:
    given = dict(enumerate(values)) | dict(zip(places, changed, strict=True))
    return jax.core.eval_jaxpr(jaxpr, (), *given.values())


def _moving(tangents: Sequence[Any]) -> list[int]:
    given = ((at, t) for at, t in enumerate(tangents) if not isinstance(t, ad.Zero))
    return [at for at, t in given if dtypes.is_inexact(jax.typeof(t).dtype)]


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, settings: Settings) -> Any:
    moving = _moving(tangents)
    floats = [at for at, name in enumerate(jaxpr.outvars) if dtypes.is_inexact(name.aval.dtype)]

    def linearized(*values: Any) -> Any:
        def function(*changed: Array) -> tuple[list[Array], list[Array]]:
            found = _of_some(jaxpr, values, moving, *changed)
            return [found[at] for at in floats], found

        _, linear, found = jax.linearize(function, *(values[at] for at in moving), has_aux=True)
        return found, linear

    found, linear = _call(linearized, primals, settings)
    changes = _call_linear(lambda *t: linear(*t), [tangents[at] for at in moving], settings)
    changed = {at: t for at, t in zip(floats, changes, strict=True) if t is not None}
    return found, [changed.get(at, _compat.zero_tangent(x)) for at, x in enumerate(found)]


def _transpose(cotangents: Sequence[Any], *values: Any, jaxpr: Any, settings: Settings) -> Any:
    used = _moving(cotangents)
    unknown = [at for at, x in enumerate(values) if ad.is_undefined_primal(x)]
    if not used:
        return [None] * len(values)

    def function(*changed: Array) -> list[Array]:
        found = _of_some(jaxpr, values, unknown, *changed)
        return [found[at] for at in used]

    def transposed(*given: Array) -> Any:
        types = (jaxpr.invars[at].aval for at in unknown)
        return jax.linear_transpose(function, *types)(list(given))

    found = _call_linear(transposed, [cotangents[at] for at in used], settings)
    return [*map(dict(zip(unknown, found, strict=True)).get, range(len(values)))]


def _batch(axis: Any, values: Any, dims: Any, *, jaxpr: Any, settings: Settings) -> Any:
    mapped, result_dims = _compat.batched(jaxpr, axis, dims)
    jaxpr, constants = _compat.with_constants_as_arguments(mapped)
    return program_p.bind(*constants, *values, jaxpr=jaxpr, settings=settings), result_dims


def _run_eagerly(*values: Any, jaxpr: Any, settings: Settings) -> list[Array]:
    partitioned = any(isinstance(x, Array) and len(x.sharding.device_set) > 1 for x in values)
    return _rewritten_function(jaxpr, settings, partitioned)(*values)


def _lower(ctx: Any, *values: Any, jaxpr: Any, settings: Settings) -> Any:
    function = _rewritten_function(jaxpr, settings, _compat.is_partitioned(ctx))
    with jax.enable_x64(settings.x64):
        return mlir.lower_fun(function)(ctx, *values)


program_p = core.Primitive("jaxreduce_reproducible")
program_p.multiple_results = True
program_p.def_impl(_run_eagerly)
program_p.def_effectful_abstract_eval(
    lambda *avals, jaxpr, settings: ([name.aval for name in jaxpr.outvars], jaxpr.effects)
)
mlir.register_lowering(program_p, _lower)
ad.primitive_jvps[program_p] = _jvp
ad.primitive_transposes[program_p] = _transpose
batching.fancy_primitive_batchers[program_p] = _batch
_compat.define_checkify(program_p, _call)


def _require_kernels(platform: str | None, ctx: Any, x: Any) -> list[Any]:
    if not platforms.has_kernels(platform, ctx):
        reason = backend.why_no_kernels(platform or _compat.lowering_platform(ctx))
        raise NotImplementedError(
            f"jr.reproducible needs our kernels, even with JAXREDUCE_FALLBACK=1. {reason} With "
            "JAX_PLATFORMS=cpu the program runs on the CPU."
        )
    return [x]


# An identity on each result, which cannot be lowered where stand-ins would run.
_needs_kernels_p = new_primitive("needs_kernels")
_needs_kernels_p.def_abstract_eval(lambda aval: aval)
batching.defvectorized(_needs_kernels_p)
platforms.on_each_platform(_needs_kernels_p, _require_kernels)
