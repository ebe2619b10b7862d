// From the bits of an element, of any dtype, to the type in which a reducer reads it.
#pragma once

#include "core/problem.h"
#include "math/half.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace jaxreduce::cuda {

template <class Stored>
__device__ __forceinline__ auto widen(Stored x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Stored, Float16>) {
    return __half2float(__ushort_as_half(x.bits));
  } else
#endif
      if constexpr (std::is_arithmetic_v<Stored>) {
    return x;
  } else {
    return from_bits(Tag<Stored>{}, x.bits);
  }
}

__device__ __forceinline__ uint64_t load_bits(const char* from, int bytes) {
  return visit_size(bytes, [=]<class Bits>(Tag<Bits>) -> uint64_t {
    return *reinterpret_cast<const Bits*>(from);
  });
}

// One element. It is a call, so that rare cases share one copy of it.
template <class T>
__device__ inline __attribute__((noinline)) T convert(uint64_t bits, DType dtype, bool truth) {
  return visit_dtype(dtype, [=]<class Stored>(Tag<Stored>) {
    Stored stored;
    memcpy(&stored, &bits, sizeof stored);
    return truth ? T(widen(stored) != 0) : T(widen(stored));
  });
}

// Turns elements that are no wider than T, and are not Ts as they stand, into the bits of Ts. Each
// starts in the low bits of its word, with anything above it.
template <class T, int kCount>
__device__ __forceinline__ void convert_all(UintOf<T> (&words)[kCount], DType dtype, bool truth) {
  using Word = UintOf<T>;
  const auto apply = [&](auto conversion) JR_LAMBDA {
    JR_UNROLL
    for (int i = 0; i < kCount; ++i) words[i] = reinterpret<Word>(T(conversion(words[i])));
  };
  const int unused = 8 * (sizeof(T) - size_of(dtype));
  if constexpr (kIsFloat<T>) {
    if (dtype == DType::kBF16)
      return apply([](Word x) JR_LAMBDA { return widen(BFloat16{uint16_t(x)}); });
    if (dtype == DType::kF16)
      return apply([](Word x) JR_LAMBDA { return widen(Float16{uint16_t(x)}); });
    if (sizeof(T) == 8 && dtype == DType::kF32)
      return apply([](Word x) JR_LAMBDA { return reinterpret<float>(uint32_t(x)); });
  } else if (truth) {
    // The sign of a float does not count.
    const Word counted = ~Word{0} >> (unused + is_float(dtype));
    return apply([&](Word x) JR_LAMBDA { return (x & counted) != 0; });
  }
  if (dtype >= DType::kI8 && dtype <= DType::kI64) {
    apply([&](Word x) JR_LAMBDA { return IntOf<T>(x << unused) >> unused; });
  } else {
    apply([&](Word x) JR_LAMBDA { return x & (~Word{0} >> unused); });
  }
}

}  // namespace jaxreduce::cuda
