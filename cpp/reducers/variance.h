// The correctly rounded variance, from the exact sum S of n terms and that of their squares, Q:
// it is (n Q - S^2) / (n (n - ddof)).
//
// The other outputs are what it was divided by, the mean, what rounding took from the mean, and the
// result in its unit. They too depend on nothing but the terms.
#pragma once

#include "reducers/bounded_sum.h"
#include "reducers/long_results.h"
#include "reducers/term_range.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
struct VarianceReducer : Reducer<T, double> {
  static constexpr int kOutputs = 6;
  static constexpr const char* kOutputNames = "value degrees mean residual scaled unit";

  // A derivative adds the residual to deviations, so it is rounded to a multiple of their last
  // place, which is this. It is 0 where the mean is too small for its residual to matter.
  JR_INLINE static F64 residual_grid(F64 result, F64 mean, const Options& options) {
    const auto power = [](int k)
                           JR_LAMBDA { return reinterpret<double>(uint64_t(1023 + k) << 52); };
    const int precision = options.format.precision;
    const F64 size = select(is_finite(result), result, 0.0);
    const F64 spread = binade(options.root ? size : square_root(size));
    const F64 least(power(options.format.min_exponent));
    const F64 floor = greater_of(binade(mean) * power(-lesser_of(precision, 40)) * 0.5, least);
    const auto matters = (binade(mean) > greater_of(spread, least)) & is_finite(mean);
    return select(matters, greater_of(spread, floor) * power(1 - precision), 0.0);
  }
};

// Leaves room in the fixed point for n Q.
template <class T>
struct RoomySquare : Square<T> {
  static constexpr int kHighest = Square<T>::kHighest + 64;
};

template <class T>
struct FixedVariance : VarianceReducer<T> {
  using Sum = FixedSum<Value<T>>;
  using Squares = FixedSum<RoomySquare<T>>;
  static constexpr int kMinBlock = kMaxBlock;

  struct State {
    typename Sum::State sum;
    typename Squares::State squares;
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    Sum::fold(state.sum, block, options);
    Squares::fold(state.squares, block, options);
  }

  template <class Read = Unchanged>
  JR_INLINE static void merge(State& state, const State& other, Read read = {}) {
    state.sum.merge(other.sum, read);
    state.squares.merge(other.squares, read);
  }

  JR_OUTLINE static Finished<T, 6> finish(State& state, const Options& options, int live_lanes) {
    const I64 sign = state.sum.finite.take_sign();
    state.squares.finite.take_sign();
    const F64 count = state.sum.count, degrees = degrees_of_freedom(count, options);
    const auto defined = (state.sum.special == 0.0) & (count > 0.0) & (degrees > 0.0);
    LongResults results{{}, live_lanes};
    for (int at = 0; at < live_lanes; ++at) {
      const double n = clamp(lane(count, at), 1, 0x1p53), divisor = lane(degrees, at);
      subtract_square(state, uint64_t(n), at);
      LeadingDigits digits = state.squares.finite.leading_digits(at);
      digits.divide(n);
      digits.divide(divisor >= 0x1p-100 && is_finite(divisor) ? divisor : 1);
      results.of[at] = digits.leading_bits();
    }
    const auto sized = results.with_unit<T>(options, select(defined, F64(0), kNan));
    if (options.results == 1) return {{sized.values[0]}};
    const Options of_mean{.divide = true, .format = options.format};
    const F64 mean = state.sum.rounded(sign, of_mean, live_lanes, F64(1));
    const F64 grid = FixedVariance::residual_grid(cast<double>(sized.values[0]), mean, options);
    F64 residual(0);
    for (int at = 0; at < live_lanes; ++at) {
      if (!(lane(grid, at) > 0)) continue;
      LeadingDigits digits = state.sum.finite.leading_digits(at);
      digits.divide(clamp(lane(count, at), 1, 0x1p53));
      const double steps = steps_beyond(digits.leading_bits(), lane(mean, at), lane(grid, at));
      set_lane(residual, at, (lane(sign, at) ? -steps : steps) * lane(grid, at) + 0.0);
    }
    return {{sized.values[0], cast<T>(degrees), cast<T>(mean), cast<T>(residual), sized.values[1],
             sized.values[2]}};
  }

 private:
  // Turns Q into n Q - S^2, a column of digits at a time.
  JR_INLINE static void subtract_square(State& state, uint64_t n, int at) {
    const auto& sum = state.sum.finite;
    auto& squares = state.squares.finite;
    const int top = sum.top_digit(at);
    int bottom = 0;
    while (bottom < top && sum.digit(bottom, at) == 0) ++bottom;
    Uint128 column = 0;
    JR_UNROLL_IF(false)
    for (int j = 0; j < squares.kLimbs; ++j) {
      column += Uint128{n} * squares.digit(j, at);
      for (int i = greater_of(bottom, j - top); i <= lesser_of(top, j - bottom); ++i)
        column -= Uint128{sum.digit(i, at)} * sum.digit(j - i, at);
      set_lane(squares.limb[j], at, uint64_t(column) & kDigitMask);
      column = Int128(column) >> kDigitBits;
    }
  }

  // (exact - |rounded|) / grid, rounded to the nearest integer.
  JR_INLINE static double steps_beyond(const LongFloat& exact, double rounded, double grid) {
    const ScaledInteger near(rounded), step(grid);
    const int dropped = step.exponent + bit_length(step.mantissa) - 1 - exact.exponent;
    const int shift = near.exponent - exact.exponent;
    if (dropped < 1 || dropped > 126 || shift < 0 || shift > 126) return 0;  // no sum gives these
    const Uint128 excess = exact.mantissa - (Uint128{near.mantissa} << shift);
    const int64_t halves = Int128(excess) >> (dropped - 1);
    const bool sticky = exact.sticky || (excess & ((Uint128{1} << (dropped - 1)) - 1)) != 0;
    return (halves >> 1) + ((halves & 1) && (sticky || (halves & 2)));
  }
};

struct VarianceWithRange;

template <class T, bool kOfIntegers = false>
struct ExactVariance : VarianceReducer<T> {
  using Sum = ExactSum<Value<T>>;
  using SlowPath = FixedVariance<T>;
  using SecondTry = std::conditional_t<sizeof(T) == 8, VarianceWithRange, void>;
  static constexpr bool kRoundsUp = true;
  static constexpr bool kNarrow = sizeof(T) == 4;
  static constexpr int kMinBlock = 16;

  struct State {
    typename Sum::State terms;
    WideBounds squares;
  };

  JR_INLINE static State identity() { return {}; }

  // Q needs more digits than S, since the two cancel. Sixteen squares of floats that lie so close
  // together as to cancel heavily have an exact sum in a double.
  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    block.template for_each_run<kNarrow ? 16 : kMaxBlock>([&](const auto& run) JR_LAMBDA {
      std::conditional_t<kNarrow, NarrowBounds, WideBounds> squares{};
      state.terms.count = state.terms.count + run.for_each([&](int i) JR_LAMBDA {
        const F64 x = run.wide(i, 0);
        state.terms.sum.add(x);
        squares.add_product(x, x);
      });
      if constexpr (kNarrow) {
        state.squares.merge({squares.upper, {F64(0), add_up(squares.upper, squares.negated)}});
      } else {
        state.squares.merge(squares);
      }
    });
    Sum::count_specials(state.terms, block);
  }

  JR_INLINE static void merge(State& state, const State& other) {
    Sum::merge(state.terms, other.terms);
    state.squares.merge(other.squares);
  }

  JR_INLINE static Finished<T, 6> finish(const State& state, const Options& options,
                                         int live_lanes) {
    const F64 n = state.terms.count, degrees = degrees_of_freedom(n, options);
    return complete(state, options, live_lanes, round(state, degrees, options));
  }

 protected:
  struct Attempt {
    Rounded<T> result;
    MaskOf<T> is_trivial;  // it is 0 or NaN
  };

  JR_INLINE static Attempt round(const State& state, F64 degrees, const Options& options) {
    const F64 n = state.terms.count;
    const Ball sum = state.terms.sum.ball();
    const auto [squared_spread, is_zero] = spread_of<!kNarrow>(sum, state.squares, n);
    // A float's bounds show an infinite term, and a double's count does.
    const auto defined = is_finite(kNarrow ? sum.head : n) & (n > 0.0) & (degrees > 0.0);
    auto [value, certain] = round_quotient(squared_spread, n, degrees, options);
    const auto known = mask_for<T>(is_zero | !defined);
    if constexpr (kNarrow) {
      if (!all_of(certain | known)) settle_ties(state, degrees, options, value, certain);
    }
    value = select(known, cast<T>(select(defined, F64(0), kNan)), value);
    return {Rounded<T>(value, certain | known), known};
  }

  // Adds the other outputs.
  JR_INLINE static Finished<T, 6> complete(const State& state, const Options& options,
                                           int live_lanes, const Attempt& attempt) {
    const auto [value, certain] = attempt.result;
    const F64 n = state.terms.count, degrees = degrees_of_freedom(n, options);
    const auto sized =
        with_unit_of_one<T>(value, certain, attempt.is_trivial, options, options.results > 4);
    Finished<T, 6> result{{value}, sized.decided};
    if (options.results == 1) return result;

    const auto mean =
        Sum::finish(state.terms, {.divide = true, .format = options.format}, live_lanes);
    result = {{value, cast<T>(degrees), mean.values[0], Lanes<T>(0), value, sized.values[2]},
              MaskOf<T>(sized.decided & mean.decided)};
    // An infinite term hides the count of doubles, which the degrees need.
    if constexpr (!kNarrow) result.decided = result.decided & is_finite(n);
    if (options.results <= 3) return result;
    const F64 center = cast<double>(mean.values[0]);
    const F64 grid = ExactVariance::residual_grid(cast<double>(value), center, options);
    if (!any_of(grid > 0.0)) return result;
    const auto [residual, settled] = round_residual(state.terms.sum.ball(), n, center, grid);
    result.values[3] = cast<T>(select(grid > 0.0, residual, 0.0));
    result.decided = result.decided & mask_for<T>(settled | (grid == 0.0));
    return result;
  }

 private:
  struct Spread {
    Ball ball;
    MaskOf<double> is_zero;
  };

  // n Q - S^2. Its radius can be 0 only with kFindsExact.
  template <bool kFindsExact>
  JR_INLINE static Spread spread_of(const Ball& s, const WideBounds& squares, F64 n) {
    const Wide product = two_product(n, squares.head), square = two_product(s.head, s.head);
    const Wide difference = two_sum(product.head, -square.head),
               lost = two_product(n, squares.lost.upper);
    const Wide cross = kNarrow ? Wide{} : two_product(s.head * -2.0, s.tail);
    Wide tail{difference.tail, F64(0)};
    const auto add = [&](F64 x) JR_LAMBDA {
      const Wide step = two_sum(tail.head, x);
      tail = {step.head, tail.tail + magnitude(step.tail)};
    };
    add(product.tail), add(-square.tail), add(lost.head);
    if constexpr (!kNarrow) add(cross.head), add(-s.tail * s.tail);
    const F64 width = n * (squares.lost.upper + squares.lost.negated) +
                      (magnitude(s.head) * 2.0 + s.radius) * s.radius;
    const Wide center = two_sum(difference.head, tail.head);
    F64 radius = width * 2.0 + product.head * 0x1p-98 + magnitude(lost.head) * 0x1p-50 + 0x1p-1000;
    if constexpr (kFindsExact) {
      const F64 errors = width + tail.tail + magnitude(lost.tail) + magnitude(cross.tail) +
                         magnitude(fused(s.tail, s.tail, -s.tail * s.tail));
      const auto clear_of_underflow =
          (magnitude(s.head) > 0x1p-300) & ((s.tail == 0.0) | (magnitude(s.tail) > 0x1p-400));
      radius = select((errors == 0.0) & clear_of_underflow, F64(0), radius);
    }
    // Terms that are not all equal differ by a last place of the largest, in n - 1 pairs or more.
    const F64 least =
        (n - 1.0) * (kOfIntegers ? n * n * 0.5 : square.head * (kNarrow ? 0x1p-49 : 0x1p-107));
    const auto all_equal = (center.head + radius * 2.0) * (n * n) < least;
    const auto all_zero = (squares.head == 0.0) & (squares.lost.upper == 0.0);
    const MaskOf<double> is_zero = (all_equal & is_finite(least)) | all_zero | (n == 1.0) |
                                   ((center.head == 0.0) & (radius == 0.0));
    return {{center.head, center.tail, radius}, is_zero};
  }

  JR_INLINE static Rounded<T> round_quotient(const Ball& squared_spread, F64 n, F64 degrees,
                                             const Options& options) {
    if constexpr (kNarrow) {
      const F64 inverse = F64(1) / (n * degrees);
      const F64 slack = squared_spread.radius + magnitude(squared_spread.head) * 0x1p-50;
      const Interval ends{(squared_spread.head - slack) * inverse,
                          (squared_spread.head + slack) * inverse};
      return (options.root ? ends.root() : ends).round(options.format);
    } else {
      const Ball variance = squared_spread.divided_by(n).divided_by(degrees);
      return (options.root ? variance.root() : variance).round(options.format);
    }
  }

  // A result that is a tie is a double too, and no step on the way to it is rounded.
  JR_OUTLINE static void settle_ties(const State& state, const F64& degrees, const Options& options,
                                     F32& value, MaskOf<float>& certain) {
    const F64 n = state.terms.count;
    const Ball squared_spread = spread_of<true>(state.terms.sum.ball(), state.squares, n).ball;
    const Wide divisor = two_product(n, degrees);
    const F64 variance = squared_spread.head / divisor.head, root = square_root(variance);
    const F64 errors = squared_spread.radius + magnitude(squared_spread.tail) +
                       magnitude(divisor.tail) +
                       magnitude(fused(variance, divisor.head, -squared_spread.head)) +
                       (options.root ? magnitude(fused(root, root, -variance)) : F64(0));
    const auto exact = mask_for<float>(errors == 0.0);
    value =
        select(exact, cast<float>(round_to(options.format, options.root ? root : variance)), value);
    certain = certain | exact;
  }

  JR_INLINE static Rounded<double> round_residual(const Ball& sum, F64 n, F64 mean, F64 grid) {
    const Wide left = two_sum(fused(-n, mean, sum.head), sum.tail);
    const F64 residual = left.head / n;
    const auto inexact =
        (sum.radius != 0.0) | (left.tail != 0.0) | (fused(-residual, n, left.head) != 0.0);
    const F64 slack = select(inexact, sum.radius * 2.0 / n + magnitude(residual) * 0x1p-50, 0.0);
    const F64 magic = grid * Float<double>::kIntegerMagic;
    const F64 top = (residual + slack) + magic;
    return Rounded<double>(
        top - magic, (top == (residual - slack) + magic) & is_finite(top) & (grid > 0x1p-900));
  }
};

// Bounds on the squares of doubles cannot show that terms are equal, nor that the deviation of a
// pair is a tie, as it often is. The least and the greatest term show both.
struct VarianceWithRange : ExactVariance<double> {
  using SecondTry = void;

  struct State {
    ExactVariance::State sums;
    TermRange range;
  };

  JR_INLINE static State identity() { return {{}, TermRange::none()}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    ExactVariance::fold(state.sums, block, options);
    state.range.fold(block, kFirst);
  }

  JR_INLINE static void merge(State& state, const State& other) {
    ExactVariance::merge(state.sums, other.sums);
    state.range.merge(other.range);
  }

  JR_INLINE static Finished<double, 6> finish(const State& state, const Options& options,
                                              int live_lanes) {
    const F64 n = state.sums.terms.count, degrees = degrees_of_freedom(n, options);
    const F64 width = state.range.greatest - state.range.least;
    const MaskOf<double> is_constant = (width == 0.0) & (degrees > 0.0);
    const bool halves = options.root && options.format.precision == 53;
    const auto is_pair = (n == (halves ? 2 : kNan)) & (degrees == 2.0) & (width > 0x1p-1000);
    const auto shown = is_constant | (is_pair & is_finite(width));
    Attempt attempt{Rounded<double>(magnitude(width) * 0.5, shown), is_constant};
    if (!all_of(shown)) {
      const auto [result, is_trivial] = round(state.sums, degrees, options);
      attempt = {Rounded<double>(select(shown, attempt.result.value, result.value),
                                 shown | result.certain),
                 MaskOf<double>(is_constant | is_trivial)};
    }
    return complete(state.sums, options, live_lanes, attempt);
  }
};

// For 64-bit integers, which no double holds. Each is a + b, and its square is a a + 2 a b + b b.
template <class OfDoubles>
struct IntegerVariance : Reducer<int64_t, double, double> {
  static constexpr bool kIsSlow = std::is_void_v<typename OfDoubles::SlowPath>;
  using SlowPath = std::conditional_t<kIsSlow, void, IntegerVariance<FixedVariance<double>>>;
  using State = typename OfDoubles::State;
  static constexpr int kOutputs = OfDoubles::kOutputs;
  static constexpr const char* kOutputNames = OfDoubles::kOutputNames;
  static constexpr bool kRoundsUp = OfDoubles::kRoundsUp;
  static constexpr int kMinBlock = OfDoubles::kMinBlock;

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    const double wrap = options.is_unsigned ? 0x1p64 : 0;
    const F64 count = block.for_each([&](int i) JR_LAMBDA {
      const auto [high, b] = LongInteger<int32_t>::read(block, i);
      add(state, select(high < 0.0, high + wrap, high), b);
    });
    if constexpr (kIsSlow) {
      state.sum.count = state.sum.count + count;
    } else {
      state.terms.count = state.terms.count + count;
    }
  }

  JR_INLINE static void merge(State& state, const State& other) { OfDoubles::merge(state, other); }

  template <class Read>
    requires kIsSlow
  JR_INLINE static void merge(State& state, const State& other, Read read) {
    OfDoubles::merge(state, other, read);
  }

  JR_INLINE static Finished<double, 6> finish(State& state, const Options& options,
                                              int live_lanes) {
    return OfDoubles::finish(state, options, live_lanes);
  }

 private:
  JR_INLINE static void add(State& state, const F64& a, const F64& b)
    requires(!kIsSlow)
  {
    state.terms.sum.add(a), state.terms.sum.add(b);
    state.squares.add_product(a, a);
    state.squares.add_product(a + a, b);
    state.squares.add_product(b, b);
  }

  // Out of line, it needs less of a CUDA thread's stack.
  JR_OUTLINE static void add(State& state, F64 a, F64 b)
    requires kIsSlow
  {
    state.sum.finite.reserve(2), state.squares.finite.reserve(6);
    state.sum.template add<Form::kSum, false>({a, b});
    state.squares.template add<Form::kProduct, false>({a, a});
    state.squares.template add<Form::kProduct, false>({a + a, b});
    state.squares.template add<Form::kProduct, false>({b, b});
  }
};

template <class Registrar>
void register_variance(Registrar r) {
  using OfIntegers = IntegerVariance<ExactVariance<double, true>>;
  for (const bool root : {false, true}) {
    const KernelName name = root ? KernelName{"std", "exact_std"} : KernelName{"var", "exact_var"};
    Options options{.divide = true, .root = root};
    r.template add<ExactVariance<float>, ExactVariance<double>, OfIntegers>(name, options);
    options.is_unsigned = true;
    r.template add<OfIntegers>(name, options);
  }
}

}  // namespace jaxreduce::inline JR_TARGET
