"""The parts of the docstrings that functions share: their arguments, results and promises."""

import inspect
import textwrap
from typing import Any

ARGUMENTS = {
    "a b x x1 x2 array": "An array, or a scalar.",
    "lhs rhs": "An operand of the product.",
    "axis": "The axis or axes to reduce. Where it is allowed, None means all of them.",
    "axes": "The axes to reduce.",
    "dtype": "The dtype of the result. The elements are converted to it first.",
    "preferred_element_type": "The dtype to which the exact result is rounded.",
    "out": "It must be None, since JAX arrays are immutable.",
    "overwrite_input": "It must be False, since JAX arrays are immutable.",
    "keepdims": "Whether the reduced axes stay in the result, with size 1.",
    "initial": "A scalar that counts as one more element of each output.",
    "where": "A boolean array that broadcasts. The elements where it is False are left out.",
    "skip_nan": "Whether the elements that are NaN are left out.",
    "weights": "A weight for each element, or an array that broadcasts to that.",
    "promote_integers": "Whether small integers give a result of the default integer dtype.",
    "exact": "If False, a slightly faster sum is taken, whose bits depend on the layout.",
    "axis_name": "Axes of a `shard_map`, `pmap` or `vmap` to reduce over in the same rounding.",
    "out_sharding": "How the result is sharded on an explicit mesh.",
    "precision reduction_order algorithm _dot_general": "It has no effect.",
    "unique_indices bucket_size": "It has no effect.",
    "indices_are_sorted": "A hint that saves a sort on a GPU. A wrong hint changes no result.",
    "ddof": "It is taken from the number of elements before the division.",
    "correction": "Another name for `ddof`.",
    "mean": "The center from which deviations are taken, in the place of the mean.",
    "variance": "It is used in the place of the variance of `x`.",
    "epsilon": "It is added to the variance.",
    "reverse": "Whether the sums run from the last element to the first.",
    "include_initial": "Whether the result also has the sum of no elements, which is 0.",
    "q": "A number or a vector of them, from 0 to 1, or to 100 for a percentile.",
    "method": "linear, lower, higher, midpoint, nearest, or inverted_cdf, which takes weights.",
    "data": "An array that has a row for each id, along `axis`.",
    "segment_ids": "The segment of each row. A row whose id is negative or too large is dropped.",
    "num_segments": "The length of the result. It must be given if the ids are traced.",
    "mode": "What happens to an index that is out of range, as in JAX.",
    "fill_value": "The result for a segment that has no elements.",
    "minlength": "The least length of the result, if `length` is not given.",
    "length": "The length of the result.",
    "indices": "The positions to take along the axis.",
    "shape": "The shape of the result.",
    "logits": "The unnormalised log-probabilities of the classes.",
    "labels": "The integer class of each example.",
    "pytree": "An array or a pytree of them.",
    "ord": "The order of the norm.",
    "op": "The name of one of the core functions, such as sum or max.",
    "noop_with_empty_axes": "Whether empty `axes` reduce nothing. If False, they reduce all.",
    "returned": "Whether the sum of the weights is returned too.",
    "return_sign": "Whether the sign of the sum is returned too, with the logarithm of its size.",
    "dimension_numbers": "Which dimensions play which part, as in `jax.lax`.",
    "window_strides": "The step of the window along each spatial dimension.",
    "padding": "SAME, VALID, or the zeros before and after each spatial dimension.",
    "lhs_dilation rhs_dilation": "The spacing of that operand along each spatial dimension.",
    "feature_group_count batch_group_count": "The number of groups that are convolved apart.",
    "window": "How many elements an output reduces. Its own is the last of them.",
    "min_count": "With fewer elements that are not NaN, an output is NaN. None means `window`.",
    "m": "A vector of observations, or a matrix with several variables.",
    "y": "More variables, with as many observations.",
    "rowvar": "Whether each row is a variable. If False, each column is.",
    "bias": "Whether the default `ddof` is 0, and not 1.",
    "fweights": "How often each observation counts, as integers.",
    "aweights": "The relative importance of each observation.",
    "bins": "The number of equal bins, their ascending edges, or the rule sqrt or sturges.",
    "range": "The first and the last edge of equal bins. By default they are the extremes of `a`.",
    "density": "Whether the result is scaled so that its integral is 1.",
    "subscripts": "The indices of the operands and of the result, such as ij,jk->ik.",
    "operands": "The arrays.",
    "optimize": "How the order of the pairwise contractions is chosen, or that order.",
}
# For the functions in which a name means something else.
OWN_ARGUMENTS = {
    ("logsumexp", "b"): "A factor for each exponential. It broadcasts, and may be negative.",
    ("take", "axis"): "The axis to take from. None flattens the array.",
    ("take", "fill_value"): "The result for an index that is out of range.",
    ("take", "indices_are_sorted"): "It has no effect.",
    ("bincount", "x"): "A vector of integers.",
    **dict.fromkeys([("tree_vdot", "a"), ("tree_vdot", "b")], "A pytree of arrays."),
    **dict.fromkeys([("psum", "x"), ("pmean", "x")], "An array or a pytree of them."),
    **{
        (name, "axis"): "The axis to sum along. None flattens the array."
        for name in ("cumsum", "nancumsum")
    },
    **dict.fromkeys(
        [("var", "weights"), ("std", "weights")],
        "How often each element counts. With them, the result is within a few ulps.",
    ),
    ("cumulative_sum", "axis"): "The axis to sum along. It may be None for a vector.",
}

# The same, by the first word of a function's name.
OWN_ARGUMENTS |= {
    ("move", "axis"): "The axis along which the window moves.",
    (
        "segment",
        "axis",
    ): "The axis of the data that the ids run along. The segments take its place.",
}

PROMISES = {
    "exact": "The true result is rounded once, so it has the same bits everywhere.",
    "selects": "Nothing is rounded, so the result has the same bits everywhere.",
    "repeats": "The error is a few ulps, and the bits are the same in any batch or sharding.",
    "close": "The error is a few ulps, and the last bits may depend on the layout.",
}
_REDUCED = "An array without the reduced axes."
_BY_SEGMENT = "An array with a row for each segment."
_SAME_SHAPE = "An array of the shape of the input."
_POSITIONS = "An array of indices, without the reduced axis."
# The functions, what they return, and the promise for real floating-point input.
FUNCTIONS = [
    ("sum nansum mean nanmean average var std nanvar nanstd ptp", _REDUCED, "exact"),
    ("l1_norm l2_norm sum_squares squared_distance vecdot", _REDUCED, "exact"),
    ("mean_var", "The mean and the variance, without the reduced axes.", "exact"),
    ("vdot tree_vdot global_norm", "A scalar.", "exact"),
    (
        "matmul dot_general einsum conv_general_dilated",
        "An array of the shape that JAX gives.",
        "exact",
    ),
    ("cumsum nancumsum cumulative_sum", "An array with the sum of each prefix.", "exact"),
    ("median nanmedian", _REDUCED, "exact"),
    (
        "quantile nanquantile percentile nanpercentile",
        "An array with any axis of `q`, and without the reduced axes.",
        "exact",
    ),
    ("segment_sum segment_mean segment_var segment_std bincount", _BY_SEGMENT, "exact"),
    ("segment_median", _BY_SEGMENT, "exact"),
    (
        "segment_quantile",
        "An array with any axis of `q`, and then a row for each segment.",
        "exact",
    ),
    ("move_sum move_mean move_var move_std", _SAME_SHAPE, "exact"),
    ("histogram", "The count or the sum of the weights in each bin, and the edges.", "exact"),
    ("move_min move_max", _SAME_SHAPE, "selects"),
    ("cov corrcoef", "A matrix with a row for each variable, or a scalar for one.", "repeats"),
    ("psum pmean", "A pytree like `x`, which is the same on all the devices.", "exact"),
    ("min max amin amax nanmin nanmax all any count_nonzero", _REDUCED, "selects"),
    ("argmin argmax nanargmin nanargmax", _POSITIONS, "selects"),
    ("segment_min segment_max segment_argmin segment_argmax", _BY_SEGMENT, "selects"),
    ("take broadcast_to", "An array of the shape that JAX gives.", "selects"),
    ("logsumexp logmeanexp cross_entropy", _REDUCED, "repeats"),
    ("softmax log_softmax segment_softmax standardize", _SAME_SHAPE, "repeats"),
    ("segment_logsumexp", _BY_SEGMENT, "repeats"),
    ("prod nanprod l3_norm vector_norm", _REDUCED, "close"),
    ("segment_prod", _BY_SEGMENT, "close"),
    ("reduce", _REDUCED, ""),
]


def _section(title: str, entries: list[str], indent: int = 4) -> str:
    options: Any = {"initial_indent": " " * 4, "subsequent_indent": " " * indent}
    return "\n".join([f"{title}:", *(textwrap.fill(entry, 96, **options) for entry in entries)])


def complete_docstrings(public: dict[str, Any]) -> None:
    described = {name: text for names, text in ARGUMENTS.items() for name in names.split()}
    for names, result, promise in FUNCTIONS:
        for name in names.split():
            function = public[name]
            summary, prompt, example = inspect.cleandoc(function.__doc__ or "").partition(">>>")
            own = {
                key[1]: text
                for key, text in OWN_ARGUMENTS.items()
                if key[0] in (name, name.split("_")[0])
            }
            arguments = [
                f"{argument}: {own.get(argument) or described[argument]}"
                for argument in inspect.signature(function).parameters
            ]
            sections = [
                summary.strip(),
                _section("Args", arguments, 8),
                _section("Returns", [result]),
                _section(
                    "Promise",
                    [PROMISES.get(promise, "It is that of the function that `op` names.")],
                ),
                "Examples:\n" + textwrap.indent(prompt + example, " " * 4),
            ]
            # Documentation tools look through wrappers.
            function.__doc__ = inspect.unwrap(function).__doc__ = "\n\n".join(sections) + "\n"
