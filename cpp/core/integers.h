// Arithmetic on sizes.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jaxreduce {

// a / b for numbers that are not negative. On many processors a 64-bit division takes 90 cycles.
JR_INLINE constexpr int64_t divide(int64_t a, int64_t b) {
  return a < b ? 0 : a >> 32 ? a / b : uint32_t(a) / uint32_t(b);
}
JR_INLINE constexpr int64_t modulo(int64_t a, int64_t b) { return a - divide(a, b) * b; }
JR_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return divide(a + b - 1, b); }
JR_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace jaxreduce
