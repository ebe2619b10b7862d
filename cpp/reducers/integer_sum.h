// Sums of integers. They wrap around, which gives the same bits for signed and unsigned ones.
#pragma once

#include "reducers/reducer.h"

namespace jaxreduce::inline JR_TARGET {

enum class IntegerTerm { kValue, kMagnitude, kSquare, kProduct };

template <class T, IntegerTerm kTerm = IntegerTerm::kValue>
struct IntegerSum : Reducer<T> {
  static constexpr int kOperands = kTerm == IntegerTerm::kProduct ? 2 : 1;
  using State = Lanes<UintOf<T>>;

  JR_INLINE static State identity() { return State(0); }

  template <class Block>
  JR_INLINE static void fold(State& sum, const Block& block, const Options&) {
    block.for_each([&](int i) JR_LAMBDA {
      const Lanes<T> x = block.get(i, 0);
      State term = bits_of(x);
      if constexpr (kTerm == IntegerTerm::kMagnitude) term = select(x < 0, State(0) - term, term);
      if constexpr (kTerm == IntegerTerm::kSquare) term = term * term;
      if constexpr (kOperands == 2) term = term * bits_of(block.raw(i, kSecond));
      sum = sum + term;
    });
  }

  JR_INLINE static void merge(State& sum, const State& other) { sum = sum + other; }

  JR_INLINE static Finished<T, 1> finish(const State& sum, const Options&, int) {
    return {{reinterpret<T>(sum)}};
  }
};

}  // namespace jaxreduce::inline JR_TARGET
