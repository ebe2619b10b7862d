// The fast path of exact sums: bounds on the sum, which decide the result if they round alike.
// Everything rounds upward, so an upper bound on the negated sum stands in for the lower bound.
#pragma once

#include "math/enclosure.h"
#include "reducers/fixed_sum.h"

namespace jaxreduce::inline JR_TARGET {

// For floats: -negated <= sum <= upper.
struct NarrowBounds {
  F64 upper;
  F64 negated;

  JR_INLINE void add(F64 x) {
    upper = add_up(upper, x);
    negated = subtract_up(negated, x);
  }

  JR_INLINE void add_product(F64 a, F64 b) {
    upper = multiply_add_up(a, b, upper);
    negated = multiply_add_up(-a, b, negated);
  }

  JR_INLINE void merge(const NarrowBounds& other) {
    upper = add_up(upper, other.upper);
    negated = add_up(negated, other.negated);
  }

  JR_INLINE Interval enclosure() const { return {F64(0) - negated, upper}; }
  JR_INLINE Ball ball() const { return {upper, F64(0), (upper + negated) * 2.0}; }
};

// For doubles: a running sum, and bounds on all that it has lost.
struct WideBounds {
  F64 head;
  NarrowBounds lost;

  // With the operands in order, `kept` is exact in any rounding mode. Knuth's two-sum is not.
  JR_INLINE void add(F64 x) {
    F64 large, small;
    order_by_magnitude(head, x, large, small);
    head = add_up(head, x);
    const F64 kept = subtract_up(head, large);
    lost.merge({subtract_up(small, kept), subtract_up(kept, small)});
  }

  JR_INLINE void add_product(F64 a, F64 b) {
    const F64 product = a * b;
    add(product);
    lost.merge({fused_up(a, b, -product), fused_up(-a, b, product)});
  }

  JR_INLINE void merge(const WideBounds& other) {
    add(other.head);
    lost.merge(other.lost);
  }

  JR_INLINE Ball enclosure() const { return Ball::around(head, F64(0) - lost.negated, lost.upper); }
  JR_INLINE Ball ball() const { return enclosure(); }
};

template <class Term>
struct ExactSum : ExactReducer<Term> {
  using Output = ExactOutput<Term>;
  using SlowPath = FixedSum<Term>;
  static constexpr bool kRoundsUp = true;

  struct State {
    std::conditional_t<Term::kNarrow, NarrowBounds, WideBounds> sum;
    // A double's bounds cannot tell an infinite term from an overflow. So such terms, and NaN, are
    // added to the count, which is then the result.
    F64 count;
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    if constexpr (std::is_same_v<Term, Value<float>> || std::is_same_v<Term, Square<float>>) {
      if (block.size() > 1 && options.format.precision <= 11) return fold_coarsely(state, block);
    }
    const F64 count = block.for_each([&](int i) JR_LAMBDA {
      const Parts term = Term::read(block, i);
      if constexpr (Term::kForm == Form::kProduct) {
        state.sum.add_product(term.a, term.b);
      } else {
        state.sum.add(term.a);
        if constexpr (Term::kForm == Form::kSum) state.sum.add(term.b);
      }
    });
    // In a table of segments, every word that is touched costs a store.
    if (options.divide) state.count = state.count + count;
    count_specials(state, block);
  }

  // To be called after a block is added.
  template <class Block>
  JR_INLINE static void count_specials([[maybe_unused]] State& state,
                                       [[maybe_unused]] const Block& block) {
    if constexpr (kCountsSpecials) {
      if (all_of(is_finite(state.sum.head) | is_nan(state.count))) return;
      block.peek_each([&](int i) JR_LAMBDA {
        const auto [a, b] = Term::read(block, i);
        const F64 term = Term::kForm == Form::kProduct ? a * b : a;
        state.count = select(is_finite(a) & is_finite(b), state.count, state.count + term);
      });
    }
  }

  JR_INLINE static void merge(State& state, const State& other) {
    state.sum.merge(other.sum);
    state.count = state.count + other.count;
  }

  JR_INLINE static auto settled(const State& state, const Options&)
    requires std::is_same_v<typename Term::Input, double>
  {
    return is_nan(state.count);
  }

  JR_INLINE static auto finish(const State& state, const Options& options, int) {
    auto enclosure = state.sum.enclosure();
    if (options.divide)
      enclosure = enclosure.divided_by(greater_of(state.count, F64(options.empty_is_zero)));
    if (options.root) enclosure = enclosure.root();
    auto [value, certain] = enclosure.round(options.format);
    if constexpr (kCountsSpecials) {
      value = select(is_finite(state.count), value, state.count);
      certain = certain | !is_finite(state.count);
    }
    Finished<Output, ExactSum::kOutputs> result{{value}, certain};
    if constexpr (Term::kHasUnit) {
      if (options.results == 1) return result;
      // Any unit but 1 is rare, and left to the slow path. Zero is the same in all.
      const auto unit = cast<Output>(unit_of_result(cast<double>(value), options.format));
      result = {{value, value, unit}};
      result.decided = certain & ((unit == Output(1)) | (value == Output(0)));
      if constexpr (kCountsSpecials) result.decided = result.decided | !is_finite(state.count);
    }
    return result;
  }

 private:
  static constexpr bool kCountsSpecials = std::is_same_v<typename Term::Input, double>;

  // For a result in half precision, floats bound short runs tightly enough, at half the cost.
  template <class Block>
  JR_INLINE static void fold_coarsely(State& state, const Block& block) {
    block.template for_each_run<16>([&](const auto& run) JR_LAMBDA {
      F32 upper(0), negated(0);
      state.count = state.count + run.for_each([&](int i) JR_LAMBDA {
        const F32 x = run.get(i, 0);
        if constexpr (Term::kForm == Form::kProduct) {
          upper = multiply_add_up(x, x, upper);
          negated = multiply_add_up(-x, x, negated);
        } else {
          upper = add_up(upper, x);
          negated = subtract_up(negated, x);
        }
      });
      state.sum.merge({cast<double>(upper), cast<double>(negated)});
    });
  }
};

}  // namespace jaxreduce::inline JR_TARGET
