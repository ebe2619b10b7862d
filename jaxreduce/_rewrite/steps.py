"""Walks a traced program, and hands each equation to its rule."""

import collections
import dataclasses
import functools
import itertools
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core, source_info_util

from jaxreduce import _compat
from jaxreduce._kernels import dtypes
from jaxreduce._lowering import specs
from jaxreduce._primitives.stored import opaque, stored
from jaxreduce._rewrite import einsums

_PLUMBING = (
    "<frozen ",
    *(f"{Path(file).parent}{os.sep}" for file in (jax.__file__, _compat.__file__)),
)
_LIBRARIES = (*_PLUMBING, *map(sysconfig.get_path, ("purelib", "stdlib")))

Rule = Callable[["Step"], Any]


class Refusal(Exception):
    """A rule cannot vouch for the bits of its operation. It says why."""


class LocalSum:
    """A sum that is not yet traced, so that a `psum` of it can be made in the same rounding."""

    def __init__(self, over: Callable[[tuple[Any, ...]], Array], units: int) -> None:
        self.over = functools.cache(over)
        self.units = units  # the axes of size 1 that it had at first, which a shard's batch may be


class Note(NamedTuple):
    outcome: str
    operation: str
    remark: str
    within: tuple[Any, ...]  # the equation, and then those that hold it

    def line(self) -> str:
        """The innermost one that is the user's, or else a library's."""
        stacks = [e.source_info.traceback.frames for e in self.within if e.source_info.traceback]
        # `jit` remembers a trace, so the frames around it may be those of an earlier call.
        places = [
            (f.file_name, f.line_num)
            for stack in stacks
            for f in itertools.takewhile(lambda f: "trace_to_jaxpr" not in f.function_name, stack)
        ]
        places += [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(None)]
        for others in (_LIBRARIES, _PLUMBING):
            for file, line in places:
                if not file.startswith(others):
                    return f"{file}:{line}"
        return "an unknown line"


@dataclasses.dataclass
class Walk:
    rule_for: Callable[["Step"], Rule]
    allow: frozenset[str]
    partitioned: bool  # XLA may spread the program over devices
    notes: list[Note] = dataclasses.field(default_factory=list)
    zeros: dict[int, Array] = dataclasses.field(default_factory=dict)  # arrays of +0, by identity
    costly: dict[int, Array] = dataclasses.field(default_factory=dict)  # those of functions

    def run(self, jaxpr: Any, values: Sequence[Any], within: tuple[Any, ...] = ()) -> list[Any]:
        constants, jaxpr = getattr(jaxpr, "consts", ()), getattr(jaxpr, "jaxpr", jaxpr)
        uses = collections.Counter(n for e in jaxpr.eqns for n in set(map(id, e.invars)))
        uses.update(map(id, jaxpr.outvars))
        known: dict[Any, Any] = {}

        def define(names: Sequence[Any], values: Sequence[Any]) -> None:
            for name, x in zip(names, values, strict=True):
                known[name] = self._computed_once(x) if uses[id(name)] > 1 else x

        def read(name: Any) -> Any:
            return opaque(name.val) if isinstance(name, core.Literal) else known[name]

        define([*jaxpr.constvars, *jaxpr.invars], [*map(opaque, constants), *values])
        for equation in einsums.of_many_operands(jaxpr):
            outcome = "let through" if "einsum" in self.allow else "refused"
            self.notes.append(Note(outcome, "einsum", einsums.REASON, (equation, *within)))
        for equation in jaxpr.eqns:
            origin = equation.source_info
            scope = source_info_util.current_name_stack() + origin.name_stack
            with (
                source_info_util.user_context(origin.traceback, name_stack=scope),
                equation.ctx.manager,
                jax.enable_x64(jax.enable_x64.value or _needs_x64(equation)),
            ):
                step = Step(self, equation, [*map(read, equation.invars)], (equation, *within))
                found = self._tracking_costs(step)
                define(equation.outvars, found if step.has_many_results else [found])
            if self._makes_zeros(step) and not isinstance(found, LocalSum):
                self.zeros[id(found)] = found
        return [*map(read, jaxpr.outvars)]

    def _computed_once(self, x: Any) -> Any:
        """XLA sees only cheap steps in our functions, and would repeat them for each use."""
        return stored(x) if id(x) in self.costly else x

    def _tracking_costs(self, step: "Step") -> Any:
        if step.has_many_results or not any(id(x) in self.costly for x in step.operands):
            return self._apply(step)
        step.operands = [
            self._computed_once(x) if id(x) in self.costly and x.shape != step.out.shape else x
            for x in step.operands
        ]
        found = self._apply(step)
        if isinstance(found, Array) and any(id(x) in self.costly for x in step.operands):
            self.costly[id(found)] = found
        return found

    def run_to_arrays(
        self, jaxpr: Any, values: Sequence[Any], within: tuple[Any, ...] = ()
    ) -> list[Array]:
        return _arrays(self.run(jaxpr, values, within))

    def _makes_zeros(self, step: "Step") -> bool:
        if step.name not in ("broadcast_in_dim", "convert_element_type", "pvary", "reshape"):
            return False
        if isinstance(source := step.equation.invars[0], core.Literal):
            return not any(np.asarray(source.val).tobytes())
        return id(step.operands[0]) in self.zeros

    def _apply(self, step: "Step") -> Any:
        try:
            return self.rule_for(step)(step)
        except Refusal as refusal:
            step.note("let through" if step.name in self.allow else "refused", str(refusal))
        return step.bind(*step.arrays)


def _needs_x64(equation: Any) -> bool:
    """A part of a program may have been traced with x64 on, as some of our own functions are."""
    wide = np.float64, np.complex128, np.int64, np.uint64
    names = *equation.invars, *equation.outvars
    return any(getattr(name.aval, "dtype", None) in wide for name in names)


def _arrays(values: Sequence[Any]) -> list[Array]:
    return [x.over(()) if isinstance(x, LocalSum) else x for x in values]


@dataclasses.dataclass
class Step:
    """One equation, with the values of its operands."""

    walk: Walk
    equation: Any
    operands: list[Any]  # arrays, or local sums
    within: tuple[Any, ...]

    def __post_init__(self) -> None:
        self.name, self.params = self.equation.primitive.name, self.equation.params
        self.has_many_results = self.equation.primitive.multiple_results

    @property
    def arrays(self) -> list[Array]:
        return _arrays(self.operands)

    @property
    def out(self) -> Any:
        return self.equation.outvars[0].aval

    def _floats(self) -> Iterator[Any]:
        avals = (name.aval for name in (*self.equation.invars, *self.equation.outvars))
        return (aval for aval in avals if hasattr(aval, "dtype") and dtypes.is_inexact(aval.dtype))

    @property
    def has_floats(self) -> bool:
        return any(True for _ in self._floats())

    @property
    def is_complex(self) -> bool:
        return any(dtypes.is_complex(aval.dtype) for aval in self._floats())

    @property
    def is_unreduced(self) -> bool:
        return any(
            aval.sharding.spec.unreduced or _compat.manual_type(aval).unreduced
            for aval in self._floats()
        )

    def note(self, outcome: str, remark: str = "") -> None:
        self.walk.notes.append(Note(outcome, self.name, remark, self.within))

    def bind(self, *values: Any, **changes: Any) -> Any:
        """The equation's own primitive."""
        primitive = self.equation.primitive
        return primitive.bind(*values, **primitive.get_bind_params(self.params | changes))

    def in_context(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that may be called while a later equation is traced."""

        def run(*values: Any) -> Any:
            with self.equation.ctx.manager:
                return function(*values)

        return run

    def typed(self, x: Array, at: int = 0) -> Array:
        """With the sharding and the weak type of a result."""
        aval = self.equation.outvars[at].aval
        x = specs.shard_leading(x, tuple(aval.sharding.spec), [aval])
        return _compat.weakly_typed(x) if aval.weak_type else x

    def results(self, values: Sequence[Array]) -> Any:
        """All of them, typed, as the primitive gives them."""
        found = [*map(self.typed, values, range(len(values)))]
        return found if self.has_many_results else found[0]

    def run(self, jaxpr: Any, values: Sequence[Any]) -> list[Any]:
        return self.walk.run(jaxpr, values, self.within)

    def run_to_arrays(self, jaxpr: Any, values: Sequence[Any]) -> list[Array]:
        return self.walk.run_to_arrays(jaxpr, values, self.within)

    def compose(self, function: Callable[..., Any], *values: Any) -> list[Any]:
        """The flat results of `function`, rewritten."""
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            traced = jax.make_jaxpr(function)(*values)
        return self.run_to_arrays(traced, values)

    def rewritten_params(self) -> dict[str, Any]:
        """Each program among them, rewritten with the same signature."""

        def rewritten(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(rewritten, value))
            if not hasattr(value, "eqns"):
                return value
            types = [name.aval for name in getattr(value, "jaxpr", value).invars]
            traced = jax.make_jaxpr(lambda *values: self.run_to_arrays(value, values))(*types)
            return traced if hasattr(value, "consts") else traced.jaxpr

        return {name: rewritten(value) for name, value in self.params.items()}
