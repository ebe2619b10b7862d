// The least and the greatest term, as a part of a state. NaN is passed over.
#pragma once

#include "reducers/reducer.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
struct TermRange {
  F64 least;
  F64 greatest;

  JR_INLINE static TermRange none() { return {F64(kInfinity), F64(-kInfinity)}; }

  template <class Block>
  JR_INLINE void fold(const Block& block, int role) {
    Lanes<T> low(Float<T>::kInfinity), high(-Float<T>::kInfinity);
    block.peek_each([&](int i) JR_LAMBDA {
      const Lanes<T> x = block.get(i, Float<T>::kNan, role);
      low = lesser_of(x, low), high = greater_of(x, high);
    });
    merge({cast<double>(low), cast<double>(high)});
  }

  JR_INLINE void merge(const TermRange& other) {
    least = lesser_of(other.least, least);
    greatest = greater_of(other.greatest, greatest);
  }
};

}  // namespace jaxreduce::inline JR_TARGET
