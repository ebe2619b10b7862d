// The sum in the derivative of a softmax: probabilities times tangents. A dominant class, whose
// probability is near 1, would swamp the others, so its tangent is kept apart.
#pragma once

#include "reducers/bounded_sum.h"

namespace jaxreduce::inline JR_TARGET {

// At most one probability of an output is above this.
inline constexpr double kDominant = 0.75;

template <class T>
struct OtherProduct : Term<T, Form::kProduct, 2> {
  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    const Lanes<T> probability = block.get(i, 0), tangent = block.get(i, 0, kSecond);
    // A tangent of 0 adds nothing, even where the probability is NaN.
    const auto left_out = (probability > T(kDominant)) | (tangent == T(0));
    return {cast<double>(select(left_out, Lanes<T>(0), probability)), cast<double>(tangent)};
  }
};

template <class Sum>
struct DominantApart : Reducer<typename Sum::Input, double> {
  using T = typename Sum::Input;
  using SlowPath = std::conditional_t<std::is_void_v<typename Sum::SlowPath>, void,
                                      DominantApart<typename Sum::SlowPath>>;
  static constexpr int kOperands = 2;
  static constexpr int kOutputs = 2;
  static constexpr const char* kOutputNames = "others dominant";
  static constexpr bool kRoundsUp = Sum::kRoundsUp;
  static constexpr int kMinBlock = Sum::kMinBlock;

  struct State {
    typename Sum::State others;
    F64 dominant;  // a sum of one term at most, so nothing is rounded
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    Sum::fold(state.others, block, options);
    Lanes<T> dominant(0);
    block.peek_each([&](int i) JR_LAMBDA {
      dominant = select(block.get(i, 0) > T(kDominant), block.raw(i, kSecond), dominant);
    });
    state.dominant = state.dominant + cast<double>(dominant);
  }

  JR_INLINE static void merge(State& state, const State& other) {
    Sum::merge(state.others, other.others);
    state.dominant = state.dominant + other.dominant;
  }

  template <class Read>
    requires kMergesInPlace<Sum>
  JR_INLINE static void merge(State& state, const State& other, Read read) {
    Sum::merge(state.others, other.others, read);
    state.dominant = state.dominant + read(other.dominant);
  }

  JR_INLINE static Finished<T, 2> finish(State& state, const Options& options, int live_lanes) {
    const Finished<T, 1> others = Sum::finish(state.others, options, live_lanes);
    return {{others.values[0], cast<T>(state.dominant)}, others.decided};
  }
};

template <class Registrar>
void register_softmax(Registrar r) {
  r.template add<DominantApart<ExactSum<OtherProduct<float>>>,
                 DominantApart<ExactSum<OtherProduct<double>>>>("softmax_dot");
}

}  // namespace jaxreduce::inline JR_TARGET
