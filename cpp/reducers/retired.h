// Kernels that only stored exports name. They take one pass, and their bits depend on the order.
//
// A sharded export has fixed the size of their states, and has no loop for undecided outputs. So
// today's kernels cannot serve under their names. On the CPU they are compiled only once.
#pragma once

#include "reducers/complex_variance.h"
#include "reducers/scaled_exponentials.h"

namespace jaxreduce::inline JR_TARGET {

// The variance of floats. A double has the digits to lose on a block whose center is far from its
// mean.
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
      const F64 first = cast<double>(block.any_term(0));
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

// A running maximum, and the sum of exp(x - maximum).
template <class T>
struct LogSumExp : Reducer<T> {
  static constexpr int kOutputs = 4;
  static constexpr const char* kOutputNames = "value peak scaled_sum log_sum";
  static constexpr int kMinBlock = 16;
  static constexpr bool kMayFlush = true;
  using V = Lanes<T>;
  using State = ScaledExponentials<T>;

  JR_INLINE static State identity() { return State::none(); }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    constexpr T kNothing = -Float<T>::kInfinity;
    V peak = state.peak;  // here a NaN stays, and a NaN term is passed over
    V other = peak;
    V terms[kMaxBlock];  // columns far apart would evict each other before a second read
    block.peek_pairs([&](int i, int j) JR_LAMBDA {
      peak = greater_of(terms[i] = block.get(i, kNothing), peak);
      other = greater_of(terms[j] = block.get(j, kNothing), other);
    });
    peak = greater_of(other, peak);
    if (any_of((peak > state.peak) & (state.peak > kNothing))) state.raise_to(peak);

    // Starting from 1, the sum is never less than a term, which makes its error cheap to find.
    V head(1), tail(0);
    const V shift = -greater_of(peak, V(-Float<T>::kLargest));
    block.for_each([&](int i) JR_LAMBDA {
      const DoubleWord<V> drop = fast_two_sum(terms[i], shift);
      const V term = select(drop.head < Logarithms<T>::kUnderflow, V(0),
                            exponential(drop.head, drop.tail).value());
      const DoubleWord<V> step = fast_two_sum(head, term);
      head = step.head;
      tail = tail + step.tail;
    });
    if (const auto lost = is_nan(head) | is_nan(peak); any_of(lost)) {
      block.peek_each([&](int i)
                          JR_LAMBDA { peak = select(is_nan(terms[i]), V(Float<T>::kNan), peak); });
      head = select(lost, V(1), head);
      tail = select(lost, V(0), tail);
    }
    state.peak = peak;
    accumulate(state.sum, DoubleWord<V>{head - T(1), tail});
    state.sum = fast_two_sum(state.sum.head, state.sum.tail);
  }

  JR_INLINE static void merge(State& state, const State& other) { state.merge(other); }

  JR_INLINE static Finished<T, 4> finish(const State& state, const Options&, int) {
    return state.finish();
  }
};

struct Squared : Power<2, 1> {
  JR_INLINE static F64 of(F64 x, F64) { return x * x; }
};

struct SquaredDifference : Power<2, 2> {
  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    return {block.wide(i, 0) - block.wide(i, 0, kSecond), F64(0)};
  }
  JR_INLINE static F64 of(F64 difference, F64) { return difference * difference; }
};

// For doubles. A difference that overflows is held as its half, in the second component.
struct WideSquaredDifference : Power<2, 2> {
  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    const auto [x, y] = Power::read(block, i);
    const auto fits = is_finite(x - y);
    return {select(fits, x - y, 0.0), select(fits, F64(0), x * 0.5 - y * 0.5)};
  }
  JR_INLINE static F64 of(F64 difference, F64 half) {
    const F64 whole = multiply_add(half, F64(2), difference);
    return whole * whole;
  }
};

// Two floats whose squares add up to the sum of squares, to twice their precision. The norm of many
// arrays is then the norm of these pairs, with no error from rounding the parts.
template <bool kRescales>
struct SplitNorm : NarrowPowerSum<Squared> {
  static constexpr const char* kOutputNames = "scaled rest unit";

  JR_INLINE static Finished<float, 3> finish(const State& state, const Options& options, int) {
    const F64 norm = square_root(state.total);
    const F64 unit = kRescales ? unit_of_result(norm, options.format) : F64(1);
    const F64 inverse = reciprocal_bound(unit);
    const F32 head = cast<float>(greater_of(F64(0), norm * inverse * (1 - 0x1p-23) - 0x1p-149));
    const F64 rest = state.total * inverse * inverse - cast<double>(head) * cast<double>(head);
    return {{head, cast<float>(square_root(greater_of(rest, F64(0)))), cast<float>(unit)}};
  }
};

template <class Registrar>
void register_retired(Registrar r) {
  constexpr Complex kBoth = Complex::kBothParts;
  const auto retired = [](const char* name) { return KernelName{name, name, Variant::kRetired}; };
  using Distance32 = NarrowPowerSum<SquaredDifference>;
  using Distance64 = ScaledPowerSum<WideSquaredDifference>;
  r.template add<NarrowVariance, WideVariance<1>>(retired("var"), {.divide = true});
  r.template add<NarrowVariance, WideVariance<1>>(retired("std"), {.divide = true, .root = true});
  r.template add<LogSumExp<float>, LogSumExp<double>>(retired("logsumexp"));
  r.template add<SplitNorm<false>>(retired("split_norm"), {.complex = kBoth});
  r.template add<SplitNorm<true>>(retired("scaled_norm"), {.complex = kBoth});
  r.template add<Distance32, Distance64>(retired("squared_distance"), {.complex = kBoth});
  r.template add<Distance32, Distance64>(retired("var_about"), {.complex = kBoth, .divide = true});
  r.template add<Distance32, Distance64>(retired("std_about"),
                                         {.complex = kBoth, .divide = true, .root = true});
}

}  // namespace jaxreduce::inline JR_TARGET
