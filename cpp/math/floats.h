// The anatomy of IEEE 754 numbers: classes, exponents and powers of two.
#pragma once

#include "lanes/lanes.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
struct Float {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kFractionBits = kSingle ? 23 : 52;
  static constexpr int kBias = kSingle ? 127 : 1023;
  static constexpr UintOf<T> kSignMask = UintOf<T>{1} << (8 * sizeof(T) - 1);
  static constexpr UintOf<T> kFractionMask = (UintOf<T>{1} << kFractionBits) - 1;
  static constexpr UintOf<T> kExponentMask = ~(kSignMask | kFractionMask);
  static constexpr UintOf<T> kOneBits = UintOf<T>{kBias} << kFractionBits;
  static constexpr T kLargest = kSingle ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
  static constexpr T kInfinity = INFINITY;
  static constexpr T kNan = NAN;
  // Adding this rounds a small number to an integer, which the sum holds in its low bits.
  static constexpr T kIntegerMagic = kSingle ? 0x1.8p23 : 0x1.8p52;
};

inline constexpr double kInfinity = Float<double>::kInfinity;
inline constexpr double kNan = Float<double>::kNan;

template <class V>
JR_INLINE auto is_nan(V x) {
  return x != x;
}

template <class V>
JR_INLINE auto is_finite(V x) {
  return magnitude(x) < Float<ElementOf<V>>::kInfinity;
}

template <class V>
JR_INLINE V canonical_nan(V x) {
  return select(x == x, x, Float<ElementOf<V>>::kNan);
}

// `size`, which is not negative, with the sign of `x`.
template <class V>
JR_INLINE V with_sign_of(V size, V x) {
  using T = ElementOf<V>;
  return reinterpret<T>(bits_of(size) | (bits_of(x) & Float<T>::kSignMask));
}

template <class V>
JR_INLINE V clamp(V x, ElementOf<V> low, ElementOf<V> high) {
  return lesser_of(greater_of(x, V(low)), V(high));
}

// The power of two at or below |x|: 0 for a subnormal, infinity for NaN.
template <class V>
JR_INLINE V binade(V x) {
  using T = ElementOf<V>;
  return reinterpret<T>(bits_of(x) & Float<T>::kExponentMask);
}

// 1 / x for a power of two. For any other positive x, at most an eighth more than 1 / x.
JR_INLINE F64 reciprocal_bound(F64 x) {
  return reinterpret<double>(U64(2 * Float<double>::kOneBits) - bits_of(x));
}

// A power of two that brings numbers up to `largest` below 4, and has a normal reciprocal.
JR_INLINE F64 unit_for(F64 largest) { return clamp(binade(largest), 0x1p-1022, 0x1p1022); }

// small / large for two such units, but at least 2^-300. What is scaled by that no longer matters,
// and the floor keeps the arithmetic clear of slow subnormals, and infinity from meeting zero.
JR_INLINE F64 unit_ratio(F64 small, F64 large) {
  const I64 ratio = reinterpret<int64_t>(small) - reinterpret<int64_t>(large);
  const I64 floored = greater_of(ratio, I64(-(int64_t{300} << 52)));
  return reinterpret<double>(bits_of(floored) + Float<double>::kOneBits);
}

// 2^k for the k that `shifted` = k + kIntegerMagic holds. 2^k must be normal.
template <class V>
JR_INLINE V exp2_of_shifted(V shifted) {
  using T = ElementOf<V>;
  return reinterpret<T>((bits_of(shifted) << Float<T>::kFractionBits) + Float<T>::kOneBits);
}

// x * 2^k, rounded once, for x near 1 and any integer or infinite k.
JR_INLINE F64 scale_by_exponent(F64 x, F64 k) {
  constexpr double kMagic = Float<double>::kIntegerMagic;
  k = clamp(k, -2000, 2000);
  const F64 half = k * 0.5 + kMagic;
  return x * exp2_of_shifted(half) * exp2_of_shifted(k - (half - kMagic) + kMagic);
}

// For x from 0 to 2^52. Ties go to the even integer.
template <class V>
JR_INLINE U64 nearest_integer(V x) {
  return bits_of(cast<double>(x) + 0x1p52) - bits_of(0x1p52);
}

template <class V>
struct Split {
  V mantissa;  // signed, of magnitude in [1, 2)
  V exponent;
};

// Splits a normal number.
template <class V>
JR_INLINE Split<V> split_normal(V x) {
  using T = ElementOf<V>;
  using F = Float<T>;
  const auto field = (bits_of(x) & F::kExponentMask) >> F::kFractionBits;
  return {reinterpret<T>((bits_of(x) & ~F::kExponentMask) | F::kOneBits),
          reinterpret<T>(field | bits_of(F::kIntegerMagic)) - (F::kIntegerMagic + T(F::kBias))};
}

// Splits any number but a subnormal. The exponent is log2|x| for zero, infinity and NaN, so adding
// exponents multiplies these as IEEE 754 does.
template <class V>
JR_INLINE Split<V> split_unless_subnormal(V x) {
  using T = ElementOf<V>;
  Split<V> split = split_normal(x);
  split.exponent = select(is_finite(x), split.exponent, magnitude(x));
  split.exponent = select(x != T(0), split.exponent, -Float<T>::kInfinity);
  return split;
}

#if defined(JR_VECTOR_BYTES) && JR_VECTOR_BYTES == 64
JR_INLINE U64 nearest_integer(F32 x) { return to_integers(x); }
JR_INLINE Split<F64> split_any(F64 x) { return {mantissa_of(x), exponent_of(x)}; }
JR_INLINE Split<F64> split_unless_subnormal(F64 x) { return split_any(x); }
#endif

template <class V>
JR_INLINE Split<V> split_any(V x) {
  using T = ElementOf<V>;
  const auto subnormal = binade(x) == T(0);
  Split<V> split = split_unless_subnormal(select(subnormal, x * T(0x1p64), x));
  split.exponent = select(subnormal, split.exponent - T(64), split.exponent);
  return split;
}

}  // namespace jaxreduce::inline JR_TARGET
