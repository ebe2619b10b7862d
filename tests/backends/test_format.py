"""The released FFI format, held through raw calls. Unlike exported files, those do not age.

Nothing here comes from the package but its handlers. Lines may be added, and never changed.
"""

import json
import math
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreduce as jr
from jaxreduce._kernels.catalogue import KERNELS

pytestmark = pytest.mark.usefixtures("cpu", "x64")

# For each kernel, the bytes of a state on the fast path, and on the slow one if it has one.
RELEASED = json.loads((Path(__file__).parent / "exported" / "v1" / "state_bytes.json").read_text())
DTYPES = {"f32": np.float32, "f64": np.float64, "i32": np.int32, "i64": np.int64}
X, Y = [3, -4, 0, 5], [1, 2, 3, -1]
SCALED = sum(math.exp(x - 5) for x in X)
WEIGHTED = sum(b * math.exp(x) for x, b in zip(X, Y, strict=True))

# The leading outputs of each operation on X, Y, or X + iY.
OUTPUTS = {
    **dict.fromkeys(["sum", "cascade_sum"], [4]),
    **dict.fromkeys(["mean", "mean_or_zero", "cascade_mean"], [1]),
    **dict.fromkeys(["unsigned_mean", "unsigned_mean_or_zero"], [sum(x % 2**64 for x in X) / 4]),
    "l1_norm": [12],
    "sum_squares": [50],
    "l2_norm": [50**0.5],
    "l3_norm": [6],
    "split_norm": [50**0.5],
    "dot": [-10],
    "squared_distance": [85],
    "var_about": [85 / 4],
    "std_about": [(85 / 4) ** 0.5],
    "prod": [0],
    "max": [5],
    "min": [-4],
    "argmax": [3],
    "argmin": [1],
    "unsigned_max": [-4],
    "unsigned_min": [0],
    "unsigned_argmax": [1],
    "unsigned_argmin": [2],
    "any": [1],
    "all": [0],
    "count_nonzero": [3],
    "logsumexp": [5 + math.log(SCALED), 5, SCALED, math.log(SCALED)],
    "weighted_logsumexp": [math.log(-WEIGHTED)],
    "var": [11.5, 4, 1, 0],
    "std": [11.5**0.5, 4, 1, 0],
    "complex_prod": [-72, -204],
    "complex_var": [13.6875, 4, 1, 0, 1.25, 0],
    "complex_std": [13.6875**0.5, 4, 1, 0, 1.25, 0],
    "complex_l1_norm": [sum(map(math.hypot, X, Y))],
    "complex_l3_norm": [sum(size**3 for size in map(math.hypot, X, Y)) ** (1 / 3)],
}
WITH_Y = {"dot", "squared_distance", "var_about", "std_about", "weighted_logsumexp"}


def call(target, results, *arguments, **attributes):
    if target in ("reduce", "partial", "combine"):
        defaults = {"axes": [1], "orders": [], "flags": 0, "ddof": 0}
        types = {"axes": np.int64, "orders": np.int64, "flags": np.int32, "ddof": np.float64}
        attributes |= {
            k: np.asarray(attributes.get(k, v), types[k])[()] for k, v in defaults.items()
        }
    types = [jax.ShapeDtypeStruct(*result) for result in results]
    return jax.ffi.ffi_call(f"jaxreduce_{target}_v1", types)(*arguments, **attributes)


def through_every_target(op):
    """The outputs from each way to run a kernel."""
    operation, terms = op.rsplit("_", 1)
    dtype = DTYPES[terms]
    x, y = np.array([X], dtype), np.array([Y], dtype)
    operands = [x + 1j * y] if "complex" in op else [x, y] if operation in WITH_Y else [x]
    output = np.float64 if "mean" in op and terms == "i64" else dtype
    output = np.int64 if "arg" in op else output
    count = len(OUTPUTS[operation])

    found = []
    for flags, size in zip((0, 8), RELEASED[op], strict=True):
        if size:
            found.append(call("reduce", [((1, 1), output)] * count, *operands, op=op, flags=flags))
            states = [((1, 1, (size + 7) // 8 * 2), np.uint32)]
            (state,) = call("partial", states, *operands, np.int32(0), op=op, flags=flags)
            results = [((1,), output)] * count + [((1,), bool)]
            found.append(call("combine", results, state, op=op, axes=[], flags=flags)[:-1])
    if operation not in WITH_Y and "arg" not in op:
        ids = np.zeros(4, np.int32)
        found.append(call("segment", [((1, 1), output)] * count, operands[0].T, ids, op=op))
    return found


def test_every_released_kernel_runs_with_its_state_size():
    assert len(RELEASED) == 84
    found = jax.jit(lambda: {op: through_every_target(op) for op in RELEASED})()
    for op, ways in found.items():
        assert [KERNELS[op].state_bytes, KERNELS[op].slow_state_bytes] == RELEASED[op]
        for outputs in ways:
            assert_allclose(np.ravel(outputs), OUTPUTS[op.rsplit("_", 1)[0]], 1e-6, err_msg=op)


def test_the_later_outputs():
    def run(op, count, *operands, dtype=np.float32):
        outputs = call("reduce", [((1, 1), dtype)] * count, *operands, op=op)
        return np.ravel(outputs).tolist()

    x, y = np.float32([[3, -4, 5]]), np.float32([[1, 2, -8]])
    assert run("prod_f32", 3, x) == run("prod_f64", 3, x) == [-60, -1.875, 5]
    real, imaginary, *mantissa, exponent = run("complex_prod_f64", 5, x + 1j * y)
    assert complex(real, imaginary) == complex(*mantissa) * 2**exponent == -54 + 122j
    assert_allclose(math.hypot(*run("split_norm_f32", 2, x)), 50**0.5, 1e-12)
    value, peak, scaled_sum, log_sum, exponent = run("weighted_logsumexp_f32", 5, x, y)
    assert_allclose(
        [scaled_sum * 2**exponent * math.exp(peak), peak + log_sum],
        [(y * np.exp(x)).sum(), value],
        1e-6,
    )
    keys = [run(op, 2, v, dtype=np.int32)[1] for op in ("argmax_f32", "argmin_f32") for v in (x, y)]
    assert keys[0] > keys[1] and keys[2] < keys[3]


def test_every_attribute():
    x, nan = np.float32([[1, 2, 4], [8, 16, 32]]), np.float32([[1, np.nan, 4]])
    where = np.array([[True, False], [True, True], [False, True]])

    def run(*arguments, shape=(2, 1), op="sum_f32", **attributes):
        return np.ravel(call("reduce", [(shape, np.float32)], *arguments, op=op, **attributes))

    assert_array_equal(run(x, shape=(1, 3), axes=[0]), [9, 18, 36])
    assert_array_equal(run(x, where.T, flags=1), [3, 48])
    assert_array_equal(run(x, where, flags=1, orders=[0, 1, 0, 1, 1, 0]), [3, 48])
    assert_array_equal(run(x, np.float32([64, 128]), flags=2), [71, 184])
    assert_array_equal(run(nan, shape=(1, 1), flags=4), [5])
    assert_array_equal(run(nan[:, ::2], shape=(1, 1), op="var_f32", ddof=1), [4.5])
    assert_array_equal(run(x, rounding=np.int64([2, -14])), [8, 64])
    assert_array_equal(run(x, x, ballast=True), [7, 56])
    (state,) = call("partial", [((1, 1, 6), np.uint32)], x, np.int32(1), op="sum_f32")
    results = [((1,), np.float32), ((1,), bool)]
    twice = np.concatenate([state, state])
    assert_array_equal(
        call("combine", results, twice, x[0, :1], op="sum_f32", axes=[], flags=2), [[113], [0]]
    )
    least = call("segment", [((2, 3), np.float32)], x, np.int8([1, 1]), x[0, 1], op="min_f32")
    assert_array_equal(least, [[[2, 2, 2], [1, 2, 2]]])


@pytest.mark.parametrize("slow", [False, True])
def test_states_of_listed_outputs_and_of_segments(slow):
    x, words, flags = np.float32([[1, 2, 4], [8, 16, 32]]), 20 if slow else 6, 8 * slow

    def sums(states):
        results = [(states.shape[1:2], np.float32), (states.shape[1:2], bool)]
        return call("combine", results, states, op="sum_f32", axes=[], flags=flags)[0].tolist()

    wanted, listed = [((1, 4, words), np.uint32)], np.int32([1, -1, 0, 2])
    assert sums(*call("partial", wanted, x, listed, op="sum_f32", flags=flags)) == [56, 0, 7, 0]
    assert sums(*call("partial", wanted, x, listed, op="sum_f32", flags=flags, axes=[0])) == [
        18,
        0,
        9,
        36,
    ]
    arguments = x.T, np.int8([1, 0, 1])
    states = call("segment_partial", wanted, *arguments, op="sum_f32", slow=slow, sorted=True)
    assert sums(*states) == [2, 16, 5, 40]


def test_contractions():
    lhs, rhs = np.float32([1, 2, 4, 8, 16]), np.float32([[1, 3], [5, 7]])
    options = {"op": "dot_f32", "indices": np.int64([0, 2, -1, -1, 1, 0, 0, 1, 1])}
    expected = [[7, 19], [28, 76]]
    assert_array_equal(call("contract", [((2, 2), np.float32)], lhs, rhs, **options), [expected])
    hints = np.float64(expected), np.zeros((2, 2))
    options |= {"shape": np.int64([2, 2]), "slow": False}
    wanted = [((1, 4, 6), np.uint32)]
    (states,) = call("contract_partial", wanted, lhs, rhs, np.int32(0), *hints, **options)
    sums, _ = call("combine", [((4,), np.float32), ((4,), bool)], states, op="dot_f32", axes=[])
    assert_array_equal(sums, np.ravel(expected))


# The kernels that came after the first release: their outputs for X and Y, and their states' bytes.
MEAN = sum(x * y for x, y in zip(X, Y, strict=True)) / sum(Y)
LOGSUMEXP, SOFTMAX = OUTPUTS["logsumexp"], [5, SCALED, 1 - 1 / SCALED, math.log(SCALED)]
LATER = {
    "exact_var": ([11.5, 4, 1, 0, 11.5, 1], [48, 216], [56, 1128]),
    "exact_std": ([11.5**0.5, 4, 1, 0, 11.5**0.5, 1], [48, 216], [56, 1128]),
    "exact_squared_distance": ([85, 85, 1], [24, 128], [32, 736]),
    "exact_var_about": ([85 / 4], [24, 128], [32, 736]),
    "exact_std_about": ([(85 / 4) ** 0.5], [24, 128], [32, 736]),
    **dict.fromkeys(["average", "complex_zipped_average"], ([MEAN, 5], [48, 208], [64, 1120])),
    "complex_zipped_dot": ([-10], [24, 128], [32, 736]),
    "top_two": ([3, 5], [8, 0], [16, 0]),
    **dict.fromkeys(["grid_logsumexp", "complex_zipped_logsumexp"], (LOGSUMEXP, [32, 0], [40, 0])),
    **dict.fromkeys(["grid_softmax", "complex_zipped_softmax"], (SOFTMAX, [32, 0], [40, 0])),
}


@pytest.mark.parametrize("operation", LATER)
def test_the_later_kernels(operation):
    outputs, *sizes = LATER[operation]
    for terms, size in zip(("f32", "f64"), sizes, strict=True):
        op, dtype = f"{operation}_{terms}", DTYPES[terms]
        x, y = (
            np.array([X], dtype),
            np.array([[3] * 4 if outputs in (LOGSUMEXP, SOFTMAX) else Y], dtype),
        )
        alone = operation in ("exact_var", "exact_std", "top_two")
        operands = [x + 1j * y] if "complex" in op else [x] if alone else [x, y]
        assert_allclose(
            np.ravel(call("reduce", [((1, 1), dtype)] * len(outputs), *operands, op=op)),
            outputs,
            1e-6,
        )
        assert [KERNELS[op].state_bytes, KERNELS[op].slow_state_bytes] == size


def test_records_and_sequences():
    def one(target, shape, dtype, *arguments, **attributes):
        return call(target, [(shape, dtype)], *arguments, **attributes)[0]

    def update(action, *arguments, words=13):
        return one("records", (1, 1, words), np.uint32, *arguments, op="sums_f32", action=action)

    x, kept = np.float32(X).reshape(1, 4, 1), np.array([True, True, False, False]).reshape(1, 4, 1)
    record = update("add_terms", np.zeros((1, 13), np.uint32), x[0], kept)
    record = update(
        "add_states", update("add_records", record, record), update("to_states", record, words=20)
    )
    assert np.ravel(record).tolist() == [6, 0, 0, 0, 0, 0, 2**32 - (3 << 21), *[2**32 - 1] * 6]

    sums = one("cumsum", x.shape, np.float32, x, record, reverse=True, skip_nan=False)
    assert_array_equal(sums.ravel(), [1, -2, 2, 2])
    options = {"op": "linear", "skip_nan": False, "sorted": False, "scale": np.float64(100)}
    for q in (np.float32([[25]]), np.float64([[[25]]]).view(np.uint32)):
        found = call("quantile", [((1, 1, 1), np.float32)] * 4, x, q, kept, **options)
        assert_array_equal(np.ravel(found), [-2.25, -4, 3, 0.25])

    results = [(x.shape, np.float32)] + [((1,), np.float32)] * 4
    probabilities, *parts = call("row_softmax", results, x, op="softmax")
    assert_allclose(np.ravel(parts), SOFTMAX, 1e-6)
    assert_allclose(probabilities, np.exp(x - 5) / SCALED, 1e-6)
    assert_array_equal(
        one("softmax", x.shape, np.float32, x, *parts[:2], kept), probabilities * kept
    )
    assert_array_equal(call("row_softmax", results[1:], x, op="parts"), parts)
    assert_allclose(np.ravel(call("row_softmax", results[1:], x, op="logsumexp")), LOGSUMEXP, 1e-6)
    tables = call(
        "segment", [((1, 1), np.float32)] * 4, x[0], np.zeros(4, np.int8), op="grid_softmax_f32"
    )
    assert_array_equal(np.ravel(tables), np.ravel(parts))
    looked_up = one("segment_softmax", x.shape, np.float32, x, *tables[:2], np.int8([0, 0, 1, -1]))
    assert_array_equal(looked_up, probabilities * kept)
    assert (
        one(
            "segment",
            (1, 1),
            np.float32,
            x[0],
            np.zeros(4, np.int8),
            op="exact_var_f32",
            ddof=np.float64(2),
        )
        == 23
    )


def test_exports_may_name_every_target():
    targets = {check.is_custom_call() for check in jr.export_checks()}
    assert targets >= {
        f"jaxreduce_{name}_v1"
        for name in ("records", "softmax", "row_softmax", "segment_softmax", "cumsum", "quantile")
    }
    assert targets >= {
        f"jaxreduce_{name}_v1"
        for name in (
            "reduce",
            "partial",
            "combine",
            "segment",
            "segment_partial",
            "contract",
            "contract_partial",
        )
    }


def test_the_manual_lists_every_operation():
    manual = (Path(__file__).parents[2] / "docs" / "export.md").read_text()
    assert {kernel.operation for kernel in KERNELS.values()} <= set(re.findall(r"`(\w+)`", manual))
