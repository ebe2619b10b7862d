// The operations on lanes, for a single lane. lanes/simd.h has the same ones for vectors.
#pragma once

#include <math.h>
#include <string.h>

#include <cstdint>
#include <type_traits>

#include "core/dtype.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <class T>
using Like = std::type_identity_t<T>;

template <Number To, Number From>
JR_INLINE To cast(From x) {
  return static_cast<To>(x);
}

template <Number To, Number From>
JR_INLINE To reinterpret(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

template <Number T>
JR_INLINE T select(bool mask, T a, Like<T> b) {
  return mask ? a : b;
}

// Both give `b` if either is NaN.
template <Number T>
JR_INLINE T greater_of(T a, Like<T> b) {
  return a > b ? a : b;
}
template <Number T>
JR_INLINE T lesser_of(T a, Like<T> b) {
  return a < b ? a : b;
}

JR_INLINE float magnitude(float x) { return fabsf(x); }
JR_INLINE double magnitude(double x) { return fabs(x); }
JR_INLINE float square_root(float x) { return sqrtf(x); }
JR_INLINE double square_root(double x) { return sqrt(x); }

// a * b + c, rounded once.
JR_INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
JR_INLINE double fused(double a, double b, double c) { return fma(a, b, c); }

// a * b + c, rounded once or twice, whichever is faster.
template <Number T>
JR_INLINE T multiply_add(T a, Like<T> b, Like<T> c) {
  return fused(a, b, c);
}

JR_INLINE bool any_of(bool mask) { return mask; }
JR_INLINE bool all_of(bool mask) { return mask; }

template <Number T>
JR_INLINE T lane(T x, int) {
  return x;
}
template <Number T>
JR_INLINE void set_lane(T& x, int, Like<T> value) {
  x = value;
}

// The operand of greater magnitude, then the other.
JR_INLINE void order_by_magnitude(double a, double b, double& large, double& small) {
#ifdef __CUDACC__
  const bool swap = fabs(a) < fabs(b);
  large = swap ? b : a;
  small = swap ? a : b;
#else
  // A host compiler would make a branch of that, which no processor can predict.
  using Pair = double __attribute__((vector_size(16)));
  using Bits = int64_t __attribute__((vector_size(16)));
  const Bits x = Bits(Pair{a, a}), y = Bits(Pair{b, b});
  const Bits swap = (x ^ y) & (Pair(x & INT64_MAX) < Pair(y & INT64_MAX));
  large = Pair(x ^ swap)[0];
  small = Pair(y ^ swap)[0];
#endif
}

// Rounded toward +infinity. On a host the caller sets that mode: see Reducer::kRoundsUp.
#if defined(__CUDA_ARCH__) || defined(JR_EMULATED_CUDA)
JR_INLINE float add_up(float a, float b) { return __fadd_ru(a, b); }
JR_INLINE double add_up(double a, double b) { return __dadd_ru(a, b); }
JR_INLINE float fused_up(float a, float b, float c) { return __fmaf_ru(a, b, c); }
JR_INLINE double fused_up(double a, double b, double c) { return __fma_ru(a, b, c); }
#else
template <Number T>
JR_INLINE T add_up(T a, T b) {
  return a + b;
}
template <Number T>
JR_INLINE T fused_up(T a, T b, T c) {
  return fused(a, b, c);
}
#endif
template <Number T>
JR_INLINE T subtract_up(T a, T b) {
  return add_up(a, -b);
}
template <Number T>
JR_INLINE T multiply_add_up(T a, T b, T c) {
  return fused_up(a, b, c);
}

}  // namespace jaxreduce::inline JR_TARGET
