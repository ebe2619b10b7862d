"""Reductions over terms that arrive in chunks."""

import dataclasses
from typing import Any

import jax
from jax.typing import DTypeLike

from jaxreduce._families.accumulator import stored_form
from jaxreduce._functions import arguments, tally
from jaxreduce._functions.arguments import Axis, AxisName
from jaxreduce._functions.tally import Tally
from jaxreduce._functions.variance import checked_ddof


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Accumulator:
    """An unfinished exact reduction, for terms that are never in memory at once.

    It is an immutable pytree, so `scan`, `while_loop`, `vmap`, `shard_map` and a checkpoint can
    carry it. Its result has the bits of the one-shot function on all the terms, however they were
    chunked, ordered or spread over devices. So do its own leaves.

    Examples:
        >>> acc = jr.Accumulator.zeros_like(jnp.float32(0))
        >>> acc = acc.add(jnp.array([3e8, 1.0]), axis=0).add(-3e8)
        >>> print(acc.result())
        1.0
    """

    tallies: Any

    @classmethod
    def zeros_like(cls, outputs: Any, op: str = "sum") -> "Accumulator":
        """An accumulator with no terms yet.

        Args:
            outputs: An array, a `ShapeDtypeStruct` or a pytree of them. Each has the shape of a
                result and the dtype of its terms. Its sharding and its varying axes are kept.
            op: "sum", "mean", "sum_squares", "l2_norm", "var", "std", "min" or "max". The first
                two can be differentiated.
        """
        name = "Accumulator.zeros_like"
        if not isinstance(op, str) or op not in tally.OPS:
            raise ValueError(f"jr.{name}: `op` is {op!r}. Pass one of {', '.join(tally.OPS)}.")

        def empty(like: Any) -> Tally:
            is_type = isinstance(like, jax.ShapeDtypeStruct)
            return tally.empty(
                name, op, like if is_type else arguments.array(name, like, "outputs")
            )

        return cls(jax.tree.map(empty, outputs))

    def _leaves(self) -> tuple[list[Tally], Any]:
        return jax.tree.flatten(self.tallies, lambda node: isinstance(node, Tally))

    def _checked(self, name: str) -> tuple[list[Tally], Any]:
        own, tree = self._leaves()
        return [Tally(t.kind, stored_form.checked(name, t.kind, t.held)) for t in own], tree

    def _with(self, held: list[tally.Held]) -> "Accumulator":
        own, tree = self._leaves()
        return Accumulator(tree.unflatten(Tally(t.kind, h) for t, h in zip(own, held, strict=True)))

    def add(self, terms: Any, axis: Axis = (), *, where: Any = None) -> "Accumulator":
        """A new accumulator that has these terms too.

        Args:
            terms: A pytree like the outputs. Without `axis`, it has one term for each output.
            axis: The axes along which each output's terms lie. None means all.
            where: False for the terms to leave out. It is one mask, or a pytree of them.
        """
        own, tree = self._checked("add")

        def leaves_of(argument: str, value: Any) -> list[Any]:
            try:
                return tree.flatten_up_to(value)
            except (TypeError, ValueError) as error:
                raise ValueError(
                    f"jr.Accumulator.add: `{argument}` has the structure "
                    f"{jax.tree.structure(value)}. Pass that of the outputs, {tree}."
                ) from error

        is_one = where is None or jax.tree_util.all_leaves([where])
        masks = [where] * len(own) if is_one else leaves_of("where", where)
        given = zip(own, leaves_of("terms", terms), masks, strict=True)
        return self._with(
            [
                tally.add(t.kind, t.held, tally.typed_number(t.kind, x), axis, mask)
                for t, x, mask in given
            ]
        )

    def merge(self, other: "Accumulator") -> "Accumulator":
        """A new accumulator that has the terms of both. They must have one op, dtype and shape."""
        own = self._checked("merge")[0]
        theirs = other._checked("merge")[0] if isinstance(other, Accumulator) else None
        if theirs is None or repr(other) != repr(self):
            raise ValueError(f"jr.Accumulator.merge: `other` is {other!r}. Pass another {self!r}.")
        pairs = zip(own, theirs, strict=True)
        return self._with([tally.merge(a.kind, (a.held, b.held)) for a, b in pairs])

    def result(
        self, *, dtype: DTypeLike | None = None, ddof: float = 0, axis_name: AxisName | None = None
    ) -> Any:
        """The reduction of all the terms so far, as a pytree like the outputs.

        Args:
            dtype: The dtype to which the exact result is rounded. By default it is that of the
                one-shot function. A sum of integers that does not fit that raises `OverflowError`.
                Under `jit`, or with an integer `dtype`, it wraps.
            ddof: What "var" and "std" take from the number of terms before they divide.
            axis_name: Axes of a `shard_map`, `pmap` or `vmap`, whose accumulators are merged first.
        """
        name, (own, tree) = "Accumulator.result", self._checked("result")
        ddof = checked_ddof(name, arguments.static(name, "ddof", ddof), None)
        if ddof and any(t.kind.op not in ("var", "std") for t in own):
            raise ValueError(
                f"jr.{name}: `ddof` is {ddof}, which only 'var' and 'std' take. Leave it out."
            )
        devices = arguments.device_axes(name, axis_name)
        for t in own if dtype is None and not devices else ():
            tally.check_range(t.kind, t.held[0])
        return tree.unflatten(tally.result(t.kind, t.held, dtype, ddof, devices) for t in own)

    def __repr__(self) -> str:
        own, tree = self._leaves()

        def described(t: Tally) -> str:
            shape = list(t.kind.outputs_of(t.held[0])) if hasattr(t.held[0], "ndim") else ""
            return f"{t.kind.op} of {t.kind.terms}{shape}"

        return f"Accumulator({tree.unflatten(map(described, own))})"


jax.export.register_pytree_node_serialization(
    Accumulator,
    serialized_name="jaxreduce.Accumulator",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
    from_children=lambda _, children: Accumulator(*children),
)
