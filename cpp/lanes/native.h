// One register of the instruction set being compiled: the compiler's vector extensions, and
// intrinsics for what they lack or do badly.
#pragma once

#include <utility>

#include "lanes/scalar.h"

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "jaxreduce runs on x86-64 and AArch64"
#endif

#if JR_VECTOR_BYTES == 64
#define JR_X86(name) _mm512_##name
#elif JR_VECTOR_BYTES == 32
#define JR_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define JR_X86(name) _mm_##name
#endif

namespace jaxreduce::inline JR_TARGET::native {

template <class T, int kBytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = JR_VECTOR_BYTES>
using Register = typename VectorOf<T, kBytes>::Type;
template <class T>
using Half = Register<T, JR_VECTOR_BYTES / 2>;

template <class T>
inline constexpr int kCount = JR_VECTOR_BYTES / sizeof(T);

template <class V>
JR_INLINE V load_vector(const void* from) {
  V x;
  memcpy(&x, from, sizeof x);
  return x;
}
template <class T>
JR_INLINE Register<T> load(const void* from) {
  return load_vector<Register<T>>(from);
}
template <class T>
JR_INLINE Half<T> load_half(const void* from) {
  return load_vector<Half<T>>(from);
}
template <class T>
JR_INLINE void store(void* to, Register<T> x) {
  memcpy(to, &x, sizeof x);
}

template <class T>
JR_INLINE Register<T> splat(T x) {
  return [x]<int... kI>(std::integer_sequence<int, kI...>) JR_LAMBDA {
    return Register<T>{(void(kI), x)...};
  }(std::make_integer_sequence<int, kCount<T>>());
}

// Element i of the result is element Pick(i) of `a` followed by `b`.
template <int kElements, auto Pick, class V>
JR_INLINE auto shuffle(V a, V b) {
  return [&]<int... kI>(std::integer_sequence<int, kI...>) JR_LAMBDA {
    return __builtin_shufflevector(a, b, std::integral_constant<int, Pick(kI)>::value...);
  }(std::make_integer_sequence<int, kElements>());
}

template <int kFirst>
constexpr int counting_from(int i) {
  return kFirst + i;
}

template <class T>
JR_INLINE Half<T> half(Register<T> x, int which) {
  constexpr int kHalf = kCount<T> / 2;
  return which ? shuffle<kHalf, counting_from<kHalf>>(x, x)
               : shuffle<kHalf, counting_from<0>>(x, x);
}

template <class To, class From>
JR_INLINE Register<To> widen(Half<From> x) {
  [[maybe_unused]] constexpr bool kFloats = kIsFloat<From> && kIsFloat<To>;
  [[maybe_unused]] constexpr bool kSigned = std::is_same_v<From, int32_t>;
#if JR_VECTOR_BYTES >= 32
  using Integers = Register<long long, JR_VECTOR_BYTES / 2>;
  if constexpr (kFloats) return JR_X86(cvtps_pd)(x);
  if constexpr (kSigned && kIsFloat<To>) return JR_X86(cvtepi32_pd)(Integers(x));
  if constexpr (kSigned && !kIsFloat<To>) return Register<To>(JR_X86(cvtepi32_epi64)(Integers(x)));
#elif defined(__x86_64__)
  if constexpr (kFloats) return _mm_cvtps_pd(__m128(Register<double>{load_vector<double>(&x), 0}));
#else
  if constexpr (kFloats) return vcvt_f64_f32(x);
#endif
  return __builtin_convertvector(x, Register<To>);
}

template <class To, class From>
JR_INLINE Register<To> narrow(Register<From> low, Register<From> high) {
  return shuffle<kCount<To>, counting_from<0>>(__builtin_convertvector(low, Half<To>),
                                               __builtin_convertvector(high, Half<To>));
}

// Loads kCount<int32_t> integers of one or two bytes.
template <class T>
JR_INLINE Register<int32_t> load_small(const void* from) {
#if JR_VECTOR_BYTES >= 32
  constexpr int kBytes = kCount<int32_t> * sizeof(T);
  Register<long long, (kBytes < 16 ? 16 : kBytes)> x;
  if constexpr (kBytes < 16) {
    x = _mm_loadu_si64(from);
  } else {
    memcpy(&x, from, kBytes);
  }
  if constexpr (std::is_same_v<T, int8_t>) return Register<int32_t>(JR_X86(cvtepi8_epi32)(x));
  if constexpr (std::is_same_v<T, uint8_t>) return Register<int32_t>(JR_X86(cvtepu8_epi32)(x));
  if constexpr (std::is_same_v<T, int16_t>) return Register<int32_t>(JR_X86(cvtepi16_epi32)(x));
  if constexpr (std::is_same_v<T, uint16_t>) return Register<int32_t>(JR_X86(cvtepu16_epi32)(x));
#else
  return __builtin_convertvector(load_vector<Register<T, 4 * sizeof(T)>>(from), Register<int32_t>);
#endif
}

// Copies `bytes`, which is less than two registers, and fills the rest of the two with zeros.
JR_INLINE void load_partial(char* to, const char* from, int bytes) {
#if JR_VECTOR_BYTES == 64
  const auto first = [](int n) JR_LAMBDA { return _bzhi_u64(~0ull, n); };
  _mm512_storeu_si512(to, _mm512_maskz_loadu_epi8(first(bytes), from));
  _mm512_storeu_si512(to + 64,
                      _mm512_maskz_loadu_epi8(first(greater_of(bytes - 64, 0)), from + 64));
#else
  memset(to, 0, 2 * JR_VECTOR_BYTES);
  memcpy(to, from, bytes);
#endif
}

enum Relation { kEqual, kUnequal, kLess, kGreater, kAtLeast };

#if JR_VECTOR_BYTES == 64

template <class Int>
using Mask = std::conditional_t<sizeof(Int) == 4, __mmask16, __mmask8>;

template <class Int>
JR_INLINE uint32_t lane_bits(Mask<Int> mask) {
  return mask;
}

// With plain operators, masks would travel through the integer registers.
JR_INLINE __mmask8 both(__mmask8 a, __mmask8 b) { return _kand_mask8(a, b); }
JR_INLINE __mmask16 both(__mmask16 a, __mmask16 b) { return _kand_mask16(a, b); }
JR_INLINE __mmask8 either(__mmask8 a, __mmask8 b) { return _kor_mask8(a, b); }
JR_INLINE __mmask16 either(__mmask16 a, __mmask16 b) { return _kor_mask16(a, b); }

template <Relation kRelation, class T>
JR_INLINE Mask<T> compare(Register<T> a, Register<T> b) {
  constexpr int kForFloats[] = {_CMP_EQ_OQ, _CMP_NEQ_UQ, _CMP_LT_OQ, _CMP_GT_OQ, _CMP_GE_OQ};
  constexpr int kForIntegers[] = {_MM_CMPINT_EQ, _MM_CMPINT_NE, _MM_CMPINT_LT, _MM_CMPINT_NLE,
                                  _MM_CMPINT_NLT};
  constexpr int kTest = kIsFloat<T> ? kForFloats[kRelation] : kForIntegers[kRelation];
  const __m512i i = __m512i(a), j = __m512i(b);
  if constexpr (std::is_same_v<T, float>) return _mm512_cmp_ps_mask(a, b, kTest);
  if constexpr (std::is_same_v<T, double>) return _mm512_cmp_pd_mask(a, b, kTest);
  if constexpr (std::is_same_v<T, int32_t>) return _mm512_cmp_epi32_mask(i, j, kTest);
  if constexpr (std::is_same_v<T, int64_t>) return _mm512_cmp_epi64_mask(i, j, kTest);
  if constexpr (std::is_same_v<T, uint32_t>) return _mm512_cmp_epu32_mask(i, j, kTest);
  if constexpr (std::is_same_v<T, uint64_t>) return _mm512_cmp_epu64_mask(i, j, kTest);
}

template <class T>
JR_INLINE Register<T> blend(Mask<T> mask, Register<T> a, Register<T> b) {
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_mask_mov_ps(b, mask, a);
  } else if constexpr (std::is_same_v<T, double>) {
    return _mm512_mask_mov_pd(b, mask, a);
  } else if constexpr (sizeof(T) == 4) {
    return Register<T>(_mm512_mask_mov_epi32(__m512i(b), mask, __m512i(a)));
  } else {
    return Register<T>(_mm512_mask_mov_epi64(__m512i(b), mask, __m512i(a)));
  }
}

#else

template <class Int>
using Mask = Register<IntOf<Int>>;

template <class M>
JR_INLINE M both(M a, M b) {
  return a & b;
}
template <class M>
JR_INLINE M either(M a, M b) {
  return a | b;
}

template <class Int>
JR_INLINE uint32_t lane_bits(Mask<Int> mask) {
#ifdef JR_X86
  return sizeof(Int) == 4 ? JR_X86(movemask_ps)(Register<float>(mask))
                          : JR_X86(movemask_pd)(Register<double>(mask));
#else
  return sizeof(Int) == 4 ? vaddvq_u32(uint32x4_t(mask) & uint32x4_t{1, 2, 4, 8})
                          : vaddvq_u64(uint64x2_t(mask) & uint64x2_t{1, 2});
#endif
}

template <Relation kRelation, class T>
JR_INLINE Mask<T> compare(Register<T> a, Register<T> b) {
#if defined(JR_X86) && JR_VECTOR_BYTES == 16
  // SSE2 cannot compare 64-bit integers, and GCC 12 fails when it turns these masks into such.
  if constexpr (std::is_same_v<T, double>) {
    return Mask<T>(kRelation == kEqual     ? _mm_cmpeq_pd(a, b)
                   : kRelation == kUnequal ? _mm_cmpneq_pd(a, b)
                   : kRelation == kLess    ? _mm_cmplt_pd(a, b)
                   : kRelation == kGreater ? _mm_cmpgt_pd(a, b)
                                           : _mm_cmpge_pd(a, b));
  }
#endif
  if constexpr (kRelation == kEqual) return Mask<T>(a == b);
  if constexpr (kRelation == kUnequal) return Mask<T>(a != b);
  if constexpr (kRelation == kLess) return Mask<T>(a < b);
  if constexpr (kRelation == kGreater) return Mask<T>(a > b);
  if constexpr (kRelation == kAtLeast) return Mask<T>(a >= b);
}

template <class T>
JR_INLINE Register<T> blend(Mask<T> mask, Register<T> a, Register<T> b) {
  return Register<T>((mask & Mask<T>(a)) | (~mask & Mask<T>(b)));
}

#endif

template <class T>
JR_INLINE Register<T> max(Register<T> a, Register<T> b) {
#ifdef JR_X86
  if constexpr (std::is_same_v<T, float>) return JR_X86(max_ps)(a, b);
  if constexpr (std::is_same_v<T, double>) return JR_X86(max_pd)(a, b);
#endif
  return a > b ? a : b;
}

template <class T>
JR_INLINE Register<T> min(Register<T> a, Register<T> b) {
#ifdef JR_X86
  if constexpr (std::is_same_v<T, float>) return JR_X86(min_ps)(a, b);
  if constexpr (std::is_same_v<T, double>) return JR_X86(min_pd)(a, b);
#endif
  return a < b ? a : b;
}

template <class T>
JR_INLINE Register<T> abs(Register<T> x) {
  return Register<T>(Register<UintOf<T>>(x) & (~UintOf<T>{0} >> 1));
}

template <class T>
JR_INLINE Register<T> sqrt(Register<T> x) {
#ifdef JR_X86
  if constexpr (sizeof(T) == 4) return JR_X86(sqrt_ps)(x);
  if constexpr (sizeof(T) == 8) return JR_X86(sqrt_pd)(x);
#else
  if constexpr (sizeof(T) == 4) return vsqrtq_f32(x);
  if constexpr (sizeof(T) == 8) return vsqrtq_f64(x);
#endif
}

#if defined(__FMA__) || defined(__aarch64__)
inline constexpr bool kHasFma = true;
#else
inline constexpr bool kHasFma = false;
#endif

template <class T>
JR_INLINE Register<T> fma(Register<T> a, Register<T> b, Register<T> c) {
#ifdef __FMA__
  if constexpr (sizeof(T) == 4) return JR_X86(fmadd_ps)(a, b, c);
  if constexpr (sizeof(T) == 8) return JR_X86(fmadd_pd)(a, b, c);
#elif defined(__aarch64__)
  if constexpr (sizeof(T) == 4) return vfmaq_f32(c, a, b);
  if constexpr (sizeof(T) == 8) return vfmaq_f64(c, a, b);
#else
  for (int i = 0; i < kCount<T>; ++i) c[i] = fused(a[i], b[i], c[i]);
  return c;
#endif
}

// If either is NaN, their sum is too, and the order does not matter.
JR_INLINE void order_by_magnitude(Register<double> a, Register<double> b, Register<double>& large,
                                  Register<double>& small) {
#if JR_VECTOR_BYTES == 64
  large = _mm512_range_pd(a, b, 0b0111);
  small = _mm512_range_pd(a, b, 0b0110);
#else
  const Mask<double> swap =
      (Mask<double>(a) ^ Mask<double>(b)) & compare<kLess, double>(abs<double>(a), abs<double>(b));
  large = Register<double>(Mask<double>(a) ^ swap);
  small = Register<double>(Mask<double>(b) ^ swap);
#endif
}

}  // namespace jaxreduce::inline JR_TARGET::native
