// exp, log and cbrt on lanes, each to about an ulp on the range that reducers use.
#pragma once

#include "math/double_word.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
struct Logarithms {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr T kLog2E = kSingle ? 0x1.715476p0 : 0x1.71547652b82fep0;
  // The head is short, so that its product with any exponent is exact.
  static constexpr T kLn2Head = kSingle ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr T kLn2Tail = kSingle ? 0x1.7f7d1cp-20 : 0x1.a39ef35793c76p-33;
  // Above this, e^x is a normal number.
  static constexpr T kUnderflow = kSingle ? -87 : -708;
};

template <class V, class T, class... Rest>
JR_INLINE V polynomial(V x, T constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return V(constant);
  } else {
    return fused(polynomial(x, higher...), x, V(constant));
  }
}

// e^x = 2^k * (1 + excess), where |excess| < 0.42.
template <class V>
struct Exponential {
  using F = Float<ElementOf<V>>;
  static constexpr ElementOf<V> kShift = F::kIntegerMagic + F::kBias;

  V shifted_k;  // k + kShift, whose low bits are the exponent field of 2^k
  V excess;

  JR_INLINE Exponential doubled(V times) const { return {shifted_k + times, excess}; }
  JR_INLINE V power() const {
    return reinterpret<ElementOf<V>>(bits_of(shifted_k) << F::kFractionBits);
  }
  JR_INLINE V value() const { return fused(excess, power(), power()); }
};

// 2^kDoublings e^(x + correction), for |x| up to a few thousand and a correction of a few ulps.
template <int kDoublings = 0, class V>
JR_INLINE Exponential<V> exponential(V x, V correction) {
  using T = ElementOf<V>;
  using L = Logarithms<T>;
  constexpr T kShift = Exponential<V>::kShift + kDoublings;
  const V shifted_k = fused(x, V(L::kLog2E), V(kShift));
  const V k = shifted_k - kShift;
  const V r = fused(k, V(-L::kLn2Head), x) + fused(k, V(-L::kLn2Tail), correction);
  // Interpolates (e^r - 1 - r) / r^2 at the Chebyshev points of |r| <= ln(2) / 2.
  V curve;
  if constexpr (L::kSingle) {
    curve = polynomial(r, 0x1p-1f, 0x1.5554dep-3f, 0x1.55551ap-5f, 0x1.120b62p-7f, 0x1.6d10fcp-10f);
  } else {
    curve = polynomial(r, 0x1.0000000000001p-1, 0x1.5555555555556p-3, 0x1.5555555553d68p-5,
                       0x1.11111111109b5p-7, 0x1.6c16c17889ef1p-10, 0x1.a01a01a7c2efep-13,
                       0x1.a019b9149a41cp-16, 0x1.71de0db2f6b19p-19, 0x1.28917c89a43a7p-22,
                       0x1.af389ecfc4b9cp-26);
  }
  return {shifted_k, fused(r * r, curve, r)};
}

// log(x) = whole + fraction, where `whole` is exact and |fraction| < 0.35.
template <class V>
struct Logarithm {
  V whole;
  V fraction;
};

// Of x * 2^doublings, for a positive, normalized x. Near 1 it has the accuracy of log1p.
template <class V>
JR_INLINE Logarithm<V> logarithm(DoubleWord<V> x, V doublings) {
  using T = ElementOf<V>;
  using L = Logarithms<T>;
  const V k = split_normal(x.head * T(0x1.6a09e6p0)).exponent;
  const V unscale = exp2_of_shifted(V(Float<T>::kIntegerMagic) - k);
  const V f = fused(x.tail, unscale, x.head * unscale - T(1));
  // log(1 + f) = 2 atanh(z), and 2 z = f - z f. The curve interpolates (2 atanh(z) - 2 z) / z^3.
  const V z = f / (f + T(2));
  const V w = z * z;
  V curve;
  if constexpr (L::kSingle) {
    curve = polynomial(w, 0x1.55555cp-1f, 0x1.997c3p-2f, 0x1.2ee61p-2f);
  } else {
    curve = polynomial(w, 0x1.5555555555558p-1, 0x1.99999999952e2p-2, 0x1.2492492df148dp-2,
                       0x1.c71c62e5800a1p-3, 0x1.7462b4ab2ef6bp-3, 0x1.39fe606542ddep-3,
                       0x1.2b584aae78a57p-3);
  }
  const V n = k + doublings;
  return {n * L::kLn2Head, f + fused(z, w * curve - f, n * L::kLn2Tail)};
}

// For x that is zero, normal, infinite or NaN, and not negative.
JR_INLINE F64 cube_root(F64 x) {
  constexpr double kMagic = Float<double>::kIntegerMagic;
  constexpr double kThird = 0x1.5555555555555p-2;
  const Split<F64> split = split_normal(x);
  const F64 shifted_third = (split.exponent - 1.0) * kThird + kMagic;
  const F64 left_over = split.exponent - (shifted_third - kMagic) * 3.0;
  const F64 a = split.mantissa * exp2_of_shifted(left_over + kMagic);  // in [1, 8)
  // Newton's method on a^(-1/3) needs no division.
  F64 inverse = polynomial(a, 0x1.2p0, -0x1.6p-3, 0x1.ap-7);
  for (int step = 0; step < 4; ++step) {
    const F64 shortfall = F64(1) - a * inverse * (inverse * inverse);
    inverse = fused(inverse * kThird, shortfall, inverse);
  }
  const F64 slope = inverse * inverse;
  const F64 guess = a * slope;
  const Wide cube = times(two_product(guess, guess), guess);
  const F64 root = fused((a - cube.head) - cube.tail, slope * kThird, guess);
  return select((x > 0.0) & is_finite(x), root * exp2_of_shifted(shifted_third), x);
}

}  // namespace jaxreduce::inline JR_TARGET
