// The slow path of exact sums: it adds in fixed point, and always decides.
#pragma once

#include "math/fixed_point.h"
#include "reducers/terms.h"

namespace jaxreduce::inline JR_TARGET {

template <class Term>
using ExactOutput = std::conditional_t<Term::kNarrow, float, double>;

template <class Term>
struct FixedSum : Reducer<typename Term::Input, double, ExactOutput<Term>> {
  using Output = ExactOutput<Term>;
  using Sum = FixedPoint<Term::kLowest, Term::kHighest>;
  static constexpr int kOperands = Term::kOperands;
  static constexpr int kMinBlock = kMaxBlock;

  struct State {
    Sum finite;
    F64 special;  // the sum of the infinities and NaNs
    F64 count;
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    state.finite.reserve(kDoublesPerTerm * block.size());
    if constexpr (kLanes > 1) {
      if (fold_in_slices(state, block)) return;
    }
    state.count = state.count +
                  block.for_each([&](int i) JR_LAMBDA { add_term(state, Term::read(block, i)); });
  }

  JR_INLINE static void merge(State& state, const State& other) {
    state.finite.merge(other.finite);
    state.special = state.special + other.special;
    state.count = state.count + other.count;
  }

  JR_INLINE static Finished<Output, 1> finish(const State& state, const Options& options,
                                              int live_lanes) {
    Sum size = state.finite;
    const I64 sign = size.take_sign();
    F64 result(0);
    for (int at = 0; at < live_lanes; ++at) {
      LongFloat value = size.leading_bits(at);
      if (value.mantissa == 0) continue;
      if (options.divide) value.divide(uint64_t(clamp(lane(state.count, at), 1, 0x1p53)));
      if (options.root) value.take_root();
      set_lane(result, at, value.round(options.format));
    }
    result = select(state.special == 0.0, with_sign_of(result, reinterpret<double>(sign)),
                    state.special);
    if (options.divide && !options.empty_is_zero) result = select(state.count > 0.0, result, kNan);
    return {{cast<Output>(result)}};
  }

 private:
  static constexpr bool kProduct = Term::kForm == Form::kProduct;
  static constexpr int kDoublesPerTerm =
      Term::kForm == Form::kSum || (kProduct && !Term::kNarrow) ? 2 : 1;

  JR_OUTLINE static void add_term(State& state, const Parts& term) {
    const auto finite = is_finite(term.a) & is_finite(term.b);
    state.special =
        select(finite, state.special, state.special + (kProduct ? term.a * term.b : term.a));
    const F64 a = select(finite, term.a, 0.0), b = select(finite, term.b, 0.0);
    if constexpr (kProduct && !Term::kNarrow) {
      state.finite.add_product(a, b);
    } else {
      state.finite.add(kProduct ? a * b : a);
      if constexpr (Term::kForm == Form::kSum) state.finite.add(b);
    }
  }

  // The quicker way on vectors, unless the block holds a term that doubles cannot slice.
  template <class Block>
  JR_INLINE static bool fold_in_slices(State& state, const Block& block) {
    F64 terms[kDoublesPerTerm * kMaxBlock];
    F64 total(0);  // of the magnitudes: it bounds each of them, and keeps NaN
    const F64 count = block.for_each([&](int i) JR_LAMBDA {
      const auto [a, b] = Term::read(block, i);
      const F64 head = kProduct ? a * b : a;
      terms[i] = head;
      total = total + magnitude(head);
      if constexpr (Term::kForm == Form::kSum) {
        terms[block.size() + i] = b;
        total = total + b;
      } else if constexpr (kDoublesPerTerm == 2) {
        terms[block.size() + i] = fused(a, b, -head);
        const auto underflows = (magnitude(head) < 0x1p-900) & (a != 0.0) & (b != 0.0);
        total = select(underflows, F64(kNan), total);
      }
    });
    if (!all_of(total < 0x1p900)) return false;
    double largest = 0;
    for (int at = 0; at < kLanes; ++at) largest = greater_of(lane(total, at), largest);
    state.finite.add_slices(terms, kDoublesPerTerm * block.size(), largest);
    state.count = state.count + count;
    return true;
  }
};

}  // namespace jaxreduce::inline JR_TARGET
