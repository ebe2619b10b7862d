// The variance of complex numbers. Deviations are taken from a center that follows the mean.
// The outputs are the result, what it was divided by, the mean, what rounding took from the mean,
// and the result in its unit.
#pragma once

#include "reducers/power_sum.h"

namespace jaxreduce::inline JR_TARGET {

// That of one part. There are no digits to lose, so the center moves to the mean before a
// block's deviations are squared, and all is in units of the largest term.
struct PartVariance {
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
    constexpr double kHeadStart = 16 * kMaxBlock;
    Wide added{F64(kHeadStart), F64(0)};
    const F64 valid = block.for_each([&](int i) JR_LAMBDA {
      const Wide step = fast_two_sum(added.head, terms[i] * inverse);
      added = {step.head, added.tail + step.tail};
    });
    include(valid, {added.head - kHeadStart, added.tail});
    block.for_each([&](int i) JR_LAMBDA {
      const F64 deviation = multiply_add(terms[i], inverse, -center);
      const F64 square = select(block.valid(i), deviation * deviation, 0.0);
      const F64 head = squares.head + square;
      const F64 lost = lesser_of(squares.head, square) - (head - greater_of(squares.head, square));
      squares = {head, squares.tail + lost};
    });
  }

  JR_OUTLINE void merge(PartVariance other) {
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
      kParts == 1 ? "value degrees mean residual scaled unit"
                  : "value degrees mean residual mean residual scaled unit";
  static constexpr int kMinBlock = 16;

  struct State {
    PartVariance part[kParts];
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
      const PartVariance& part = state.part[p];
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
void register_complex_variance(Registrar r) {
  constexpr Complex kPair = Complex::kAsPair;
  r.template add<WideVariance<2>>("var", {.complex = kPair, .divide = true});
  r.template add<WideVariance<2>>("std", {.complex = kPair, .divide = true, .root = true});
}

}  // namespace jaxreduce::inline JR_TARGET
