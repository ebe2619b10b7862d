// A sum with no rounding at all: one long integer in each lane.
#pragma once

#include "math/long_float.h"

namespace jaxreduce::inline JR_TARGET {

// Holds any sum of multiples of 2^kLowest that are each below 2^kHighest. The limbs are signed and
// have room to spare, so that carries can wait.
template <int kLowest, int kHighest>
struct FixedPoint {
  static constexpr int kLimbBits = kDigitBits;
  static constexpr int kLimbs = (kHighest - kLowest) / kLimbBits + 2;
  static constexpr int64_t kLimbMask = kDigitMask;

  I64 limb[kLimbs];
  I64 load;  // no limb but the last exceeds load * 2^kLimbBits

  // To be called before `terms` doubles are added. A product counts as two.
  JR_INLINE void reserve(int terms) {
    if (any_of(load > int64_t{1 << 13})) carry();
    load = load + int64_t{4} * terms;
  }

  // Adds x * 2^scale, for a finite x. Only the last step goes lane by lane.
  JR_INLINE void add(F64 x, I64 scale = I64(0)) {
    const I64 field = reinterpret<int64_t>(bits_of(magnitude(x)) >> 52);
    const U64 fraction = bits_of(x) & Float<double>::kFractionMask;
    const I64 exponent = greater_of(field, I64(1)) + scale - (1075 + kLowest);
    // Bits below the lowest place are zeros.
    const I64 position = greater_of(exponent, I64(0));
    const U64 mantissa = select(field > 0, fraction | uint64_t{1} << 52, fraction) >>
                         bits_of(lesser_of(position - exponent, I64(63)));
    const U64 first = bits_of(position) * uint64_t{(1 << 20) / kLimbBits + 1} >> 20;  // divides
    const U64 shift = bits_of(position) - first * uint64_t{kLimbBits};
    const U64 upper = mantissa >> (U64(kLimbBits) - shift);
    const I64 sign = reinterpret<int64_t>(x) >> 63;
    const auto digit = [&](U64 bits) JR_LAMBDA {
      return ((reinterpret<int64_t>(bits) & kLimbMask) ^ sign) - sign;
    };
    const I64 digits[] = {digit(mantissa << shift), digit(upper), digit(upper >> kLimbBits)};
    for (int at = 0; at < kLanes; ++at) {
      I64* const limbs = limb + lane(first, at);
      set_lane(limbs[0], at, lane(limbs[0], at) + lane(digits[0], at));
      set_lane(limbs[1], at, lane(limbs[1], at) + lane(digits[1], at));
      set_lane(limbs[2], at, lane(limbs[2], at) + lane(digits[2], at));
    }
  }

  // Adds x * y, for finite factors. Their mantissas' product cannot leave the range of a double.
  JR_INLINE void add_product(F64 x, F64 y) {
    const auto nonzero = (x != 0.0) & (y != 0.0);
    const Split<F64> a = split_any(x), b = split_any(y);
    const F64 factor = select(nonzero, a.mantissa, 0.0);
    const I64 scale = cast<int64_t>(cast<int32_t>(select(nonzero, a.exponent + b.exponent, 0.0)));
    const F64 head = factor * b.mantissa;
    add(head, scale);
    add(fused(factor, b.mantissa, -head), scale);
  }

  // Adds terms of magnitude at most `largest`, itself below 2^900, to all lanes, and destroys them.
  // Each pass rounds the terms to one limb's last place, and leaves the rest to the next.
  JR_OUTLINE void add_slices(F64* terms, int count, double largest) {
    for (int j = limb_of(largest); j >= 0; --j) {
      const uint64_t magic_bits = uint64_t(kLowest + j * kLimbBits + 52 + 1023) << 52 | uint64_t{1}
                                                                                            << 51;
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

  template <class Read>
  JR_INLINE void merge(const FixedPoint& other, Read read) {
    JR_UNROLL_IF(false)
    for (int j = 0; j < kLimbs; ++j) limb[j] = limb[j] + read(other.limb[j]);
    load = load + read(other.load);
    reserve(0);
  }

  // Makes every limb of the magnitude non-negative, and returns -1 where the sum was negative.
  JR_INLINE I64 take_sign() {
    carry();
    const I64 sign = limb[kLimbs - 1] >> 63;
    give_sign(sign);
    carry();
    return sign;
  }

  JR_INLINE void give_sign(const I64& sign) {
    JR_UNROLL_IF(false)
    for (int j = 0; j < kLimbs; ++j) limb[j] = (limb[j] ^ sign) - sign;
  }

  // The rest read one lane, after take_sign.

  JR_INLINE uint64_t digit(int j, int at) const {
    return j >= 0 && j < kLimbs ? lane(limb[j], at) : 0;
  }

  JR_INLINE LongFloat leading_bits(int at) const {
    return LongFloat::from_digits(kLimbs - 1, kLowest,
                                  [&](int j) JR_LAMBDA { return uint64_t(lane(limb[j], at)); });
  }

  JR_INLINE int top_digit(int at) const {
    int j = kLimbs - 1;
    while (j > 0 && digit(j, at) == 0) --j;
    return j;
  }

  JR_INLINE LeadingDigits leading_digits(int at) const {
    const int first = top_digit(at) + 1 - LeadingDigits::kCount;
    LeadingDigits result{{}, kLowest + first * kLimbBits, false};
    for (int j = 0; j < LeadingDigits::kCount; ++j) result.digit[j] = digit(first + j, at);
    for (int j = 0; j < first; ++j) result.sticky |= digit(j, at) != 0;
    return result;
  }

  // The digit whose lowest bit stands for 2^exponent.
  JR_INLINE uint64_t digit_at(int exponent, int at) const {
    const int bit = exponent - kLowest, j = (bit - (bit < 0) * (kLimbBits - 1)) / kLimbBits;
    const int shift = bit - j * kLimbBits;
    return (digit(j, at) >> shift | digit(j + 1, at) << (kLimbBits - shift)) & kDigitMask;
  }

 private:
  JR_OUTLINE void carry() {
    JR_UNROLL_IF(false)
    for (int j = 0; j + 1 < kLimbs; ++j) {
      limb[j + 1] = limb[j + 1] + (limb[j] >> kLimbBits);
      limb[j] = limb[j] & kLimbMask;
    }
    load = I64(1);
  }
};

}  // namespace jaxreduce::inline JR_TARGET
