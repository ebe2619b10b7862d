// Reads and writes one element of any floating-point dtype.
#pragma once

#include "core/problem.h"
#include "math/half.h"

namespace jaxreduce::inline JR_TARGET {

JR_INLINE double read_float(const char* data, DType dtype, int64_t index) {
  if (dtype == DType::kF32) return reinterpret_cast<const float*>(data)[index];
  if (dtype == DType::kF64) return reinterpret_cast<const double*>(data)[index];
  const U32 bits(reinterpret_cast<const uint16_t*>(data)[index]);
  return lane(
      dtype == DType::kF16 ? from_bits(Tag<Float16>{}, bits) : from_bits(Tag<BFloat16>{}, bits), 0);
}

JR_INLINE void write_float(char* data, DType dtype, int64_t index, double value) {
  value = canonical_nan(value);
  if (dtype == DType::kF64) {
    reinterpret_cast<double*>(data)[index] = value;
  } else if (dtype == DType::kF32) {
    reinterpret_cast<float*>(data)[index] = canonical_nan(float(value));
  } else {
    const F32 single(canonical_nan(float(value)));
    reinterpret_cast<uint16_t*>(data)[index] = lane(
        dtype == DType::kF16 ? to_bits(Tag<Float16>{}, single) : to_bits(Tag<BFloat16>{}, single),
        0);
  }
}

// An undecided output's first result is marked by setting all its bits. In every floating-point
// dtype that is a NaN, and not the one that results have.
JR_OUTLINE void mark(char* data, DType dtype, int64_t output) {
  visit_size(size_of(dtype),
             [&]<class Bits>(Tag<Bits>) { reinterpret_cast<Bits*>(data)[output] = ~Bits{0}; });
}

JR_INLINE bool is_marked(const ResultBuffer& result, int64_t output) {
  return visit_size(size_of(result.dtype), [&]<class Bits>(Tag<Bits>) {
    return reinterpret_cast<const Bits*>(result.data)[output] == Bits(~Bits{0});
  });
}

}  // namespace jaxreduce::inline JR_TARGET
