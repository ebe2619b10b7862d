"""The transformation as users see it."""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array

from jaxreduce._rewrite import derivatives


class _Call:
    """One call, as a function from its arrays to the arrays that it returns. The rest is static."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, (self._leaves, self._tree) = function, jax.tree.flatten((args, kwargs))
        self.arrays = [x for x in self._leaves if isinstance(x, Array)]

    def __call__(self, *arrays: Array) -> list[Array]:
        leaves = _with_arrays(self._leaves, arrays)
        args, kwargs = given = jax.tree.unflatten(self._tree, leaves)
        self._results, self._result_tree = jax.tree.flatten(self._function(*args, **kwargs))
        kept = {id(x) for x in (*leaves, *self._results)}
        for path, leaf in jax.tree.leaves_with_path(given):
            if isinstance(leaf, Array) and id(leaf) not in kept:
                raise ValueError(
                    "jr.reproducible: the function changes its argument "
                    f"{jax.tree_util.keystr(path[1:])} in place, and that change would be lost. "
                    "Return the changed object too, and use the one that comes back."
                )
        return [x for x in self._results if isinstance(x, Array)]

    def results(self, arrays: Iterable[Array]) -> Any:
        return jax.tree.unflatten(self._result_tree, _with_arrays(self._results, arrays))


def _with_arrays(leaves: Iterable[Any], arrays: Iterable[Array]) -> list[Any]:
    given = iter(arrays)
    return [next(given) if isinstance(x, Array) else x for x in leaves]


def _report(
    function: Callable[..., Any], allow: frozenset[str], /, *args: Any, **kwargs: Any
) -> None:
    call, notes = _Call(function, args, kwargs), []
    program, values, _ = derivatives.traced(call, call.arrays, allow)
    jax.eval_shape(lambda: notes.extend(program.rewrite(values)[1]))
    counts = collections.Counter((n.outcome, n.operation, n.line(), n.remark) for n in notes)
    for (outcome, operation, line, remark), count in sorted(counts.items()):
        print(f"{outcome:11} {count:4} × {operation:22} {line}{': ' * bool(remark)}{remark}")


def reproducible(fn: Callable[..., Any], *, allow: str | Iterable[str] = ()) -> Any:
    """`fn`, with every floating-point reduction replaced by ours, so that its bits repeat.

    For one version of JAX on one kind of processor, the results do not depend on the batch size,
    masked padding, the number of threads or devices, or the sharding. An operation for which that
    cannot be promised raises `NotImplementedError` when it is traced. Put `jax.jit` around the
    result, since each call outside it traces `fn` again.

    Args:
        fn: Any function that JAX can trace.
        allow: The names of primitives, such as "fft", to run as they are and not to refuse.

    Returns:
        A function that takes and returns what `fn` does. Its attribute `report` takes the same
        arguments, and prints what would be replaced, let through and refused.

    Examples:
        >>> print(jax.jit(jr.reproducible(jnp.sum))(jnp.array([3e8, 1.0, -3e8])))
        1.0
    """
    names = frozenset([allow] if isinstance(allow, str) else allow)
    if not callable(fn):
        raise TypeError(f"jr.reproducible: `fn` is {type(fn).__name__}. Pass a function.")
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"jr.reproducible: `allow` is {allow!r}. Pass names, such as ['fft'].")

    @functools.wraps(fn, updated=())
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        call = _Call(fn, args, kwargs)
        return call.results(derivatives.run(call, call.arrays, names))

    rewritten.report = functools.partial(_report, fn, names)  # type: ignore[attr-defined]
    return rewritten
