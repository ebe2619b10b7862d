// Runs tiny calls of sums, dot products, norms, extremes and products. A lane is a single number.
#include "cpu/runtime/tiny.h"

#include "cpu/runtime/float_environment.h"
#include "reducers/block.h"
#include "reducers/norm.h"
#include "reducers/prod.h"
#include "reducers/select.h"
#include "reducers/sum.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

template <class T>
struct StridedBlock : BlockReading<StridedBlock<T>, T> {
  static constexpr bool kGuarded = false;

  const T* terms[2];
  int64_t strides[2];
  int count;

  JR_INLINE int size() const { return count; }
  JR_INLINE T raw(int i, int role = kFirst) const { return terms[role][i * strides[role]]; }
  JR_INLINE bool valid(int) const { return true; }
  JR_INLINE void visit_each(auto visit) const { peek_each(visit); }

  JR_INLINE void peek_each(auto visit) const {
    for (int i = 0; i < count; ++i) visit(i);
  }

  template <int kRun>
  JR_INLINE void for_each_run(auto visit) const {
    for (int at = 0; at < count; at += kRun) {
      visit(StridedBlock{{},
                         {terms[0] + at * strides[0], terms[1] + at * strides[1]},
                         {strides[0], strides[1]},
                         lesser_of(count - at, kRun)});
    }
  }
};

template <class R>
struct Tiny {
  using State = typename R::State;
  using Input = typename R::Input;

  // Out of line, so that no arithmetic moves past a change of the rounding mode.
  JR_OUTLINE static void fold(const Problem& problem, State* states) {
    constexpr int kLast = R::kOperands - 1;
    const Options options = problem.options;
    const Axis& along = problem.plan.reduced.last();
    for (int output = 0; output < problem.plan.kept.count; ++output) {
      const Offsets origin = problem.plan.kept.locate(output);
      const auto start = [&](int role) JR_LAMBDA {
        return reinterpret_cast<const Input*>(problem.operands[role].data) + origin[role];
      };
      State state = R::identity();
      StridedBlock<Input>{
          {}, {start(0), start(kLast)}, {along.stride[0], along.stride[kLast]}, int(along.size)}
          .template for_each_run<kMaxBlock>([&](const auto& block)
                                                JR_LAMBDA { R::fold(state, block, options); });
      states[output] = state;
    }
  }

  JR_OUTLINE static bool finish(const Problem& problem, State* states) {
    const Options options = problem.options;
    auto* const results = reinterpret_cast<typename R::Output*>(problem.results[0].data);
    bool decided = true;
    for (int output = 0; output < problem.plan.kept.count; ++output) {
      const auto finished = R::finish(states[output], options, 1);
      results[output] = finished.values[0];
      if constexpr (kIsFloat<typename R::Output>)
        results[output] = canonical_nan(finished.values[0]);
      decided &= finished.decided;
    }
    return decided;
  }

  static bool run(const Problem& problem) {
    State states[cpu::kMaxTinyOutputs];
    const FloatEnvironment environment(R::kRoundsUp ? FloatEnvironment::kUpward
                                                    : FloatEnvironment::kNearest);
    fold(problem, states);
    if (R::kRoundsUp) environment.change_to(FloatEnvironment::kNearest);
    return finish(problem, states);
  }

  static constexpr cpu::TinyKernel describe() {
    if constexpr (!R::kPositional && R::kMinBlock <= 8) return {info_of<R, Tiny>(), run};
    return {info_of<R, Tiny>(), nullptr};
  }

  static constexpr cpu::TinyKernel kValue = describe();
};

}  // namespace

void add_tiny_kernels(Registry& registry) {
  const Registrar<Tiny> registrar{registry};
  register_sum(registrar), register_norm(registrar), register_select(registrar),
      register_prod(registrar);
}

}  // namespace jaxreduce::inline JR_TARGET
