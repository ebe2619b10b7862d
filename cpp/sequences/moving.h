// Any reducer over trailing windows, in a time that does not grow with the window.
//
// This is van Herk's way. The outputs are cut into blocks, and each merges the state of a suffix of
// the terms before its block with that of a prefix of the block. A long window also covers whole
// blocks between the two. Their merged totals are its *core*, which the prefix starts from.
// Undecided outputs are marked, and a fixed-point sum later slides from one of them to the next.
#pragma once

#include <bit>
#include <cstddef>

#include "core/sequences.h"
#include "math/elements.h"
#include "reducers/block.h"
#include "reducers/select.h"
#include "reducers/variance.h"

namespace jaxreduce {

// A piece is some blocks of one sequence, and the work of one lane. They are numbered as
// [piece][sequence].
struct MovingPieces {
  int block;
  int steps;     // the outputs of a piece
  int before;    // the terms of a block's longest suffix
  int64_t core;  // in pieces; if it is not 0, a piece is one block
  int64_t sequences, per_sequence;
  int64_t per_run;  // of the slow path, whose first window must cost no more than the rest

  // There is at least one element.
  MovingPieces(const MovingProblem& problem, int most_steps)
      : block(lesser_of(problem.window, int64_t{most_steps})),
        steps(most_steps / block * block),
        before(block - 1 + problem.window % block),
        core(problem.window / block - 1),
        sequences(problem.x.count()),
        per_sequence(ceil_div(problem.x.length, steps)),
        per_run(ceil_div(greater_of(problem.window, int64_t{256}), steps)) {}

  JR_INLINE int64_t count() const { return per_sequence * sequences; }
  JR_INLINE int64_t runs() const { return ceil_div(per_sequence, per_run) * sequences; }
  // Where a piece's earlier terms start, from its first output.
  JR_INLINE int64_t lag() const { return before + core * block; }

  // Finds the cores by doubling, from the totals in the first of three arrays. join(to, a, b, k)
  // must merge each state of `a` with that of `b` k pieces earlier. A core ends in the piece
  // before.
  template <class State, class Join>
  const State* find_cores(State* arrays, Join join) const {
    const State* found = arrays;
    const auto extend = [&](const State* earlier, int64_t distance) {
      State* const to = arrays + count() * (found == arrays + count() ? 2 : 1);
      join(to, found, earlier, distance);
      found = to;
    };
    for (int bit = std::bit_width(uint64_t(core)) - 2; bit >= 0; --bit) {
      extend(found, core >> (bit + 1));
      if (core >> bit & 1) extend(arrays, (core >> bit) - 1);
    }
    return found;
  }
};

inline namespace JR_TARGET {

// Calls `visit` with the Tag of the problem's reducer.
template <class Visit>
inline void visit_moving_reducer(const MovingProblem& problem, Visit visit) {
  const auto choose = [&](auto of_floats, auto of_doubles) {
    problem.x.wide() ? visit(of_doubles) : visit(of_floats);
  };
  switch (problem.kind) {
    case Moving::kSum: return choose(Tag<ExactSum<Value<float>>>{}, Tag<ExactSum<Value<double>>>{});
    case Moving::kVariance: return choose(Tag<ExactVariance<float>>{}, Tag<VarianceWithRange>{});
    case Moving::kExtreme: return choose(Tag<Extreme<float>>{}, Tag<Extreme<double>>{});
  }
}

template <class T>
struct OneTerm : BlockReading<OneTerm<T>, T> {
  static constexpr bool kGuarded = true;

  Lanes<T> term;
  MaskOf<T> counts;

  JR_INLINE int size() const { return 1; }
  JR_INLINE Lanes<T> raw(int, int = kFirst) const { return term; }
  JR_INLINE MaskOf<T> valid(int) const { return counts; }
  JR_INLINE void visit_each(auto visit) const { visit(0); }
  JR_INLINE void peek_each(auto visit) const { visit(0); }
  JR_INLINE void peek_pairs(auto visit) const { visit(0, 0); }
  template <int kRun>
  JR_INLINE void for_each_run(auto visit) const {
    visit(*this);
  }
};

// The walks of one piece. `terms(i)` is its earlier term i, and from `before` on one of its own.
template <class R>
struct MovingWalk {
  using T = typename R::Input;
  using State = typename R::State;
  using Count = Lanes<IntOf<T>>;

  struct Total {
    State state;
    Lanes<IntOf<typename R::Word>> count;
  };

  Options options;
  bool skip_nan;

  // What stands for the terms beyond the ends of a sequence.
  JR_INLINE T nothing() const { return skip_nan ? Float<T>::kNan : T(0); }
  JR_INLINE static Total none() { return {R::identity(), {}}; }

  JR_INLINE Total total(const MovingPieces& pieces, auto terms) const {
    State state = R::identity();
    Count count(0);
    for (int i = 0; i < pieces.block; ++i) count = count + fold(state, terms(pieces.before + i));
    return {state, cast<IntOf<typename R::Word>>(count)};
  }

  // Calls emit(i, state, count) for the window of each output. It may write to suffixes[i].
  JR_INLINE void windows(const MovingPieces& pieces, int outputs, const Total& core, auto terms,
                         State* suffixes, auto emit) const {
    const int block = pieces.block, before = pieces.before;
    for (int first = 0; first < outputs; first += block) {
      const int end = lesser_of(first + block, outputs);
      State state = R::identity();
      Count count = cast<IntOf<T>>(core.count);
      suffixes[end - 1] = state;
      for (int i = first + before - 1; i >= first; --i) {
        count = count + fold(state, terms(i));
        if (i < end) suffixes[i] = state;
      }
      state = core.state;
      for (int i = first; i < end; ++i) {
        count = count + fold(state, terms(before + i));
        State whole = suffixes[i];
        R::merge(whole, state);
        emit(i, whole, count);
        count = count - select(counts(terms(i)), Count(1), Count(0));
      }
    }
  }

  JR_INLINE Rounded<T> finish(const State& state, Count count, int min_count) const {
    const auto finished = R::finish(state, options, kLanes);
    const auto too_few = count < IntOf<T>(min_count);
    return Rounded<T>(select(too_few, Lanes<T>(Float<T>::kNan), canonical_nan(finished.values[0])),
                      finished.decided | too_few);
  }

 private:
  JR_INLINE MaskOf<T> counts(Lanes<T> x) const {
    const Lanes<T> tested = reinterpret<T>(bits_of(x) & (skip_nan ? ~UintOf<T>{0} : 0));
    return tested == tested;
  }

  JR_INLINE Count fold(State& state, Lanes<T> x) const {
    R::fold(state, OneTerm<T>{{}, x, counts(x)}, options);
    return select(counts(x), Count(1), Count(0));
  }
};

#ifndef JR_VECTOR_BYTES

template <class R, class Total = typename MovingWalk<R>::Total>
JR_INLINE void join_totals(Total* to, const Total* own, const Total* earlier, int64_t back,
                           int64_t i) {
  Total total = own[i];
  if (i >= back) {
    R::merge(total.state, earlier[i - back].state);
    total.count += earlier[i - back].count;
  }
  to[i] = total;
}

template <int kLowest, int kHighest>
JR_INLINE void negate(FixedTotal<kLowest, kHighest>& total) {
  total.finite.give_sign(-1);
  total.count = -total.count;
}

JR_INLINE void negate(auto& moments) { negate(moments.sum), negate(moments.squares); }

// Redoes the marked outputs of a run of pieces. A window with an infinity or a NaN is never marked.
template <class Slow>
JR_OUTLINE void redo_windows(const MovingProblem& problem, const MovingPieces& pieces,
                             const uint8_t* has_marks, int64_t run, typename Slow::State& held) {
  using T = typename Slow::Input;
  const Sequences& x = problem.x;
  const int64_t sequence = modulo(run, pieces.sequences), start = x.start(sequence);
  const auto add = [&](int64_t& at, int64_t end) JR_LAMBDA {
    for (; at < end; ++at) {
      const T term = read_float(x.data, x.dtype, start + at * x.inner);
      if (is_finite(term)) Slow::fold(held, ArrayBlock<T>(&term, 1), problem.options);
    }
  };
  int64_t from = 0, to = 0;  // the terms that are held
  const int64_t first = divide(run, pieces.sequences) * pieces.per_run;
  for (int64_t p = first; p < lesser_of(first + pieces.per_run, pieces.per_sequence); ++p) {
    if (!has_marks[p * pieces.sequences + sequence]) continue;
    for (int64_t t = p * pieces.steps; t < lesser_of((p + 1) * pieces.steps, x.length); ++t) {
      if (!is_marked(problem.result, start + t * x.inner)) continue;
      const int64_t begin = greater_of(t + 1 - problem.window, int64_t{0});
      if (begin >= to) memset(&held, 0, sizeof held), from = to = begin;
      negate(held), add(from, begin), negate(held), add(to, t + 1);
      typename Slow::State used_up = held;
      write_float(problem.result.data, problem.result.dtype, start + t * x.inner,
                  Slow::finish(used_up, problem.options, 1).values[0]);
    }
  }
}

#endif

}  // namespace JR_TARGET
}  // namespace jaxreduce
