// The slow path of exact sums: it adds in fixed point, and always decides.
#pragma once

#include "math/fixed_point.h"
#include "reducers/condense.h"

namespace jaxreduce::inline JR_TARGET {

template <class Term>
using ExactOutput = std::conditional_t<Term::kNarrow, float, double>;

// What the two paths of an exact sum have in common.
template <class Term>
struct ExactReducer : Reducer<typename Term::Input, double, ExactOutput<Term>> {
  static constexpr int kOperands = Term::kOperands;
  static constexpr int kOutputs = Term::kHasUnit ? 3 : 1;
  static constexpr const char* kOutputNames = Term::kHasUnit ? "value scaled unit" : "value";
};

// Adds a term that is infinite or NaN to `special`, and gives 0 in its place.
template <Form kForm>
JR_INLINE Parts take_specials(const Parts& term, F64& special) {
  constexpr bool kProduct = kForm == Form::kProduct;
  const auto ordinary = kProduct ? is_finite(term.a) & is_finite(term.b) : is_finite(term.a);
  special = select(ordinary, special, special + (kProduct ? term.a * term.b : term.a));
  return {select(ordinary, term.a, 0.0), select(ordinary, term.b, 0.0)};
}

// The state of the slow path. Terms of one range share its code, which is long.
template <int kLowest, int kHighest>
struct FixedTotal {
  FixedPoint<kLowest, kHighest> finite;
  F64 special;  // the sum of the infinities and NaNs
  F64 count;

  template <Form kForm, bool kNarrow>
  JR_OUTLINE void add(const Parts& term) {
    constexpr bool kProduct = kForm == Form::kProduct;
    const auto [a, b] = take_specials<kForm>(term, special);
    if constexpr (kProduct && !kNarrow) {
      finite.add_product(a, b);
    } else {
      finite.add(kProduct ? a * b : a);
      if constexpr (kForm == Form::kSum) finite.add(b);
    }
  }

  template <class Read>
  JR_OUTLINE void merge(const FixedTotal& other, Read read) {
    finite.merge(other.finite, read);
    special = special + read(other.special);
    count = count + read(other.count);
  }

  // The result in a unit that is a power of two, after `sign` was taken from the finite part.
  JR_OUTLINE F64 rounded(const I64& sign, const Options& options, int live_lanes,
                         const F64& unit) const {
    F64 result(0);
    for (int at = 0; at < live_lanes; ++at) {
      LongFloat value = finite.leading_bits(at);
      if (value.mantissa == 0) continue;
      if (options.divide) value.divide(uint64_t(clamp(lane(count, at), 1, 0x1p53)));
      if (options.root) value.take_root();
      value.exponent -= int(bits_of(lane(unit, at)) >> 52) - 1023;
      set_lane(result, at, value.round(options.format));
    }
    result = select(special == 0.0, with_sign_of(result, reinterpret<double>(sign)), special);
    return options.divide && !options.empty_is_zero ? select(count > 0.0, result, kNan) : result;
  }
};

template <class Term>
struct FixedSum : ExactReducer<Term> {
  using Output = ExactOutput<Term>;
  using State = FixedTotal<Term::kLowest, Term::kHighest>;
  static constexpr int kMinBlock = kMaxBlock;

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    state.finite.reserve(kDoublesPerTerm * block.size());
    if constexpr (kLanes > 1) {
      if (fold_condensed(state, block) || fold_in_slices(state, block)) return;
    }
    state.count = state.count + block.for_each([&](int i) JR_LAMBDA {
      state.template add<Term::kForm, Term::kNarrow>(Term::read(block, i));
    });
  }

  template <class Read = Unchanged>
  JR_INLINE static void merge(State& state, const State& other, Read read = {}) {
    state.merge(other, read);
  }

  JR_INLINE static auto finish(State& state, const Options& options, int live_lanes) {
    const I64 sign = state.finite.take_sign();
    const F64 value = state.rounded(sign, options, live_lanes, F64(1));
    Finished<Output, FixedSum::kOutputs> result{{cast<Output>(value)}};
    if constexpr (Term::kHasUnit) {
      if (options.results == 1) return result;
      const F64 unit = unit_of_result(value, options.format);
      result.values[1] = cast<Output>(state.rounded(sign, options, live_lanes, unit));
      result.values[2] = cast<Output>(unit);
    }
    return result;
  }

 private:
  static constexpr bool kProduct = Term::kForm == Form::kProduct;
  static constexpr int kDoublesPerTerm =
      Term::kForm == Form::kSum || (kProduct && !Term::kNarrow) ? 2 : 1;

  JR_INLINE static void add_slices(State& state, F64* terms, int count, F64 bound) {
    double largest = 0;
    for (int at = 0; at < kLanes; ++at) largest = greater_of(lane(bound, at), largest);
    state.finite.add_slices(terms, count, largest);
  }

  // The quickest way on vectors.
  template <class Block>
  JR_INLINE static bool fold_condensed(State& state, const Block& block) {
    if constexpr (Term::kForm == Form::kSum || Term::kOperands > 1) {
      return false;
    } else {
      using V = Lanes<typename Term::Input>;
      const auto add = [&](const Condenser<Term>& condenser, auto read) JR_LAMBDA {
        if (!condenser.is_exact()) return false;
        F64 doubles[Condenser<Term>::kDoubles];
        state.count = state.count + condenser.run(block, read, doubles);
        add_slices(state, doubles, Condenser<Term>::kDoubles, condenser.total());
        return true;
      };
      if (block.size() <= 4) return false;
      const Condenser<Term> all(block, Unchanged{});
      if (all_of(is_finite(all.total())))
        return add(all, [&](int i) JR_LAMBDA { return Term::read(block, i); });
      F64 special = state.special;
      const bool done = add({block, [](V x) JR_LAMBDA { return select(is_finite(x), x, V(0)); }},
                            [&](int i) JR_LAMBDA {
                              return take_specials<Term::kForm>(Term::read(block, i), special);
                            });
      state.special = special;
      return done;
    }
  }

  // The next quickest, unless the block holds a term that doubles cannot slice.
  template <class Block>
  JR_INLINE static bool fold_in_slices(State& state, const Block& block) {
    F64 terms[kDoublesPerTerm * kMaxBlock];
    F64 total(0), special = state.special;  // the total of the magnitudes bounds each of them
    const F64 count = block.for_each([&](int i) JR_LAMBDA {
      const auto [a, b] = take_specials<Term::kForm>(Term::read(block, i), special);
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
    add_slices(state, terms, kDoublesPerTerm * block.size(), total);
    state.count = state.count + count;
    state.special = special;
    return true;
  }
};

}  // namespace jaxreduce::inline JR_TARGET
