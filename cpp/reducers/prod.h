// Products. The exponent is kept apart, so nothing overflows on the way, and it carries zeros,
// infinities and NaN. Derivatives use the mantissa and the exponent, which follow the result.
#pragma once

#include "math/double_word.h"
#include "reducers/reducer.h"

namespace jaxreduce::inline JR_TARGET {

JR_INLINE F64 assemble(F64 mantissa, F64 exponent) {
  return select(exponent == exponent, scale_by_exponent(mantissa, exponent), kNan);
}

struct NarrowProduct : Reducer<float, double> {
  static constexpr int kOutputs = 3;
  static constexpr const char* kOutputNames = "value mantissa exponent";
  // So many floats, subnormal or huge, multiply to a normal double, with 2^100 to spare.
  static constexpr int kRun = 6;

  using State = Split<F64>;  // whose mantissa may drift, until a merge

  JR_INLINE static State identity() { return {F64(1), F64(0)}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    block.template for_each_run<kRun>([&](const auto& run) JR_LAMBDA {
      F64 product(1);
      run.for_each([&](int i) JR_LAMBDA { product = product * run.wide(i, 1); });
      state.mantissa = state.mantissa * product;
      const F64 size = magnitude(state.mantissa);
      if (!all_of((size > 0x1p-100) & (size < 0x1p100))) merge(state, identity());
    });
  }

  JR_INLINE static void merge(State& state, const State& other) {
    const State product = split_unless_subnormal(state.mantissa * other.mantissa);
    state = {product.mantissa, state.exponent + (other.exponent + product.exponent)};
  }

  JR_INLINE static Finished<float, 3> finish(State state, const Options&, int) {
    merge(state, identity());
    // Beyond 2^±200 every float result is 0 or infinite.
    const F64 exponent = clamp(state.exponent, -200, 200);
    const F64 value = state.mantissa * exp2_of_shifted(exponent + Float<double>::kIntegerMagic);
    return {{cast<float>(select(state.exponent == state.exponent, value, kNan)),
             cast<float>(state.mantissa), cast<float>(state.exponent)}};
  }
};

// Without the tail, the rounding errors of 10^8 factors add up to a thousand ulps.
struct WideProduct : Reducer<double> {
  static constexpr int kOutputs = 3;
  static constexpr const char* kOutputNames = "value mantissa exponent";

  struct State {
    Wide mantissa;
    F64 exponent;
  };

  JR_INLINE static State identity() { return {{F64(1), F64(0)}, F64(0)}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    block.for_each([&](int i) JR_LAMBDA {
      const Split<F64> factor = split_any(block.get(i, 1));
      state = {times(state.mantissa, factor.mantissa), state.exponent + factor.exponent};
    });
    renormalize(state);
  }

  JR_INLINE static void merge(State& state, const State& other) {
    state = {times(state.mantissa, other.mantissa), state.exponent + other.exponent};
    renormalize(state);
  }

  JR_INLINE static Finished<double, 3> finish(const State& state, const Options&, int) {
    return {{assemble(state.mantissa.head, state.exponent), state.mantissa.head, state.exponent}};
  }

 private:
  JR_INLINE static void renormalize(State& state) {
    const Wide mantissa = fast_two_sum(state.mantissa.head, state.mantissa.tail);
    state = {scaled(mantissa, reciprocal_bound(binade(mantissa.head))),
             state.exponent + split_normal(mantissa.head).exponent};
  }
};

struct ComplexProduct : Reducer<double> {
  static constexpr int kOperands = 2;
  static constexpr int kOutputs = 5;
  static constexpr const char* kOutputNames = "value value mantissa mantissa exponent";

  struct State {
    Wide re;
    Wide im;
    F64 exponent;
  };

  JR_INLINE static State identity() { return {{F64(1), F64(0)}, {}, F64(0)}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    block.template for_each_run<8>([&](const auto& run) JR_LAMBDA {
      run.for_each([&](int i) JR_LAMBDA {
        State factor{{run.get(i, 1), F64(0)}, {run.get(i, 0, kSecond), F64(0)}, F64(0)};
        take_exponent(factor);
        multiply(state, factor);
      });
      renormalize(state);
    });
  }

  JR_INLINE static void merge(State& state, const State& other) {
    multiply(state, other);
    renormalize(state);
  }

  JR_INLINE static Finished<double, 5> finish(const State& state, const Options&, int) {
    return {{assemble(state.re.head, state.exponent), assemble(state.im.head, state.exponent),
             state.re.head, state.im.head, state.exponent}};
  }

 private:
  JR_INLINE static void multiply(State& a, const State& b) {
    Wide re = times(a.re, b.re), im = times(a.re, b.im);
    accumulate(re, times(a.im, scaled(b.im, F64(-1))));
    accumulate(im, times(a.im, b.re));
    a = {re, im, a.exponent + b.exponent};
  }

  // A subnormal stays as small as 2^-52, which eight factors can afford.
  JR_INLINE static void take_exponent(State& x) {
    const F64 unit = unit_for(greater_of(magnitude(x.re.head), magnitude(x.im.head)));
    const F64 inverse = reciprocal_bound(unit);
    x = {scaled(x.re, inverse), scaled(x.im, inverse), x.exponent + split_normal(unit).exponent};
  }

  JR_INLINE static void renormalize(State& state) {
    state.re = normalized(state.re);
    state.im = normalized(state.im);
    take_exponent(state);
  }
};

template <class T>
struct IntegerProduct : Reducer<T> {
  using State = Lanes<UintOf<T>>;

  JR_INLINE static State identity() { return State(1); }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    block.for_each([&](int i) JR_LAMBDA { state = state * bits_of(block.get(i, 1)); });
  }

  JR_INLINE static void merge(State& state, const State& other) { state = state * other; }

  JR_INLINE static Finished<T, 1> finish(const State& state, const Options&, int) {
    return {{reinterpret<T>(state)}};
  }
};

template <class Registrar>
void register_prod(Registrar r) {
  r.template add<NarrowProduct, WideProduct, IntegerProduct<int32_t>, IntegerProduct<int64_t>>(
      "prod");
  r.template add<ComplexProduct>("prod", {.complex = Complex::kAsPair});
}

}  // namespace jaxreduce::inline JR_TARGET
