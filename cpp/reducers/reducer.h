// What a reducer is. Each is written once, over Lanes, and runs on both back ends.
//
//   struct State { ... };   plain data: lanes of `Word`s, or of any type of that size
//   static State identity();
//   static void fold(State&, const Block&, const Options&);
//   static void merge(State&, const State&);
//   static Finished<Output, kOutputs> finish(const State&, const Options&, int live_lanes);
//
// A Block is up to kMaxBlock terms for each lane. It is cheap to read more than once.
//
//   block.for_each(f)           calls f(i) for each term, prefetches what follows the block, and
//                               returns how many terms are valid, as doubles
//   block.peek_each(f)          only calls f(i), for any other pass
//   block.peek_pairs(f)         calls f(i, j) for pairs that cover the terms, some perhaps twice
//   block.for_each_run<n>(f)    calls f(run) for blocks of at most n terms
//   block.valid(i)              where term i is neither masked nor skipped
//   block.raw(i, role)          term i of an operand, valid or not
//   block.get(i, fill, role)    the same with `fill` where it is not valid
//   block.wide(i, fill, role)   the same as doubles
//   block.any_term()            a valid term, or 0 where there is none
//   block.position(i)           where each lane's term i stands among the terms of its output
#pragma once

#include "core/problem.h"
#include "math/floats.h"

namespace jaxreduce::inline JR_TARGET {

inline constexpr int kMaxBlock = 64;

template <class T, int kCount>
struct Finished {
  Lanes<T> values[kCount];
  // The other outputs are run again with the reducer's Fallback.
  MaskOf<T> decided = Lanes<T>(0) == Lanes<T>(0);
};

template <class InputType, class WordType = InputType, class OutputType = InputType>
struct Reducer {
  using Input = InputType;
  using Word = WordType;
  using Output = OutputType;
  using Fallback = void;

  static constexpr int kOperands = 1;
  static constexpr int kOutputs = 1;
  static constexpr int kLanesPerState = kLanes;
  // Whether fold and merge use add_up and its kin, for which a host must switch its rounding mode.
  static constexpr bool kRoundsUp = false;
  // The fewest terms over which the fixed cost of a fold does not matter.
  static constexpr int kMinBlock = 8;
};

// What a reducer divides by. It is NaN where too few terms are left.
JR_INLINE F64 degrees_of_freedom(F64 count, const Options& options) {
  const F64 left = count - options.ddof;
  return select(left > 0.0, left, kNan);
}

}  // namespace jaxreduce::inline JR_TARGET
