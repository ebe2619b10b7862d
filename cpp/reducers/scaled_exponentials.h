// A sum of exponentials as a peak and the sum of exp(x - peak). Its outputs are the logarithm of
// the whole, the peak, that sum, and the logarithm less the peak.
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
    return fused(doublings, V(Logarithms<T>::kLn2Head), x);
  }

  // Adding sum * excess, not multiplying by 1 + excess, keeps the error in proportion to the step.
  // Sorted input takes a small step in every block.
  JR_INLINE void raise_to(V new_peak, V doublings = V(0)) {
    const DoubleWord<V> drop = two_sum(peak, -new_peak);
    const Exponential<V> factor = exponential(drop.head, drop.tail).doubled(doublings);
    const V gain = fused(sum.head, factor.excess, sum.tail * factor.excess) + sum.tail;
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

  // The outputs of a logsumexp, or those that a softmax needs.
  JR_INLINE Finished<T, 4> finish(const Options& options) const {
    Finished<T, 4> plain{};
    if (!options.for_softmax || options.results == 4) plain = finish();
    if (!options.for_softmax) return plain;
    // The complement is 1 less the largest probability. With no terms, the sum is 1 so that it can
    // divide. Beside +infinity it is NaN, since no probability is defined.
    const DoubleWord<V> total = two_sum(sum.head, sum.tail);
    const auto ordinary = is_finite(peak);
    const V special = select(peak < T(0), V(0), V(Float<T>::kNan));
    const V complement = ((total.head - T(1)) + total.tail) / total.head;
    return {{peak, select(ordinary, total.head, special + T(1)),
             select(ordinary, complement, special), select(ordinary, plain.values[3], special)}};
  }

 private:
  JR_INLINE static ScaledExponentials pick(MaskOf<T> mask, const ScaledExponentials& a,
                                           const ScaledExponentials& b) {
    return {select(mask, a.peak, b.peak),
            {select(mask, a.sum.head, b.sum.head), select(mask, a.sum.tail, b.sum.tail)}};
  }
};

}  // namespace jaxreduce::inline JR_TARGET
