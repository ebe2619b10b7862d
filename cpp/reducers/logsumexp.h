// log(sum(exp(x))) in one read: a running maximum, and the sum of exp(x - maximum).
// The outputs are the result, the maximum, that sum, and the result less the maximum.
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

  // About log(exp(x) * 2^doublings).
  JR_INLINE static V level(V x, V doublings) {
    return multiply_add(doublings, V(Logarithms<T>::kLn2Head), x);
  }

  // Adding sum * excess, not multiplying by 1 + excess, keeps the error in proportion to the step.
  // Sorted input takes a small step in every block.
  JR_INLINE void raise_to(V new_peak, V doublings = V(0)) {
    const DoubleWord<V> drop = two_sum(peak, -new_peak);
    const Exponential<V> factor = exponential(drop.head, drop.tail).doubled(doublings);
    const V gain = multiply_add(sum.head, factor.excess, sum.tail * factor.excess) + sum.tail;
    const DoubleWord<V> grown = scaled(fast_two_sum(sum.head, gain), factor.power());
    const auto remains = level(drop.head, doublings) > Logarithms<T>::kUnderflow;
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

  JR_INLINE Finished<T, 4> finish(V doublings = V(0)) const {
    const DoubleWord<V> total = two_sum(sum.head, sum.tail);
    const Logarithm<V> log = logarithm(scaled(total, with_sign_of(V(1), total.head)), doublings);
    const V nothing(-Float<T>::kInfinity);
    const auto nonzero = total.head != T(0);
    const V value = select(nonzero, (peak + log.whole) + log.fraction, nothing);
    // A lone term is its own result, even if it is subnormal and sums are flushed.
    const auto adds =
        is_finite(peak) & ((log.whole + log.fraction != T(0)) | !nonzero | (peak == T(0)));
    return {{select(adds, value, peak), peak, total.head,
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
  static constexpr const char* kOutputNames = "value peak scaled_sum log_sum";
  static constexpr int kMinBlock = 16;
  static constexpr bool kMayFlush = true;
  using V = Lanes<T>;
  using State = ScaledExponentials<T>;

  JR_INLINE static State identity() { return State::none(); }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    constexpr T kNothing = -Float<T>::kInfinity;
    V peak = state.peak;  // here a NaN stays, and a NaN term is passed over
    V other = peak;
    V terms[kMaxBlock];  // columns far apart would evict each other before a second read
    block.peek_pairs([&](int i, int j) JR_LAMBDA {
      peak = greater_of(terms[i] = block.get(i, kNothing), peak);
      other = greater_of(terms[j] = block.get(j, kNothing), other);
    });
    peak = greater_of(other, peak);
    if (any_of((peak > state.peak) & (state.peak > kNothing))) state.raise_to(peak);

    // Starting from 1, the sum is never less than a term, which makes its error cheap to find.
    V head(1), tail(0);
    const V shift = -greater_of(peak, V(-Float<T>::kLargest));
    block.for_each([&](int i) JR_LAMBDA {
      const DoubleWord<V> drop = fast_two_sum(terms[i], shift);
      const V term = select(drop.head < Logarithms<T>::kUnderflow, V(0),
                            exponential(drop.head, drop.tail).value());
      const DoubleWord<V> step = fast_two_sum(head, term);
      head = step.head;
      tail = tail + step.tail;
    });
    if (const auto lost = is_nan(head) | is_nan(peak); any_of(lost)) {
      block.peek_each([&](int i)
                          JR_LAMBDA { peak = select(is_nan(terms[i]), V(Float<T>::kNan), peak); });
      head = select(lost, V(1), head);
      tail = select(lost, V(0), tail);
    }
    state.peak = peak;
    accumulate(state.sum, DoubleWord<V>{head - T(1), tail});
    state.sum = fast_two_sum(state.sum.head, state.sum.tail);
  }

  JR_INLINE static void merge(State& state, const State& other) { state.merge(other); }

  JR_INLINE static Finished<T, 4> finish(const State& state, const Options& options, int) {
    Finished<T, 4> plain{};
    if (!options.for_softmax || options.results == 4) plain = state.finish();
    if (!options.for_softmax) return plain;
    // The doubt is 1 less the largest probability. With no terms, the sum is 1 so that it can
    // divide. Beside +infinity it is NaN, since no probability is defined.
    const DoubleWord<V> total = two_sum(state.sum.head, state.sum.tail);
    const auto ordinary = is_finite(state.peak);
    const V special = select(state.peak < T(0), V(0), V(Float<T>::kNan));
    const V doubt = ((total.head - T(1)) + total.tail) / total.head;
    return {{state.peak, select(ordinary, total.head, special + T(1)),
             select(ordinary, doubt, special), select(ordinary, plain.values[3], special)}};
  }
};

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
void register_logsumexp(Registrar r) {
  r.template add<LogSumExp<float>, LogSumExp<double>>("logsumexp");
  r.template add<LogSumExp<float>, LogSumExp<double>>("softmax_sum", {.for_softmax = true},
                                                      "peak scaled_sum doubt log_sum");
  r.template add<WeightedLogSumExp<float>, WeightedLogSumExp<double>>("weighted_logsumexp");
}

}  // namespace jaxreduce::inline JR_TARGET
