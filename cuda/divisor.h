// Division by a number that the host knows. A GPU has no instruction for it, but it can multiply.
#pragma once

#include <algorithm>
#include <bit>

#include "core/plan.h"
#include "math/long_float.h"

namespace jaxreduce::cuda {

class Divisor {
 public:
  Divisor() = default;
  // Granlund and Montgomery's method: the reciprocal is rounded up, to 64 bits.
  explicit Divisor(int64_t value)
      : shift_(std::bit_width(uint64_t(std::max<int64_t>(value, 1) - 1))) {
    reciprocal_ = ((Uint128{1} << (63 + shift_)) - 1) / std::max<int64_t>(value, 1) + 1;
  }

  // For any `n` that is not negative.
  JR_INLINE int64_t divide(int64_t n) const {
    return uint64_t(Uint128{2 * uint64_t(n)} * reciprocal_ >> 64) >> shift_;
  }

 private:
  int shift_ = 0;
  uint64_t reciprocal_ = 0;
};

// Axes::locate, with no division.
class Locator {
 public:
  Locator() = default;
  explicit Locator(const Axes& axes) {
    for (int i = 1; i < axes.rank; ++i) sizes_[i] = Divisor(axes.axis[i].size);
  }

  JR_INLINE Offsets locate(const Axes& axes, int64_t index, int leading) const {
    return axes.locate(index, leading,
                       [&](int64_t n, int i) JR_LAMBDA { return sizes_[i].divide(n); });
  }

 private:
  Divisor sizes_[Axes::kCapacity];
};

}  // namespace jaxreduce::cuda
