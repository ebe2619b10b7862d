// Numbers held as the unevaluated sum of two floats. All of it needs rounding to nearest.
#pragma once

#include "math/floats.h"

namespace jaxreduce::inline JR_TARGET {

template <class V>
struct DoubleWord {
  V head;
  V tail;
};
using Wide = DoubleWord<F64>;

template <class V>
JR_INLINE DoubleWord<V> two_sum(V a, V b) {
  const V sum = a + b;
  const V b_part = sum - a;
  return {sum, (a - (sum - b_part)) + (b - b_part)};
}

// As two_sum, given |a| >= |b|.
template <class V>
JR_INLINE DoubleWord<V> fast_two_sum(V a, V b) {
  const V sum = a + b;
  return {sum, b - (sum - a)};
}

JR_INLINE Wide two_product(F64 a, F64 b) {
  const F64 product = a * b;
  return {product, fused(a, b, -product)};
}

// The head of an accumulator is the plain sum, so it carries infinities as IEEE 754 does.
template <class V>
JR_INLINE void accumulate(DoubleWord<V>& sum, V term) {
  const DoubleWord<V> step = two_sum(sum.head, term);
  sum = {step.head, sum.tail + step.tail};
}

template <class V>
JR_INLINE void accumulate(DoubleWord<V>& sum, DoubleWord<V> term) {
  accumulate(sum, term.head);
  sum.tail = sum.tail + term.tail;
}

// Makes the head the nearest float to the whole, unless it is infinite or NaN.
template <class V>
JR_INLINE DoubleWord<V> normalized(DoubleWord<V> x) {
  return two_sum(x.head, select(is_finite(x.head), x.tail, ElementOf<V>(0)));
}

template <class V>
JR_INLINE V rounded(DoubleWord<V> x) {
  return select(is_finite(x.head), x.head + x.tail, x.head);
}

// Exact when `factor` is a power of two.
template <class V>
JR_INLINE DoubleWord<V> scaled(DoubleWord<V> x, V factor) {
  return {x.head * factor, x.tail * factor};
}

JR_INLINE Wide times(Wide a, F64 b) {
  const Wide product = two_product(a.head, b);
  return {product.head, fused(a.tail, b, product.tail)};
}

JR_INLINE Wide times(Wide a, Wide b) {
  const Wide product = times(a, b.head);
  return {product.head, fused(a.head, b.tail, product.tail)};
}

// a - q * n, with no error when q is close to a / n.
JR_INLINE F64 remainder_of(Wide a, F64 q, F64 n) { return fused(-q, n, a.head) + a.tail; }

JR_INLINE Wide quotient(Wide a, F64 n) {
  const F64 inverse = F64(1) / n;
  const F64 q = a.head * inverse;
  return {q, remainder_of(a, q, n) * inverse};
}

}  // namespace jaxreduce::inline JR_TARGET
