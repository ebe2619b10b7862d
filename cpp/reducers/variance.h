// Variance in one read. Deviations are taken from a center that follows the mean block by block.
// The outputs are the result, what it was divided by, and for each part the mean and its residual.
#pragma once

#include "reducers/power_sum.h"

namespace jaxreduce::inline JR_TARGET {

// For floats. A double has the digits to lose on a block whose center is far from its mean.
struct NarrowVariance : Reducer<float, double> {
  static constexpr int kOutputs = 4;
  static constexpr int kMinBlock = 16;

  struct State {
    F64 count;
    F64 center;
    F64 sum;      // of x - center
    F64 squares;  // of the same
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    const auto started = state.count > 0.0;
    if (any_of(started)) move_center(state, rough_mean(state));
    if (!all_of(started)) {
      const F64 first = cast<double>(block.any_term());
      state.center = select(started, state.center, select(is_finite(first), first, 0.0));
    }
    const F32 center = cast<float>(state.center);  // exact: centers are floats
    const F64 count = block.for_each([&](int i) JR_LAMBDA {
      const F64 deviation = block.wide(i, center) - state.center;
      state.sum = state.sum + deviation;
      state.squares = multiply_add(deviation, deviation, state.squares);
    });
    state.count = state.count + count;
  }

  JR_INLINE static void merge(State& state, State other) {
    const auto heavier = state.count >= other.count;
    const F64 center = rough_mean({select(heavier, state.count, other.count),
                                   select(heavier, state.center, other.center),
                                   select(heavier, state.sum, other.sum), F64(0)});
    move_center(state, center);
    move_center(other, center);
    state = {state.count + other.count, center, state.sum + other.sum,
             state.squares + other.squares};
  }

  JR_INLINE static Finished<float, 4> finish(const State& state, const Options& options, int) {
    const F64 inverse = F64(1) / state.count;
    const F64 offset = state.sum * inverse;
    const F64 spread = greater_of(F64(0), state.squares - state.sum * offset);
    const F64 degrees = degrees_of_freedom(state.count, options);
    const F64 variance = options.ddof == 0 ? spread * inverse : spread / degrees;
    Finished<float, 4> result{{cast<float>(options.root ? square_root(variance) : variance)}};
    if (options.wants_parts) {
      const F32 mean = cast<float>(state.center + offset);
      result.values[1] = cast<float>(degrees);
      result.values[2] = mean;
      result.values[3] = cast<float>((state.center - cast<double>(mean)) + offset);
    }
    return result;
  }

 private:
  // A finite float near the mean.
  JR_INLINE static F64 rough_mean(const State& state) {
    const F64 inverse = cast<double>(F32(1) / cast<float>(state.count));
    const F64 mean = cast<double>(cast<float>(multiply_add(state.sum, inverse, state.center)));
    return select(is_finite(mean), mean, state.center);
  }

  JR_INLINE static void move_center(State& state, F64 center) {
    const F64 step = center - state.center;
    const F64 sum = state.sum - state.count * step;
    state = {state.count, center, sum, state.squares - step * (state.sum + sum)};
  }
};

// For doubles, real or complex. There are no digits to lose, so the center moves to the mean before
// a block's deviations are squared, and all is in units of the largest term.
template <int kParts>
struct WideVariance : Reducer<double> {
  static constexpr int kOperands = kParts;
  static constexpr int kOutputs = 2 + 2 * kParts;
  static constexpr int kMinBlock = 32;

  struct State {
    F64 count;
    F64 unit;
    Wide sum[kParts];    // of x
    F64 center[kParts];  // the mean, rounded
    Wide squares;        // of x - center
  };

  JR_INLINE static State identity() { return {F64(0), unit_for(F64(0)), {}, {}, {}}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    F64 largest = state.unit;
    const F64 count = state.count + block.for_each([&](int i) JR_LAMBDA {
      for (int p = 0; p < kParts; ++p) largest = greater_of(magnitude(block.get(i, 0, p)), largest);
    });
    rescale(state, unit_for(largest));
    const F64 inverse = reciprocal_bound(state.unit);
    for (int p = 0; p < kParts; ++p) {
      // Terms are below 4, so a sum that starts from this is always the larger operand.
      constexpr double kBallast = 16 * kMaxBlock;
      Wide sum{F64(kBallast), F64(0)};
      block.peek_each([&](int i) JR_LAMBDA {
        const Wide step = fast_two_sum(sum.head, block.get(i, 0, p) * inverse);
        sum = {step.head, sum.tail + step.tail};
      });
      sum.head = sum.head - kBallast;
      accumulate(sum, state.sum[p]);
      sum = normalized(sum);
      move_center(state, p, mean_of(sum, count));
      state.sum[p] = sum;
      block.for_each([&](int i) JR_LAMBDA {
        const F64 deviation = multiply_add(block.raw(i, p), inverse, -state.center[p]);
        const F64 square = select(block.valid(i), deviation * deviation, 0.0);
        const F64 head = state.squares.head;
        state.squares.head = head + square;
        state.squares.tail = state.squares.tail + (lesser_of(head, square) -
                                                   (state.squares.head - greater_of(head, square)));
      });
    }
    state.count = count;
  }

  JR_INLINE static void merge(State& state, State other) {
    const F64 unit = greater_of(state.unit, other.unit);
    rescale(state, unit);
    rescale(other, unit);
    const F64 count = state.count + other.count;
    for (int p = 0; p < kParts; ++p) {
      Wide sum = state.sum[p];
      accumulate(sum, other.sum[p]);
      sum = normalized(sum);
      const F64 center = mean_of(sum, count);
      move_center(state, p, center);
      move_center(other, p, center);
      state.sum[p] = sum;
    }
    accumulate(state.squares, other.squares);
    state.count = count;
  }

  JR_INLINE static Finished<double, kOutputs> finish(const State& state, const Options& options,
                                                     int) {
    Finished<double, kOutputs> result{};
    Wide spread = state.squares;
    for (int p = 0; p < kParts; ++p) {
      const F64 excess = remainder_of(state.sum[p], state.center[p], state.count);
      const F64 residual = excess / state.count;
      accumulate(spread, -excess * residual);
      result.values[2 + 2 * p] = select(state.count > 0.0, state.center[p] * state.unit, kNan);
      result.values[3 + 2 * p] = residual * state.unit;
    }
    result.values[0] = finish_power<2>(spread, state.unit, state.count, options);
    result.values[1] = degrees_of_freedom(state.count, options);
    return result;
  }

 private:
  JR_INLINE static F64 mean_of(Wide sum, F64 count) {
    return rounded(quotient(sum, greater_of(count, F64(1))));
  }

  JR_INLINE static void rescale(State& state, F64 unit) {
    const F64 ratio = unit_ratio(state.unit, unit);
    for (int p = 0; p < kParts; ++p) {
      state.sum[p] = scaled(state.sum[p], ratio);
      state.center[p] = state.center[p] * ratio;
    }
    state.squares = scaled(state.squares, ratio * ratio);
    state.unit = unit;
  }

  JR_INLINE static void move_center(State& state, int p, F64 center) {
    const Wide step = two_sum(center, -state.center[p]);
    const F64 excess = remainder_of(state.sum[p], state.center[p], state.count);
    accumulate(state.squares, times(times(step, step), state.count));
    accumulate(state.squares, excess * step.head * -2.0);
    state.center[p] = center;
  }
};

template <class Registrar>
void register_variance(Registrar r) {
  constexpr Complex kPair = Complex::kAsPair;
  r.template add<NarrowVariance, WideVariance<1>>("var", {.divide = true});
  r.template add<NarrowVariance, WideVariance<1>>("std", {.divide = true, .root = true});
  r.template add<WideVariance<2>>("complex_var", {.complex = kPair, .divide = true});
  r.template add<WideVariance<2>>("complex_std", {.complex = kPair, .divide = true, .root = true});
}

}  // namespace jaxreduce::inline JR_TARGET
