"""The one table that says what becomes of each of JAX's primitives, by its name.

A primitive that is not in it becomes the JAX code that defines it. One that has no such code is
refused, unless it has no floating-point operand or result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from jaxreduce import _compat
from jaxreduce._elementary import FUNCTIONS
from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.catalogue import KERNELS
from jaxreduce._lowering import specs
from jaxreduce._map_reduce import linear_map
from jaxreduce._primitives import ieee, slopes, symmetric
from jaxreduce._primitives.reduce import Reduce
from jaxreduce._rewrite import (
    elementwise,
    factorisations,
    formulas,
    fourier,
    nesting,
    products,
    reductions,
    scatters,
    series,
)
from jaxreduce._rewrite.local_rules import (
    adding,
    approximating,
    by_formula,
    comparing,
    computing,
    converting,
    moving,
    multiplying,
    of_reals,
    on_bits,
    rearranging,
    rounding,
    unchanged,
)
from jaxreduce._rewrite.reducing_rules import (
    general_reduce,
    general_window,
    pooling_gradient,
    psum,
    psum_scatter,
    replaced,
    scatter_keys,
    scattering,
    selecting,
    setting,
    summed,
    summing,
    updating_ref,
)
from jaxreduce._rewrite.steps import Refusal, Rule, Step


def _log_cumsum(x: Array, *, axis: int, reverse: bool) -> Array:
    return lax.associative_scan(jax.numpy.logaddexp, x, reverse, axis)


def _require_sizes(sizes: Sequence[Any]) -> None:
    if not ffi.is_static(tuple(sizes)):
        raise Refusal("our steps depend on its sizes, which are symbolic")


def _on_matrices(function: Callable[..., Any], rank: int = 2) -> Rule:
    """`rank` is that of the first operand, without its batch."""

    def rule(step: Step) -> Any:
        batch_rank = step.arrays[0].ndim - rank
        shapes = [x.shape[batch_rank:] for x in step.arrays]
        _require_sizes(sum(shapes, ()))
        step.note("replaced")
        if not step.out.size:
            return unchanged(step)
        batched = functools.partial(factorisations.of_each, function, batch_rank, **step.params)
        return step.results(step.compose(batched, *step.arrays))

    return rule


def _fft(step: Step) -> Array:
    _require_sizes(step.params["fft_lengths"])
    return replaced(fourier.fft)(step)


def _callback(step: Step) -> Any:
    """Those of Equinox's `error_if` only raise an error. Its operand does not pass through them."""
    if getattr(_compat.called_back(step.params), "__module__", None) == "equinox._errors":
        return unchanged(step)
    raise Refusal("Python computes its floats, and we cannot look inside that")


def _sorting(step: Step) -> Any:
    return step.bind(*step.arrays, is_stable=True)


def _random(step: Step) -> Any:
    if "rbg" in str(step.equation.invars[0].aval.dtype):
        raise Refusal(
            "the numbers of `rbg` keys depend on the batch; use the default threefry keys"
        )
    return unchanged(step)


def _sampling(sample: Callable[..., Array]) -> Rule:
    def rule(step: Step) -> Array:
        whole = map(specs.replicated, step.arrays)
        return step.results(step.compose(functools.partial(sample, **step.params), *whole))

    return rule


def _our_operation(step: Step) -> Any:
    """A kernel whose last bits depend on the order is replaced by its formula."""
    operation = step.params["operation"]
    if not isinstance(operation, Reduce) or KERNELS[operation.kernel].repeats:
        return unchanged(step)

    def formula(*values: Array) -> list[Array]:
        return formulas.outputs(formulas.Bound(values, step.params))

    with jax.enable_x64(True):
        if KERNELS[operation.kernel].op == "prod":
            return step.results(formulas.product_outputs(formulas.Bound(step.arrays, step.params)))
        return step.results(step.compose(formula, *step.arrays))


def _refused(reason: str) -> Rule:
    def rule(step: Step) -> Any:
        raise Refusal(reason)

    return rule


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# These apply whatever the dtypes. Most hold other programs.
STRUCTURAL: dict[str, Rule] = {
    "jit": nesting.jit,
    **_each("custom_jvp_call custom_vjp_call closed_call call", nesting.inlined("call_jaxpr")),
    "custom_vmap_call": nesting.inlined("call"),
    "linear_call": nesting.inlined("callee"),
    **_each(
        "scan while cond remat2 run_state composite eval_jaxpr xla_metadata_call", nesting.nested
    ),
    "custom_linear_solve": nesting.linear_solve,
    "shard_map": nesting.shard_map,
    "jaxreduce_reproducible": nesting.reproducible,
    "jaxreduce_linear_map": nesting.composed(functools.partial(linear_map.apply, repeating=True)),
    "jaxreduce_sloped": nesting.composed(slopes.apply),
    "jaxreduce_symmetric": nesting.composed(symmetric.apply),
    "call_hi_primitive": nesting.high_level,
    "sort": _sorting,
    "scatter": setting,
    **_each("addupdate swap", updating_ref),
    **_each("random_bits random_fold_in random_split", _random),
    "call_exported": _refused(
        "we cannot look inside it; apply `jr.reproducible` before the export"
    ),
    **_each("ffi_call pallas_call", _refused("it runs a foreign kernel")),
    **_each("rng_bit_generator rng_uniform", _refused("its numbers depend on the sharding")),
}

RULES: dict[str, Rule] = {
    "reduce_sum": summing,
    "reduce_max": replaced(functools.partial(reductions.reduce_extreme, "max")),
    "reduce_min": replaced(functools.partial(reductions.reduce_extreme, "min")),
    "reduce": general_reduce,
    "dot_general": summed(reductions.dot_general),
    "conv_general_dilated": summed(reductions.convolution),
    "scatter-add": scattering(scatters.scatter_add),
    "scatter-sub": scattering(scatters.scatter_subtract),
    "cumsum": replaced(reductions.cumsum),
    "reduce_window_sum": replaced(reductions.window_sum),
    "reduce_window": general_window,
    "select_and_scatter_add": pooling_gradient,
    **_each("psum psum_invariant", psum),
    "reduce_scatter": psum_scatter,
    "reduce_prod": replaced(products.reduce_prod),
    "cumprod": replaced(products.cumprod),
    "scatter-mul": replaced(products.scatter_mul),
    "cumlogsumexp": by_formula(_log_cumsum),
    "ragged_dot_general": nesting.composed(_compat.ragged_dot),
    "fft": _fft,
    "cholesky": _on_matrices(factorisations.cholesky),
    "triangular_solve": _on_matrices(factorisations.triangular_solve),
    "tridiagonal_solve": _on_matrices(factorisations.tridiagonal_solve, rank=1),
    "lu": _on_matrices(factorisations.lu),
    "geqrf": _on_matrices(factorisations.geqrf),
    "householder_product": _on_matrices(factorisations.householder_product),
    **_each(
        "eig eigh geqp3 hessenberg schur svd tridiagonal",
        _refused("LAPACK or cuSOLVER runs it, with sums in an order that depends on the machine"),
    ),
    "random_gamma": _sampling(_compat.sample_gamma),
    "random_gamma_grad": by_formula(lambda a, x, **_: lax.random_gamma_grad(a, x)),
    "random_poisson": _sampling(_compat.sample_poisson),
    "pure_callback": _callback,
    "io_callback": _callback,
    "approx_top_k": _refused("each back end approximates it in its own way"),
    **_each("cummax max pmax reduce_window_max", selecting(lowest=False)),
    **_each("cummin min pmin reduce_window_min", selecting(lowest=True)),
    "scatter-max": selecting(False, scatter_keys),
    "scatter-min": selecting(True, scatter_keys),
    # Element-wise arithmetic.
    **_each("add add_any ceil floor round sub", adding),
    **_each("nextafter reduce_precision", on_bits),
    **_each("argmax argmin eq ge gt le lt ne", comparing),
    **_each("convert_element_type iota", converting),
    "clamp": nesting.composed(lambda low, x, high: lax.min(lax.max(low, x), high)),
    "mul": multiplying,
    **_each("div jaxreduce_quotient", computing(elementwise.divide)),
    **_each("sqrt jaxreduce_root", computing(ieee.square_root)),
    "abs": of_reals(unchanged),
    "rem": computing(lambda x, y: ieee.remainder(*map(ieee.flushed, (x, y)))),
    "sign": of_reals(adding),
    **_each("fma square", rounding),
    "fmuladd": nesting.composed(lambda a, b, c, **_: a * b + c),
    "polynomial": nesting.composed(elementwise.horner),
    "integer_pow": by_formula(elementwise.integer_power),
    "one_minus_square": by_formula(lambda x, **_: (1 - x) * (1 + x)),
    "rsqrt": by_formula(lambda x, **_: 1 / lax.sqrt(x)),
    "zeta": by_formula(series.zeta),
    "polygamma": by_formula(series.polygamma),
    **dict.fromkeys(FUNCTIONS, approximating),
    # The rest round nothing. They select, compare or move their elements.
    **_each("broadcast_in_dim copy name neg reshape rev squeeze transpose", rearranging),
    **_each(
        """concatenate dynamic_slice dynamic_update_slice gather pad slice split stack tile
        unstack""",
        moving,
    ),
    **_each(
        """all_gather all_gather_invariant all_to_all bitcast_convert_type complex
        conj device_put empty empty2 eq_to freeze get imag is_finite layout_constraint
        le_to lt_to new_ref optimization_barrier pbroadcast ppermute pvary ragged_all_to_all
        random_clone random_seed
        real reshard select_and_gather_add select_n sharding_constraint stage stop_gradient top_k
        xla_metadata_value zeros_like jaxreduce_broadcast jaxreduce_look_up jaxreduce_needs_kernels
        jaxreduce_settle jaxreduce_stored jaxreduce_view""",
        unchanged,
    ),
    **_each("jaxreduce_operation jaxreduce_uncached_operation", _our_operation),
}


def _computes_with_floats(jaxpr: Any) -> bool:
    return any(
        any(
            dtypes.is_inexact(getattr(name.aval, "dtype", dtypes.BOOL)) for name in equation.outvars
        )
        or any(map(_computes_with_floats, _compat.jaxprs_in(equation)))
        for equation in jaxpr.eqns
    )


def _unknown(step: Step) -> Any:
    if definition := _compat.definition_of(step.equation.primitive):
        return nesting.composed(definition)(step)
    if step.has_floats:
        raise Refusal("it is not defined by JAX code, so we cannot see how it rounds")
    if any(map(_computes_with_floats, _compat.jaxprs_in(step.equation))):
        raise Refusal("we cannot rewrite the floats inside it")
    return unchanged(step)


def rule_for(step: Step) -> Rule:
    if step.name in STRUCTURAL:
        return STRUCTURAL[step.name]
    if step.name.startswith("jr.") or not step.equation.outvars:
        return unchanged
    if step.name not in RULES:
        return _unknown
    if not step.has_floats:
        hides = any(map(_computes_with_floats, _compat.jaxprs_in(step.equation)))
        return _unknown if hides else unchanged
    if step.is_unreduced:
        return _refused("XLA adds up the parts of an unreduced array")
    return RULES[step.name]
