// logsumexp with weights, in one read.
#pragma once

#include "reducers/scaled_exponentials.h"

namespace jaxreduce::inline JR_TARGET {

// log|sum(b * exp(x))|. Terms are scaled by about the largest of them, exp(peak) * 2^exponent, so
// no weight overflows. That exponent is a fifth output.
template <class T>
struct WeightedLogSumExp : Reducer<T> {
  static constexpr int kOperands = 2;
  static constexpr int kOutputs = 5;
  static constexpr const char* kOutputNames = "value peak scaled_sum log_sum exponent";
  static constexpr int kMinBlock = 16;
  using V = Lanes<T>;
  using Scaled = ScaledExponentials<T>;

  struct State {
    Scaled finite;
    V exponent;
    V special;  // the sum of the terms that are infinite or NaN
  };

  JR_INLINE static State identity() { return {Scaled::none(), V(0), V(0)}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    Scale scale{state.finite.peak, state.exponent};
    block.peek_each([&](int i) JR_LAMBDA {
      const Term term(block, i);
      scale.include(term.x, term.weight.exponent);
      state.special = state.special + term.special;
    });
    rescale(state, scale);
    block.for_each([&](int i) JR_LAMBDA {
      const Term term(block, i);
      const DoubleWord<V> drop = two_sum(term.x, -scale.peak);
      const V doublings = term.weight.exponent - scale.exponent;
      const V size = exponential(drop.head, drop.tail).doubled(doublings).value();
      const auto counts = Scaled::level(drop.head, doublings) > Logarithms<T>::kUnderflow;
      accumulate(state.finite.sum, select(counts, size * term.weight.mantissa, T(0)));
    });
    state.finite.sum = two_sum(state.finite.sum.head, state.finite.sum.tail);
  }

  JR_INLINE static void merge(State& state, State other) {
    Scale scale{state.finite.peak, state.exponent};
    scale.include(other.finite.peak, other.exponent);
    rescale(state, scale);
    rescale(other, scale);
    accumulate(state.finite.sum, other.finite.sum);
    state.special = state.special + other.special;
  }

  JR_INLINE static Finished<T, 5> finish(const State& state, const Options&, int) {
    const Finished<T, 4> finite = state.finite.finish(state.exponent);
    const auto ordinary = state.special == T(0);
    return {{select(ordinary, finite.values[0], magnitude(state.special)), finite.values[1],
             select(ordinary, finite.values[2], state.special), finite.values[3], state.exponent}};
  }

 private:
  struct Scale {
    V peak;
    V exponent;

    // Compares by differences, since beside a large x the exponent would be rounded away.
    JR_INLINE void include(V x, V doublings) {
      const auto larger = Scaled::level(x - peak, doublings - exponent) > T(0);
      *this = {select(larger, x, peak), select(larger, doublings, exponent)};
    }
  };

  JR_INLINE static void rescale(State& state, const Scale& scale) {
    state.finite.raise_to(scale.peak, state.exponent - scale.exponent);
    state.exponent = scale.exponent;
  }

  struct Term {
    V x;  // -infinity unless the term is finite and not 0
    Split<V> weight;
    V special;

    template <class Block>
    JR_INLINE Term(const Block& block, int i) {
      constexpr T kInfinite = Float<T>::kInfinity;
      const V b = block.get(i, 0, kSecond);
      const V a = select(b != T(0), block.get(i, 0), -kInfinite);
      const auto finite = (a < kInfinite) & is_finite(b);
      special = select(finite, V(0), b * select(is_finite(a), V(1), greater_of(V(0), a)));
      x = select(finite, a, -kInfinite);
      weight = split_any(select(finite & (b != T(0)), b, T(1)));
    }
  };
};

template <class Registrar>
void register_weighted_logsumexp(Registrar r) {
  r.template add<WeightedLogSumExp<float>, WeightedLogSumExp<double>>("weighted_logsumexp");
}

}  // namespace jaxreduce::inline JR_TARGET
