"""The one table that says what becomes of each of JAX's primitives, by its name.

A primitive that is not in it becomes the JAX code that defines it. One that has no such code is
refused, unless it has no floating-point operand or result.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxreduce import _compat
from jaxreduce._elementary import FUNCTIONS
from jaxreduce._functions import sums
from jaxreduce._kernels import dtypes, ffi
from jaxreduce._kernels.catalogue import KERNELS
from jaxreduce._lowering import specs
from jaxreduce._map_reduce import linear_map
from jaxreduce._primitives import ieee, slopes, symmetric
from jaxreduce._primitives.moves import by_bits
from jaxreduce._primitives.reduce import Reduce
from jaxreduce._primitives.stored import stored
from jaxreduce._rewrite import (
    complex_functions,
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
from jaxreduce._rewrite.elementwise import rounded
from jaxreduce._rewrite.steps import LocalSum, Refusal, Rule, Step


def _unchanged(step: Step) -> Any:
    return step.bind(*step.arrays)


def _moving(step: Step) -> Any:
    """Between devices XLA may move a float by adding zeros to it, so it moves as an integer."""
    values = step.arrays
    places = [at for at, x in enumerate(values) if dtypes.is_inexact(jax.typeof(x).dtype)]
    if not step.walk.partitioned or step.is_complex and "fill_value" in step.params:
        return _unchanged(step)

    def move(*bits: Array) -> Any:
        given, changes = dict(enumerate(values)) | dict(zip(places, bits, strict=True)), {}
        if (fill := step.params.get("fill_value")) is not None:
            changes["fill_value"] = np.array(fill, step.out.dtype).view(bits[0].dtype).item()
        return step.bind(*given.values(), **changes)

    found = by_bits(move, *(jax.numpy.asarray(values[at]) for at in places))
    return step.results(found if step.has_many_results else [found])


def _rearranging(step: Step) -> Any:
    """It commutes with a sum over devices, so a later `psum` can still join the local sum."""
    x = step.operands[0]
    if not isinstance(x, LocalSum) or len(step.operands) > 1:
        return (_moving if step.name in ("reshape", "rev") else _unchanged)(step)
    return LocalSum(lambda devices: step.bind(x.over(devices)), x.units)


def _on_operands(step: Step) -> Any:
    return step.bind(*map(elementwise.operand, step.arrays))


def _comparing(step: Step) -> Any:
    return step.bind(*(elementwise.operand(x, is_compared=True) for x in step.arrays))


def _adding(step: Step) -> Any:
    return step.typed(elementwise.added(_on_operands(step)))


def _on_bits(step: Step) -> Any:
    return step.typed(rounded(_unchanged(step)))


def _converting(step: Step) -> Any:
    """XLA folds what it knows of integers: a product with a boolean would become a selection."""
    sources, wanted = [name.aval.dtype for name in step.equation.invars], step.out.dtype
    if sources == [wanted]:
        return _unchanged(step)
    if not any(map(dtypes.is_inexact, sources)):
        if sources and sources[0].itemsize >= 4 and wanted.itemsize < 4:
            single = stored(lax.convert_element_type(step.arrays[0], np.float32))
            return step.typed(elementwise.narrowed(single, wanted))
        return stored(_unchanged(step))
    if not dtypes.is_inexact(wanted):
        return _on_operands(step)
    if not dtypes.holds(dtypes.real_of(wanted), dtypes.real_of(sources[0])):
        if step.is_complex:
            return step.typed(rounded(_on_operands(step), inexact=True))
        return step.typed(elementwise.narrowed(jax.numpy.asarray(step.arrays[0]), wanted))
    # Widening to float32 only moves bits.
    return (_adding if dtypes.real_of(wanted).itemsize == 8 else _on_bits)(step)


def _of_reals(rule: Rule) -> Rule:
    """Of complex numbers, it is a formula in real ones."""

    def checked(step: Step) -> Array:
        if not step.is_complex:
            return step.typed(rule(step))
        if not (formula := complex_functions.FUNCTIONS.get(step.name)):
            raise Refusal(
                "XLA expands it into real operations, whose rounding depends on the shape"
            )
        return step.typed(step.compose(formula, *step.arrays)[0])

    return checked


def _computing(function: Callable[..., Array]) -> Rule:
    return _of_reals(lambda step: elementwise.computed(function, *step.arrays))


_rounding = _of_reals(lambda step: rounded(_on_operands(step), inexact=True))


@_of_reals
def _elementary(step: Step) -> Array:
    found = step.typed(elementwise.elementary(step.name, *step.arrays))
    step.walk.costly[id(found)] = found
    return found


def _multiplying(step: Step) -> Any:
    if not step.is_complex:
        return _rounding(step)
    factors = (lax.convert_element_type(x, step.out.dtype) for x in step.arrays)
    return step.typed(elementwise.multiply_complex(*factors))


def _selecting(lowest: bool, select: Callable[..., Array] | None = None) -> Rule:
    """XLA's own choice between NaN and a number, or between zeros, depends on their order."""

    def rule(step: Step) -> Any:
        if step.is_complex:
            raise Refusal("XLA's order of complex numbers with a NaN depends on the layout")
        floats = [x for x in step.arrays if dtypes.is_inexact(jax.typeof(x).dtype)]
        on_keys = functools.partial(select, step) if select else step.bind
        if not step.has_many_results:
            return step.typed(elementwise.by_order(lowest, on_keys, *floats))
        each = [elementwise.by_order(lowest, lambda keys: on_keys(keys)[0], x) for x in floats]
        return step.results(each)

    return rule


def _scatter_keys(step: Step, x: Array, updates: Array) -> Array:
    """The primitive holds a program for the dtype that it was traced with."""
    scatter = lax.scatter_min if step.name == "scatter-min" else lax.scatter_max
    x, indices, updates = map(specs.replicated, (x, step.arrays[1], updates))
    return scatter(x, indices, updates, step.params["dimension_numbers"], mode=step.params["mode"])


def _formula(function: Callable[..., Array]) -> Rule:
    return nesting.composed(elementwise.in_working_precision(function))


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
            return _unchanged(step)
        batched = functools.partial(factorisations.of_each, function, batch_rank, **step.params)
        return step.results(step.compose(batched, *step.arrays))

    return rule


def _fft(step: Step) -> Array:
    _require_sizes(step.params["fft_lengths"])
    return _replaced(fourier.fft)(step)


def _callback(step: Step) -> Any:
    """Those of Equinox's `error_if` only raise an error. Its operand does not pass through them."""
    if getattr(_compat.called_back(step.params), "__module__", None) == "equinox._errors":
        return _unchanged(step)
    raise Refusal("Python computes its floats, and we cannot look inside that")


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
        if step.params["unique_indices"]:  # no NaN is made canonical, so the update stays in place
            return stored(_unchanged(step))
        onto_zeros = id(step.operands[0]) in step.walk.zeros
        return _summed(functools.partial(function, onto_zeros=onto_zeros))(step)

    return rule


def _setting(step: Step) -> Any:
    if step.params["update_jaxpr"] is not None:  # `apply`, which takes one element at a time
        return _unchanged(step)
    if scatters.scatters_once(step.arrays[1], **step.params) or not step.arrays[2].size:
        return (_moving if step.has_floats else _unchanged)(step)
    step.note("replaced")
    return step.typed(scatters.scatter_last(*step.arrays, **step.params))


def _updating_ref(step: Step) -> Any:
    """At an array of indices, it is a scatter into the whole."""
    ref, updates, *indices = step.arrays
    if all(np.ndim(index) == 0 for index in indices):
        return _unchanged(step)
    indexers = jax.tree.unflatten(step.params["tree"], indices)
    if not all(hasattr(indexer, "indices") for indexer in indexers):
        raise Refusal("it updates a view of a `jax.Ref` at indices that may repeat")

    def update(x: Array, places: Array, updates: Array) -> tuple[Array, Array]:
        at = x.ravel().at[places]
        return (at.set if step.name == "swap" else at.add)(updates).reshape(x.shape), at.get()

    values = ref[...], scatters.positions(ref, indexers), updates
    ref[...], old = step.run_to_arrays(jax.make_jaxpr(update)(*values), values)
    return old if step.name == "swap" else []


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
    return step.results([_over_devices(step, x, step.params["axes"]) for x in step.operands])


def _psum_scatter(step: Step) -> Any:
    total = _over_devices(step, step.operands[0], step.params["axis_name"])
    return step.typed(reductions.own_share(total, **step.params))


def _operators_of(step: Step) -> list[str]:
    """Of a general reduction whose operands do not meet."""
    (jaxpr,), count = _compat.jaxprs_in(step.equation), len(step.equation.outvars)
    names = {(id(e.outvars[0]), frozenset(map(id, e.invars))): e.primitive.name for e in jaxpr.eqns}
    found = [
        names.get((id(result), frozenset(map(id, jaxpr.invars[at::count]))), "")
        for at, result in enumerate(jaxpr.outvars)
    ]
    if not set(found) <= {"add", "max", "min"} or step.name != "reduce" and count > 1:
        raise Refusal("its operator is not one addition, maximum or minimum")
    return found


def _reduce(step: Step) -> list[Array]:
    operators, axes = _operators_of(step), tuple(step.params["dimensions"])
    step.note("replaced")

    def reduced(at: int, operator: str) -> Array:
        x, initial = step.arrays[at :: len(operators)]
        if operator == "add":
            return sums.sum(x, axes, dtype=x.dtype, initial=initial)
        return reductions.reduce_extreme(operator, step.out, x, initial, axes=axes)

    return step.results([reduced(*each) for each in enumerate(operators)])


def _reduce_window(step: Step) -> Any:
    (operator,), (x, initial) = _operators_of(step), step.arrays
    if operator == "add":
        step.note("replaced")
        return [step.typed(rounded(reductions.window_sum(step.out, x, **step.params) + initial))]
    names = "window_dimensions window_strides padding base_dilation window_dilation"
    settings = {name: step.params[name] for name in names.split()}

    def select(keys: Array, start: Array) -> Array:
        return lax.reduce_window(keys, start, getattr(lax, operator), **settings)

    return [step.typed(elementwise.by_order(operator == "min", select, x, initial))]


def _random(step: Step) -> Any:
    if "rbg" in str(step.equation.invars[0].aval.dtype):
        raise Refusal(
            "the numbers of `rbg` keys depend on the batch; use the default threefry keys"
        )
    return _unchanged(step)


def _sampling(sample: Callable[..., Array]) -> Rule:
    def rule(step: Step) -> Array:
        whole = map(specs.replicated, step.arrays)
        return step.results(step.compose(functools.partial(sample, **step.params), *whole))

    return rule


def _our_operation(step: Step) -> Any:
    """A kernel whose last bits depend on the order is replaced by its formula."""
    operation = step.params["operation"]
    if not isinstance(operation, Reduce) or KERNELS[operation.kernel].repeats:
        return _unchanged(step)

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
    "scatter": _setting,
    **_each("addupdate swap", _updating_ref),
    **_each("random_bits random_fold_in random_split", _random),
    "call_exported": _refused(
        "we cannot look inside it; apply `jr.reproducible` before the export"
    ),
    **_each("ffi_call pallas_call", _refused("it runs a foreign kernel")),
    **_each("rng_bit_generator rng_uniform", _refused("its numbers depend on the sharding")),
}

RULES: dict[str, Rule] = {
    "reduce_sum": _sum,
    "reduce_max": _replaced(functools.partial(reductions.reduce_extreme, "max")),
    "reduce_min": _replaced(functools.partial(reductions.reduce_extreme, "min")),
    "reduce": _reduce,
    "dot_general": _summed(reductions.dot_general),
    "conv_general_dilated": _summed(reductions.convolution),
    "scatter-add": _scattering(scatters.scatter_add),
    "scatter-sub": _scattering(scatters.scatter_subtract),
    "cumsum": _replaced(reductions.cumsum),
    "reduce_window_sum": _replaced(reductions.window_sum),
    "reduce_window": _reduce_window,
    "select_and_scatter_add": _pooling_gradient,
    **_each("psum psum_invariant", _psum),
    "reduce_scatter": _psum_scatter,
    "reduce_prod": _replaced(products.reduce_prod),
    "cumprod": _replaced(products.cumprod),
    "scatter-mul": _replaced(products.scatter_mul),
    "cumlogsumexp": _formula(_log_cumsum),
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
    "random_gamma_grad": _formula(lambda a, x, **_: lax.random_gamma_grad(a, x)),
    "random_poisson": _sampling(_compat.sample_poisson),
    "pure_callback": _callback,
    "io_callback": _callback,
    "approx_top_k": _refused("each back end approximates it in its own way"),
    **_each("cummax max pmax reduce_window_max", _selecting(lowest=False)),
    **_each("cummin min pmin reduce_window_min", _selecting(lowest=True)),
    "scatter-max": _selecting(False, _scatter_keys),
    "scatter-min": _selecting(True, _scatter_keys),
    # Element-wise arithmetic.
    **_each("add add_any ceil floor round sub", _adding),
    **_each("nextafter reduce_precision", _on_bits),
    **_each("argmax argmin eq ge gt le lt ne", _comparing),
    **_each("convert_element_type iota", _converting),
    "clamp": nesting.composed(lambda low, x, high: lax.min(lax.max(low, x), high)),
    "mul": _multiplying,
    **_each("div jaxreduce_quotient", _computing(elementwise.divide)),
    **_each("sqrt jaxreduce_root", _computing(ieee.square_root)),
    "abs": _of_reals(_unchanged),
    "rem": _computing(lambda x, y: ieee.remainder(*map(ieee.flushed, (x, y)))),
    "sign": _of_reals(_adding),
    **_each("fma square", _rounding),
    "fmuladd": nesting.composed(lambda a, b, c, **_: a * b + c),
    "polynomial": nesting.composed(elementwise.horner),
    "integer_pow": _formula(elementwise.integer_power),
    "one_minus_square": _formula(lambda x, **_: (1 - x) * (1 + x)),
    "rsqrt": _formula(lambda x, **_: 1 / lax.sqrt(x)),
    "zeta": _formula(series.zeta),
    "polygamma": _formula(series.polygamma),
    **dict.fromkeys(FUNCTIONS, _elementary),
    # The rest round nothing. They select, compare or move their elements.
    **_each("broadcast_in_dim copy name neg reshape rev squeeze transpose", _rearranging),
    **_each(
        """concatenate dynamic_slice dynamic_update_slice gather pad slice split stack tile
        unstack""",
        _moving,
    ),
    **_each(
        """all_gather all_gather_invariant all_to_all bitcast_convert_type complex
        conj device_put empty empty2 eq_to freeze get imag is_finite layout_constraint
        le_to lt_to new_ref optimization_barrier pbroadcast ppermute pvary ragged_all_to_all
        random_clone random_seed
        real reshard select_and_gather_add select_n sharding_constraint stage stop_gradient top_k
        xla_metadata_value zeros_like jaxreduce_broadcast jaxreduce_look_up jaxreduce_needs_kernels
        jaxreduce_settle jaxreduce_stored jaxreduce_view""",
        _unchanged,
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
    return _unchanged(step)


def rule_for(step: Step) -> Rule:
    if step.name in STRUCTURAL:
        return STRUCTURAL[step.name]
    if step.name.startswith("jr.") or not step.equation.outvars:
        return _unchanged
    if step.name not in RULES:
        return _unknown
    if not step.has_floats:
        hides = any(map(_computes_with_floats, _compat.jaxprs_in(step.equation)))
        return _unknown if hides else _unchanged
    if step.is_unreduced:
        return _refused("XLA adds up the parts of an unreduced array")
    return RULES[step.name]
