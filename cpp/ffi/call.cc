#include "ffi/call.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "ffi/decoding.h"

namespace jaxreduce {
namespace {

DType real_dtype(ffi::DataType type) {
  switch (type) {
    case ffi::PRED: return DType::kBool;
    case ffi::S8: return DType::kI8;
    case ffi::S16: return DType::kI16;
    case ffi::S32: return DType::kI32;
    case ffi::S64: return DType::kI64;
    case ffi::U8: return DType::kU8;
    case ffi::U16: return DType::kU16;
    case ffi::U32: return DType::kU32;
    case ffi::U64: return DType::kU64;
    case ffi::F16: return DType::kF16;
    case ffi::BF16: return DType::kBF16;
    case ffi::F32:
    case ffi::C64: return DType::kF32;
    case ffi::F64:
    case ffi::C128: return DType::kF64;
    default: throw std::invalid_argument("a buffer has an unsupported dtype");
  }
}

Operand read_terms(const Buffer& buffer, const ReducerInfo& reducer, const Options& options) {
  require(options.truth || is_float(reducer.input) || !is_float(buffer.dtype),
          "a reduction of integers cannot read floats");
  return {buffer.data, buffer.dtype, buffer.size};
}

// Walks an operand's axes from the innermost outwards, in the order of the first operand's.
class AxisWalker {
 public:
  AxisWalker() = default;
  // `order[d]`, if given, is the operand's own axis that stands for axis d.
  AxisWalker(const Buffer& buffer, const int64_t* order)
      : shape_(buffer.shape), order_(order), unit_(buffer.complex ? 2 : 1), stride_(unit_) {
    for (size_t d = 0; order && d < shape_.size(); ++d) {
      require(std::count(order, order + shape_.size(), int64_t(d)) == 1,
              "each of orders must be a permutation");
    }
  }

  // The size and the stride of axis d.
  std::pair<int64_t, int64_t> step(int64_t d) {
    if (unit_ == 0) return {1, 0};
    if (!order_) return {shape_[d], std::exchange(stride_, stride_ * shape_[d])};
    return {shape_[order_[d]], std::accumulate(shape_.begin() + order_[d] + 1, shape_.end(), unit_,
                                               std::multiplies<>())};
  }

 private:
  ffi::Span<const int64_t> shape_;
  const int64_t* order_ = nullptr;
  int64_t unit_ = 0;  // 0 for an absent operand
  int64_t stride_ = 0;
};

void build_plan(const Buffer* const (&buffers)[kRoles], const Call& call, Problem& problem) {
  const Buffer& first = *buffers[kFirst];
  const size_t rank = first.shape.size();
  const ffi::Span<const int64_t> axes = call.axes;
  for (size_t i = 0; i < axes.size(); ++i) {
    require(axes[i] > (i ? axes[i - 1] : -1) && axes[i] < int64_t(rank),
            "axes must be in range and strictly increasing");
  }
  const bool permuted = call.orders.size() > 0;
  require(!permuted || call.orders.size() == kRoles * rank,
          "orders must be empty, or 3 * rank long");
  AxisWalker walkers[kRoles];
  for (int role = 0; role < kRoles; ++role) {
    if (!buffers[role]) continue;
    require(buffers[role]->shape.size() == rank, "operands must have one rank");
    const int order = buffers[role] == &first ? kFirst : role;
    walkers[role] = AxisWalker(*buffers[role], permuted ? &call.orders[order * rank] : nullptr);
  }

  PlanBuilder builder(problem.plan);
  if (first.complex && problem.options.complex != Complex::kAsPair) {
    builder.add_outer({2, {{1, buffers[kSecond] ? 1 : 0, 0}}},
                      problem.options.complex == Complex::kBothParts);
  }
  size_t axes_left = axes.size();
  int64_t elements = 1;
  for (int64_t d = int64_t(rank) - 1; d >= 0; --d) {
    Axis axis{1, {}};
    for (int role = 0; role < kRoles; ++role) {
      const auto [size, stride] = walkers[role].step(d);
      if (size == 1) continue;
      require(axis.size == 1 || axis.size == size, "operands must broadcast");
      axis.size = size;
      axis.stride.of[role] = stride;
    }
    require(!__builtin_mul_overflow(elements, std::max<int64_t>(axis.size, 1), &elements) &&
                elements <= kMaxElements,
            "the operands broadcast to too many elements");
    const bool reduced = axes_left > 0 && axes[axes_left - 1] == d;
    axes_left -= reduced;
    require(builder.add_outer(axis, reduced), "there are too many axes that cannot be merged");
  }
  builder.finish();
}

void read_first(const Buffer& first, const ReducerInfo& reducer, Problem& problem) {
  const Complex mode = problem.options.complex;
  require(first.complex ? mode != Complex::kRejected : mode != Complex::kAsPair,
          "the operand must be complex for a complex reduction, and real for a real one");
  problem.operands[kFirst] = read_terms(first, reducer, problem.options);
  problem.options.of_booleans = first.dtype == DType::kBool;
  if (first.complex && mode == Complex::kBothParts) problem.options.elements_per_term = 0.5;
  if (mode == Complex::kAsPair && first.size > 0) {
    problem.operands[kSecond] = {first.data + size_of(first.dtype), first.dtype, first.size - 1};
  }
}

// Reads the operands and the mask, and returns how many arguments they took.
size_t read_operands(const Call& call, const ReducerInfo& reducer, Problem& problem) {
  const Complex mode = problem.options.complex;
  size_t next = 0;
  const Buffer first = argument(call.args, next++);
  read_first(first, reducer, problem);

  std::optional<Buffer> second, mask;
  problem.reads_twice = reducer.first_read && mode != Complex::kAsPair &&
                        problem.stage == Stage::kWhole &&
                        call.arg_count == (call.flags & kHasMask ? 2 : 1);
  if (reducer.operands == 2 && mode != Complex::kAsPair && !problem.reads_twice) {
    second = argument(call.args, next++);
    require(second->complex == first.complex, "both operands must be real, or both complex");
    problem.operands[kSecond] = read_terms(*second, reducer, problem.options);
  }
  if (call.flags & kHasMask) {
    mask = argument(call.args, next++);
    require(mask->dtype == DType::kBool, "the mask must be boolean");
    problem.operands[kMask] = {mask->data, mask->dtype, mask->size};
  }
  problem.skip_nan = call.flags & kSkipNan;
  const Buffer* partner = second ? &*second : mode == Complex::kAsPair ? &first : nullptr;
  build_plan({&first, partner, mask ? &*mask : nullptr}, call, problem);
  return next;
}

void read_initial(const Buffer& initial, const ReducerInfo& reducer, Problem& problem) {
  const bool pair = problem.options.complex == Complex::kAsPair;
  require(pair ? initial.complex : reducer.operands == 1, "this reduction takes no such initial");
  const int64_t needed = problem.plan.kept.count * (pair ? 2 : 1);
  require(needed == 0 || (initial.size > 0 && needed % initial.size == 0),
          "the size of initial must divide that of the result");
  problem.initial = read_terms(initial, reducer, problem.options);
}

void read_ddof(const Buffer& ddof, Options& options) {
  require(ddof.dtype == DType::kF64 && ddof.size == 1, "a traced ddof must be one float64");
  options.traced_ddof = reinterpret_cast<const double*>(ddof.data);
}

void read_states(const Buffer& states, const ReducerInfo& reducer, StateExchange& exchange) {
  require(states.dtype == DType::kU32 && states.shape.size() == 3 && states.shape[0] > 0 &&
              states.shape[2] * 4 >= reducer.state_bytes && states.shape[2] % 2 == 0,
          "states must be uint32[parts, outputs, words], with an even and sufficient word count");
  require(reinterpret_cast<uintptr_t>(states.data) % 8 == 0, "states must be aligned to 8 bytes");
  require(states.shape[0] <= INT32_MAX, "there are too many parts");
  exchange = {states.data, states.shape[0], states.shape[1], states.shape[2] * 4};
}

void read_emitted_states(const Call& call, const ReducerInfo& reducer, StateExchange& exchange) {
  require(call.ret_count == 1, "the number of results is wrong");
  read_states(result(call.rets, 0), reducer, exchange);
  require(exchange.parts == 1, "the states must be of one part");
}

}  // namespace

Buffer::Buffer(const ffi::AnyBuffer& buffer)
    : data(static_cast<char*>(buffer.untyped_data())),
      dtype(real_dtype(buffer.element_type())),
      complex(buffer.element_type() == ffi::C64 || buffer.element_type() == ffi::C128),
      size(buffer.element_count() * (complex ? 2 : 1)),
      shape(buffer.dimensions()) {}

Buffer argument(const ffi::RemainingArgs& args, size_t index) {
  const auto buffer = args.get<ffi::AnyBuffer>(index);
  require(buffer.has_value(), "an argument is missing");
  return Buffer(*buffer);
}

Buffer result(const ffi::RemainingRets& rets, size_t index) {
  auto buffer = rets.get<ffi::AnyBuffer>(index);
  require(buffer.has_value(), "a result is missing");
  return Buffer(**buffer);
}

const ReducerInfo& find_reducer(const Registry& registry, const Call& call, Problem& problem) {
  const NamedKernel* reduction = registry.find(call.op);
  require(reduction, "there is no such reduction");
  require(std::isfinite(call.ddof), "ddof must be finite");
  problem.options = reduction->options;
  problem.options.ddof = call.ddof;
  if (!(call.flags & kUseSlowPath)) return *reduction->reducer;
  require(reduction->reducer->slow_path, "this reduction has no slow path");
  return *reduction->reducer->slow_path;
}

void read_optional_attributes(const ffi::Dictionary& attributes, size_t taken, Call& call) {
  if (attributes.size() == taken) return;
  if (attributes.contains("rounding")) {
    call.rounding = attribute<ffi::Span<const int64_t>>(attributes, "rounding");
    ++taken;
  }
  if (attributes.contains("ballast")) {
    if (attribute<bool>(attributes, "ballast")) require(call.arg_count--, "an argument is missing");
    ++taken;
  }
  require(attributes.size() == taken, "an attribute is unknown");
}

FloatFormat read_rounding(ffi::Span<const int64_t> rounding, DType result) {
  if (rounding.size() == 0) return format_of(result);
  constexpr FloatFormat kFinest = format_of(DType::kBF16);
  require(rounding.size() == 2 && rounding[0] >= 1 && rounding[0] <= kFinest.precision &&
              rounding[1] >= kFinest.min_exponent - 1 && rounding[1] <= 0 && result == DType::kF32,
          "rounding must be a precision of 1 to 8 and an exponent of -127 to 0, for float32");
  return {int(rounding[0]), int(rounding[1])};
}

void read_results(const Call& call, size_t count, int64_t outputs, const ReducerInfo& reducer,
                  Problem& problem) {
  require(count >= 1 && count <= size_t(reducer.outputs), "the number of results is wrong");
  for (size_t i = 0; i < count; ++i) {
    const Buffer buffer = result(call.rets, i);
    require(buffer.size == outputs, "a result has the wrong size");
    require(is_float(buffer.dtype) == is_float(reducer.output) &&
                size_of(buffer.dtype) <= size_of(reducer.output),
            "a result has a dtype that this reduction cannot give");
    problem.results[i] = {buffer.data, buffer.dtype};
  }
  problem.result_count = count;
  problem.options.format = read_rounding(call.rounding, problem.results[0].dtype);
  problem.options.results = count;
}

void read_page(const Call& call, const Buffer& page, const ReducerInfo& reducer,
               StateExchange& exchange) {
  read_emitted_states(call, reducer, exchange);
  require(page.dtype == DType::kI32 && (page.size == 1 || page.size == exchange.count),
          "the page must be one int32, or one for each state");
  (page.size == 1 ? exchange.page : exchange.list) = reinterpret_cast<const int32_t*>(page.data);
}

void read_attributes(const ffi::Dictionary& attributes, Call& call) {
  call.op = attribute<std::string_view>(attributes, "op");
  call.axes = attribute<ffi::Span<const int64_t>>(attributes, "axes");
  call.orders = attribute<ffi::Span<const int64_t>>(attributes, "orders");
  call.flags = attribute<int32_t>(attributes, "flags");
  call.ddof = attribute<double>(attributes, "ddof");
  read_optional_attributes(attributes, 5, call);
}

void read_segment_attributes(const ffi::Dictionary& attributes, Stage stage, Call& call) {
  const bool has_slow = stage == Stage::kPartial;
  if (has_slow && attribute<bool>(attributes, "slow")) call.flags = kUseSlowPath;
  call.op = attribute<std::string_view>(attributes, "op");
  const bool has_sorted = attributes.size() > 1 && attributes.contains("sorted");
  call.sorted = has_sorted && attribute<bool>(attributes, "sorted");
  const bool has_ddof = attributes.size() > 1 && attributes.contains("ddof");
  if (has_ddof) call.ddof = attribute<double>(attributes, "ddof");
  read_optional_attributes(attributes, 1 + has_slow + has_sorted + has_ddof, call);
}

const ReducerInfo& decode(const Call& call, Stage stage, const Registry& registry,
                          Problem& problem) {
  require((call.flags & ~(kHasMask | kHasInitial | kSkipNan | kUseSlowPath | kHasDdof)) == 0,
          "flags has unknown bits");
  const ReducerInfo* reducer = &find_reducer(registry, call, problem);
  problem.stage = stage;

  size_t next = 0;
  size_t results = call.ret_count;
  if (stage == Stage::kCombine) {
    read_states(argument(call.args, next++), *reducer, problem.exchange);
    PlanBuilder builder(problem.plan);
    builder.add_outer({problem.exchange.count, {}}, false);
    builder.finish();
    require(results >= 2, "the number of results is wrong");
    const Buffer undecided = result(call.rets, --results);
    require(undecided.dtype == DType::kBool && undecided.size == problem.exchange.count,
            "the last result must have a boolean for each state");
    problem.exchange.undecided = reinterpret_cast<uint8_t*>(undecided.data);
  } else {
    next = read_operands(call, *reducer, problem);
  }

  if (stage == Stage::kPartial) {
    read_page(call, argument(call.args, next++), *reducer, problem.exchange);
  } else {
    if (call.flags & kHasInitial) read_initial(argument(call.args, next++), *reducer, problem);
    if (call.flags & kHasDdof) read_ddof(argument(call.args, next++), problem.options);
    read_results(call, results, problem.plan.kept.count, *reducer, problem);
  }
  require(next == call.arg_count, "there are too many arguments");
  return *reducer;
}

const ReducerInfo& decode_segments(const Call& call, Stage stage, const Registry& registry,
                                   SegmentProblem& problem) {
  Problem& columns = problem.columns;
  const ReducerInfo& reducer = find_reducer(registry, call, columns);
  const Buffer data = argument(call.args, 0), ids = argument(call.args, 1);
  const Buffer first = result(call.rets, 0);
  const bool pair = columns.options.complex == Complex::kAsPair;
  const bool partial = stage == Stage::kPartial;
  columns.reads_twice = reducer.first_read && !pair && !partial && call.arg_count == 2;
  require((pair || reducer.operands == 1 || columns.reads_twice) &&
              !(data.complex && columns.options.complex == Complex::kBothParts) &&
              !reducer.positional,
          "this reduction has no segment form");
  require(data.shape.size() == 2 &&
              (partial || (first.shape.size() == 2 && first.shape[1] == data.shape[1])),
          "the data and the results must be matrices of one width");
  require(!is_float(ids.dtype) && ids.size == data.shape[0],
          "there must be an integer id for each row");
  read_first(data, reducer, columns);
  problem.ids = {ids.data, ids.dtype, ids.size};
  problem.rows = ids.size;
  problem.op = call.op;
  columns.stage = stage;
  problem.said_sorted = call.sorted;
  columns.by_segment = true;

  const int64_t unit = pair ? 2 : 1, width = data.shape[1] * (data.complex && !pair ? 2 : 1);
  const Offsets stride{{unit, unit, 0}};
  columns.plan.kept = {1, width, {{width, stride}}};
  columns.plan.reduced = {1, problem.rows, {{problem.rows, stride * width}}};
  columns.plan.innermost_reduced = false;
  require(call.arg_count <= (partial ? 2 : 3), "there are too many arguments");
  if (partial) {
    read_emitted_states(call, reducer, columns.exchange);
    problem.segments = columns.exchange.count / std::max<int64_t>(width, 1);
    require(problem.outputs() == columns.exchange.count, "there must be states for whole segments");
  } else {
    problem.segments = first.shape[0];
    if (call.arg_count == 3) read_initial(argument(call.args, 2), reducer, columns);
    read_results(call, call.ret_count, problem.outputs(), reducer, columns);
  }
  require(std::max(problem.rows, problem.segments) <= kMaxSegmentRows,
          "there are too many rows or segments");
  return reducer;
}

}  // namespace jaxreduce
