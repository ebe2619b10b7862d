// Conversions between float and the two 16-bit formats, whose bits sit in 32-bit lanes.
#pragma once

#include "math/floats.h"

namespace jaxreduce::inline JR_TARGET {

JR_INLINE F32 from_bits(Tag<BFloat16>, U32 bits) { return reinterpret<float>(bits << 16); }

JR_INLINE F32 from_bits(Tag<Float16>, U32 bits) {
  const U32 size = bits & 0x7fffu;
  const U32 rebias = select(size < 0x7c00u, U32(112u << 23), U32(224u << 23));
  const F32 normal = reinterpret<float>((size << 13) + rebias);
  const F32 subnormal = cast<float>(reinterpret<int32_t>(size)) * 0x1p-24f;
  return with_sign_of(select(size < 0x400u, subnormal, normal), reinterpret<float>(bits << 16));
}

// `bits` without its `dropped` low bits, rounded to nearest, ties to even.
JR_INLINE U32 drop_bits(U32 bits, int dropped) {
  return (bits + ((1u << (dropped - 1)) - 1) + ((bits >> dropped) & 1u)) >> dropped;
}

// Both take only the canonical NaN.
JR_INLINE U32 to_bits(Tag<BFloat16>, F32 x) { return drop_bits(bits_of(x), 16); }

JR_INLINE U32 to_bits(Tag<Float16>, F32 x) {
  const F32 size = magnitude(x);
  const U32 normal = drop_bits(bits_of(lesser_of(size, F32(65536.f))) - (112u << 23), 13);
  // Beside 0.5, a float's last place is float16's least subnormal.
  const U32 subnormal = bits_of(size + 0.5f) - bits_of(0.5f);
  const U32 bits = select(x == x, select(size < 0x1p-14f, subnormal, normal), U32(0x7e00u));
  return bits | ((bits_of(x) >> 16) & 0x8000u);
}

}  // namespace jaxreduce::inline JR_TARGET
