// The weighted mean sum(x y) / sum(y), rounded once, and the sum of the weights y.
#pragma once

#include "reducers/bounded_sum.h"
#include "reducers/long_results.h"
#include "reducers/term_range.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
struct Weight : Term<T, Form::kSingle, 2> {
  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    return {block.wide(i, 0, kSecond), F64(0)};
  }
};

template <class T, template <class> class Sum>
struct WeightedSums : Reducer<T, double> {
  using Products = Sum<Product<T>>;
  using Weights = Sum<Weight<T>>;
  static constexpr int kOperands = 2;
  static constexpr int kOutputs = 2;
  static constexpr const char* kOutputNames = "value weight";
  static constexpr bool kRoundsUp = Products::kRoundsUp;
  static constexpr int kMinBlock = Products::kMinBlock;

  struct State {
    typename Products::State products;
    typename Weights::State weights;
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    Products::fold(state.products, block, options);
    Weights::fold(state.weights, block, options);
  }
};

template <class T>
struct FixedAverage : WeightedSums<T, FixedSum> {
  using State = typename FixedAverage::State;

  template <class Read = Unchanged>
  JR_INLINE static void merge(State& state, const State& other, Read read = {}) {
    state.products.merge(other.products, read);
    state.weights.merge(other.weights, read);
  }

  JR_OUTLINE static Finished<T, 2> finish(State& state, const Options& options, int live_lanes) {
    const I64 sign = state.products.finite.take_sign();
    const I64 weight_sign = state.weights.finite.take_sign();
    F64 value(0);
    for (int at = 0; at < live_lanes; ++at) {
      const LongFloat top = state.products.finite.leading_bits(at);
      const LongFloat bottom = state.weights.finite.leading_bits(at);
      double size = bottom.mantissa != 0 ? 0 : top.mantissa != 0 ? kInfinity : kNan;
      if (top.mantissa != 0 && bottom.mantissa != 0)
        size = quotient_of(state, top, bottom, at).round(options.format);
      const bool negative = top.mantissa != 0 && lane(sign, at) != lane(weight_sign, at);
      set_lane(value, at, negative ? -size : size);
    }
    const F64 direction = with_sign_of(F64(1), reinterpret<double>(weight_sign));
    const F64 special = state.products.special / (state.weights.special + direction);
    const F64 weight = state.weights.rounded(weight_sign, options, live_lanes, F64(1));
    return {{cast<T>(select(state.products.special == 0.0, value, special)), cast<T>(weight)}};
  }

 private:
  // The leading bits give about 60 bits of it, and are at most one too high or too low.
  JR_INLINE static LongFloat quotient_of(const State& state, const LongFloat& top,
                                         const LongFloat& bottom, int at) {
    const int exponent = top.exponent - bottom.exponent - 60;
    uint64_t quotient = uint64_t(top.mantissa / uint64_t(bottom.mantissa >> 60)) + 1;
    int excess = compare(state, quotient, exponent, at);
    for (int tries = 0; excess < 0 && tries < 3; ++tries)
      excess = compare(state, --quotient, exponent, at);
    return {quotient, exponent, excess != 0};
  }

  // The sign of |products| - |weights| * factor * 2^exponent, where the two are about equal.
  JR_OUTLINE static int compare(const State& state, uint64_t factor, int exponent, int at) {
    const auto& weights = state.weights.finite;
    const int unit = Weight<T>::kLowest + exponent, last = weights.top_digit(at) + 2;
    Uint128 carry = 0;
    int order = 0;
    for (int j = lesser_of((Product<T>::kLowest - unit) / kDigitBits - 1, 0); j <= last; ++j) {
      carry += Uint128{factor} * weights.digit(j, at);
      const uint64_t theirs = uint64_t(carry) & kDigitMask;
      const uint64_t ours = state.products.finite.digit_at(unit + j * kDigitBits, at);
      if (ours != theirs) order = ours < theirs ? -1 : 1;
      carry >>= kDigitBits;
    }
    return order;
  }
};

struct EvenAverage;

template <class T>
struct ExactAverage : WeightedSums<T, ExactSum> {
  using State = typename ExactAverage::State;
  using SlowPath = FixedAverage<T>;
  using SecondTry = std::conditional_t<sizeof(T) == 8, EvenAverage, void>;

  JR_INLINE static void merge(State& state, const State& other) {
    ExactAverage::Products::merge(state.products, other.products);
    ExactAverage::Weights::merge(state.weights, other.weights);
  }

  JR_INLINE static Finished<T, 2> finish(const State& state, const Options& options,
                                         int live_lanes) {
    const Ball top = state.products.sum.ball(), bottom = state.weights.sum.ball();
    const auto is_zero = [](const Ball& x)
                             JR_LAMBDA { return (x.head == 0.0) & (x.radius == 0.0); };
    const auto undefined =
        is_nan(sizeof(T) == 4 ? top.head : state.products.count) | (is_zero(top) & is_zero(bottom));
    const auto known = mask_for<T>(undefined);
    Rounded<T> mean = round_roughly(top, bottom, options.format);
    if (!all_of(mean.certain | known)) mean = round_closely(top, bottom, options.format);
    const Finished<T, 2> result{{select(known, Lanes<T>(Float<T>::kNan), mean.value)},
                                MaskOf<T>(mean.certain | known)};
    return with_weight(result, state, options, live_lanes);
  }

  JR_INLINE static Finished<T, 2> with_weight(const Finished<T, 2>& result, const State& state,
                                              const Options& options, int live_lanes) {
    if (options.results == 1) return result;
    const auto weight = ExactAverage::Weights::finish(state.weights, options, live_lanes);
    return {{result.values[0], weight.values[0]}, MaskOf<T>(result.decided & weight.decided)};
  }

 private:
  JR_INLINE static Rounded<T> round_closely(const Ball& top, const Ball& bottom,
                                            FloatFormat format) {
    const auto [value, certain] = top.divided_by(bottom).round(format);
    return Rounded<T>(cast<T>(value), mask_for<T>(certain));
  }

  // For floats, one division decides all but the ties.
  JR_INLINE static Rounded<T> round_roughly(const Ball& top, const Ball& bottom,
                                            FloatFormat format) {
    if constexpr (sizeof(T) == 4) {
      const F64 q = top.head / bottom.head + 0.0, size = magnitude(bottom.head);
      const F64 spread =
          multiply_add(magnitude(q), bottom.radius, top.radius) * reciprocal_bound(size);
      const F64 slack =
          select(bottom.radius * 4.0 < size, spread * 2.0 + magnitude(q) * 0x1p-51, kInfinity);
      const auto [value, certain] = Interval{q - slack, q + slack}.round(format);
      return Rounded<T>(value, certain & is_finite(value));
    } else {
      return Rounded<T>(F64(0), F64(0) != 0.0);
    }
  }
};

// With equal weights it is the plain mean. That of a few terms is often a tie, which their own sum
// shows, and bounds on products of doubles do not.
struct EvenAverage : ExactAverage<double> {
  using Weighted = ExactAverage<double>;
  using Plain = ExactSum<Value<double>>;
  using SecondTry = void;

  struct State {
    Weighted::State weighted;
    Plain::State plain;
    TermRange weights;
  };

  JR_INLINE static State identity() { return {{}, {}, TermRange::none()}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    Weighted::fold(state.weighted, block, options);
    Plain::fold(state.plain, block, {.divide = true});
    state.weights.fold(block, kSecond);
  }

  JR_INLINE static void merge(State& state, const State& other) {
    Weighted::merge(state.weighted, other.weighted);
    Plain::merge(state.plain, other.plain);
    state.weights.merge(other.weights);
  }

  JR_INLINE static Finished<double, 2> finish(const State& state, const Options& options,
                                              int live_lanes) {
    const auto [least, greatest] = state.weights;
    const auto mean =
        Plain::finish(state.plain, {.divide = true, .format = options.format}, live_lanes);
    const MaskOf<double> even = (least == greatest) & (least != 0.0) &
                                is_finite(state.weighted.weights.sum.ball().head) & mean.decided;
    Finished<double, 2> result{{mean.values[0]}, even};
    if (!all_of(even)) {
      result = Weighted::finish(state.weighted, {.format = options.format}, live_lanes);
      result = {{select(even, mean.values[0], result.values[0])},
                MaskOf<double>(even | result.decided)};
    }
    return Weighted::with_weight(result, state.weighted, options, live_lanes);
  }
};

template <class Registrar>
void register_average(Registrar r) {
  r.template add<ExactAverage<float>, ExactAverage<double>>("average");
  r.template add<ExactAverage<float>, ExactAverage<double>>(
      {"average", "zipped_average", Variant::kPacked}, {.complex = Complex::kAsPair});
}

}  // namespace jaxreduce::inline JR_TARGET
