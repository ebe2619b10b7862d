// The correctly rounded sum of (x - y)^2, divided and rooted as the options say.
#pragma once

#include "reducers/bounded_sum.h"
#include "reducers/long_results.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
struct DistanceReducer : Reducer<T, double> {
  static constexpr int kOperands = 2;
  static constexpr int kOutputs = 3;
  static constexpr const char* kOutputNames = "value scaled unit";
};

// One of the four products in x x - x y - y x + y y, as a block.
template <class Block>
struct ExpandedSquare {
  const Block& block;
  int product;

  JR_INLINE int size() const { return block.size(); }

  template <class Visit>
  JR_INLINE F64 for_each(Visit visit) const {
    return block.for_each(visit);
  }

  template <class Fill>
  JR_INLINE F64 wide(int i, Fill, int role = kFirst) const {
    const F64 x = block.wide(i, 0), y = block.wide(i, 0, kSecond);
    return select(is_finite(x) & is_finite(y), product >> role & 1 ? -y : x, x - y);
  }
};

template <class T>
struct FixedDistance : DistanceReducer<T> {
  using Sum = FixedSum<Product<T>>;
  using State = typename Sum::State;
  static constexpr int kMinBlock = kMaxBlock;

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    const F64 before = state.count;
    JR_UNROLL_IF(false)
    for (int product = 0; product < 4; ++product) {
      state.count = F64(0);
      Sum::fold(state, ExpandedSquare<Block>{block, product}, options);
    }
    state.count = before + state.count * options.elements_per_term;
  }

  template <class Read = Unchanged>
  JR_INLINE static void merge(State& state, const State& other, Read read = {}) {
    state.merge(other, read);
  }

  JR_OUTLINE static Finished<T, 3> finish(State& state, const Options& options, int live_lanes) {
    state.finite.take_sign();
    const F64 degrees = options.divide ? degrees_of_freedom(state.count, options) : F64(1);
    LongResults results{{}, live_lanes};
    for (int at = 0; at < live_lanes; ++at) {
      LeadingDigits digits = state.finite.leading_digits(at);
      const double divisor = lane(degrees, at);
      if (options.divide && divisor >= 0x1p-100 && is_finite(divisor)) digits.divide(divisor);
      results.of[at] = digits.leading_bits();
    }
    return results.with_unit<T>(options, select(degrees > 0.0, state.special, kNan));
  }
};

// Ties are common among points that lie close together, so an exact difference widens no bound.
template <class T>
struct ExactDistance : DistanceReducer<T> {
  using SlowPath = FixedDistance<T>;
  static constexpr bool kRoundsUp = true;
  static constexpr bool kNarrow = sizeof(T) == 4;

  struct State {
    std::conditional_t<kNarrow, NarrowBounds, WideBounds> sum;
    F64 count;
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    const F64 count = block.for_each([&](int i) JR_LAMBDA {
      const F64 x = block.wide(i, 0), y = block.wide(i, 0, kSecond);
      const F64 difference = subtract_up(x, y);
      if constexpr (kNarrow) {
        const F64 opposite = subtract_up(y, x);
        const F64 most = greater_of(difference, opposite), least = lesser_of(difference, opposite);
        state.sum = {multiply_add_up(most, most, state.sum.upper),
                     multiply_add_up(-least, least, state.sum.negated)};
      } else {
        F64 large, small;
        order_by_magnitude(x, -y, large, small);
        const F64 lost = subtract_up(small, subtract_up(difference, large));
        state.sum.add_product(difference, difference);
        state.sum.lost.add_product(difference, lost + lost);
        // This covers the square of what was lost, and its own rounding.
        const F64 slack = fused_up(magnitude(difference) * 0x1p-48, magnitude(lost), F64(0));
        state.sum.lost.merge({slack, slack});
      }
    });
    state.count = state.count + count * options.elements_per_term;
  }

  JR_INLINE static void merge(State& state, const State& other) {
    state.sum.merge(other.sum);
    state.count = state.count + other.count;
  }

  JR_INLINE static Finished<T, 3> finish(const State& state, const Options& options, int) {
    auto enclosure = state.sum.enclosure();
    const F64 degrees = options.divide ? degrees_of_freedom(state.count, options) : F64(1);
    MaskOf<T> is_zero, undefined;
    if constexpr (kNarrow) {
      is_zero = mask_for<T>(enclosure.high == 0.0);
      undefined = mask_for<T>(is_nan(enclosure.high + degrees));
      if (options.divide) {
        const Interval ratio{enclosure.low / degrees, enclosure.high / degrees};
        const F64 error = magnitude(fused(ratio.low, degrees, -enclosure.low)) +
                          magnitude(fused(ratio.high, degrees, -enclosure.high));
        const F64 slack = select(error > 0.0, ratio.high * 0x1p-51, 0.0);
        enclosure = {ratio.low - slack, ratio.high + slack};
      }
    } else {
      is_zero = (enclosure.head == 0.0) & (enclosure.radius == 0.0);
      undefined = is_nan(state.sum.head + degrees);
      if (options.divide) enclosure = enclosure.divided_by(degrees);
    }
    auto [value, certain] = (options.root ? enclosure.root() : enclosure).round(options.format);
    value = select(undefined, Lanes<T>(Float<T>::kNan), select(is_zero, Lanes<T>(0), value));
    return with_unit_of_one<T>(value, certain | undefined | is_zero, is_zero, options,
                               options.results > 1);
  }
};

template <class Registrar>
void register_distance(Registrar r) {
  using Narrow = ExactDistance<float>;
  using Wide = ExactDistance<double>;
  constexpr Complex kBoth = Complex::kBothParts;
  r.template add<Narrow, Wide>({"squared_distance", "exact_squared_distance"}, {.complex = kBoth});
  r.template add<Narrow, Wide>({"var_about", "exact_var_about"},
                               {.complex = kBoth, .divide = true});
  r.template add<Narrow, Wide>({"std_about", "exact_std_about"},
                               {.complex = kBoth, .divide = true, .root = true});
}

}  // namespace jaxreduce::inline JR_TARGET
