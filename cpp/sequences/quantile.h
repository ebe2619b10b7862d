// Where a quantile lies among sorted elements, and its value between two of them.
#pragma once

#include "core/sequences.h"
#include "math/elements.h"
#include "math/enclosure.h"
#include "reducers/fixed_sum.h"

namespace jaxreduce::inline JR_TARGET {

// Integers that are ordered as the floats are, with -0 below +0. The same function leads back.
template <class I>
JR_INLINE I flip_order(I bits) {
  using Int = ElementOf<I>;
  return bits ^ ((bits >> int(8 * sizeof(Int) - 1)) & Int(~UintOf<Int>{0} >> 1));
}

// The value lies `fraction` of the way from the element of one rank to the next.
struct Position {
  int64_t rank;
  double fraction;  // NaN if the value is
  bool has_next = fraction > 0;

  JR_INLINE int64_t upper_rank() const { return rank + has_next; }
};

// Whether `q` was rounded from the quantile of this element, and of no other. A q that leaves half
// of its dtype's digits unused, such as 0.75, was not rounded at all.
JR_INLINE bool stands_for(const QuantileProblem& problem, double q, double element, double steps) {
  const auto own = [&](double rank) JR_LAMBDA { return rank * problem.scale / steps; };
  if (problem.q.dtype == DType::kF64) return own(element) == q;
  const FloatFormat format = format_of(problem.q.dtype);
  const auto rounds_to_q = [&](double rank)
                               JR_LAMBDA { return lane(round_to(format, F64(own(rank))), 0) == q; };
  const bool is_short = reinterpret<uint64_t>(q) << (11 + format.precision / 2) == 0;
  return !is_short && rounds_to_q(element) && !rounds_to_q(element - 1) &&
         !rounds_to_q(element + 1);
}

JR_INLINE Position position_of(const QuantileProblem& problem, int64_t sequence, int64_t quantile,
                               int64_t elements) {
  using enum QuantileMethod;
  const int64_t at = (problem.shared_q ? 0 : sequence * problem.quantiles) + quantile;
  const double given = read_float(problem.q.data, problem.q.dtype, at);
  if (elements == 0 || is_nan(given)) return {0, kNan};
  const double q = clamp(given, 0, problem.scale);
  const double steps = problem.method == kInvertedCdf ? elements : elements - 1;
  double place = lesser_of(q * steps / problem.scale, steps);

  const double nearest = floor(place + 0.5);
  if (stands_for(problem, q, nearest, greater_of(steps, 1.0))) place = nearest;

  const int64_t rank = int64_t(place);
  const double fraction = place - rank;
  switch (problem.method) {
    case kLinear: return {rank, fraction};
    case kInterval: {
      const int64_t first = lesser_of(rank, greater_of(elements - 2, int64_t{0}));
      return {first, place - first, elements > 1};
    }
    case kLower: return {rank, 0};
    case kHigher: return {rank + (fraction > 0), 0};
    case kMidpoint: return {rank, fraction > 0 ? 0.5 : 0};
    case kNearest: return {rank + (fraction > 0.5), 0};
    default: return {greater_of(rank - (fraction == 0), int64_t{0}), 0};
  }
}

JR_OUTLINE F64 interpolate_slowly(const F64& a, const F64& b, const F64& fraction,
                                  FloatFormat format) {
  FixedSum<Product<double>>::State total{};
  total.finite.reserve(6);
  total.add<Form::kProduct, false>({a, F64(1)});
  total.add<Form::kProduct, false>({-a, fraction});
  total.add<Form::kProduct, false>({b, fraction});
  const I64 sign = total.finite.take_sign();
  return total.rounded(sign, {.format = format}, kLanes, F64(1));
}

// a + fraction (b - a), rounded once.
JR_INLINE F64 interpolate(F64 a, F64 b, F64 fraction, FloatFormat format) {
  const auto is_element = (fraction == 0.0) | (bits_of(a) == bits_of(b));
  const auto plain = is_element | is_nan(fraction) | !is_finite(a) | !is_finite(b);
  const F64 element = select(is_nan(fraction), fraction, select(is_element, a, a + b));
  if (all_of(plain)) return element;
  const Wide gap = two_sum(b, -a);
  const Wide step = two_product(gap.head, fraction), rest = two_product(gap.tail, fraction);
  const Wide sum = two_sum(a, step.head), low = two_sum(sum.tail, step.tail);
  const Wide lower = two_sum(low.head, rest.head), center = two_sum(sum.head, lower.head);
  const auto underflows =
      (magnitude(step.head) < 0x1p-900) | ((gap.tail != 0.0) & (magnitude(rest.head) < 0x1p-900));
  const auto inexact = (low.tail != 0.0) | (lower.tail != 0.0) | (rest.tail != 0.0) | underflows;
  const F64 radius = select(inexact, (magnitude(a) + magnitude(b)) * 0x1p-100 + 0x1p-1020, 0.0);
  auto [value, certain] = Ball{center.head, center.tail, radius}.round(format);
  if (!all_of(certain | plain)) value = interpolate_slowly(a, b, fraction, format);
  return select(plain, element, value);
}

}  // namespace jaxreduce::inline JR_TARGET
