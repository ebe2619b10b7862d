"""The transformation as users see it."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxreduce._kernels import dtypes
from jaxreduce._rewrite import program


def _is_traced(leaf: Any) -> bool:
    """NumPy would compute on its own floats, where no rewrite can reach."""
    return isinstance(leaf, Array) or (
        isinstance(leaf, np.ndarray) and dtypes.is_inexact(leaf.dtype)
    )


def _placed_arrays(node: Any, path: Any = (), holder: Any = None) -> Iterator[tuple[Any, Any]]:
    """The path of each array, and its identity with the type of what holds it."""
    if isinstance(node, Array):
        yield path, (id(node), holder)
    elif not jax.tree_util.all_leaves([node]):
        for key, child in jax.tree.leaves_with_path(node, lambda child: child is not node):
            yield from _placed_arrays(child, (*path, *key), type(node))


class _ModelGuard:
    """Stands among numpyro's handlers, and stops a statement on its way out of our trace."""

    def process_message(self, message: dict[str, Any]) -> None:
        raise TypeError(
            f"jr.reproducible: `fn` is a numpyro model, whose `{message['type']}` statements "
            "cannot leave our trace. Wrap the function that runs the inference, with `mcmc.run` "
            "or `svi.run` inside it, and leave the model as it is."
        )


@contextlib.contextmanager
def _guarding_models() -> Iterator[None]:
    handlers = getattr(sys.modules.get("numpyro.primitives"), "_PYRO_STACK", None) or []
    handlers.append(guard := _ModelGuard())
    try:
        yield
    finally:
        handlers.remove(guard)


class _Call:
    """One call, as a function from its arrays to the arrays that it returns. The rest is static."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, (self._leaves, self._tree) = function, jax.tree.flatten((args, kwargs))
        self.arrays = [x for x in self._leaves if _is_traced(x)]

    def __call__(self, *arrays: Array) -> list[Array]:
        traced = iter(arrays)
        leaves = [next(traced) if _is_traced(x) else x for x in self._leaves]
        args, kwargs = given = jax.tree.unflatten(self._tree, leaves)
        before = dict(_placed_arrays(given))
        with _guarding_models():
            results = self._function(*args, **kwargs)
        returned = {placed for _, placed in _placed_arrays(results)}
        for path, placed in _placed_arrays(given):
            if placed != before.get(path) and placed not in returned:
                raise ValueError(
                    "jr.reproducible: the function changes its argument "
                    f"{jax.tree_util.keystr(path[1:])} in place, and that change would be lost. "
                    "Return the changed object too, and use the one that comes back."
                )
        self._results, self._result_tree = jax.tree.flatten(results)
        return [x for x in self._results if isinstance(x, Array)]

    def results(self, arrays: Iterable[Array]) -> Any:
        found = iter(arrays)
        leaves = [next(found) if isinstance(x, Array) else x for x in self._results]
        return jax.tree.unflatten(self._result_tree, leaves)


def _report(
    function: Callable[..., Any], allow: frozenset[str], /, *args: Any, **kwargs: Any
) -> None:
    call, notes = _Call(function, args, kwargs), []
    jaxpr, values, _ = program.traced(call, call.arrays)
    settings = program.Settings(allow, jax.enable_x64.value)
    jax.eval_shape(lambda: notes.extend(program.rewrite(jaxpr, values, settings)[1]))
    counts = collections.Counter((n.outcome, n.operation, n.line(), n.remark) for n in notes)
    for (outcome, operation, line, remark), count in sorted(counts.items()):
        print(f"{outcome:11} {count:4} × {operation:22} {line}{': ' * bool(remark)}{remark}")


def reproducible(fn: Any = ..., *, allow: str | Iterable[str] = ()) -> Any:
    """`fn`, with every floating-point reduction and function replaced, so that its bits repeat.

    The results of one traced program do not depend on the machine, the version of JAX, the batch
    size, masked padding, the number of threads or devices, or the sharding. An operation for which
    that cannot be promised raises `NotImplementedError` when it is traced. Put `jax.jit` around
    the result, since each call outside it traces `fn` again.

    Args:
        fn: Any function that JAX can trace. Without it, the result is a decorator.
        allow: The names of refused primitives, such as "eigh", to run as they are.

    Returns:
        A function that takes and returns what `fn` does. Its attribute `report` takes the same
        arguments, and prints what would be replaced, let through and refused.

    Examples:
        >>> print(jax.jit(jr.reproducible(jnp.sum))(jnp.array([3e8, 1.0, -3e8])))
        1.0
    """
    names = [allow] if isinstance(allow, str) or not isinstance(allow, Iterable) else list(allow)
    if not callable(fn) and fn is not ...:
        raise TypeError(f"jr.reproducible: `fn` is {type(fn).__name__}. Pass a function.")
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"jr.reproducible: `allow` is {allow!r}. Pass names, such as ['eigh'].")
    if fn is ...:
        return functools.partial(reproducible, allow=names)

    @functools.wraps(fn, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        call = _Call(fn, args, kwargs)
        settings = program.Settings(frozenset(names), jax.enable_x64.value)
        return call.results(program.run(call, call.arrays, settings))

    rewritten.report = functools.partial(_report, fn, frozenset(names))  # type: ignore[attr-defined]
    return rewritten
