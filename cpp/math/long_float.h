// A 128-bit mantissa and a sticky bit: enough to divide or take a root and still round correctly.
#pragma once

#include "math/floats.h"

namespace jaxreduce::inline JR_TARGET {

__extension__ using Uint128 = unsigned __int128;

JR_INLINE int bit_length(uint64_t x) {
#ifdef __CUDA_ARCH__
  return 64 - __clzll(x);
#else
  return x ? 64 - __builtin_clzll(x) : 0;
#endif
}

// (mantissa + f) * 2^exponent, where f is 0 unless `sticky`, and then 0 < f < 1.
struct LongFloat {
  static constexpr int kBits = 124;  // the mantissa's length before the one division or root

  Uint128 mantissa;
  int exponent;
  bool sticky;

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

}  // namespace jaxreduce::inline JR_TARGET
