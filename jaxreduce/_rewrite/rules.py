"""The one table that says what becomes of each of JAX's primitives, by its name.

A primitive that is not in it is refused, unless it has no floating-point operand or result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxreduce import _compat
from jaxreduce._functions import sums
from jaxreduce._primitives import linear_map, stand_ins, symmetric
from jaxreduce._primitives.reduction import Reduction
from jaxreduce._rewrite import elementwise, reductions
from jaxreduce._rewrite.elementwise import in_its_dtype, rounded
from jaxreduce._rewrite.steps import LocalSum, Refusal, Step

Rule = Callable[[Step], Any]


def _unchanged(step: Step) -> Any:
    return step.bind(*step.arrays)


def _rearranging(step: Step) -> Any:
    """It commutes with a sum over devices, so a later `psum` can still join the local sum."""
    x = step.operands[0]
    if not isinstance(x, LocalSum) or len(step.operands) > 1:
        return _unchanged(step)
    return LocalSum(lambda devices: step.bind(x.over(devices)), x.units)


def _adding(step: Step) -> Any:
    return in_its_dtype(_unchanged(step))


def _of_reals(function: Callable[..., Array]) -> Rule:
    def rule(step: Step) -> Array:
        if step.is_complex:
            raise Refusal(
                "XLA expands it into real operations, whose rounding depends on the shape"
            )
        return function(step.bind, *step.arrays)

    return rule


_rounding = _of_reals(lambda bind, *values: rounded(bind(*values)))


def _multiplying(step: Step) -> Any:
    return elementwise.multiply_complex(*step.arrays) if step.is_complex else _rounding(step)


def _formula(function: Callable[[Array], Array]) -> Rule:
    return _composed(elementwise.in_working_precision(function))


def _magnitude(step: Step) -> Any:
    return _rounding(step) if step.is_complex else _unchanged(step)


def _sorting(step: Step) -> Any:
    return step.bind(*step.arrays, is_stable=True)


def _replaced(function: Callable[..., Array]) -> Rule:
    def rule(step: Step) -> Array:
        step.note("replaced")
        return step.typed(function(step.out, *step.arrays, **step.params))

    return rule


def _summed(function: Callable[..., Array]) -> Rule:
    def rule(step: Step) -> LocalSum:
        step.note("replaced")
        run = step.in_context(functools.partial(function, step.out, **step.params))
        return LocalSum(
            lambda devices: step.typed(run(devices, *step.arrays)), step.out.shape.count(1)
        )

    return rule


def _sum(step: Step) -> Any:
    """The gradient of a broadcast sums, adds axes of size 1, and sums over those."""
    (x,), shape = step.operands, step.equation.invars[0].aval.shape
    is_trivial = all(shape[d] == 1 for d in step.params["axes"])
    if isinstance(x, LocalSum) and is_trivial and step.out.shape.count(1) >= x.units:
        return LocalSum(lambda devices: lax.squeeze(x.over(devices), step.params["axes"]), x.units)
    return _summed(reductions.reduce_sum)(step)


def _scattering(function: Callable[..., Array]) -> Rule:
    def rule(step: Step) -> Any:
        once = reductions.scatters_once(step.arrays[1], **step.params)
        return (_adding if once else _summed(function))(step)

    return rule


def _pooling_gradient(step: Step) -> Any:
    sizes = zip(step.params["window_dimensions"], step.params["window_strides"], strict=True)
    overlaps = any(size > stride for size, stride in sizes) and step.arrays[0].size
    return (_replaced(reductions.select_and_scatter_add) if overlaps else _unchanged)(step)


def _over_devices(step: Step, x: Any, axes: Sequence[Any]) -> Array:
    if step.params.get("axis_index_groups") is not None:
        raise Refusal("our `psum` takes no `axis_index_groups`")
    names = tuple(axis for axis in axes if not isinstance(axis, int))
    if isinstance(x, LocalSum) and len(names) == len(axes):
        step.note("replaced")
        return x.over(names)
    step.note(
        "replaced", "each device has rounded its own part, so the bits depend on their number"
    )
    local = tuple(axis for axis in axes if isinstance(axis, int))
    return sums.sum(x.over(()) if isinstance(x, LocalSum) else x, local, axis_name=names or None)


def _psum(step: Step) -> Any:
    found = [
        step.typed(_over_devices(step, x, step.params["axes"]), at)
        for at, x in enumerate(step.operands)
    ]
    return found if step.has_many_results else found[0]


def _psum_scatter(step: Step) -> Any:
    total = _over_devices(step, step.operands[0], step.params["axis_name"])
    return step.typed(reductions.own_share(total, **step.params))


def _operator_of(step: Step) -> str:
    """Of a general reduction of one operand."""
    (jaxpr,) = _compat.jaxprs_in(step.equation)
    if (
        len(step.operands) == 2
        and len(jaxpr.eqns) == 1
        and set(jaxpr.eqns[0].invars) == set(jaxpr.invars)
    ):
        name = jaxpr.eqns[0].primitive.name
        if name in ("add", "max", "min"):
            return name
    raise Refusal("its operator is not one addition, maximum or minimum")


def _reduce(step: Step) -> list[Array]:
    operator, (x, initial), axes = _operator_of(step), step.arrays, step.params["dimensions"]
    step.note("replaced")
    if operator == "add":
        return [step.typed(sums.sum(x, tuple(axes), initial=initial))]
    return [step.typed(reductions.reduce_extreme(operator, step.out, x, initial, axes=axes))]


def _reduce_window(step: Step) -> Any:
    if _operator_of(step) != "add":
        return _unchanged(step)
    step.note("replaced")
    x, initial = step.arrays
    return [step.typed(in_its_dtype(reductions.window_sum(step.out, x, **step.params) + initial))]


def _inlined(parameter: str) -> Rule:
    """Derivatives have been taken by now, so a custom rule is no longer needed."""
    return lambda step: step.run(step.params[parameter], step.operands)


def _nested(step: Step) -> Any:
    return step.bind(*step.arrays, **step.rewritten_params())


def _jit(step: Step) -> Any:
    return (_inlined("jaxpr") if _compat.is_plain_jit(step.params) else _nested)(step)


def _linear_solve(step: Step) -> Any:
    counts = step.params["const_lengths"]
    first = counts.matvec + counts.vecmat
    given = [*step.operands[first : first + counts.solve], *step.operands[sum(counts) :]]
    return step.run(step.params["jaxprs"].solve, given)


def _shard_map(step: Step) -> Any:
    def run(*values: Array) -> tuple[Array, ...]:
        return tuple(step.run_to_arrays(step.params["jaxpr"], values))

    return _compat.shard_map_like(step.params, run)(*step.arrays)


def _composed(function: Callable[..., Any]) -> Rule:
    """The primitive, as a function of others."""

    def rule(step: Step) -> Any:
        traced = jax.make_jaxpr(functools.partial(function, **step.params))(*step.arrays)
        found = step.run(traced, step.arrays)
        return found if step.has_many_results else found[0]

    return rule


def _high_level(step: Step) -> Any:
    if "_prim" not in step.params:
        raise Refusal(f"we cannot look inside it with jax {jax.__version__}")
    return _composed(_compat.expand_high_level)(step)


def _our_reduction(step: Step) -> Any:
    """A kernel whose last bits depend on the order is replaced by its formula."""
    call = step.params["call"]
    if call.kernel.repeats:
        return _unchanged(step)
    if step.name not in Reduction.by_name:
        raise Refusal(f"the kernel {call.kernel} depends on the order of the rows")
    formula = functools.partial(stand_ins.along_axes, Reduction.by_name[step.name].stand_in, call)
    return _composed(lambda *values, **_: formula(*values))(step)


def _refused(reason: str) -> Rule:
    def rule(step: Step) -> Any:
        raise Refusal(reason)

    return rule


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# These apply whatever the dtypes. Most hold other programs.
STRUCTURAL: dict[str, Rule] = {
    "jit": _jit,
    **_each("custom_jvp_call custom_vjp_call closed_call call", _inlined("call_jaxpr")),
    "custom_vmap_call": _inlined("call"),
    "linear_call": _inlined("callee"),
    **_each("scan while cond remat2 run_state composite eval_jaxpr xla_metadata_call", _nested),
    "custom_linear_solve": _linear_solve,
    "shard_map": _shard_map,
    "jaxreduce_linear_map": _composed(linear_map.apply),
    "jaxreduce_symmetric": _composed(symmetric.apply),
    "call_hi_primitive": _high_level,
    "sort": _sorting,
    **_each("ffi_call pallas_call", _refused("it runs a foreign kernel")),
    **_each("rng_bit_generator rng_uniform", _refused("its numbers depend on the sharding")),
}

RULES: dict[str, Rule] = {
    "reduce_sum": _sum,
    "reduce_max": _replaced(functools.partial(reductions.reduce_extreme, "max")),
    "reduce_min": _replaced(functools.partial(reductions.reduce_extreme, "min")),
    "reduce": _reduce,
    **_each("dot_general dot_general_ext", _summed(reductions.dot_general)),
    "conv_general_dilated": _summed(reductions.convolution),
    "scatter-add": _scattering(reductions.scatter_add),
    "scatter-sub": _scattering(reductions.scatter_subtract),
    "cumsum": _replaced(reductions.cumsum),
    "reduce_window_sum": _replaced(reductions.window_sum),
    "reduce_window": _reduce_window,
    "select_and_scatter_add": _pooling_gradient,
    **_each("psum psum_invariant", _psum),
    "reduce_scatter": _psum_scatter,
    **_each(
        "reduce_prod cumprod scatter-mul",
        _refused("a product depends on its order; multiply in a fixed one, as with `scan`"),
    ),
    # Element-wise arithmetic.
    **_each("add add_any sub convert_element_type complex", _adding),
    "mul": _multiplying,
    "div": _of_reals(elementwise.divide),
    **_each("abs sign", _magnitude),
    **_each("fma integer_pow rem sqrt square", _rounding),
    "fmuladd": _composed(lambda a, b, c, **_: a * b + c),
    "one_minus_square": _formula(lambda x: (1 - x) * (1 + x)),
    "rsqrt": _formula(lambda x: 1 / lax.sqrt(x)),
    "logistic": _formula(lambda x: 1 / (1 + lax.exp(-x))),
    "atan": _formula(lambda x: lax.atan2(x, lax.full_like(x, 1))),
    **_each(
        "atan2 cbrt cos erf exp expm1 log log1p pow sin tan tanh", _of_reals(elementwise.alone)
    ),
    **_each(
        """acos acosh acospi asin asinh asinpi atan2pi atanh atanpi bessel_i0e bessel_i1e cosh cospi
        digamma erf_inv erfc exp2 exp2m1 lgamma log2 log2p1 sinh sinpi tanpi""",
        _of_reals(elementwise.alone_and_flat),
    ),
    # The rest round nothing. They select, compare or move their elements.
    **_each("broadcast_in_dim copy name neg reshape rev squeeze transpose", _rearranging),
    **_each(
        """addupdate all_gather all_gather_invariant all_to_all argmax argmin bitcast_convert_type
        ceil clamp concatenate conj cummax cummin device_put dynamic_slice dynamic_update_slice
        empty empty2 eq eq_to floor freeze gather ge get gt imag iota is_finite layout_constraint
        le le_to lt lt_to max min ne new_ref nextafter optimization_barrier pad pbroadcast pmax
        pmin ppermute pvary ragged_all_to_all real reduce_precision reduce_window_max
        reduce_window_min reshard round scatter scatter-max scatter-min select_and_gather_add
        select_n sharding_constraint slice split stack stage stop_gradient swap tile top_k unstack
        zeros_like jaxreduce_broadcast jaxreduce_contraction jaxreduce_exponentials
        jaxreduce_look_up jaxreduce_quantiles jaxreduce_records jaxreduce_running_sums
        jaxreduce_stored jaxreduce_view""",
        _unchanged,
    ),
    **_each(" ".join([*Reduction.by_name, "jaxreduce_segment"]), _our_reduction),
}


def rule_for(step: Step) -> Rule:
    if step.name in STRUCTURAL:
        return STRUCTURAL[step.name]
    if not step.has_floats or not step.equation.outvars:
        return _unchanged
    if step.is_unreduced:
        return _refused("XLA adds up the parts of an unreduced array")
    return RULES.get(step.name, _refused("we cannot vouch for its bits"))
