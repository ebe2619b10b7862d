// The sum in the derivative of a softmax: probabilities times tangents. A sure class, whose
// probability is near 1, would swamp the others, so its tangent is kept apart.
#pragma once

#include "reducers/bounded_sum.h"

namespace jaxreduce::inline JR_TARGET {

// At most one probability of an output is above this.
inline constexpr double kSure = 0.75;

template <class T>
struct UnsureProduct : Term<T, Form::kProduct, 2> {
  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    const Lanes<T> probability = block.get(i, 0), tangent = block.get(i, 0, kSecond);
    // A tangent of 0 adds nothing, even where the probability is NaN.
    const auto left_out = (probability > T(kSure)) | (tangent == T(0));
    return {cast<double>(select(left_out, Lanes<T>(0), probability)), cast<double>(tangent)};
  }
};

template <class Sum>
struct SureApart : Reducer<typename Sum::Input, double> {
  using T = typename Sum::Input;
  using SlowPath = std::conditional_t<std::is_void_v<typename Sum::SlowPath>, void,
                                      SureApart<typename Sum::SlowPath>>;
  static constexpr int kOperands = 2;
  static constexpr int kOutputs = 2;
  static constexpr const char* kOutputNames = "others sure";
  static constexpr bool kRoundsUp = Sum::kRoundsUp;
  static constexpr int kMinBlock = Sum::kMinBlock;

  struct State {
    typename Sum::State others;
    F64 sure;  // a sum of one term at most, so nothing is rounded
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    Sum::fold(state.others, block, options);
    Lanes<T> sure(0);
    block.peek_each([&](int i) JR_LAMBDA {
      sure = select(block.get(i, 0) > T(kSure), block.raw(i, kSecond), sure);
    });
    state.sure = state.sure + cast<double>(sure);
  }

  JR_INLINE static void merge(State& state, const State& other) {
    Sum::merge(state.others, other.others);
    state.sure = state.sure + other.sure;
  }

  template <class Read>
    requires kMergesInPlace<Sum>
  JR_INLINE static void merge(State& state, const State& other, Read read) {
    Sum::merge(state.others, other.others, read);
    state.sure = state.sure + read(other.sure);
  }

  JR_INLINE static Finished<T, 2> finish(State& state, const Options& options, int live_lanes) {
    const Finished<T, 1> others = Sum::finish(state.others, options, live_lanes);
    return {{others.values[0], cast<T>(state.sure)}, others.decided};
  }
};

template <class Registrar>
void register_softmax(Registrar r) {
  r.template add<SureApart<ExactSum<UnsureProduct<float>>>,
                 SureApart<ExactSum<UnsureProduct<double>>>>("softmax_dot");
}

}  // namespace jaxreduce::inline JR_TARGET
