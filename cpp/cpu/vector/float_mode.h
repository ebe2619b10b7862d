// The floating-point mode in which a reducer's fold and merge must be called.
#pragma once

#include "cpu/runtime/kernel.h"
#include "lanes/lanes.h"

namespace jaxreduce::inline JR_TARGET {

template <class R>
constexpr cpu::FloatMode mode_of() {
  if (R::kRoundsUp && !kEmbedsRounding) return cpu::FloatMode::kUpward;
  return R::kMayFlush ? cpu::FloatMode::kFlushing : cpu::FloatMode::kNearest;
}

}  // namespace jaxreduce::inline JR_TARGET
