// Reads and writes floats whose dtype is known when compiling, so that loads can overlap.
#pragma once

#include "cuda/convert.cuh"

namespace jaxreduce::cuda {

// Calls `visit` with the Tag of a floating-point dtype that is no wider than T.
template <class T, class Visit>
__device__ __forceinline__ void visit_float(DType dtype, Visit visit) {
  if (dtype == DType::kBF16) return visit(Tag<BFloat16>{});
  if (dtype == DType::kF16) return visit(Tag<Float16>{});
  if (sizeof(T) == 4 || dtype == DType::kF32) return visit(Tag<float>{});
  visit(Tag<T>{});
}

// The same for the terms of a kernel that computes in T. Doubles come as nothing else.
template <class T, class Visit>
__device__ __forceinline__ void visit_terms(DType dtype, Visit visit) {
  if constexpr (sizeof(T) == 8) {
    visit(Tag<double>{});
  } else {
    visit_float<float>(dtype, visit);
  }
}

// A NaN must be canonical.
template <class Stored, class T>
__device__ __forceinline__ Stored narrow(T x) {
  if constexpr (std::is_same_v<Stored, T>) {
    return x;
  } else if constexpr (sizeof(T) == 8) {
    return narrow<Stored>(canonical_nan(float(x)));
  } else {
    return {uint16_t(to_bits(Tag<Stored>{}, x))};
  }
}

}  // namespace jaxreduce::cuda
