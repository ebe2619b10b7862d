// The element types that kernels read and write. A complex array is read as pairs of reals.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portability.h"

namespace jaxreduce {

enum class DType : uint8_t {
  kBool,
  kI8,
  kI16,
  kI32,
  kI64,
  kU8,
  kU16,
  kU32,
  kU64,
  kF16,
  kBF16,
  kF32,
  kF64
};

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
struct Tag {
  using Type = T;
};

// Calls `visit` with the Tag of the type that stores `dtype`. A bool is a byte that holds 0 or 1.
template <class Visit>
JR_INLINE constexpr auto visit_dtype(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kBool:
    case DType::kU8: return visit(Tag<uint8_t>{});
    case DType::kU16: return visit(Tag<uint16_t>{});
    case DType::kU32: return visit(Tag<uint32_t>{});
    case DType::kU64: return visit(Tag<uint64_t>{});
    case DType::kI8: return visit(Tag<int8_t>{});
    case DType::kI16: return visit(Tag<int16_t>{});
    case DType::kI32: return visit(Tag<int32_t>{});
    case DType::kI64: return visit(Tag<int64_t>{});
    case DType::kF16: return visit(Tag<Float16>{});
    case DType::kBF16: return visit(Tag<BFloat16>{});
    case DType::kF32: return visit(Tag<float>{});
    default: return visit(Tag<double>{});
  }
}

// A table of one hexadecimal digit for each dtype. Unlike an array, it needs no memory on a GPU.
inline constexpr uint64_t kSizeDigits = [] {
  uint64_t digits = 0;
  for (int d = 0; d <= int(DType::kF64); ++d) {
    digits |= visit_dtype(DType(d), []<class T>(Tag<T>) { return uint64_t{sizeof(T)}; }) << 4 * d;
  }
  return digits;
}();

JR_INLINE constexpr int size_of(DType dtype) { return kSizeDigits >> 4 * int(dtype) & 0xf; }

// Calls `visit` with the Tag of an unsigned integer of this size.
template <class Visit>
JR_INLINE constexpr auto visit_size(int bytes, Visit&& visit) {
  return bytes == 1   ? visit(Tag<uint8_t>{})
         : bytes == 2 ? visit(Tag<uint16_t>{})
         : bytes == 4 ? visit(Tag<uint32_t>{})
                      : visit(Tag<uint64_t>{});
}

JR_INLINE constexpr bool is_float(DType dtype) { return dtype >= DType::kF16; }

template <class T>
inline constexpr bool kIsFloat =
    std::is_floating_point_v<T> || std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

// Reducers compute in four types: float, double, int32_t and int64_t.
template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, float>    ? DType::kF32
                                  : std::is_same_v<T, double> ? DType::kF64
                                  : sizeof(T) == 4            ? DType::kI32
                                                              : DType::kI64;

// Whether memory of one dtype can be used as a reducer's type with no conversion.
JR_INLINE constexpr bool is_stored_as(DType stored, DType wanted) {
  return size_of(stored) == size_of(wanted) && is_float(stored) == is_float(wanted);
}

template <class T>
using IntOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
using UintOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// What rounding into a floating-point dtype needs to know.
struct FloatFormat {
  int precision;     // bits, the leading one included
  int min_exponent;  // of the least normal number
};

JR_INLINE constexpr FloatFormat format_of(DType dtype) {
  switch (dtype) {
    case DType::kF16: return {11, -14};
    case DType::kBF16: return {8, -126};
    case DType::kF32: return {24, -126};
    default: return {53, -1022};
  }
}

}  // namespace jaxreduce
