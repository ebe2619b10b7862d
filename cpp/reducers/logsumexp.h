// log(sum(exp(x))) in one read: a running maximum, and the sum of exp(x - maximum).
// Both reducers give the result, the maximum, that sum, and the logarithm of its magnitude.
#pragma once

#include "math/elementary.h"
#include "reducers/reducer.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
struct ScaledExponentials {
  using V = Lanes<T>;

  V peak;  // once this is infinite or NaN, it is the result
  DoubleWord<V> sum;

  JR_INLINE static ScaledExponentials none() { return {V(-Float<T>::kInfinity), {}}; }

  JR_INLINE static V higher(V a, V b) { return select(a == a, greater_of(a, b), a); }

  // Adding sum * excess, not multiplying by 1 + excess, keeps the error in proportion to the step.
  // Sorted input takes a small step in every block.
  JR_INLINE void raise_to(V new_peak) {
    const DoubleWord<V> drop = two_sum(peak, -new_peak);
    const Exponential<V> factor = exponential(drop.head, drop.tail);
    const V gain = multiply_add(sum.head, factor.excess, sum.tail * factor.excess) + sum.tail;
    const DoubleWord<V> grown = scaled(fast_two_sum(sum.head, gain), factor.power());
    const auto remains = drop.head > Logarithms<T>::kUnderflow;
    *this = {new_peak, {select(remains, grown.head, T(0)), select(remains, grown.tail, T(0))}};
  }

  JR_INLINE void merge(const ScaledExponentials& other) {
    // Only the lower of the two needs an exponential.
    const auto ahead = peak > other.peak;
    ScaledExponentials lower = pick(ahead, other, *this);
    lower.raise_to(higher(peak, other.peak));
    accumulate(lower.sum, pick(ahead, *this, other).sum);
    *this = lower;
  }

  JR_INLINE Finished<T, 4> finish() const {
    const DoubleWord<V> total = two_sum(sum.head, sum.tail);
    const Logarithm<V> log = logarithm(scaled(total, with_sign_of(V(1), total.head)));
    const V nothing(-Float<T>::kInfinity);
    const auto nonzero = total.head != T(0);
    const V value = select(nonzero, (peak + log.whole) + log.fraction, nothing);
    return {{select(is_finite(peak), value, peak), peak, total.head,
             select(nonzero, log.whole + log.fraction, nothing)}};
  }

 private:
  JR_INLINE static ScaledExponentials pick(MaskOf<T> mask, const ScaledExponentials& a,
                                           const ScaledExponentials& b) {
    return {select(mask, a.peak, b.peak),
            {select(mask, a.sum.head, b.sum.head), select(mask, a.sum.tail, b.sum.tail)}};
  }
};

template <class T>
struct LogSumExp : Reducer<T> {
  static constexpr int kOutputs = 4;
  static constexpr int kMinBlock = 16;
  using V = Lanes<T>;
  using State = ScaledExponentials<T>;

  JR_INLINE static State identity() { return State::none(); }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    constexpr T kNothing = -Float<T>::kInfinity;
    V peak = state.peak;
    auto saw_nan = is_nan(peak);
    block.peek_pairs([&](int i, int j) JR_LAMBDA {
      const V x = block.get(i, kNothing), y = block.get(j, kNothing);
      peak = greater_of(greater_of(x, y), peak);
      saw_nan = saw_nan | is_nan(x) | is_nan(y);
    });
    peak = select(saw_nan, V(Float<T>::kNan), peak);
    if (any_of((peak > state.peak) & (state.peak > kNothing))) state.raise_to(peak);
    state.peak = peak;

    // Starting from 1, the sum is never less than a term, which makes its error cheap to find.
    V head(1), tail(0);
    block.for_each([&](int i) JR_LAMBDA {
      const DoubleWord<V> drop = fast_two_sum(block.get(i, kNothing), -peak);
      const V term = select(drop.head > Logarithms<T>::kUnderflow,
                            exponential(drop.head, drop.tail).value(), T(0));
      const DoubleWord<V> step = fast_two_sum(head, term);
      head = step.head;
      tail = tail + step.tail;
    });
    accumulate(state.sum, DoubleWord<V>{head - T(1), tail});
    state.sum = fast_two_sum(state.sum.head, state.sum.tail);
  }

  JR_INLINE static void merge(State& state, const State& other) { state.merge(other); }

  JR_INLINE static Finished<T, 4> finish(const State& state, const Options&, int) {
    return state.finish();
  }
};

// log|sum(b * exp(x))|. The exponent of b counts toward the maximum, so no weight overflows.
template <class T>
struct WeightedLogSumExp : Reducer<T> {
  static constexpr int kOperands = 2;
  static constexpr int kOutputs = 4;
  static constexpr int kMinBlock = 16;
  using V = Lanes<T>;

  struct State {
    ScaledExponentials<T> finite;
    V special;  // the sum of the terms that are infinite or NaN
  };

  JR_INLINE static State identity() { return {ScaledExponentials<T>::none(), V(0)}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    V peak = state.finite.peak;
    block.peek_each([&](int i) JR_LAMBDA {
      const Term term(block, i);
      peak = greater_of(term.level(), peak);
      state.special = state.special + term.special;
    });
    state.finite.raise_to(peak);
    block.for_each([&](int i) JR_LAMBDA {
      const Term term(block, i);
      const DoubleWord<V> drop = two_sum(term.x, -peak);
      Exponential<V> factor = exponential(drop.head, drop.tail);
      factor.shifted_k = factor.shifted_k + term.weight.exponent;
      const auto counts = multiply_add(term.weight.exponent, V(Logarithms<T>::kLn2Head),
                                       drop.head) > Logarithms<T>::kUnderflow;
      accumulate(state.finite.sum, select(counts, factor.value() * term.weight.mantissa, T(0)));
    });
    state.finite.sum = two_sum(state.finite.sum.head, state.finite.sum.tail);
  }

  JR_INLINE static void merge(State& state, const State& other) {
    state.finite.merge(other.finite);
    state.special = state.special + other.special;
  }

  JR_INLINE static Finished<T, 4> finish(const State& state, const Options&, int) {
    Finished<T, 4> result = state.finite.finish();
    const auto ordinary = state.special == T(0);
    result.values[0] = select(ordinary, result.values[0], magnitude(state.special));
    result.values[2] = select(ordinary, result.values[2], state.special);
    return result;
  }

 private:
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
      // Beside so large an x the level cannot hold the exponent, and the result would not show it.
      constexpr T kHuge = sizeof(T) == 4 ? 0x1p29 : 0x1p61;
      weight.exponent =
          select(magnitude(x) < kHuge, weight.exponent, clamp(weight.exponent, -32, 32));
    }

    JR_INLINE V level() const {
      return multiply_add(weight.exponent, V(Logarithms<T>::kLn2Head), x);
    }
  };
};

template <class Registrar>
void register_logsumexp(Registrar r) {
  r.template add<LogSumExp<float>, LogSumExp<double>>("logsumexp");
  r.template add<WeightedLogSumExp<float>, WeightedLogSumExp<double>>("weighted_logsumexp");
}

}  // namespace jaxreduce::inline JR_TARGET
