"""The boundary that every public function's arguments and results cross.

Inside it, a function is traced once for each signature, with all its checks, so a later call costs
one dispatch. It sees its operands as they are stored, and with plain types.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxreduce import _compat
from jaxreduce._kernels import dtypes
from jaxreduce._primitives import deferred
from jaxreduce._primitives.stored import entering, with_stored_cotangent

F = TypeVar("F", bound=Callable[..., Any])


@jax.tree_util.register_static
class _Known:
    """Carries any value past `jit`, unchanged. If it is a bad argument, the checks then say so."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, _key_of(value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Known) and self._key == other._key


def _key_of(value: Any) -> Any:
    """Equal only for values that no function can tell apart, unlike 1 and 1.0, or 0.0 and -0.0."""
    if isinstance(value, list | tuple):
        return type(value), *map(_key_of, value)
    if isinstance(value, jax.core.Tracer):
        return id(value)
    if isinstance(value, float | complex | np.generic):
        return type(value), repr(value)
    if isinstance(value, np.ndarray | Array):
        return value.dtype, value.shape, np.asarray(value).tobytes()
    return type(value), value if isinstance(value, Hashable) else id(value)


def _setting(value: Any) -> Any:
    """What `jit` can compare quickly and rightly goes as it is."""
    kind = type(value)
    if value is None or kind in (int, bool, str) or isinstance(value, type | np.dtype):
        return value
    if kind is tuple and all(type(entry) is int for entry in value):
        return value
    return _Known(value)


def _operand(value: Any) -> Any:
    if value is None or isinstance(value, Array):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value if value.dtype in dtypes.SUPPORTED else _Known(value)
    if isinstance(value, int | float | complex):
        return _Known(value) if isinstance(value, int) and abs(value) >> 31 else value
    return jnp.asarray(value) if hasattr(value, "__jax_array__") else _Known(value)


def _ids(value: Any) -> Any:
    """With x64 off, `jit` would wrap NumPy's large ids into range."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "iu":
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        if limits.dtype != value.dtype:
            return np.clip(value, limits.min, limits.max)
    return _operand(value)


def _number(value: Any) -> Any:
    """It is static unless it is traced."""
    return value if value is None or isinstance(value, jax.core.Tracer) else _Known(value)


# How each parameter is passed, by its name. All others are settings, and static.
_DYNAMIC: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["a", "b", "x", "x1", "x2", "array", "data", "logits"], _operand),
    **dict.fromkeys(["lhs", "rhs", "m", "y", "q", "variance", "epsilon"], _operand),
    **dict.fromkeys(["weights", "fweights", "aweights", "where", "initial", "mean"], _operand),
    **dict.fromkeys(["segment_ids", "indices", "labels"], _ids),
    **dict.fromkeys(["ddof", "correction"], _number),
    "held": lambda arrays: arrays,
    "pytree": lambda tree: [_operand(leaf) for leaf in jax.tree.leaves(tree)],
}


def _needs_passing(name: str, value: Any) -> bool:
    """Whether any value of this type is changed on its way to `jit`."""
    by_value = isinstance(value, (int, np.ndarray, np.generic) if name in _DYNAMIC else tuple)
    return by_value or _DYNAMIC.get(name, _setting)(value) is not value


def _with_passing(function: Callable[..., Any], jitted: Callable[..., Any]) -> Callable[..., Any]:
    """`jitted`, taking the arguments of `function`. Most calls have none that need passing."""
    signature = inspect.signature(function)
    plans: dict[tuple[Any, ...], list[tuple[Any, Callable[[Any], Any]]]] = {}

    def plan_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"jr.{function.__name__}: {error}") from None
        given = [
            *zip(itertools.count(), signature.parameters, args),
            *zip(kwargs, kwargs, kwargs.values(), strict=True),
        ]
        return [
            (place, _DYNAMIC.get(name, _setting))
            for place, name, value in given
            if _needs_passing(name, value)
        ]

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        form = (*map(type, args), *kwargs, *map(type, kwargs.values()))
        if (plan := plans.get(form)) is None:
            plan = plans[form] = plan_for(args, kwargs)
        if not plan:
            return jitted(*args, **kwargs)
        positional = list(args)
        for place, passed in plan:
            values: Any = kwargs if place in kwargs else positional
            values[place] = passed(values[place])
        return jitted(*positional, **kwargs)

    return call


def _on_arrays(function: Callable[[Array], Array], tree: Any) -> Any:
    def visit(leaf: Any) -> Any:
        supported = isinstance(leaf, Array) and leaf.dtype in dtypes.SUPPORTED
        return function(leaf) if supported else leaf

    return jax.tree.map(visit, tree)


def _shapes_in(tree: Any) -> list[tuple[Any, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array) and leaf.ndim]


def _opened(value: Any) -> Any:
    if isinstance(value, list):
        return [_opened(leaf) for leaf in value]
    return value.value if isinstance(value, _Known) else value


def public(*, stores: bool = True, additive: bool = False, owner: str = "") -> Callable[[F], F]:
    """Puts a function behind the boundary. This also applies its `out_sharding`, if it has one.

    `stores` is off unless both a kernel and XLA's code may read the operands. The lowering then
    sees what made them. `additive` says that f(x + y) = f(x) + f(y). `owner` comes before its name.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            given = {name: value for name, value in bound.arguments.items() if name in _DYNAMIC}
            restore = deferred.restorer(jax.tree.leaves(given), additive)
            given = _on_arrays(deferred.resolved, given)
            own = bound.arguments.get("name") or owner + function.__name__.lstrip("_")
            given = _on_arrays(functools.partial(entering, own, barrier=stores), given)
            for name, value in (bound.arguments | given).items():
                bound.arguments[name] = _opened(value)

            results = function(*bound.args, **bound.kwargs)
            # The derivative of a result for each element reads its cotangent both ways.
            if stores and isinstance(results, Array) and results.shape in _shapes_in(given):
                results = with_stored_cotangent(results)
            if (sharding := bound.arguments.get("out_sharding")) is not None:
                return jax.sharding.reshard(results, sharding)
            return _on_arrays(restore, results)

        static = [name for name in signature.parameters if name not in _DYNAMIC]
        inline = True if stores else _compat.INLINE_EARLY
        return cast(
            F, _with_passing(function, jax.jit(traced, static_argnames=static, inline=inline))
        )

    return decorate


def without_negative(*weights: str) -> Callable[[F], F]:
    """Checks these arguments outside the boundary, where their values may still be known."""

    def decorate(function: F) -> F:
        names = [*inspect.signature(function).parameters]

        @functools.wraps(function)
        def checked(*args: Any, **kwargs: Any) -> Any:
            for name in weights:
                w = args[at] if (at := names.index(name)) < len(args) else kwargs.get(name)
                known = np.asarray(0 if w is None or isinstance(w, jax.core.Tracer) else w)
                if known.dtype.kind in "ifV" and (known < 0).any():
                    raise ValueError(
                        f"jr.{function.__name__}: `{name}` has {known[known < 0][0]}. Pass no "
                        "weight that is negative."
                    )
            return function(*args, **kwargs)

        return cast(F, checked)

    return decorate
