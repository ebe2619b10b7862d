// The least and the greatest of some doubles, as a part of a state. NaN is passed over.
#pragma once

#include "reducers/reducer.h"

namespace jaxreduce::inline JR_TARGET {

struct TermRange {
  F64 least;
  F64 greatest;

  JR_INLINE static TermRange none() { return {F64(kInfinity), F64(-kInfinity)}; }

  template <class Block>
  JR_INLINE void fold(const Block& block, int role) {
    TermRange own = *this;  // a copy that no load can alias
    block.peek_each([&](int i) JR_LAMBDA {
      const F64 x = block.get(i, kNan, role);
      own.merge({x, x});
    });
    *this = own;
  }

  JR_INLINE void merge(const TermRange& other) {
    least = lesser_of(other.least, least);
    greatest = greater_of(other.greatest, greatest);
  }
};

}  // namespace jaxreduce::inline JR_TARGET
