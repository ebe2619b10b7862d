// A sum with no rounding at all: one long integer in each lane.
#pragma once

#include "math/long_float.h"

namespace jaxreduce::inline JR_TARGET {

// Holds any sum of multiples of 2^kLowest that are each below 2^kHighest. The limbs are signed and
// have room to spare, so that carries can wait.
template <int kLowest, int kHighest>
struct FixedPoint {
  static constexpr int kLimbBits = 48;
  static constexpr int kLimbs = (kHighest - kLowest) / kLimbBits + 2;
  static constexpr int64_t kLimbMask = (int64_t{1} << kLimbBits) - 1;

  I64 limb[kLimbs];
  I64 load;  // no limb but the last exceeds load * 2^kLimbBits

  // To be called before up to `terms` calls of add, add_product or add_slices' terms.
  JR_INLINE void reserve(int terms) {
    if (any_of(load > int64_t{1 << 13})) carry();
    load = load + int64_t{4} * terms;
  }

  // Adds a finite number to one lane.
  JR_INLINE void add(int at, double x) {
    const Decoded term = decode(x);
    deposit(at, term.mantissa, term.exponent, term.negative);
  }

  JR_INLINE void add_product(int at, double x, double y) {
    const Decoded a = decode(x), b = decode(y);
    const Uint128 product = Uint128{a.mantissa} * b.mantissa;
    const int exponent = a.exponent + b.exponent;
    deposit(at, uint64_t(product) << 11 >> 11, exponent, a.negative != b.negative);
    deposit(at, uint64_t(product >> 53), exponent + 53, a.negative != b.negative);
  }

  // Adds terms of magnitude at most `largest`, itself below 2^900, to all lanes, and destroys them.
  // Each pass rounds the terms to one limb's last place, and leaves the rest to the next.
  JR_INLINE void add_slices(F64* terms, int count, double largest) {
    for (int j = limb_of(largest); j >= 0; --j) {
      const uint64_t magic_bits =
          uint64_t(kLowest + j * kLimbBits + 52 + 1023) << 52 | uint64_t{1} << 51;
      const double magic = reinterpret<double>(magic_bits);
      U64 slices(0), left(0);
      for (int i = 0; i < count; ++i) {
        const F64 shifted = terms[i] + magic;
        slices = slices + bits_of(shifted);
        terms[i] = terms[i] - (shifted - magic);
        left = left | bits_of(terms[i]);
      }
      limb[j] = limb[j] + reinterpret<int64_t>(slices - magic_bits * count);
      if (all_of((left << 1) == uint64_t{0})) return;
    }
  }

  // The highest limb that add_slices touches. Its slices are below 4 * 2^kLimbBits.
  JR_INLINE static int limb_of(double x) {
    const int exponent = int(bits_of(x) >> 52) - 1023;
    return greater_of(exponent - 1 - kLowest, 0) / kLimbBits;
  }

  JR_INLINE void merge(const FixedPoint& other) {
    for (int j = 0; j < kLimbs; ++j) limb[j] = limb[j] + other.limb[j];
    load = load + other.load;
    reserve(0);
  }

  // Makes every limb of the magnitude non-negative, and returns -1 where the sum was negative.
  JR_INLINE I64 take_sign() {
    carry();
    const I64 sign = limb[kLimbs - 1] >> 63;
    for (int j = 0; j < kLimbs; ++j) limb[j] = (limb[j] ^ sign) - sign;
    carry();
    return sign;
  }

  // The leading bits of one lane, after take_sign. The mantissa is 0 only for a sum of 0.
  JR_INLINE LongFloat leading_bits(int at) const {
    int j = kLimbs - 1;
    while (j > 0 && lane(limb[j], at) == 0) --j;
    const uint64_t top = lane(limb[j], at);
    int missing = LongFloat::kBits - bit_length(top);
    LongFloat result{Uint128{top} << missing, kLowest + j * kLimbBits - missing, false};
    while (--j >= 0 && !result.sticky) {
      const uint64_t digit = lane(limb[j], at);
      missing -= kLimbBits;
      const int dropped = lesser_of(greater_of(-missing, 0), kLimbBits);
      result.mantissa |= Uint128{digit >> dropped} << greater_of(missing, 0);
      result.sticky = (digit >> dropped << dropped) != digit;
    }
    return result;
  }

 private:
  struct Decoded {
    uint64_t mantissa;
    int exponent;
    bool negative;
  };

  JR_INLINE static Decoded decode(double x) {
    const uint64_t bits = bits_of(x);
    const int field = int(bits >> 52) & 0x7ff;
    return {(bits & Float<double>::kFractionMask) | uint64_t{field != 0} << 52,
            greater_of(field, 1) - 1075, (bits >> 63) != 0};
  }

  // Adds a mantissa of at most 53 bits.
  JR_INLINE void deposit(int at, uint64_t mantissa, int exponent, bool negative) {
    int position = exponent - kLowest;
    if (position < 0) {  // a widened float, whose low bits are zero
      mantissa >>= lesser_of(-position, 63);
      position = 0;
    }
    const unsigned j = unsigned(position) / kLimbBits, shift = unsigned(position) % kLimbBits;
    const uint64_t upper = mantissa >> (kLimbBits - shift);
    const int64_t digits[] = {int64_t(mantissa << shift) & kLimbMask, int64_t(upper) & kLimbMask,
                              int64_t(upper >> kLimbBits)};
    const int64_t sign = -int64_t{negative};
    JR_UNROLL
    for (int k = 0; k < 3; ++k) {
      set_lane(limb[j + k], at, lane(limb[j + k], at) + ((digits[k] ^ sign) - sign));
    }
  }

  JR_INLINE void carry() {
    for (int j = 0; j + 1 < kLimbs; ++j) {
      limb[j + 1] = limb[j + 1] + (limb[j] >> kLimbBits);
      limb[j] = limb[j] & kLimbMask;
    }
    load = I64(1);
  }
};

}  // namespace jaxreduce::inline JR_TARGET
