// logsumexp in two reads, with bits that depend on nothing but the terms.
//
// The first read finds the greatest element and the runner-up. The second rounds each
// exp(x - runner-up) to a fixed grid, and adds those as integers. The greatest element is kept
// apart, so the sum of the others is at least 1, and keeps its accuracy however large that one
// is.
#pragma once

#include "reducers/scaled_exponentials.h"

namespace jaxreduce::inline JR_TARGET {

// As greater_of and lesser_of, if `b` is a number and the sign of a zero does not matter. A GPU
// then needs one instruction, and not two.
template <class V>
JR_INLINE V above(V a, V b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(V) == 4) return fmaxf(a, b);
#endif
  return greater_of(a, b);
}

template <class V>
JR_INLINE V below(V a, V b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(V) == 4) return fminf(a, b);
#endif
  return lesser_of(a, b);
}

// The runner-up equals the peak if that stands twice, and is NaN if any term is.
template <class T>
struct TopTwo : Reducer<T> {
  static constexpr int kOutputs = 2;
  static constexpr const char* kOutputNames = "runner_up peak";
  static constexpr bool kAnyOrder = true;
  using V = Lanes<T>;

  struct State {
    V peak;
    V runner_up;
  };

  JR_INLINE static State identity() { return {V(-Float<T>::kInfinity), V(-Float<T>::kInfinity)}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    MaskOf<T> has_nan = is_nan(state.runner_up);
    block.for_each([&](int i) JR_LAMBDA {
      const V x = block.get(i, -Float<T>::kInfinity);
      has_nan = has_nan | is_nan(x);
      state = {above(x, state.peak), above(below(x, state.peak), state.runner_up)};
    });
    state.runner_up = select(has_nan, V(Float<T>::kNan), state.runner_up);
  }

  JR_INLINE static void merge(State& state, const State& other) {
    const V lower = ScaledExponentials<T>::higher(state.runner_up, other.runner_up);
    state = {greater_of(other.peak, state.peak),
             greater_of(lesser_of(other.peak, state.peak), lower)};
  }

  JR_INLINE static Finished<T, 2> finish(const State& state, const Options&, int) {
    return {{state.runner_up + T(0), state.peak + T(0)}};
  }
};

// min(x, top) - top, exactly. That is not positive, so its lower operand is the larger one.
template <class V>
JR_INLINE DoubleWord<V> drop_below(V x, V top) {
  const V size = magnitude(top);
  return fast_two_sum(below(x, -size), above(below(x, top), -top));
}

// The second operand is the runner-up. The outputs are those of ScaledExponentials.
template <class T>
struct ExponentialSum : Reducer<T, double> {
  using FirstRead = TopTwo<T>;
  static constexpr bool kAnyOrder = true;
  static constexpr int kOperands = 2;
  static constexpr int kOutputs = 4;
  static constexpr const char* kOutputNames = "value peak scaled_sum log_sum";
  static constexpr int kMinBlock = 16;
  static constexpr int kBits = 51, kFractions = sizeof(T) / 4;
  using V = Lanes<T>;

  struct State {
    F64 peak;
    F64 runner_up;
    U64 digits[1 + kFractions];  // the whole number, and then kBits of its fraction at a time
  };

  JR_INLINE static State identity() { return {F64(-kInfinity), F64(-kInfinity), {}}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    constexpr T kNothing = -Float<T>::kInfinity;
    constexpr T kOffGrid = kFractions == 1 ? -40 : -75;
    const V runner_up = block.any_term(kNothing, kSecond);
    const V shift = greater_of(runner_up, V(-Float<T>::kLargest));
    V peak(kNothing);
    block.for_each([&](int i) JR_LAMBDA {
      const V x = block.get(i, kNothing);
      peak = greater_of(x, peak);
      const DoubleWord<V> drop = drop_below(x, shift);
      const V power = exponential<kBits>(drop.head, drop.tail).value();
      const V term = select(drop.head > kOffGrid, power, V(0));
      state.digits[1] = state.digits[1] + nearest_integer(term);
      if constexpr (kFractions == 2) {
        constexpr double kFine = 3;  // its last place is that of the second digit
        const F64 rest = term - ((term + 0x1p52) - 0x1p52);
        state.digits[2] = state.digits[2] + (bits_of(rest + kFine) - bits_of(kFine));
      }
    });
    merge(state, {cast<double>(peak), cast<double>(runner_up), {}});
  }

  JR_INLINE static void merge(State& state, const State& other) {
    state.peak = greater_of(other.peak, state.peak);
    state.runner_up = ScaledExponentials<double>::higher(state.runner_up, other.runner_up);
    U64 carry(0);
    JR_UNROLL
    for (int j = kFractions; j > 0; --j) {
      const U64 digit = state.digits[j] + other.digits[j] + carry;
      // Only the last digit can be negative, and AVX2 has no shift that keeps a sign.
      carry = ((digit + (uint64_t{1} << 62)) >> kBits) - (uint64_t{1} << (62 - kBits));
      state.digits[j] = digit & ((uint64_t{1} << kBits) - 1);
    }
    state.digits[0] = state.digits[0] + other.digits[0] + carry;
  }

  JR_INLINE static Finished<T, 4> finish(const State& state, const Options& options, int) {
    const auto digit = [&](int j) JR_LAMBDA {
      return reinterpret<double>(state.digits[j] | bits_of(0x1p52)) - 0x1p52;
    };
    const V runner_up = cast<T>(state.runner_up);
    const V peak = select(is_nan(runner_up), runner_up, cast<T>(state.peak) + T(0));
    // The peak itself was counted as 1.
    ScaledExponentials<T> all{runner_up, {}};
    if constexpr (kFractions == 1) {
      const F64 others = (digit(0) - 1.0) + digit(1) * 0x1p-51;
      all.sum = {cast<T>(others), cast<T>(others - cast<double>(cast<T>(others)))};
    } else {
      all.sum = two_sum(digit(0) - 1.0, digit(1) * 0x1p-51);
      all.sum.tail = all.sum.tail + digit(2) * 0x1p-102;
    }
    all.raise_to(peak);
    accumulate(all.sum, select(peak == -Float<T>::kInfinity, V(0), V(1)));
    return all.finish(options);
  }
};

// An element of a softmax. It is 0 where it would be subnormal, which stalls some processors.
template <class V>
JR_INLINE V probability(V x, V peak, V scaled_sum) {
  using T = ElementOf<V>;
  constexpr T kLeastNormal = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
  constexpr T kBelowItsLog = sizeof(T) == 4 ? -87.5 : -708.5;
  const DoubleWord<V> drop = two_sum(x, -peak);
  const auto vanishes = drop.head < kBelowItsLog;
  const V term = exponential(select(vanishes, V(0), drop.head), drop.tail).value();
  return canonical_nan(select(vanishes | (term < scaled_sum * kLeastNormal), V(0), term) /
                       scaled_sum);
}

template <class Registrar>
void register_logsumexp(Registrar r) {
  using Narrow = ExponentialSum<float>;
  using Wide = ExponentialSum<double>;
  constexpr const char* kForSoftmax = "peak scaled_sum complement log_sum";
  constexpr Complex kPair = Complex::kAsPair;
  r.template add<TopTwo<float>, TopTwo<double>>("top_two");
  r.template add<Narrow, Wide>({"logsumexp", "grid_logsumexp"});
  r.template add<Narrow, Wide>({"softmax", "grid_softmax"}, {.for_softmax = true}, kForSoftmax);
  r.template add<Narrow, Wide>({"logsumexp", "zipped_logsumexp", Variant::kPacked},
                               {.complex = kPair});
  r.template add<Narrow, Wide>({"softmax", "zipped_softmax", Variant::kPacked},
                               {.complex = kPair, .for_softmax = true}, kForSoftmax);
}

}  // namespace jaxreduce::inline JR_TARGET
