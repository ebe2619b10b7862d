// Turns a block of terms into a few doubles that have exactly their sum. That works unless the
// terms differ in size by a factor of many millions.
#pragma once

#include "math/double_word.h"
#include "reducers/terms.h"

namespace jaxreduce::inline JR_TARGET {

// For terms that are one element, or its square.
template <class Term>
class Condenser {
  using T = typename Term::Input;
  static constexpr bool kSquare = Term::kForm == Form::kProduct;
  // A double holds a sum of floats. Other sums have a head and a tail, and the square of a double
  // is itself two numbers.
  static constexpr bool kPlain = Term::kNarrow && !kSquare, kTwoSums = kSquare && !Term::kNarrow;
  // A plain sum is exact if no term has a bit below 2^-53 of the total. What the steps of a head
  // lose is under 2^-44 of the total altogether, so there the limit is 2^-97.
  static constexpr double kWidestRatio = kPlain ? 0x1p28 : Term::kNarrow ? 0x1p49 : 0x1p44;

 public:
  static constexpr int kDoubles = kPlain ? 1 : kTwoSums ? 4 : 2;

  // `filter` may replace an element by 0.
  template <class Block, class Filter>
  JR_INLINE Condenser(const Block& block, Filter filter) {
    Lanes<T> total(0), least(Float<T>::kInfinity);
    block.peek_each([&](int i) JR_LAMBDA {
      const Lanes<T> size = filter(magnitude(block.get(i, 0)));
      total = total + size;
      least = lesser_of(reinterpret<T>(bits_of(size) - 1), least);  // 0 turns into NaN
    });
    total_ = cast<double>(total), least_ = cast<double>(least);
    if constexpr (kSquare) total_ = total_ * total_, least_ = least_ * least_;
  }

  // About the most that the magnitudes add up to. It keeps NaN.
  JR_INLINE F64 total() const { return total_; }

  JR_INLINE bool is_exact() const {
    return all_of((total_ < 0x1p900) & (least_ > 0x1p-900) & (total_ < least_ * kWidestRatio));
  }

  // `read(i)` gives a term. Returns the count of valid terms.
  template <class Block, class Read>
  JR_INLINE F64 run(const Block& block, Read read, F64 (&doubles)[kDoubles]) const {
    // A head starts from a bias so large that each step it takes is exact.
    const F64 bias = kPlain ? F64(0) : total_ * 4.0, low_bias = bias * 0x1p-53;
    Wide sum{bias, F64(0)}, low_sum{low_bias, F64(0)};
    const F64 count = block.for_each([&](int i) JR_LAMBDA {
      const auto [a, b] = read(i);
      if constexpr (kPlain) {
        sum.head = sum.head + a;
      } else if constexpr (kTwoSums) {
        const Wide product = two_product(a, b);
        add(sum, product.head), add(low_sum, product.tail);
      } else if constexpr (kSquare) {
        const F64 head = multiply_add(a, b, sum.head);
        sum = {head, sum.tail + multiply_add(a, b, sum.head - head)};
      } else {
        add(sum, a);
      }
    });
    const F64 all[] = {sum.head - bias, sum.tail, low_sum.head - low_bias, low_sum.tail};
    for (int k = 0; k < kDoubles; ++k) doubles[k] = all[k];
    return count;
  }

 private:
  JR_INLINE static void add(Wide& sum, F64 x) {
    const Wide step = fast_two_sum(sum.head, x);
    sum = {step.head, sum.tail + step.tail};
  }

  F64 total_;
  F64 least_;  // a little under the least magnitude that is not 0
};

}  // namespace jaxreduce::inline JR_TARGET
