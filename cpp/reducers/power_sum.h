// Sums of powers that are close, not exact. No term is negative, so nothing cancels.
#pragma once

#include "math/elementary.h"
#include "reducers/terms.h"

namespace jaxreduce::inline JR_TARGET {

// A Power reads two components, and gives a function of them that scales as their kDegree'th power.
template <int kDegreeValue, int kOperandCount>
struct Power {
  static constexpr int kDegree = kDegreeValue;
  static constexpr int kOperands = kOperandCount;

  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    return {block.wide(i, 0), kOperands == 2 ? block.wide(i, 0, kSecond) : F64(0)};
  }
};

struct Cubed : Power<3, 1> {
  JR_INLINE static F64 of(F64 x, F64) { return x * x * magnitude(x); }
};

struct Modulus : Power<1, 2> {
  JR_INLINE static F64 of(F64 re, F64 im) { return square_root(multiply_add(re, re, im * im)); }
};

struct CubedModulus : Power<3, 2> {
  JR_INLINE static F64 of(F64 re, F64 im) {
    const F64 square = multiply_add(re, re, im * im);
    return square * square_root(square);
  }
};

template <int kDegree>
JR_INLINE F64 root_of_degree(F64 x) {
  return kDegree == 1 ? x : kDegree == 2 ? square_root(x) : cube_root(x);
}

// x * unit^kDegree, in steps, so that only a result out of range overflows.
template <int kDegree>
JR_INLINE F64 times_power(F64 x, F64 unit) {
  for (int k = 0; k < kDegree; ++k) x = x * unit;
  return x;
}

// A result, and the same in its unit. See unit_of_result.
template <class T>
JR_INLINE Finished<T, 3> with_unit(F64 value, const Options& options) {
  if (options.results == 1) return {{cast<T>(value)}};
  const F64 unit = unit_of_result(value, options.format);
  return {{cast<T>(value), cast<T>(value * reciprocal_bound(unit)), cast<T>(unit)}};
}

// Divides `total`, a sum of powers of numbers in `unit`s, and takes its root, as the options say.
template <int kDegree>
JR_INLINE Finished<double, 3> finish_power(Wide total, F64 unit, F64 count,
                                           const Options& options) {
  F64 size = rounded(options.divide ? quotient(total, degrees_of_freedom(count, options)) : total);
  if (options.root) size = root_of_degree<kDegree>(size);
  const auto restored = [&](F64 x) JR_LAMBDA {
    return options.root ? x * unit : times_power<kDegree>(x, unit);
  };
  Finished<double, 3> result = with_unit<double>(restored(size), options);
  if (options.results > 1) result.values[1] = restored(size * reciprocal_bound(result.values[2]));
  return result;
}

// For floats, whose cubes a double holds with precision and range to spare.
template <class Power>
struct NarrowPowerSum : Reducer<float, double> {
  static constexpr int kOperands = Power::kOperands;
  static constexpr int kOutputs = 3;
  static constexpr const char* kOutputNames = "value scaled unit";

  struct State {
    F64 total;
    F64 count;
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    const F64 count = block.for_each([&](int i) JR_LAMBDA {
      const Parts term = Power::read(block, i);
      state.total = state.total + Power::of(term.a, term.b);
    });
    state.count = state.count + count * options.elements_per_term;
  }

  JR_INLINE static void merge(State& state, const State& other) {
    state = {state.total + other.total, state.count + other.count};
  }

  JR_INLINE static Finished<float, 3> finish(const State& state, const Options& options, int) {
    F64 value = state.total;
    if (options.divide) value = value / degrees_of_freedom(state.count, options);
    return with_unit<float>(options.root ? root_of_degree<Power::kDegree>(value) : value, options);
  }
};

// For doubles: a compensated sum, in units of the largest component so far.
template <class Power>
struct ScaledPowerSum : Reducer<double> {
  static constexpr int kOperands = Power::kOperands;
  static constexpr int kOutputs = 3;
  static constexpr const char* kOutputNames = "value scaled unit";
  static constexpr int kMinBlock = 16;

  struct State {
    Wide total;
    F64 unit;
    F64 count;
  };

  JR_INLINE static State identity() { return {{}, unit_for(F64(0)), F64(0)}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    F64 largest = state.unit;
    block.peek_each([&](int i) JR_LAMBDA {
      const Parts term = Power::read(block, i);
      largest = greater_of(greater_of(magnitude(term.b), magnitude(term.a)), largest);
    });
    rescale(state, unit_for(largest));
    const F64 inverse = reciprocal_bound(state.unit);
    const F64 count = block.for_each([&](int i) JR_LAMBDA {
      const Parts term = Power::read(block, i);
      accumulate(state.total, Power::of(term.a * inverse, term.b * inverse));
    });
    state.count = state.count + count * options.elements_per_term;
  }

  JR_INLINE static void merge(State& state, State other) {
    const F64 unit = greater_of(state.unit, other.unit);
    rescale(state, unit);
    rescale(other, unit);
    accumulate(state.total, other.total);
    state.count = state.count + other.count;
  }

  JR_INLINE static Finished<double, 3> finish(const State& state, const Options& options, int) {
    return finish_power<Power::kDegree>(state.total, state.unit, state.count, options);
  }

 private:
  JR_INLINE static void rescale(State& state, F64 unit) {
    const F64 ratio = unit_ratio(state.unit, unit);
    state.total = {times_power<Power::kDegree>(state.total.head, ratio),
                   times_power<Power::kDegree>(state.total.tail, ratio)};
    state.unit = unit;
  }
};

}  // namespace jaxreduce::inline JR_TARGET
