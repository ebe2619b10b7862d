// Variance in one read. Deviations are taken from a center that follows the mean block by block.
// The outputs are the result, what it was divided by, the mean, what rounding took from the mean,
// and the result in its unit.
#pragma once

#include "reducers/power_sum.h"

namespace jaxreduce::inline JR_TARGET {

// For floats. A double has the digits to lose on a block whose center is far from its mean.
struct NarrowVariance : Reducer<float, double> {
  static constexpr int kOutputs = 6;
  static constexpr const char* kOutputNames = "value degrees mean residual scaled unit";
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

  JR_INLINE static Finished<float, 6> finish(const State& state, const Options& options, int) {
    const F64 inverse = F64(1) / state.count;
    const F64 offset = state.sum * inverse;
    const F64 spread = greater_of(F64(0), state.squares - state.sum * offset);
    const F64 degrees = degrees_of_freedom(state.count, options);
    const F64 variance =
        options.ddof == 0 && !options.traced_ddof ? spread * inverse : spread / degrees;
    const auto sized = with_unit<float>(options.root ? square_root(variance) : variance, options);
    Finished<float, 6> result{{sized.values[0]}};
    if (options.results > 1) {
      const F32 mean = cast<float>(state.center + offset);
      result.values[1] = cast<float>(degrees);
      result.values[2] = mean;
      result.values[3] = cast<float>((state.center - cast<double>(mean)) + offset);
      result.values[4] = sized.values[1];
      result.values[5] = sized.values[2];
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

// The moments of doubles. There are no digits to lose, so the center moves to the mean before a
// block's deviations are squared, and all is in units of the largest term.
struct WideMoments {
  F64 count;
  F64 unit;
  Wide sum;      // of x
  F64 center;    // the mean, rounded
  Wide squares;  // of x - center

  template <class Block>
  JR_INLINE void fold(const Block& block, int role) {
    F64 largest = unit;
    F64 terms[kMaxBlock];  // columns far apart would evict each other before a second read
    block.peek_pairs([&](int i, int j) JR_LAMBDA {
      terms[i] = block.get(i, 0, role);
      terms[j] = block.get(j, 0, role);
      largest = greater_of(greater_of(magnitude(terms[i]), magnitude(terms[j])), largest);
    });
    rescale(unit_for(largest));
    const F64 inverse = reciprocal_bound(unit);
    // Terms are below 4, so a sum that starts from this is always the larger operand.
    constexpr double kBallast = 16 * kMaxBlock;
    Wide added{F64(kBallast), F64(0)};
    const F64 valid = block.for_each([&](int i) JR_LAMBDA {
      const Wide step = fast_two_sum(added.head, terms[i] * inverse);
      added = {step.head, added.tail + step.tail};
    });
    include(valid, {added.head - kBallast, added.tail});
    block.for_each([&](int i) JR_LAMBDA {
      const F64 deviation = multiply_add(terms[i], inverse, -center);
      const F64 square = select(block.valid(i), deviation * deviation, 0.0);
      const F64 head = squares.head + square;
      const F64 lost = lesser_of(squares.head, square) - (head - greater_of(squares.head, square));
      squares = {head, squares.tail + lost};
    });
  }

  JR_OUTLINE void merge(WideMoments other) {
    rescale(greater_of(unit, other.unit));
    other.rescale(unit);
    include(other.count, other.sum);
    other.move_center(center);
    accumulate(squares, other.squares);
  }

  // The sum of x - center.
  JR_INLINE F64 excess() const { return remainder_of(sum, center, count); }

 private:
  // Counts terms in, and moves the center to the new mean. Their squares are yet to be added.
  JR_INLINE void include(F64 terms, Wide total) {
    accumulate(total, sum);
    total = normalized(total);
    move_center(rounded(quotient(total, greater_of(count + terms, F64(1)))));
    sum = total;
    count = count + terms;
  }

  JR_INLINE void rescale(F64 new_unit) {
    const F64 ratio = unit_ratio(unit, new_unit);
    *this = {count, new_unit, scaled(sum, ratio), center * ratio, scaled(squares, ratio * ratio)};
  }

  JR_INLINE void move_center(F64 to) {
    const Wide step = two_sum(to, -center);
    accumulate(squares, times(times(step, step), count));
    accumulate(squares, excess() * step.head * -2.0);
    center = to;
  }
};

// For doubles, real or complex. Each part has its own unit, since the larger one may be constant.
template <int kParts>
struct WideVariance : Reducer<double> {
  static constexpr int kOperands = kParts;
  static constexpr int kOutputs = 4 + 2 * kParts;
  static constexpr const char* kOutputNames =
      kParts == 1 ? NarrowVariance::kOutputNames
                  : "value degrees mean residual mean residual scaled unit";
  static constexpr int kMinBlock = 16;

  struct State {
    WideMoments part[kParts];
  };

  JR_INLINE static State identity() {
    State state{};
    state.part[0].unit = unit_for(F64(0));
    state.part[kParts - 1] = state.part[0];
    return state;
  }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    state.part[0].fold(block, kFirst);
    if constexpr (kParts == 2) state.part[1].fold(block, kSecond);
  }

  JR_INLINE static void merge(State& state, const State& other) {
    for (int p = 0; p < kParts; ++p) state.part[p].merge(other.part[p]);
  }

  JR_INLINE static Finished<double, kOutputs> finish(const State& state, const Options& options,
                                                     int) {
    const F64 count = state.part[0].count;
    Finished<double, kOutputs> result{};
    Wide spread{};
    F64 unit = unit_for(F64(0));
    for (int p = 0; p < kParts; ++p) {
      const WideMoments& part = state.part[p];
      const F64 residual = part.excess() / count;
      Wide own = part.squares;
      accumulate(own, -part.excess() * residual);
      const F64 own_unit = select(own.head != 0.0, part.unit, unit),
                larger = greater_of(own_unit, unit);
      const F64 old_ratio = unit_ratio(unit, larger), own_ratio = unit_ratio(own_unit, larger);
      spread = scaled(spread, old_ratio * old_ratio);
      accumulate(spread, scaled(own, own_ratio * own_ratio));
      unit = larger;
      result.values[2 + 2 * p] = select(count > 0.0, part.center * part.unit, kNan);
      result.values[3 + 2 * p] = residual * part.unit;
    }
    const auto sized = finish_power<2>(spread, unit, count, options);
    result.values[0] = sized.values[0];
    result.values[kOutputs - 2] = sized.values[1];
    result.values[kOutputs - 1] = sized.values[2];
    result.values[1] = degrees_of_freedom(count, options);
    return result;
  }
};

template <class Registrar>
void register_variance(Registrar r) {
  constexpr Complex kPair = Complex::kAsPair;
  r.template add<NarrowVariance, WideVariance<1>>("var", {.divide = true});
  r.template add<NarrowVariance, WideVariance<1>>("std", {.divide = true, .root = true});
  r.template add<WideVariance<2>>("var", {.complex = kPair, .divide = true});
  r.template add<WideVariance<2>>("std", {.complex = kPair, .divide = true, .root = true});
}

}  // namespace jaxreduce::inline JR_TARGET
