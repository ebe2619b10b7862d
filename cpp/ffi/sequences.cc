// Checks the calls of the targets for records and for sequences. README.md has their formats.
#include <algorithm>
#include <initializer_list>

#include "core/records.h"
#include "core/sequences.h"
#include "ffi/decoding.h"

namespace jaxreduce {
namespace {

// The place of `name` among the choices.
int choose(std::string_view name, std::initializer_list<std::string_view> choices,
           const char* error) {
  const auto found = std::ranges::find(choices, name);
  require(found != choices.end(), error);
  return found - choices.begin();
}

bool is_real(const Buffer& buffer) { return is_float(buffer.dtype) && !buffer.complex; }

RecordLayout layout_named(std::string_view name) {
  const int at = choose(name,
                        {"sums_f32", "sums_f64", "squares_f32", "squares_f64", "moments_f32",
                         "moments_f64", "exponentials_f32", "exponentials_f64", "integers"},
                        "there is no such layout");
  return {Holds(at / 2), at % 2 == 1};
}

uint32_t* read_words(const Buffer& buffer, int64_t count, int words) {
  require(buffer.dtype == DType::kU32 && buffer.shape.size() > 0 && buffer.shape.back() == words &&
              buffer.size / words == count,
          "records and states must be uint32, with the words of their layout for each output");
  return reinterpret_cast<uint32_t*>(buffer.data);
}

// The argument at `index`, if there is one. It must be the last.
const uint8_t* read_mask(const Call& call, size_t index, int64_t elements) {
  require(call.arg_count == index || call.arg_count == index + 1,
          "the number of arguments is wrong");
  if (call.arg_count == index) return nullptr;
  const Buffer mask = argument(call.args, index);
  require(mask.dtype == DType::kBool && mask.size == elements,
          "the mask must have a boolean for each element");
  return reinterpret_cast<const uint8_t*>(mask.data);
}

Sequences read_sequences(const Call& call) {
  const Buffer x = argument(call.args, 0);
  require(is_real(x) && x.shape.size() == 3,
          "x must be real floats of shape [outer, length, inner]");
  int64_t count;
  require(!__builtin_mul_overflow(x.shape[0], x.shape[2], &count), "there are too many sequences");
  return {{x.data, x.dtype, x.size}, x.shape[0], x.shape[1], x.shape[2]};
}

ResultBuffer read_result(const Call& call, size_t index, int64_t size, const Sequences& x) {
  require(index < call.ret_count, "a result is missing");
  const Buffer buffer = result(call.rets, index);
  require(buffer.size == size, "a result has the wrong size");
  require(is_real(buffer) && (x.wide() || buffer.dtype != DType::kF64),
          "a result has a dtype that this target cannot give");
  return {buffer.data, buffer.dtype};
}

const char* read_part(const Call& call, size_t index, const Sequences& x, int64_t count) {
  const Buffer part = argument(call.args, index);
  require(
      is_real(part) && part.dtype == (x.wide() ? DType::kF64 : DType::kF32) && part.size == count,
      "each sequence needs a peak and a scaled sum, in working precision");
  return part.data;
}

}  // namespace

void decode_records(const ffi::Dictionary& attributes, Call& call, RecordProblem& problem) {
  call.op = attribute<std::string_view>(attributes, "op");
  const RecordLayout layout = problem.layout = layout_named(call.op);
  problem.action = RecordAction(choose(attribute<std::string_view>(attributes, "action"),
                                       {"add_terms", "add_states", "add_records", "to_states"},
                                       "there is no such action"));
  read_optional_attributes(attributes, 2, call);
  require(call.ret_count == 1, "the number of results is wrong");
  const Buffer records = argument(call.args, 0), found = result(call.rets, 0);
  problem.count = records.size / layout.words();
  problem.records = read_words(records, problem.count, layout.words());

  if (problem.action == RecordAction::kToStates) {
    require(call.arg_count == 1, "the number of arguments is wrong");
    const bool widens = !layout.is_a_state() && found.shape.size() > 0 &&
                        found.shape.back() != layout.state_words();
    problem.of_states = {layout.holds, layout.wide || widens};
    problem.result = read_words(found, problem.count, problem.of_states.state_words());
    return;
  }
  problem.result = read_words(found, problem.count, layout.words());
  const Buffer addends = argument(call.args, 1);
  require(addends.shape.size() > 0, "the addends must have an axis of parts");
  problem.addends = {addends.data, addends.dtype, addends.size};
  problem.parts = problem.count > 0 ? addends.shape[0] : 0;
  int64_t count;
  require(!__builtin_mul_overflow(problem.parts, problem.count, &count),
          "there are too many parts");
  if (problem.action == RecordAction::kAddTerms) {
    require(!layout.is_a_state(), "this layout takes its terms as states");
    require(
        is_real(addends) && (layout.wide || addends.dtype != DType::kF64) && addends.size == count,
        "each part must have a real term for each record, no wider than the layout's");
    problem.mask = read_mask(call, 2, count);
  } else {
    require(call.arg_count == 2, "the number of arguments is wrong");
    const bool states = problem.action == RecordAction::kAddStates;
    read_words(addends, count, states ? layout.state_words() : layout.words());
  }
}

void decode_softmax(const ffi::Dictionary& attributes, Call& call, SoftmaxProblem& problem) {
  call.op = "softmax";
  read_optional_attributes(attributes, 0, call);
  Sequences& x = problem.x = read_sequences(call);
  problem.peaks = read_part(call, 1, x, x.count());
  problem.scaled_sums = read_part(call, 2, x, x.count());
  x.mask = read_mask(call, 3, x.size);
  require(call.ret_count == 1, "the number of results is wrong");
  problem.probabilities = read_result(call, 0, x.size, x);
}

void decode_segment_softmax(const ffi::Dictionary& attributes, Call& call,
                            SoftmaxProblem& problem) {
  call.op = "softmax";
  read_optional_attributes(attributes, 0, call);
  require(call.arg_count == 4, "the number of arguments is wrong");
  const Sequences& x = problem.x = read_sequences(call);
  const Buffer peaks = argument(call.args, 1), ids = argument(call.args, 3);
  require(x.outer == 1 && peaks.shape.size() == 2 && peaks.shape[1] == x.inner,
          "x must have the shape [1, rows, width], and the peaks [segments, width]");
  require(!is_float(ids.dtype) && ids.size == x.length, "there must be an integer id for each row");
  problem.ids = {ids.data, ids.dtype, ids.size};
  problem.segments = peaks.shape[0];
  require(problem.segments <= kMaxSegmentRows, "there are too many segments");
  problem.peaks = read_part(call, 1, x, peaks.size);
  problem.scaled_sums = read_part(call, 2, x, peaks.size);
  require(call.ret_count == 1, "the number of results is wrong");
  problem.probabilities = read_result(call, 0, x.size, x);
}

void decode_row_softmax(const ffi::Dictionary& attributes, Call& call, SoftmaxProblem& problem) {
  call.op = attribute<std::string_view>(attributes, "op");
  const int kind =
      choose(call.op, {"logsumexp", "parts", "softmax"}, "op must be logsumexp, parts or softmax");
  read_optional_attributes(attributes, 1, call);
  Sequences& x = problem.x = read_sequences(call);
  require(x.inner == 1 && x.length > 0, "the sequences must be rows that are not empty");
  x.mask = read_mask(call, 1, x.size);
  const bool gives_probabilities = kind == 2;
  if (gives_probabilities) problem.probabilities = read_result(call, 0, x.size, x);
  const size_t parts = call.ret_count - gives_probabilities;
  require(parts <= SoftmaxProblem::kParts && call.ret_count > 0, "the number of results is wrong");
  for (size_t k = 0; k < parts; ++k)
    problem.parts[k] = read_result(call, k + gives_probabilities, x.outer, x);
  problem.part_count = parts;
  problem.options = {.for_softmax = kind > 0, .results = int(parts)};
}

void decode_cumsum(const ffi::Dictionary& attributes, Call& call, CumsumProblem& problem) {
  call.op = "cumsum";
  problem.reverse = attribute<bool>(attributes, "reverse");
  problem.skip_nan = attribute<bool>(attributes, "skip_nan");
  read_optional_attributes(attributes, 2, call);
  const Sequences& x = problem.x = read_sequences(call);
  require(call.arg_count == 1 || call.arg_count == 2, "the number of arguments is wrong");
  if (call.arg_count == 2)
    problem.starts =
        read_words(argument(call.args, 1), x.count(), RecordLayout{Holds::kSums, x.wide()}.words());
  require(call.ret_count == 1, "the number of results is wrong");
  problem.result = read_result(call, 0, x.size, x);
  problem.format = read_rounding(call.rounding, problem.result.dtype);
}

void decode_moving(const ffi::Dictionary& attributes, Call& call, MovingProblem& problem) {
  call.op = attribute<std::string_view>(attributes, "op");
  const int op =
      choose(call.op, {"sum", "mean", "var", "std", "max", "min"}, "there is no such op");
  const int64_t window = attribute<int64_t>(attributes, "window");
  const int64_t min_count = attribute<int64_t>(attributes, "min_count");
  require(window > 0 && window <= INT32_MAX && min_count >= 0 && min_count <= window,
          "the window must be positive and fit 31 bits, and min_count must be within it");
  problem.kind = Moving(op / 2), problem.window = window, problem.min_count = min_count;
  problem.skip_nan = attribute<bool>(attributes, "skip_nan");
  require(problem.skip_nan || op == 0, "only a sum can keep its NaNs");
  problem.options = {.divide = op >= 1 && op <= 3, .root = op == 3, .lowest = op == 5};
  problem.options.ddof = attribute<double>(attributes, "ddof");
  read_optional_attributes(attributes, 5, call);
  require(call.arg_count == 1, "the number of arguments is wrong");
  const Sequences& x = problem.x = read_sequences(call);
  require(call.ret_count == 1, "the number of results is wrong");
  problem.result = read_result(call, 0, x.size, x);
  problem.options.format = read_rounding(call.rounding, problem.result.dtype);
}

void decode_quantile(const ffi::Dictionary& attributes, Call& call, QuantileProblem& problem) {
  call.op = attribute<std::string_view>(attributes, "op");
  problem.method = QuantileMethod(choose(
      call.op, {"linear", "lower", "higher", "midpoint", "nearest", "inverted_cdf", "interval"},
      "there is no such method"));
  problem.skip_nan = attribute<bool>(attributes, "skip_nan");
  problem.sorted = attribute<bool>(attributes, "sorted");
  problem.scale = attribute<double>(attributes, "scale");
  require(problem.scale >= 1 && problem.scale <= 0x1p32, "scale must be from 1 to 2^32");
  read_optional_attributes(attributes, 4, call);
  Sequences& x = problem.x = read_sequences(call);

  // With x64 off, JAX can pass doubles only as pairs of words.
  const Buffer q = argument(call.args, 1);
  const bool in_words = q.dtype == DType::kU32 && q.shape.size() == 3 && q.shape[2] == 2;
  require((in_words || (is_real(q) && q.shape.size() == 2)) &&
              (q.shape[0] == 1 || q.shape[0] == x.count()),
          "q must be floats of shape [1 or sequences, quantiles]");
  problem.q = {q.data, in_words ? DType::kF64 : q.dtype};
  problem.quantiles = q.shape[1];
  problem.shared_q = q.shape[0] == 1;
  x.mask = read_mask(call, 2, x.size);

  int64_t size;
  require(!__builtin_mul_overflow(problem.quantiles, x.count(), &size),
          "there are too many quantiles");
  require(call.ret_count == 1 || call.ret_count == 4, "the number of results is wrong");
  for (size_t k = 0; k < call.ret_count; ++k) problem.results[k] = read_result(call, k, size, x);
  problem.result_count = call.ret_count;
  problem.format = read_rounding(call.rounding, problem.results[0].dtype);
}

}  // namespace jaxreduce
