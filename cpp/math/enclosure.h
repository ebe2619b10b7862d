// Correct rounding from bounds: if both ends of an interval round alike, so does all of it.
// docs/proofs.md gives the argument. All of it needs rounding to nearest.
#pragma once

#include "math/double_word.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
struct Rounded {
  Lanes<T> value;
  MaskOf<T> certain;

  JR_INLINE Rounded(Lanes<T> value, MaskOf<T> certain) : value(value), certain(certain) {}
};

// Rounds to a format narrower than double, leaving overflow to the conversion that follows.
JR_INLINE F64 round_to(FloatFormat format, F64 x) {
  const double least = reinterpret<double>(uint64_t(1023 + format.min_exponent) << 52);
  const double to_last_place = 3 * double(uint64_t{1} << (52 - format.precision));
  const F64 magic = clamp(binade(x), least, 0x1p200) * to_last_place;
  return with_sign_of((magnitude(x) + magic) - magic, x);
}

// The true value lies in [low, high]. It is NaN if both are, and unknown if one is.
struct Interval {
  F64 low;
  F64 high;

  JR_INLINE Interval widened(F64 relative) const {
    const F64 slack = magnitude(high) * relative + magnitude(low) * relative;
    const F64 finite_slack = select(is_finite(slack), slack, 0.0);
    return {low - finite_slack, high + finite_slack};
  }

  // Below 2^28 terms, a quotient that rounds to a midpoint of two floats is that midpoint.
  JR_INLINE Interval divided_by(F64 count) const {
    const F64 top = high / count;
    const Interval ratio{all_of(low == high) ? top : low / count, top};
    const auto inexact = count >= 0x1p28;
    return any_of(inexact) ? ratio.widened(select(inexact, F64(0x1p-52), 0.0)) : ratio;
  }

  // sqrt(low) >= sqrt(high) * low / high spares the second square root.
  JR_INLINE Interval root() const {
    const F64 top = square_root(high);
    const F64 gap = lesser_of((high - low) * reciprocal_bound(high), F64(1));
    const F64 bottom = top * (F64(1 - 0x1p-50) - gap * 2.0);
    // A bound may have overflowed where the sum has not.
    return {select(is_finite(top), bottom, select(is_finite(low), F64(0), top)),
            top * (1 + 0x1p-51)};
  }

  JR_INLINE Rounded<float> round(FloatFormat format) const {
    const bool single = format.precision == 24;
    const F32 top = cast<float>(single ? high : round_to(format, high));
    const F32 bottom = single                                  ? cast<float>(low)
                       : all_of(bits_of(low) == bits_of(high)) ? top
                                                               : cast<float>(round_to(format, low));
    return Rounded<float>(top, (bits_of(bottom) == bits_of(top)) | (is_nan(bottom) & is_nan(top)));
  }
};

// The true value lies within `radius` of head + tail. A radius that is not 0 also covers the error
// of adding it to the tail. NaN anywhere means that nothing is known.
struct Ball {
  F64 head;
  F64 tail;
  F64 radius;

  // The ball around head + [low, high].
  JR_INLINE static Ball around(F64 head, F64 low, F64 high) {
    const Wide center = two_sum(head, high);
    return {center.head, center.tail, padded(high - low, center.tail, low != high)};
  }

  JR_INLINE Ball operator-() const { return {F64(0) - head, F64(0) - tail, radius}; }

  // `count` is positive.
  JR_INLINE Ball divided_by(F64 count) const {
    const F64 q = head / count;
    const Wide left_over = two_sum(fused(-q, count, head), tail);
    const F64 correction = left_over.head / count;
    // Ties are common in means of few terms, so an exact quotient keeps its radius of 0.
    const auto inexact = (radius != 0.0) | (left_over.tail != 0.0) |
                         (fused(-correction, count, left_over.head) != 0.0);
    return unless_tiny({q, correction, padded(radius / count, correction, inexact)});
  }

  JR_INLINE Ball divided_by(const Ball& divisor) const {
    const auto negative = divisor.head < 0.0;
    const Ball top = pick(negative, -*this, *this), bottom = pick(negative, -divisor, divisor);
    const F64 q = top.head / bottom.head;
    const auto inexact = (bottom.tail != 0.0) | (bottom.radius != 0.0);
    const F64 blur = magnitude(q) * bottom.radius * 2.0 + magnitude(head) * 0x1p-100;
    const F64 slack = select(bottom.radius * 4.0 < bottom.head, select(inexact, blur, 0.0), kNan);
    return Ball{top.head, top.tail - q * bottom.tail, radius + slack}.divided_by(bottom.head);
  }

  JR_INLINE Ball root() const {
    const F64 r = square_root(head);
    const F64 slope = F64(0.5) / greater_of(r, F64(0x1p-500));
    const F64 correction = remainder_of({head, tail}, r, r) * slope;
    return unless_tiny({r, correction, radius * slope * 4.0 + r * 0x1p-100});
  }

  JR_INLINE Rounded<double> round(FloatFormat format) const {
    if (format.precision == 53) {
      const F64 top = head + (tail + radius);
      return Rounded<double>(top, (top == head + (tail - radius)) & is_finite(top));
    }
    const Wide high = two_sum(head, tail + radius), low = two_sum(head, tail - radius);
    const F64 top = round_to(format, to_odd(high)), bottom = round_to(format, to_odd(low));
    return Rounded<double>(
        top, (bits_of(top) == bits_of(bottom)) & is_finite(high.head) & is_finite(top));
  }

 private:
  // The neighbour whose last bit is set, unless x is a double. It rounds to a float as x does.
  JR_INLINE static F64 to_odd(Wide x) {
    const U64 inward = (bits_of(x.head) ^ bits_of(x.tail)) >> 63;
    return select(x.tail != 0.0, reinterpret<double>((bits_of(x.head) - inward) | uint64_t{1}),
                  x.head);
  }

  JR_INLINE static Ball pick(MaskOf<double> mask, const Ball& a, const Ball& b) {
    return {select(mask, a.head, b.head), select(mask, a.tail, b.tail), a.radius};
  }

  JR_INLINE static F64 padded(F64 radius, F64 beside, MaskOf<double> inexact) {
    // The last term outweighs what underflow can take from the first two.
    return select(inexact, radius * 2.0 + magnitude(beside) * 0x1p-50 + 0x1p-1020, 0.0);
  }

  // A remainder is exact only well above the subnormals.
  JR_INLINE Ball unless_tiny(Ball result) const {
    const F64 size = magnitude(head);
    const auto trusted = (size > 0x1p-800) | ((size == 0.0) & (radius == 0.0));
    return {result.head, result.tail, select(trusted, result.radius, kNan)};
  }
};

}  // namespace jaxreduce::inline JR_TARGET
