#include "ffi/matmul.h"

#include <algorithm>
#include <vector>

#include "ffi/decoding.h"

namespace jaxreduce {
namespace {

using Sizes = ffi::Span<const int64_t>;

// Finds how each index moves through an operand, and checks that together they stay inside it.
class Indexer {
 public:
  explicit Indexer(const Buffer& buffer) : shape_(buffer.shape), reach_(shape_.size()) {}

  int64_t size(int64_t dimension) const {
    require(dimension >= 0 && size_t(dimension) < shape_.size(), "a dimension is out of range");
    return shape_[dimension];
  }

  // The stride of an index with so many values. A dimension of -1 is none.
  int64_t add(int64_t dimension, int64_t step, int64_t values) {
    if (dimension == -1) return 0;
    const int64_t room = size(dimension) - 1 - reach_[dimension];
    require(step > 0, "a step must be positive");
    if (room < 0 || values - 1 > room / step) overruns_ = true;
    if (overruns_ || values <= 1) return 0;
    reach_[dimension] += (values - 1) * step;
    for (size_t d = dimension + 1; d < shape_.size(); ++d) step *= shape_[d];
    return step;
  }

  bool stays_inside() const { return !overruns_ && std::ranges::count(shape_, 0) == 0; }

 private:
  Sizes shape_;
  std::vector<int64_t> reach_;
  bool overruns_ = false;
};

void build_plan(const Buffer& lhs, const Buffer& rhs, const Buffer& mask, Sizes indices,
                Sizes shape, Problem& dots) {
  require(indices.size() % 3 == 0 && indices.size() / 3 >= shape.size(),
          "indices must have three numbers for each index, those of the result first");
  Indexer in_lhs(lhs), in_rhs(rhs), in_mask(mask);
  const bool swap = rhs.size > lhs.size;  // the walks follow their first operand
  std::vector<Axis> axes;
  int64_t products = 1;
  bool empty = false;
  for (size_t i = 0; i < indices.size() / 3; ++i) {
    const int64_t left = indices[3 * i], step = indices[3 * i + 1], right = indices[3 * i + 2];
    const int64_t size = i < shape.size() ? shape[i]
                         : right != -1    ? in_rhs.size(right)
                                          : in_lhs.size(left);
    require(size >= 0 && !__builtin_mul_overflow(products, std::max<int64_t>(size, 1), &products) &&
                products <= kMaxElements,
            "there are too many products");
    empty |= size == 0;
    Axis& axis = axes.emplace_back(Axis{size, {}});
    axis.stride.of[swap] = in_lhs.add(left, step, size);
    axis.stride.of[!swap] = in_rhs.add(right, 1, size);
    if (dots.operands[kMask].data && left != -1 && in_mask.size(left) != 1)
      axis.stride.of[kMask] = in_mask.add(left, step, size);
  }
  require(empty || (in_lhs.stays_inside() && in_rhs.stays_inside() && in_mask.stays_inside()),
          "the indices run past the end of an operand");
  dots.operands[swap] = {lhs.data, lhs.dtype, lhs.size};
  dots.operands[!swap] = {rhs.data, rhs.dtype, rhs.size};

  std::sort(axes.begin() + shape.size(), axes.end(), [](const Axis& a, const Axis& b) {
    return uint64_t(a.stride[kFirst] - 1) > uint64_t(b.stride[kFirst] - 1);  // 0 goes outermost
  });
  Plan& plan = dots.plan;
  PlanBuilder builder(plan);
  for (size_t i = axes.size(); i-- > 0;)
    require(builder.add_outer(axes[i], i >= shape.size()), "there are too many indices");
  builder.finish();
  plan.innermost_reduced &= plan.reduced.last().stride[kFirst] == 1 || plan.kept.count == 1;
}

const double* read_doubles(const Buffer& buffer, int64_t outputs) {
  require(buffer.dtype == DType::kF64 && !buffer.complex && buffer.size == outputs,
          "the estimates and the radii must have a float64 for each output");
  return reinterpret_cast<const double*>(buffer.data);
}

}  // namespace

const ReducerInfo& decode_matmul(const ffi::Dictionary& attributes, Call& call, Stage stage,
                                 const Registry& registry, MatmulProblem& matmul) {
  const bool partial = stage == Stage::kPartial;
  call.op = attribute<std::string_view>(attributes, "op");
  require(call.op == "dot_f32" || call.op == "dot_f64", "op must be dot_f32 or dot_f64");
  if (partial && attribute<bool>(attributes, "slow")) call.flags = kUseSlowPath;
  const Sizes indices = attribute<Sizes>(attributes, "indices");
  const Sizes shape = partial ? attribute<Sizes>(attributes, "shape") : result(call.rets, 0).shape;
  read_optional_attributes(attributes, partial ? 4 : 2, call);

  Problem& dots = matmul.dots;
  const ReducerInfo& reducer = find_reducer(registry, call, dots);
  dots.stage = stage;
  size_t next = 0;
  const Buffer lhs = argument(call.args, next++), rhs = argument(call.args, next++);
  for (const Buffer* operand : {&lhs, &rhs}) {
    require(is_float(operand->dtype) && !operand->complex &&
                size_of(operand->dtype) <= size_of(reducer.input),
            "the operands must be real floats that are no wider than the terms");
  }
  const bool has_mask = next < call.arg_count && argument(call.args, next).dtype == DType::kBool;
  const Buffer mask = has_mask ? argument(call.args, next++) : lhs;
  if (has_mask) dots.operands[kMask] = {mask.data, mask.dtype, mask.size};
  build_plan(lhs, rhs, mask, indices, shape, dots);
  const int64_t outputs = dots.plan.kept.count;
  if (partial) {
    read_page(call, argument(call.args, next++), reducer, dots.exchange);
  } else {
    read_results(call, call.ret_count, outputs, reducer, dots);
  }
  if (next < call.arg_count) {
    require(reducer.input == DType::kF32 && !has_mask,
            "only dot_f32 takes estimates, and not with a mask");
    matmul.estimates = read_doubles(argument(call.args, next++), outputs);
    matmul.radii = read_doubles(argument(call.args, next++), outputs);
  }
  require(next == call.arg_count, "the number of arguments is wrong");
  return reducer;
}

}  // namespace jaxreduce
