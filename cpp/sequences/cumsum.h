// Correctly rounded prefix sums. Each lane has a sequence of its own.
//
// Two doubles follow the sum, with a bound on what they have lost. A fixed-point sum lags behind,
// and catches up only when a prefix is undecided. So no term is read more than twice.
#pragma once

#include "core/sequences.h"
#include "reducers/block.h"
#include "reducers/bounded_sum.h"
#include "reducers/long_results.h"
#include "sequences/records.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
struct PrefixSum {
  F64 head;
  F64 tail;
  F64 error;    // the finite terms sum to within this of head + tail
  F64 special;  // the sum of the others; for floats, the head has it

  JR_INLINE void add(F64 x) {
    const Wide step = two_sum(head, x);
    head = step.head;
    if constexpr (sizeof(T) == 4) {
      tail = tail + step.tail;
      error = multiply_add(magnitude(tail), F64(0x1p-52), error);
    } else {
      const Wide lost = two_sum(tail, step.tail);
      tail = lost.head;
      error = error + magnitude(lost.tail);
      special = select(is_finite(x), special, special + x);
    }
  }

  JR_INLINE void merge(const PrefixSum& other)
    requires(sizeof(T) == 8)
  {
    const Wide heads = two_sum(head, other.head), tails = two_sum(tail, other.tail);
    const Wide rest = two_sum(heads.tail, tails.head), sum = two_sum(heads.head, rest.head);
    *this = {sum.head, sum.tail,
             (error + other.error) + (magnitude(tails.tail) + magnitude(rest.tail)),
             special + other.special};
  }

  JR_INLINE Rounded<T> round(FloatFormat format) const {
    if constexpr (sizeof(T) == 4) {
      const auto inexact = (error > 0.0) & is_finite(head);
      const F64 sum = select(inexact, head + tail, head);
      const F64 slack = select(inexact, multiply_add(magnitude(sum), F64(0x1p-51), error), 0.0);
      return Interval{sum - slack, sum + slack}.round(format);
    } else {
      const F64 radius = select(error == 0.0, F64(0), error * 2.0 + magnitude(tail) * 0x1p-51);
      const auto [value, certain] = Ball{head, tail, radius}.round(format);
      return Rounded<T>(select(special == 0.0, value, special), certain | (special != 0.0));
    }
  }
};

// `Source` has load(first step, steps, terms), which gives zeros for terms that do not count.
template <class T>
class Cumsum {
 public:
  using V = Lanes<T>;
  using Exact = FixedSum<Value<T>>;
  static constexpr int kMaxSteps = kLanes > 1 ? kMaxBlock : 8;

  JR_INLINE void start_from_zero() {
    running_ = {};
    exact_steps_ = -1;  // most sequences never need it cleared
  }

  // `fill` is given the exact sum, as zeros, and sets it.
  template <class Fill>
  JR_INLINE void start_from(Fill fill, int live_lanes) {
    exact_ = {};
    exact_steps_ = 0;
    fill(exact_);
    follow_exact(live_lanes);
  }

  template <class Source>
  JR_INLINE void advance(const Source& source, int64_t first, int steps, FloatFormat format,
                         int live_lanes, V* sums) {
    V terms[kMaxSteps];
    source.load(first, steps, terms);
    if constexpr (sizeof(T) == 4 && kLanes > 1) {
      if (advance_without_loss(terms, steps, format, sums)) return;
    }
    PrefixSum<T> running = running_;
    uint64_t undecided = 0;
    for (int i = 0; i < steps; ++i) {
      running.add(cast<double>(terms[i]));
      const Rounded<T> rounded = running.round(format);
      sums[i] = canonical_nan(rounded.value);
      undecided |= uint64_t{!all_of(rounded.certain)} << i;
    }
    running_ = running;
    if (undecided) redo(source, first, terms, steps, undecided, format, live_lanes, sums);
  }

  // The exact sum of the first steps.
  template <class Source>
  JR_OUTLINE const typename Exact::State& catch_up(const Source& source, int64_t steps) {
    if (exact_steps_ < 0) exact_ = {}, exact_steps_ = 0;
    V terms[kMaxSteps];
    while (exact_steps_ < steps) {
      const int count = lesser_of(steps - exact_steps_, int64_t{kMaxSteps});
      source.load(exact_steps_, count, terms);
      add_exactly(terms, count);
    }
    return exact_;
  }

  JR_INLINE const PrefixSum<T>& running() const { return running_; }
  JR_INLINE bool has_redone() const { return exact_steps_ > 0; }

 private:
  // Sums of floats often fit in one double. Returns whether these do, and else changes no state.
  JR_INLINE bool advance_without_loss(const V* terms, int steps, FloatFormat format, V* sums) {
    auto exact = running_.error == 0.0;
    if (!all_of(exact)) return false;
    F64 sum = running_.head;
    for (int i = 0; i < steps; ++i) {
      const F64 x = cast<double>(terms[i]), next = sum + x;
      // Taking the larger of the two away is exact, so it shows any loss.
      exact = exact & (next - sum == x) & (next - x == sum);
      sum = next;
      sums[i] = Interval{sum, sum}.round(format).value;
    }
    if (!all_of(exact)) return false;
    running_.head = sum;
    return true;
  }

  JR_OUTLINE void add_exactly(const V* terms, int count) {
    Exact::fold(exact_, ArrayBlock<T>(terms, count), {});
    exact_steps_ += count;
  }

  template <class Source>
  JR_OUTLINE void redo(const Source& source, int64_t first, const V* terms, int steps,
                       uint64_t undecided, FloatFormat format, int live_lanes, V* sums) {
    catch_up(source, first);
    for (int i = 0; i < steps; ++i) {
      if (!(undecided >> i & 1) && i + 1 < steps) continue;
      const int done = exact_steps_ - first;
      add_exactly(terms + done, i + 1 - done);
      sums[i] = canonical_nan(cast<T>(round_exact(format, live_lanes)));
    }
    follow_exact(live_lanes);
  }

  JR_OUTLINE F64 round_exact(FloatFormat format, int live_lanes) {
    const I64 sign = exact_.finite.take_sign();
    const F64 value = exact_.rounded(sign, {.format = format}, live_lanes, F64(1));
    exact_.finite.give_sign(sign);
    return value;
  }

  // Takes three doubles off the exact sum, and puts them back. The last bounds the error.
  JR_OUTLINE void follow_exact(int live_lanes) {
    F64 pieces[3], taken[3];
    exact_.finite.reserve(6);
    JR_UNROLL_IF(false)
    for (int k = 0; k < 3; ++k) {
      pieces[k] = round_exact(format_of(DType::kF64), live_lanes);
      // A sum far beyond the range of a term does not fit where terms are added.
      taken[k] =
          select(magnitude(pieces[k]) < (sizeof(T) == 4 ? 0x1p143 : kInfinity), pieces[k], 0.0);
      exact_.finite.add(-taken[k]);
    }
    exact_.finite.reserve(3);
    JR_UNROLL_IF(false)
    for (int k = 0; k < 3; ++k) exact_.finite.add(taken[k]);
    const F64 tail = select(taken[0] == pieces[0], pieces[1], 0.0);
    const F64 rest = select(taken[0] == pieces[0], pieces[2] * 2.0, pieces[0] * 0x1p-52);
    running_ = {pieces[0], tail,
                magnitude(rest) + (sizeof(T) == 4 ? magnitude(tail) * 0x1p-52 : F64(0)),
                exact_.special};
  }

  PrefixSum<T> running_;
  typename Exact::State exact_;
  int64_t exact_steps_;
};

}  // namespace jaxreduce::inline JR_TARGET

// Cuts long sequences into pieces that can be summed side by side. A first read gives each piece's
// exact total, and from those the sum that it starts from.
namespace jaxreduce {

// Evenly spaced elements.
struct Subsequence {
  int64_t offset;
  int64_t stride;
  int64_t length;

  JR_INLINE int64_t at(int64_t step) const { return offset + step * stride; }
};

// The pieces are numbered as [outer][piece][inner], and each is a subsequence.
struct CumsumPieces {
  int64_t outer, length, inner;
  bool reverse;
  RecordLayout layout;
  int64_t count;  // for each sequence
  int64_t steps;  // of each piece but the last
  const uint32_t* starts;
  uint32_t* records = nullptr;

  // There is at least one element.
  JR_INLINE CumsumPieces(const CumsumProblem& problem, int64_t most_subsequences,
                         int64_t least_steps)
      : outer(problem.x.outer),
        length(problem.x.length),
        inner(problem.x.inner),
        reverse(problem.reverse),
        layout{Holds::kSums, problem.x.wide()},
        starts(problem.starts) {
    const int64_t most = lesser_of(most_subsequences / (outer * inner), length / least_steps);
    steps = most > 1 ? round_up(ceil_div(length, most), kMaxBlock) : length;
    count = ceil_div(length, steps);
  }

  JR_INLINE int64_t subsequences() const { return outer * count * inner; }

  // `memory` has room for a record for each subsequence.
  JR_INLINE void keep_in(uint32_t* memory) { starts = records = memory; }

  JR_INLINE Subsequence subsequence(int64_t index) const {
    const int64_t line = divide(index, inner), block = count == 1 ? line : divide(line, count);
    const int64_t first = (line - block * count) * steps;
    const int64_t row = block * length + (reverse ? length - 1 - first : first);
    return {index + (row - line) * inner, reverse ? -inner : inner,
            lesser_of(steps, length - first)};
  }
};

inline namespace JR_TARGET {

JR_INLINE void set_total(const CumsumPieces& pieces, int64_t subsequence,
                         StateView<const char> total) {
  uint32_t* const words = pieces.records + subsequence * pieces.layout.words();
  for (int i = 0; i < pieces.layout.words(); ++i) words[i] = 0;
  Record<uint32_t>{words, pieces.layout}.add_state(total);
}

JR_INLINE void get_start(const CumsumPieces& pieces, int64_t subsequence, StateView<char> start) {
  const RecordLayout layout = pieces.layout;
  Record<const uint32_t>{pieces.starts + subsequence * layout.words(), layout}.to_state(start,
                                                                                        layout);
}

}  // namespace JR_TARGET
}  // namespace jaxreduce
