// Sums, means and counts.
#pragma once

#include "reducers/bounded_sum.h"
#include "reducers/integer_sum.h"

namespace jaxreduce::inline JR_TARGET {

// Short runs are summed in T and emptied into a level of twice its precision. That level does the
// work of all the upper levels of a cascade, so the error does not grow with the length.
template <class T>
struct CascadeSum : Reducer<T, double> {
  static constexpr int kRun = 16;
  static constexpr bool kNarrow = sizeof(T) == 4;

  struct State {
    std::conditional_t<kNarrow, F64, Wide> total;
    F64 count;
  };

  JR_INLINE static State identity() { return {}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options&) {
    block.template for_each_run<kRun>([&](const auto& run) JR_LAMBDA {
      Lanes<T> sum(0);
      state.count = state.count + run.for_each([&](int i) JR_LAMBDA { sum = sum + run.get(i, 0); });
      add(state, cast<double>(sum));
    });
  }

  JR_INLINE static void merge(State& state, const State& other) {
    add(state, other.total);
    state.count = state.count + other.count;
  }

  JR_INLINE static Finished<T, 1> finish(const State& state, const Options& options, int) {
    if constexpr (kNarrow) {
      return {{cast<T>(options.divide ? state.total / state.count : state.total)}};
    } else {
      if (!options.divide) return {{rounded(state.total)}};
      const Wide mean = quotient(normalized(state.total), state.count);
      return {{select(is_finite(mean.tail), mean.head + mean.tail, mean.head)}};
    }
  }

 private:
  template <class Addend>
  JR_INLINE static void add(State& state, const Addend& x) {
    if constexpr (kNarrow) {
      state.total = state.total + x;
    } else {
      accumulate(state.total, x);
    }
  }
};

template <class Registrar>
void register_sum(Registrar r) {
  using Sum32 = ExactSum<Value<float>>;
  using Sum64 = ExactSum<Value<double>>;
  using Signed = ExactSum<LongInteger<int32_t>>;
  using Unsigned = ExactSum<LongInteger<uint32_t>>;
  constexpr Options kSum{.complex = Complex::kEachPart};
  constexpr Options kMean{.complex = Complex::kEachPart, .divide = true};
  r.template add<Sum32, Sum64, IntegerSum<int32_t>, IntegerSum<int64_t>>("sum", kSum);
  for (const bool or_zero : {false, true}) {
    const char* const operation = or_zero ? "mean_or_zero" : "mean";
    Options options = kMean;
    options.empty_is_zero = or_zero;
    r.template add<Sum32, Sum64, Signed>(operation, options);
    options.is_unsigned = true;
    r.template add<Unsigned>(operation, options);
  }
  r.template add<CascadeSum<float>, CascadeSum<double>>({"sum", "cascade_sum", Variant::kInexact},
                                                        kSum);
  r.template add<CascadeSum<float>, CascadeSum<double>>({"mean", "cascade_mean", Variant::kInexact},
                                                        kMean);
  r.template add<IntegerSum<int32_t>, IntegerSum<int64_t>>("count_nonzero", {.truth = true});
}

}  // namespace jaxreduce::inline JR_TARGET
