// Bounds and rounds the sums of a tile. docs/proofs.md derives the bounds.
#pragma once

#include "cpu/vector/matmul_words.h"
#include "reducers/estimate.h"

namespace jaxreduce::inline JR_TARGET {

// Each function takes a vector of outputs, by its first column.
class RowOfSums {
 public:
  JR_INLINE RowOfSums(const TileSums& sums, int row)
      : sums_(sums),
        columns_(sums.of_columns),
        at_(row * sums.pitch),
        size_(sums.of_rows.size[row]),
        error_weight_(sums.of_rows.error_weight[row]),
        common_unit_(sums.of_rows.common_unit[row]),
        blocks_(sums.blocks) {}

  JR_INLINE F64 plain_radius(int column) const {
    const F64 common_unit = F64::load(columns_.common_unit + column) * common_unit_;
    const auto is_exact = F64::load(columns_.size + column) * size_ < common_unit * 0x1p53;
    return unless_apart(column, select(is_exact, F64(0),
                                       F64::load(columns_.error_weight + column) * error_weight_));
  }

  JR_INLINE F64 compensated_radius(int column) const {
    const double steps = sums_.depth + 2 + 2 * blocks_;
    const double growth = 0x1p-104 * sums_.depth * blocks_ * steps * steps;
    const F64 size = F64::load(columns_.size + column) * size_;
    return unless_exact(column, size * growth + kUnderflowError * blocks_);
  }

  JR_INLINE Rounded<float> plain(int column, FloatFormat format) const {
    return Estimate{word(0, column), plain_radius(column)}.enclosure().round(format);
  }

  JR_INLINE Rounded<float> by_magnitudes(int column, FloatFormat format) const {
    const F64 radius = word(0, column) * (0x1p-52 * (sums_.depth + blocks_ + 2));
    return Estimate{word(cpu::kMaxWords - 1, column), radius}.enclosure().round(format);
  }

  JR_INLINE Rounded<double> by_signs(int column) const {
    return Rounded<double>(word(0, column), !is_finite(word(0, column)));
  }

  JR_INLINE Rounded<double> compensated(int column, FloatFormat format) const {
    const auto [value, certain] =
        ball_of(two_sum(word(0, column), word(1, column)), compensated_radius(column))
            .round(format);
    const auto nan = is_nan(F64::load(columns_.size + column) + size_);
    return Rounded<double>(select(nan, F64(kNan), value), certain | nan);
  }

  JR_INLINE Rounded<double> in_words(int column, FloatFormat format) const {
    F64 radius = unless_exact(column, F64::load(sums_.errors + at_ + column) * 2.0);
    Wide sum{word(0, column), F64(0)};
    for (int k = 1; k < words_of(sums_.summation); ++k) {
      const Wide step = two_sum(sum.head, word(k, column)), tail = two_sum(sum.tail, step.tail);
      sum = two_sum(step.head, tail.head);
      radius = radius + magnitude(tail.tail) * 2.0;
    }
    const Ball ball = ball_of(sum, radius);
    return format.precision == 53 ? round_unscaled(ball, format) : ball.round(format);
  }

 private:
  JR_INLINE F64 word(int k, int column) const { return F64::load(sums_.words[k] + at_ + column); }

  JR_INLINE static Ball ball_of(Wide sum, F64 radius) {
    return {sum.head, sum.tail, select(radius != 0.0, radius + magnitude(sum.tail) * 0x1p-51, 0.0)};
  }

  // No bound tells 0 from the least float, and sparse operands give many zeros.
  JR_INLINE F64 unless_apart(int column, F64 radius) const {
    if (sums_.all_overlap) return radius;
    return select(U64::load(sums_.overlaps + at_ + column) == uint64_t{0}, F64(0), radius);
  }

  // An error that is less than the common unit of the products is no error.
  JR_INLINE F64 unless_exact(int column, F64 radius) const {
    const F64 common_unit = F64::load(columns_.common_unit + column) * sums_.scales[1] *
                            (common_unit_ * sums_.scales[0]);
    return unless_apart(column, select(radius < common_unit, F64(0), radius));
  }

  // What will be subnormal is rounded beside the least normal number, where doubles are as dense.
  JR_INLINE Rounded<double> round_unscaled(const Ball& ball, FloatFormat format) const {
    const auto [first, second] = sums_.scales;
    const double least_normal = 0x1p-1022 * first * second;
    const auto is_small = magnitude(ball.head) < least_normal;
    const F64 offset = select(is_small, with_sign_of(F64(least_normal), ball.head), 0.0);
    const Wide moved = two_sum(offset, ball.head);
    const F64 blur = select(is_small, F64(least_normal * 0x1p-100) + kUnderflowError, 0.0);
    const auto [value, certain] =
        Ball{moved.head, moved.tail + ball.tail, ball.radius + blur}.round(format);
    const F64 size = magnitude(value - offset) * (1 / first) * (1 / second);
    if (!sums_.has_negative) return Rounded<double>(size, certain);
    const auto has_its_sign = (magnitude(ball.head) > ball.radius * 2.0) | (ball.radius == 0.0);
    return Rounded<double>(with_sign_of(size, ball.head + 0.0), certain & has_its_sign);
  }

  const TileSums& sums_;
  const Measures& columns_;
  int at_;
  double size_, error_weight_, common_unit_, blocks_;
};

inline void bound_row(const TileSums& sums, int row, double* radii) {
  const RowOfSums of(sums, row);
  for (int column = 0; column < sums.columns; column += kLanes) {
    (sums.summation == Summation::kPlain ? of.plain_radius(column) : of.compensated_radius(column))
        .store(radii + column);
  }
}

inline void round_row(const TileSums& sums, int row, FloatFormat format, char* __restrict values,
                      uint16_t* __restrict undecided) {
  const RowOfSums of(sums, row);
  const auto for_each_vector = [&, columns = sums.columns](auto round_at) JR_LAMBDA {
    for (int column = 0; column < columns; column += kLanes) {
      const auto [value, certain] = round_at(column);
      canonical_nan(value).store(values + column * sizeof(value) / kLanes);
      *undecided++ = lane_bits(!certain) & ((1u << lesser_of(columns - column, kLanes)) - 1);
    }
  };
  switch (sums.summation) {
    case Summation::kPlain:
      return for_each_vector([&](int at) JR_LAMBDA { return of.plain(at, format); });
    case Summation::kMagnitudes:
      return for_each_vector([&](int at) JR_LAMBDA { return of.by_magnitudes(at, format); });
    case Summation::kSigns:
      return for_each_vector([&](int at) JR_LAMBDA { return of.by_signs(at); });
    case Summation::kCompensated:
      return for_each_vector([&](int at) JR_LAMBDA { return of.compensated(at, format); });
    default: return for_each_vector([&](int at) JR_LAMBDA { return of.in_words(at, format); });
  }
}

}  // namespace jaxreduce::inline JR_TARGET
