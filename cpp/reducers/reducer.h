// What a reducer is. Each is written once, over Lanes, and runs on both back ends.
#pragma once

#include <concepts>

#include "core/registry.h"
#include "math/floats.h"

namespace jaxreduce::inline JR_TARGET {

inline constexpr int kMaxBlock = 64;

struct AnyVisitor {
  template <class... Arguments>
  JR_INLINE void operator()(const Arguments&...) const {}
};

// Up to kMaxBlock terms for each lane. It is cheap to read more than once.
template <class Block, class T>
concept IsBlock = requires(const Block& block, AnyVisitor f, int i, int role, Lanes<T> fill) {
  // Calls f(i) for each term, prefetches what follows the block, and counts the valid terms.
  { block.for_each(f) } -> std::same_as<F64>;
  // Only calls f(i), for any other pass.
  block.peek_each(f);
  // Calls f(i, j) for pairs that cover the terms, some perhaps twice.
  block.peek_pairs(f);
  // Calls f(run) for blocks of at most so many terms.
  block.template for_each_run<8>(f);
  // Where term i is neither masked nor skipped.
  { block.valid(i) } -> std::same_as<MaskOf<T>>;
  // Term i of an operand: valid or not; with `fill` where it is not; the same as doubles.
  { block.raw(i, role) } -> std::same_as<Lanes<T>>;
  { block.get(i, fill, role) } -> std::same_as<Lanes<T>>;
  { block.wide(i, fill, role) } -> std::same_as<F64>;
  // A valid term, or `fill` where there is none.
  { block.any_term(fill, role) } -> std::same_as<Lanes<T>>;
  // Where each lane's term i stands among the terms of its output.
  { block.position(I64()) } -> std::same_as<I64>;
};

template <class T, int kCount>
struct Finished {
  Lanes<T> values[kCount];
  // The other outputs are run again with the reducer's SlowPath.
  MaskOf<T> decided = Lanes<T>(0) == Lanes<T>(0);
};

// The defaults of a reducer's types and constants.
template <class InputType, class WordType = InputType, class OutputType = InputType>
struct Reducer {
  using Input = InputType;
  using Word = WordType;
  using Output = OutputType;
  using SlowPath = void;
  // A reducer with a larger state, which settles some ties that would need the slow path. The CPU
  // tries it on undecided outputs. Its states are never exchanged, so their size is free.
  using SecondTry = void;
  // A reducer whose first output, for the same terms, is the second operand of this one.
  using FirstRead = void;

  static constexpr int kOperands = 1;
  static constexpr int kOutputs = 1;
  // A name that stands twice is a complex number: its real part, then its imaginary one.
  static constexpr const char* kOutputNames = "value";
  // Whether the result depends on where the terms stand.
  static constexpr bool kPositional = false;
  // Whether a float result that has no slow path is still the same for any order of the terms.
  static constexpr bool kAnyOrder = false;
  static constexpr int kLanesPerState = kLanes;
  // Whether fold and merge use add_up and its kin, for which a host must switch its rounding mode.
  static constexpr bool kRoundsUp = false;
  // Whether subnormal results on the way may as well be 0. Some processors stall on them.
  static constexpr bool kMayFlush = false;
  // The fewest terms over which the fixed cost of a fold does not matter.
  static constexpr int kMinBlock = 8;
};

struct Unchanged {
  template <class T>
  JR_INLINE const T& operator()(const T& field) const {
    return field;
  }
};

// The slow path's state is too large to copy. So its `merge` passes each field of the other state
// through a function, with which a CUDA thread can fetch that field from another thread.
template <class R>
inline constexpr bool kMergesInPlace =
    requires(typename R::State state) { R::merge(state, state, Unchanged{}); };

// Whether `R::settled(state, options)` tells the lanes whose result no later term can change.
template <class R>
inline constexpr bool kSettles =
    requires(typename R::State state) { R::settled(state, Options{}); };

constexpr int count_words(const char* text) {
  return *text ? count_words(text + 1) + (*text == ' ') : 1;
}

template <class R, class Block>
concept IsReducer =
    IsBlock<Block, typename R::Input> &&
    // A state is plain data: lanes of `Word`s, or of any type of that size.
    std::is_trivially_copyable_v<typename R::State> &&
    sizeof(typename R::State) % sizeof(Lanes<typename R::Word>) == 0 &&
    R::kOutputs <= Problem::kMaxResults && count_words(R::kOutputNames) == R::kOutputs &&
    requires(typename R::State state, const Block& block, const Options& options, int live_lanes) {
      { R::identity() } -> std::same_as<typename R::State>;
      R::fold(state, block, options);
      R::merge(state, state);
      // It may use the state up.
      {
        R::finish(state, options, live_lanes)
      } -> std::same_as<Finished<typename R::Output, R::kOutputs>>;
    };

// Derivatives divide by a root that may have overflowed. So roots come a second time, "scaled": in
// a "unit" of 2^64 near the top of the result's range, 2^-64 near its bottom, and 1 between.
JR_INLINE F64 unit_of_result(F64 value, FloatFormat format) {
  const double small = reinterpret<double>(uint64_t(1023 + format.min_exponent + 62) << 52);
  const double large = reinterpret<double>(uint64_t(1023 - format.min_exponent - 62) << 52);
  return select(value < small, F64(0x1p-64), select(value > large, F64(0x1p64), F64(1)));
}

// What a reducer divides by. It is NaN where too few terms are left.
JR_INLINE F64 degrees_of_freedom(F64 count, const Options& options) {
  const F64 left = count - (options.traced_ddof ? *options.traced_ddof : options.ddof);
  return select((left > 0.0) & is_finite(left), left, kNan);
}

}  // namespace jaxreduce::inline JR_TARGET
