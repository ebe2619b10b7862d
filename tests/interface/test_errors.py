"""Bad input is refused at trace time, and a bad call is refused by the handler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import ConcretizationTypeError

import jaxreduce as jr
from jaxreduce._kernels import ffi
from jaxreduce._kernels.call import Call
from jaxreduce._kernels.catalogue import find

X, IDS = np.ones((3, 4), np.float32), np.zeros(3, np.int32)

# What a call raises, and what the message must mention: the argument, what came, and the fix.
BAD_INPUT = [
    (lambda x: jr.sum(x, 2), ValueError, "`axis` 2 .* from -2 to 1"),
    (lambda x: jr.sum(x, (1, -1)), ValueError, r"`axis` .* \(1, -1\). Name each axis once"),
    (lambda x: jr.sum(x, 1.0), TypeError, "`axis` has 1.0 .* Pass an integer"),
    (
        lambda x: jr.sum(x, jnp.int32(x[0, 0])),
        ConcretizationTypeError,
        "`axis` is traced.*static_argnums",
    ),
    (lambda x: jr.reduce(x, "sum", x[0].astype(int)), ConcretizationTypeError, "`axes` is traced"),
    (lambda x: jr.reduce(x, "sum", np.float32([0])), TypeError, "`axes` .* Pass an integer"),
    (lambda x: jr.reduce(x, "sum", [-3]), ValueError, "`axes` -3"),
    (lambda x: jr.reduce(x, "median"), ValueError, "`op` is 'median'. Pass one of all, any"),
    (lambda x: jr.sum(np.array(["1"])), TypeError, "`a` .* <U1. Convert"),
    (lambda x: jr.sum(jax.random.key(0)), TypeError, "`a` .* key"),
    (lambda x: jr.sum(x, dtype=object), TypeError, "`dtype` .* object"),
    (lambda x: jr.sum(x, axes=0), TypeError, "unexpected keyword argument 'axes'"),
    (lambda x: [jr.sum(x, (0,)), jr.sum(x, (0.0,))], TypeError, "`axis` has 0.0"),
    (
        lambda x: jr.cross_entropy(x, x[:, 0]),
        TypeError,
        "`labels` has dtype float32. Pass integers",
    ),
    (
        lambda x: jr.cross_entropy(x, IDS[:2]),
        ValueError,
        r"`labels` has shape \(2,\).* shape \(3,\)",
    ),
    (lambda x: jr.cross_entropy(x * 1j, IDS), TypeError, "`logits` is complex64. Pass a real"),
    (lambda x: jr.cross_entropy(x, IDS, where=x.T > 0), ValueError, "`where` .* do not broadcast"),
    (lambda x: jr.vector_norm(x[:0], ord=-np.inf), ValueError, "no elements along `axis`"),
    (lambda x: find("margin_sum", x.dtype), ValueError, "no kernel for 'margin_sum' of float32"),
    (lambda x: Call(find("sum", x.dtype), (), ()).giving(peak=x.dtype), ValueError, "no output"),
    (lambda x: jr.sum(x, dtype="real"), TypeError, "`dtype` is 'real'"),
    (lambda x: jr.sum([1, 2]), TypeError, "`a` .* list. Convert it with jnp.asarray"),
    (lambda x: jr.sum(x, where=x), ValueError, "`where` .* float32. Pass a comparison"),
    (lambda x: jr.sum(x, where=x.T > 0), ValueError, r"`where` of shape \(4, 3\) do not broadcast"),
    (lambda x: jr.sum(x, where=x[None] > 0), ValueError, "`where` .* more dimensions"),
    (lambda x: jr.sum(x, initial=x[0]), ValueError, r"`initial` .* \(4,\). Use jax.vmap"),
    (lambda x: jr.sum(x, out=x), NotImplementedError, "`out` .* leave it out"),
    (lambda x: jr.sum(x, axis_name="i"), NameError, "`axis_name` 'i' is unbound"),
    (lambda x: jr.min(x[:0]), ValueError, r"\(0, 4\) .* Pass `initial`"),
    (lambda x: jr.max(x, where=x > 0), ValueError, "`where` .* Pass `initial`"),
    (lambda x: jr.argmax(x[:0], 0), ValueError, "no elements along `axis`"),
    (lambda x: jr.argmax(x, (0, 1)), TypeError, "`axis` .* Pass an integer"),
    (
        lambda x: jr.var(x, ddof=1, correction=1),
        ValueError,
        "`ddof`=1 and `correction`=1.* only one",
    ),
    (lambda x: jr.var(x, ddof=np.nan), ValueError, "`ddof` is nan"),
    (lambda x: jr.var(x, mean=x.T), ValueError, "`mean` .* do not broadcast"),
    (lambda x: jr.std(x, dtype=int), ValueError, "`dtype` is int32"),
    (lambda x: jr.vecdot(x, x.T), ValueError, "differ along `axis`"),
    (lambda x: jr.vecdot(x, x[:2]), ValueError, "`x1` .* `x2` .* do not broadcast"),
    (lambda x: jr.squared_distance(x, x.T), ValueError, "`b` .* do not broadcast"),
    (lambda x: jr.logsumexp(x, b=x.T), ValueError, "`b` .* do not broadcast"),
    (lambda x: jr.average(x, 0, x[0]), ValueError, r"`weights` has shape \(4,\)"),
    (lambda x: jr.vector_norm(x, ord="fro"), ValueError, "`ord` is 'fro'"),
    (lambda x: jr.global_norm(x, dtype=int), TypeError, "`dtype` is int32"),
    (lambda x: jr.broadcast_to(x, (4, 3)), ValueError, r"`shape` \(4, 3\)"),
    (
        lambda x: jr.segment_sum(x, x[:, 0], 2),
        TypeError,
        "`segment_ids` has dtype float32. Pass integers",
    ),
    (lambda x: jr.segment_sum(x, IDS[:2], 2), ValueError, "one id for each row"),
    (
        lambda x: jr.segment_sum(x, x[:, 0].astype(int)),
        ConcretizationTypeError,
        "Pass `num_segments`",
    ),
    (lambda x: jr.segment_sum(x, IDS, -1), ValueError, "`num_segments` is -1"),
    (lambda x: jr.segment_sum(x, IDS, 2**31), ValueError, "`num_segments`=2147483648"),
    (lambda x: jr.segment_sum(x, IDS, 2, mode="wrap"), ValueError, "`mode` is 'wrap'"),
    (lambda x: jr.segment_max(x * 1j, IDS, 2), TypeError, "`data` is complex64"),
    (lambda x: jr.take(x, x), TypeError, "`indices` has dtype float32"),
    (lambda x: jr.take(x[:0], IDS, 0), IndexError, "nothing along `axis`"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD_INPUT)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call, X)


def call_handler(target="reduce", arguments=(X,), results=(((3, 1), np.float32),), **changes):
    attributes = {} if target in ("softmax", "segment_softmax", "cumsum") else {"op": "sum_f32"}
    if target in ("reduce", "partial", "combine"):
        attributes |= {"axes": [1], "orders": [], "flags": np.int32(0), "ddof": np.float64(0)}
    attributes |= changes
    attributes = {
        k: np.array(v, np.int64) if isinstance(v, list) else v for k, v in attributes.items()
    }
    platform = "cpu" if jax.default_backend() == "cpu" else "cuda"
    name = f"jaxreduce_{target}_v1"
    return jax.block_until_ready(
        ffi.custom_call(platform, name, results, arguments, 1 << 21, **attributes)
    )


def test_a_good_call_is_taken():
    np.testing.assert_array_equal(call_handler()[0], [[4]] * 3)


STATES, FLAGS = np.zeros((2, 3, 6), np.uint32), ((3,), bool)
GOOD_PRODUCT = {
    "target": "contract",
    "op": "dot_f32",
    "arguments": (X, X),
    "indices": [0, 1, -1, -1, 1, 0, 1, 1, 1],
    "results": [((3, 3), np.float32)],
}
BAD_CALLS = [
    ({"op": "median_f32"}, "no such reduction"),
    ({"op": "x" * 100}, "no such reduction"),
    ({"op": np.int32(1)}, "op is missing, or has the wrong type"),
    ({"colour": np.int32(1)}, "attribute is unknown"),
    ({"rounding": [3]}, "rounding must be"),
    ({"rounding": [0, -14]}, "precision of 1 to 8"),
    ({"rounding": [3, -5000]}, "exponent of -127 to 0"),
    ({"rounding": [3, -14], "results": [((3, 1), np.float16)]}, "for float32"),
    ({"axes": [2]}, "axes must be in range"),
    ({"axes": [-1]}, "axes must be in range"),
    ({"axes": [1, 1]}, "strictly increasing"),
    ({"axes": [0]}, "wrong size"),
    ({"orders": [0]}, "orders must be"),
    ({"orders": [0, 7, 0, 1, 0, 1]}, "permutation"),
    ({"flags": np.int32(64)}, "unknown bits"),
    ({"flags": np.int32(1)}, "argument is missing"),
    ({"flags": np.int32(1), "arguments": (X, X)}, "mask must be boolean"),
    ({"flags": np.int32(1), "arguments": (X, X.T > 0)}, "must broadcast"),
    ({"flags": np.int32(1), "arguments": (X, X[0] > 0)}, "one rank"),
    ({"flags": np.int32(2), "arguments": (X, X[0])}, "size of initial"),
    ({"flags": np.int32(2), "arguments": (X, X[0, :0])}, "size of initial"),
    ({"flags": np.int32(8), "op": "max_f32"}, "no slow path"),
    ({"ddof": np.float64("nan")}, "ddof"),
    ({"arguments": ()}, "argument is missing"),
    ({"arguments": (X, X)}, "too many arguments"),
    ({"arguments": (X.astype(jnp.float8_e5m2),)}, "unsupported dtype"),
    ({"arguments": (X * 1j,), "op": "max_f32"}, "real for a real one"),
    ({"op": "complex_prod_f64"}, "complex for a complex"),
    ({"op": "sum_i32"}, "cannot read floats"),
    ({"op": "dot_f32", "arguments": (X, X * 1j)}, "both complex"),
    ({"results": [((3, 1), np.int32)]}, "cannot give"),
    ({"results": [((3, 1), np.float32)] * 2}, "number of results"),
    (
        {"target": "partial", "arguments": (X, IDS[0]), "results": [((1, 3, 2), np.uint32)]},
        "word count",
    ),
    (
        {"target": "partial", "arguments": (X, IDS[:2]), "results": [((1, 3, 6), np.uint32)]},
        "one int32",
    ),
    ({"target": "combine", "arguments": (STATES,)}, "number of results"),
    (
        {"target": "combine", "arguments": (STATES[:0],), "results": [((3,), np.float32), FLAGS]},
        "states must",
    ),
    (
        {"target": "combine", "arguments": (STATES,), "results": [((4,), np.float32), FLAGS]},
        "wrong size",
    ),
    *(
        (GOOD_PRODUCT | changes, message)
        for changes, message in [
            ({"op": "sum_f32"}, "dot_f32 or dot_f64"),
            ({"indices": [0, 1]}, "three numbers"),
            ({"indices": [0, 1, -1, -1, 1, 0, 2, 1, 1]}, "dimension is out of range"),
            ({"indices": [0, 0, -1, -1, 1, 0, 1, 1, 1]}, "step must be positive"),
            ({"indices": [0, 2**62, -1, -1, 1, 0, 1, 1, 1]}, "past the end"),
            ({"results": [((3, 4), np.float32)]}, "past the end of an operand"),
            ({"arguments": (X, X > 0)}, "real floats"),
            ({"arguments": (X, X, X, X)}, "a float64 for each output"),
        ]
    ),
    ({"target": "segment", "arguments": (X, IDS)}, "one width"),
    (
        {"target": "segment", "arguments": (X, IDS[:2]), "results": [((2, 4), np.float32)]},
        "id for each row",
    ),
    ({"target": "segment", "arguments": (X, IDS), "op": "dot_f32"}, "no segment form"),
    ({"target": "segment", "arguments": (X, IDS), "sorted": np.int32(1)}, "sorted is missing"),
    ({"target": "segment_partial", "arguments": (X, IDS)}, "slow is missing"),
    *(
        (
            {
                "target": "segment_partial",
                "arguments": arguments,
                "slow": slow,
                "results": [(shape, np.uint32)],
            },
            message,
        )
        for arguments, slow, shape, message in [
            ((X, IDS), False, (1, 7, 6), "whole segments"),
            ((X, IDS), True, (1, 8, 6), "sufficient word count"),
            ((X, IDS), False, (2, 8, 6), "of one part"),
            ((X, IDS, X), False, (1, 8, 6), "too many arguments"),
        ]
    ),
]


@pytest.mark.parametrize(("changes", "message"), BAD_CALLS, ids=[m for _, m in BAD_CALLS])
def test_bad_call(changes, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_handler(**changes)


CUBE, RECORDS = X[:, :, None], np.zeros((3, 13), np.uint32)
LIKE_CUBE = [(CUBE.shape, np.float32)]
GOOD_CALLS = {
    "records": {
        "op": "sums_f32",
        "action": "add_terms",
        "arguments": (RECORDS, X.T),
        "results": [((3, 13), np.uint32)],
    },
    "softmax": {"arguments": (CUBE, X[:, 0], X[:, 0]), "results": LIKE_CUBE},
    "row_softmax": {"op": "softmax", "arguments": (CUBE,), "results": LIKE_CUBE},
    "segment_softmax": {"arguments": (X[None], X, X, IDS), "results": [(X.shape, np.float32)]},
    "cumsum": {"reverse": False, "skip_nan": False, "arguments": (CUBE,), "results": LIKE_CUBE},
    "moving": {
        "op": "mean",
        "window": np.int64(2),
        "min_count": np.int64(1),
        "ddof": np.float64(0),
        "skip_nan": True,
        "arguments": (CUBE,),
        "results": LIKE_CUBE,
    },
    "quantile": {
        "op": "linear",
        "skip_nan": False,
        "sorted": True,
        "scale": np.float64(1),
        "arguments": (CUBE, X[:1]),
        "results": [((4, 3, 1), np.float32)],
    },
}
MALFORMED = [
    ("records", {"op": "sums_f16"}, "no such layout"),
    ("records", {"action": "subtract"}, "no such action"),
    ("records", {"op": "moments_f32"}, "words of their layout"),
    ("records", {"results": [((2, 13), np.uint32)]}, "words of their layout"),
    ("records", {"arguments": (RECORDS, X)}, "a real term for each record"),
    ("records", {"arguments": (RECORDS, X.T, X[0] > 0)}, "a boolean for each element"),
    ("records", {"action": "add_states", "arguments": (RECORDS, RECORDS[None])}, "words of their"),
    ("records", {"action": "add_records", "arguments": (RECORDS, RECORDS)}, "words of their"),
    ("records", {"action": "to_states", "arguments": (RECORDS,)}, "words of their layout"),
    ("softmax", {"arguments": (X, X[:, 0], X[:, 0])}, "outer, length, inner"),
    ("softmax", {"arguments": (CUBE, X[0], X[:, 0])}, "a peak and a scaled sum"),
    ("softmax", {"results": [((3, 3), np.float32)]}, "wrong size"),
    ("row_softmax", {"op": "sum"}, "op must be"),
    ("row_softmax", {"arguments": (X[None],)}, "must be rows"),
    ("row_softmax", {"results": LIKE_CUBE + [((3,), np.float32)] * 5}, "number of results"),
    ("segment_softmax", {"arguments": (X[None], X, X)}, "number of arguments"),
    ("segment_softmax", {"arguments": (X[None], X.T, X.T, IDS)}, "segments, width"),
    ("segment_softmax", {"arguments": (X[None], X, X[:2], IDS)}, "a peak and a scaled sum"),
    ("segment_softmax", {"arguments": (X[None], X, X, IDS[:2])}, "id for each row"),
    ("segment_softmax", {"arguments": (X[None], X, X, X[:, 0])}, "an integer id"),
    ("segment_softmax", {"results": [((3, 3), np.float32)]}, "wrong size"),
    ("cumsum", {"arguments": (CUBE > 0,)}, "real floats"),
    ("cumsum", {"arguments": (CUBE, RECORDS[:2])}, "words of their layout"),
    ("cumsum", {"results": [(CUBE.shape, np.int32)]}, "cannot give"),
    ("cumsum", {"reverse": np.int32(1)}, "reverse is missing"),
    ("moving", {"op": "median"}, "no such op"),
    ("moving", {"window": np.int64(0)}, "window must be positive"),
    ("moving", {"window": np.int64(2**40)}, "fit 31 bits"),
    ("moving", {"min_count": np.int64(3)}, "min_count must be within"),
    ("moving", {"skip_nan": False}, "only a sum"),
    ("moving", {"results": [((3, 3), np.float32)]}, "wrong size"),
    ("quantile", {"op": "weibull"}, "no such method"),
    ("quantile", {"scale": np.float64("nan")}, "scale must be"),
    ("quantile", {"arguments": (CUBE, X[:2])}, "q must be"),
    ("quantile", {"results": [((3, 3, 1), np.float32)]}, "wrong size"),
    ("quantile", {"results": [((4, 3, 1), np.float32)] * 2}, "number of results"),
]


@pytest.mark.parametrize(
    ("target", "changes", "message"), MALFORMED, ids=lambda v: v if isinstance(v, str) else ""
)
def test_malformed_calls_for_records_and_sequences(request, target, changes, message):
    if target == "segment_softmax" and (
        jax.default_backend() != "cpu" or request.config.getoption("--emulate-cuda")
    ):
        pytest.skip("this target is for the CPU alone")
    call_handler(target, **GOOD_CALLS[target])
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        call_handler(target, **GOOD_CALLS[target] | changes)


@pytest.mark.parametrize("window", [-1, 1, 2, 2**31 - 1])
def test_a_window_may_lie_outside_the_outputs(window):
    (states,) = call_handler("partial", (X, np.int32(window)), [((1, 2, 6), np.uint32)])
    sums, _ = call_handler("combine", (states,), [((2,), np.float32), ((2,), bool)], axes=[])
    np.testing.assert_array_equal(sums, [4 * (window == 1), 0])


@pytest.mark.parametrize(
    "op",
    ["sum_f32", "l2_norm_f32", "mean_f64", "exact_std_f64", "average_f32", "exact_var_about_f32"],
)
def test_states_of_noise_do_no_harm(op):
    noise = np.random.default_rng(0).integers(0, 2**32, (3, 500, 300), np.uint32)
    results = [((500,), np.float32), ((500,), bool)]
    _, undecided = call_handler("combine", (noise,), results, op=op, axes=[], flags=np.int32(8))
    assert not np.asarray(undecided).any()
