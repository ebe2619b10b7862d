// Reads and writes one element of any floating-point dtype.
#pragma once

#include "math/half.h"

namespace jaxreduce::inline JR_TARGET {

JR_INLINE double read_float(const char* data, DType dtype, int64_t index) {
  const auto read = [&]<class T>(T value) JR_LAMBDA {
#ifdef __CUDA_ARCH__
    return value = reinterpret_cast<const T*>(data)[index];
#else
    memcpy(&value, data + index * sizeof value, sizeof value);
    return value;
#endif
  };
  if (dtype == DType::kF32) return read(float{});
  if (dtype == DType::kF64) return read(double{});
  const U32 bits(read(uint16_t{}));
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

}  // namespace jaxreduce::inline JR_TARGET
