// Vec<T>: kLanes numbers, in one register if they are 4 bytes wide and in two if 8. All types have
// the same number of lanes, so a reducer can mix them. The operations are those of lanes/scalar.h.
#pragma once

#include "lanes/native.h"

namespace jaxreduce::inline JR_TARGET {

inline constexpr int kLanes = JR_VECTOR_BYTES / 4;

// Defines a function whose result is `expression` for each register `p`.
#define JR_BY_PART(Result, expression)                                                            \
  {                                                                                               \
    Result result;                                                                                \
    _Pragma("GCC unroll 2") for (int p = 0; p < Result::kParts; ++p) result.part[p] = expression; \
    return result;                                                                                \
  }

template <class Int>
struct Mask {
  static constexpr int kParts = sizeof(Int) / 4;
  native::Mask<Int> part[kParts];

  JR_INLINE friend Mask operator&(Mask a, Mask b)
      JR_BY_PART(Mask, native::both(a.part[p], b.part[p]))
  JR_INLINE friend Mask operator|(Mask a, Mask b)
      JR_BY_PART(Mask, native::either(a.part[p], b.part[p]))
  JR_INLINE friend Mask operator!(Mask a) JR_BY_PART(Mask, ~a.part[p])

  // Bit i is set where lane i is.
  JR_INLINE friend uint32_t lane_bits(Mask mask) {
    const uint32_t low = native::lane_bits<Int>(mask.part[0]);
    return kParts == 1 ? low : low | native::lane_bits<Int>(mask.part[kParts - 1]) << kLanes / 2;
  }
  JR_INLINE friend bool any_of(Mask mask) {
    return native::lane_bits<Int>(mask.part[0] | mask.part[kParts - 1]) != 0;
  }
  JR_INLINE friend bool all_of(Mask mask) { return !any_of(!mask); }
};

template <class T>
struct Vec {
  static constexpr int kParts = sizeof(T) / 4;
  using Part = native::Register<T>;
  using Test = Mask<IntOf<T>>;

  Part part[kParts];

  Vec() = default;
  JR_INLINE Vec(T x) {
    part[0] = native::splat(x);
    part[kParts - 1] = part[0];
  }

  JR_INLINE static Vec load(const void* from)
      JR_BY_PART(Vec, native::load<T>(static_cast<const char*>(from) + p * sizeof(Part)))

  JR_INLINE void store(void* to) const {
    native::store<T>(to, part[0]);
    if constexpr (kParts == 2) native::store<T>(static_cast<char*>(to) + sizeof(Part), part[1]);
  }

#define JR_ARITHMETIC(op) \
  JR_INLINE friend Vec operator op(Vec a, Vec b) JR_BY_PART(Vec, a.part[p] op b.part[p])
  JR_ARITHMETIC(+)
  JR_ARITHMETIC(-)
  JR_ARITHMETIC(*)
  JR_ARITHMETIC(/)
  JR_ARITHMETIC(&)
  JR_ARITHMETIC(|)
  JR_ARITHMETIC(^)
  JR_ARITHMETIC(<<)
  JR_ARITHMETIC(>>)
#undef JR_ARITHMETIC

#define JR_COMPARISON(op, relation)               \
  JR_INLINE friend Test operator op(Vec a, Vec b) \
      JR_BY_PART(Test, (native::compare<native::relation, T>(a.part[p], b.part[p])))
  JR_COMPARISON(==, kEqual)
  JR_COMPARISON(!=, kUnequal)
  JR_COMPARISON(<, kLess)
  JR_COMPARISON(>, kGreater)
  JR_COMPARISON(>=, kAtLeast)
#undef JR_COMPARISON

  JR_INLINE friend Vec operator-(Vec a) JR_BY_PART(Vec, -a.part[p])
  JR_INLINE friend Vec operator<<(Vec a, int bits) JR_BY_PART(Vec, a.part[p] << bits)
  JR_INLINE friend Vec operator>>(Vec a, int bits) JR_BY_PART(Vec, a.part[p] >> bits)

  JR_INLINE friend Vec select(Test mask, Vec a, Vec b)
      JR_BY_PART(Vec, native::blend<T>(mask.part[p], a.part[p], b.part[p]))
  JR_INLINE friend Vec greater_of(Vec a, Vec b)
      JR_BY_PART(Vec, native::max<T>(a.part[p], b.part[p]))
  JR_INLINE friend Vec lesser_of(Vec a, Vec b) JR_BY_PART(Vec, native::min<T>(a.part[p], b.part[p]))
  JR_INLINE friend Vec magnitude(Vec a) JR_BY_PART(Vec, native::abs<T>(a.part[p]))
  JR_INLINE friend Vec square_root(Vec a) JR_BY_PART(Vec, native::sqrt<T>(a.part[p]))
  JR_INLINE friend Vec fused(Vec a, Vec b, Vec c)
      JR_BY_PART(Vec, native::fma<T>(a.part[p], b.part[p], c.part[p]))
  JR_INLINE friend Vec multiply_add(Vec a, Vec b, Vec c) {
    return native::kHasFma ? fused(a, b, c) : a * b + c;
  }

  JR_INLINE friend T lane(const Vec& x, int at) {
    T value;
    memcpy(&value, reinterpret_cast<const char*>(&x) + at * sizeof(T), sizeof(T));
    return value;
  }
  JR_INLINE friend void set_lane(Vec& x, int at, T value) {
    memcpy(reinterpret_cast<char*>(&x) + at * sizeof(T), &value, sizeof(T));
  }
};

template <class To, class From>
JR_INLINE Vec<To> reinterpret(Vec<From> x) JR_BY_PART(Vec<To>, native::Register<To>(x.part[p]))

template <class To, class From>
JR_INLINE Vec<To> cast(Vec<From> x) {
  if constexpr (sizeof(To) == sizeof(From)) {
    JR_BY_PART(Vec<To>, __builtin_convertvector(x.part[p], native::Register<To>))
  } else if constexpr (sizeof(To) > sizeof(From)) {
    JR_BY_PART(Vec<To>, (native::widen<To, From>(native::half<From>(x.part[0], p))))
  } else {
    JR_BY_PART(Vec<To>, (native::narrow<To, From>(x.part[0], x.part[1])))
  }
}

// cast<double>(Vec<float>::load(from)), without the shuffle that splits a register.
JR_INLINE Vec<double> load_as_doubles(const char* from)
    JR_BY_PART(Vec<double>,
               (native::widen<double, float>(native::load_half<float>(from + p * kLanes * 2))))

#if JR_VECTOR_BYTES == 64
JR_INLINE Vec<uint64_t> to_integers(Vec<float> x)
    JR_BY_PART(Vec<uint64_t>,
               native::Register<uint64_t>(_mm512_cvtps_epi64(native::half<float>(x.part[0], p))))
JR_INLINE Vec<double> exponent_of(Vec<double> x)
    JR_BY_PART(Vec<double>, _mm512_getexp_pd(x.part[p]))
JR_INLINE Vec<double> mantissa_of(Vec<double> x)
    JR_BY_PART(Vec<double>, _mm512_getmant_pd(x.part[p], _MM_MANT_NORM_1_2, _MM_MANT_SIGN_src))
#endif

JR_INLINE void order_by_magnitude(Vec<double> a, Vec<double> b, Vec<double>& large,
                                  Vec<double>& small) {
  native::order_by_magnitude(a.part[0], b.part[0], large.part[0], small.part[0]);
  native::order_by_magnitude(a.part[1], b.part[1], large.part[1], small.part[1]);
}

#if JR_VECTOR_BYTES == 64
inline constexpr bool kEmbedsRounding = true;
inline constexpr int kUpward = _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC;

JR_INLINE Vec<float> add_up(Vec<float> a, Vec<float> b)
    JR_BY_PART(Vec<float>, _mm512_add_round_ps(a.part[p], b.part[p], kUpward))
JR_INLINE Vec<double> add_up(Vec<double> a, Vec<double> b)
    JR_BY_PART(Vec<double>, _mm512_add_round_pd(a.part[p], b.part[p], kUpward))
JR_INLINE Vec<float> subtract_up(Vec<float> a, Vec<float> b)
    JR_BY_PART(Vec<float>, _mm512_sub_round_ps(a.part[p], b.part[p], kUpward))
JR_INLINE Vec<double> subtract_up(Vec<double> a, Vec<double> b)
    JR_BY_PART(Vec<double>, _mm512_sub_round_pd(a.part[p], b.part[p], kUpward))
JR_INLINE Vec<float> fused_up(Vec<float> a, Vec<float> b, Vec<float> c)
    JR_BY_PART(Vec<float>, _mm512_fmadd_round_ps(a.part[p], b.part[p], c.part[p], kUpward))
JR_INLINE Vec<double> fused_up(Vec<double> a, Vec<double> b, Vec<double> c)
    JR_BY_PART(Vec<double>, _mm512_fmadd_round_pd(a.part[p], b.part[p], c.part[p], kUpward))
#else
// The kernel runs these with the thread's rounding mode set upward, and is compiled with
// -frounding-math so that the compiler assumes no symmetry.
inline constexpr bool kEmbedsRounding = false;

template <class T>
JR_INLINE Vec<T> add_up(Vec<T> a, Vec<T> b) {
  return a + b;
}
template <class T>
JR_INLINE Vec<T> subtract_up(Vec<T> a, Vec<T> b) {
  return a - b;
}
template <class T>
JR_INLINE Vec<T> fused_up(Vec<T> a, Vec<T> b, Vec<T> c) {
  return fused(a, b, c);
}
#endif

template <class T>
JR_INLINE Vec<T> multiply_add_up(Vec<T> a, Vec<T> b, Vec<T> c) {
  return native::kHasFma ? fused_up(a, b, c) : a * b + c;
}

#undef JR_BY_PART

}  // namespace jaxreduce::inline JR_TARGET
