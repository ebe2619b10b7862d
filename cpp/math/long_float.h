// A 128-bit mantissa and a sticky bit: enough to divide or take a root and still round correctly.
#pragma once

#include "math/floats.h"

namespace jaxreduce::inline JR_TARGET {

__extension__ using Uint128 = unsigned __int128;
__extension__ using Int128 = __int128;

inline constexpr int kDigitBits = 48;  // of long integers
inline constexpr uint64_t kDigitMask = (uint64_t{1} << kDigitBits) - 1;

JR_INLINE int bit_length(uint64_t x) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(x);
#else
  return x ? 64 - __builtin_clzll(x) : 0;
#endif
}

// The magnitude of a finite double, as an integer times a power of two.
struct ScaledInteger {
  uint64_t mantissa;
  int exponent;

  JR_INLINE explicit ScaledInteger(double x) {
    const uint64_t bits = reinterpret<uint64_t>(x);
    const int field = bits >> 52 & 0x7ff;
    mantissa = (bits & Float<double>::kFractionMask) | uint64_t{field > 0} << 52;
    exponent = greater_of(field, 1) - 1075;
  }
};

// (mantissa + f) * 2^exponent, where f is 0 unless `sticky`, and then 0 < f < 1.
struct LongFloat {
  static constexpr int kBits = 124;  // the mantissa's length before the one division or root

  Uint128 mantissa;
  int exponent;
  bool sticky;

  // Of the number with digit(top) down to digit(0), each of kDigitBits, in units of 2^lowest. The
  // mantissa is 0 only for 0.
  template <class Digit>
  JR_INLINE static LongFloat from_digits(int top, int lowest, Digit digit) {
    int j = top;
    while (j > 0 && digit(j) == 0) --j;
    int missing = kBits - bit_length(digit(j));
    LongFloat result{Uint128{digit(j)} << missing, lowest + j * kDigitBits - missing, false};
    while (--j >= 0 && !result.sticky) {
      missing -= kDigitBits;
      const int dropped = lesser_of(greater_of(-missing, 0), kDigitBits);
      result.mantissa |= Uint128{digit(j) >> dropped} << greater_of(missing, 0);
      result.sticky = (digit(j) >> dropped << dropped) != digit(j);
    }
    return result;
  }

  JR_INLINE void shift_right(int bits) {
    sticky |= (mantissa & ((Uint128{1} << bits) - 1)) != 0;
    mantissa >>= bits;
    exponent += bits;
  }

  JR_INLINE void divide(uint64_t count) {
    const Uint128 whole = mantissa / count;
    sticky |= whole * count != mantissa;
    mantissa = whole;
  }

  JR_INLINE void take_root() {
    shift_right(14 + (exponent & 1));
    // The floating-point root is within a few units of this 55-bit one.
    uint64_t root = uint64_t(sqrt(double(uint64_t(mantissa >> 48)) * 0x1p48));
    while (Uint128{root} * root > mantissa) --root;
    while (Uint128{root + 1} * (root + 1) <= mantissa) ++root;
    *this = {root, exponent / 2, sticky || Uint128{root} * root != mantissa};
  }

  // To nearest, ties to even. Overflow of a narrow format is left to the conversion that follows.
  JR_INLINE double round(FloatFormat format) {
    const uint64_t high = uint64_t(mantissa >> 64);
    const int length = high ? 64 + bit_length(high) : bit_length(uint64_t(mantissa));
    const int leading = greater_of(exponent + length - 1, format.min_exponent);
    const int last_place = leading - (format.precision - 1);
    if (last_place - exponent > length) return 0;
    shift_right(last_place - exponent - 1);
    const uint64_t kept = uint64_t(mantissa) >> 1;
    const bool up = (mantissa & 1) && (sticky || (kept & 1));
    if (last_place > 1023) return kInfinity;
    const int half = last_place / 2;
    return double(int64_t(kept + up)) * power_of_two(half) * power_of_two(last_place - half);
  }

 private:
  JR_INLINE static double power_of_two(int k) {
    return reinterpret<double>(uint64_t(1023 + k) << 52);
  }
};

// The leading digits of a long integer. They still fill a LongFloat after two divisions.
struct LeadingDigits {
  static constexpr int kCount = 6;

  uint64_t digit[kCount];
  int exponent;  // of digit[0]
  bool sticky;

  // `divisor` is positive and finite.
  JR_OUTLINE void divide(double divisor) {
    const ScaledInteger by(divisor);
    uint64_t remainder = 0;
    JR_UNROLL_IF(false)
    for (int j = kCount - 1; j >= 0; --j) {
      const Uint128 dividend = Uint128{remainder} << kDigitBits | digit[j];
      digit[j] = dividend / by.mantissa;
      remainder = uint64_t(dividend) - digit[j] * by.mantissa;
    }
    exponent -= by.exponent;
    sticky |= remainder != 0;
  }

  JR_INLINE LongFloat leading_bits() const {
    LongFloat result =
        LongFloat::from_digits(kCount - 1, exponent, [&](int j) JR_LAMBDA { return digit[j]; });
    result.sticky |= sticky;
    return result;
  }
};

}  // namespace jaxreduce::inline JR_TARGET
