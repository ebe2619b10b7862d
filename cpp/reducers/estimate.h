// Dot products that were estimated by a faster product, as results and as states of the reducer.
#pragma once

#include "reducers/bounded_sum.h"

namespace jaxreduce::inline JR_TARGET {

// A sum of products of floats, made in double precision. It cannot overflow, so if it is infinite
// or NaN, so is the true sum.
struct Estimate {
  F64 value;
  F64 radius;

  JR_INLINE Interval enclosure() const {
    const F64 slack = select(is_finite(value), radius, 0.0);
    return {value - slack, value + slack};
  }

  JR_INLINE ExactSum<Product<float>>::State state() const {
    const Interval ends = enclosure();
    return {{ends.high, F64(0) - ends.low}, F64(0)};
  }
};

}  // namespace jaxreduce::inline JR_TARGET
