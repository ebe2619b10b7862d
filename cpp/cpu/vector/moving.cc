// The vector loops of moving windows. Compiled for each instruction set.
#include "sequences/moving.h"

#include "cpu/runtime/float_environment.h"
#include "cpu/runtime/sequences.h"
#include "cpu/vector/float_mode.h"
#include "cpu/vector/subsequences.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

using cpu::kMovingSteps;
using cpu::MovingWork;

// Neighbouring pieces, one for each lane.
class PieceGroup {
 public:
  JR_INLINE PieceGroup(const MovingWork& work, int64_t first, int live)
      : x_(work.problem.x), live_(live) {
    int64_t piece = divide(first, work.pieces.sequences);
    int64_t sequence = first - piece * work.pieces.sequences;
    int64_t start = x_.start(sequence), column = modulo(sequence, x_.inner);
    adjacent_ = x_.inner - column;
    for (int i = 0; i < live; ++i) {
      starts_[i] = start++, places_[i] = piece * work.pieces.steps;
      if (++column == x_.inner) column = 0, start += (x_.length - 1) * x_.inner;
      if (++sequence == work.pieces.sequences) sequence = start = 0, ++piece;
    }
  }

  JR_INLINE int outputs(int steps) const { return within(0, 0, steps).end; }
  JR_INLINE int64_t at(int i, int64_t step) const {
    return starts_[i] + (places_[i] + step) * x_.inner;
  }
  JR_INLINE bool has(int i, int64_t step) const {
    return i < live_ && places_[i] + step >= 0 && places_[i] + step < x_.length;
  }

  template <class T>
  JR_OUTLINE void load(int64_t first, int steps, T nothing, Lanes<T>* to) const {
    const auto [begin, end] = within(0, first, steps);
    if (const Span last = within(live_ - 1, first, steps); last.begin != begin || last.end != end) {
      for (int step = 0; step < steps; ++step) {
        T terms[kLanes];
        for (int i = 0; i < kLanes; ++i) {
          terms[i] = has(i, first + step) ? T(read_float(x_.data, x_.dtype, at(i, first + step)))
                                          : nothing;
        }
        to[step] = Lanes<T>::load(terms);
      }
      return;
    }
    for (int step = 0; step < begin; ++step) to[step] = nothing;
    for (int step = end; step < steps; ++step) to[step] = nothing;
    in_parts(first + begin, end - begin, [&](const SubsequenceGroup& group, int done, int count) {
      visit_stored<T>(x_.dtype, [&]<class Stored>(Tag<Stored>) JR_LAMBDA {
        group.load<Stored>(x_.data, done, count, to + begin + done);
      });
    });
  }

  template <class Visit>
  JR_INLINE void in_parts(int64_t first, int steps, Visit visit) const {
    SubsequenceGroup group;
    group.assign(live_, adjacent_, [&](int i) JR_LAMBDA {
      return Subsequence{at(i, first), x_.inner, within(i, first, steps).end};
    });
    for (int done = 0; done < steps; done += group.kMaxSteps)
      visit(group, done, lesser_of(steps - done, group.kMaxSteps));
  }

 private:
  struct Span {
    int begin, end;
  };

  // Which of these steps a lane's sequence has.
  JR_INLINE Span within(int i, int64_t first, int64_t steps) const {
    const auto clip = [&](int64_t step) JR_LAMBDA {
      return int(lesser_of(greater_of(step - places_[i] - first, int64_t{0}), steps));
    };
    return {clip(0), clip(x_.length)};
  }

  const Sequences& x_;
  int live_;
  int64_t adjacent_;
  int64_t starts_[kLanes], places_[kLanes];
};

template <class R>
class Windows {
 public:
  using T = typename R::Input;
  using Walk = MovingWalk<R>;
  using Total = typename Walk::Total;

  void run(const MovingWork& work, int64_t first, int live, const cpu::Staging& staging) {
    const MovingPieces& pieces = work.pieces;
    const PieceGroup group(work, first, live);
    const Walk walk{work.problem.options, work.problem.skip_nan};
    const int outputs = work.totals ? pieces.block : group.outputs(pieces.steps);
    if (!work.totals && pieces.core == 0) {
      group.load(-pieces.before, pieces.before + outputs, walk.nothing(), terms_);
    } else {
      if (!work.totals) group.load(-pieces.lag(), pieces.before, walk.nothing(), terms_);
      group.load(0, outputs, walk.nothing(), terms_ + pieces.before);
    }
    Total total = Walk::none();
    for (int i = 0; work.cores && i < live; ++i) {
      if (const int64_t before = first + i - pieces.sequences; before >= 0)
        for_each_word(total, i, work.cores, before, [](char* own, const char* kept) JR_LAMBDA {
          memcpy(own, kept, sizeof(Word));
        });
    }
    {
      const bool upward = mode_of<R>() == cpu::FloatMode::kUpward;
      const FloatEnvironment mode(upward ? FloatEnvironment::kUpward : FloatEnvironment::kNearest);
      work.totals ? add_up(walk, pieces, total) : merge(walk, pieces, outputs, total);
    }
    if (!work.totals) return write(work, group, first, live, outputs, walk, staging);
    for (int i = 0; i < live; ++i) {
      for_each_word(total, i, work.totals, first + i,
                    [](char* own, char* kept) JR_LAMBDA { memcpy(kept, own, sizeof(Word)); });
    }
  }

 private:
  using Word = typename R::Word;

  // The driver keeps totals one after another, and not in lanes.
  JR_INLINE static void for_each_word(Total& total, int lane, auto* kept, int64_t index,
                                      auto visit) {
    constexpr int kWords = sizeof(Total) / sizeof(Lanes<Word>);
    for (int k = 0; k < kWords; ++k) {
      visit(reinterpret_cast<char*>(&total) + (k * kLanes + lane) * sizeof(Word),
            kept + (index * kWords + k) * sizeof(Word));
    }
  }

  JR_OUTLINE void add_up(const Walk walk, const MovingPieces& pieces, Total& total) {
    total = walk.total(pieces, [&](int i) JR_LAMBDA { return terms_[i]; });
  }

  JR_OUTLINE void merge(const Walk walk, const MovingPieces& pieces, int outputs,
                        const Total& core) {
    walk.windows(
        pieces, outputs, core, [&](int i) JR_LAMBDA { return terms_[i]; }, states_,
        [&](int i, const auto& state, auto count)
            JR_LAMBDA { states_[i] = state, counts_[i] = count; });
  }

  JR_OUTLINE void write(const MovingWork& work, const PieceGroup& group, int64_t first, int live,
                        int outputs, const Walk walk, const cpu::Staging& staging) {
    const ResultBuffer& result = work.problem.result;
    uint32_t undecided[kMovingSteps], any = 0;
    for (int i = 0, min_count = work.problem.min_count; i < outputs; ++i) {
      const auto [value, certain] = walk.finish(states_[i], counts_[i], min_count);
      terms_[i] = value;
      any |= undecided[i] = lane_bits(!certain);
    }
    group.in_parts(0, outputs, [&](const SubsequenceGroup& lanes, int done, int count) {
      lanes.store(terms_ + done, done, count, result, staging);
    });
    for (int lane = 0; lane < live; ++lane) {
      work.has_marks[first + lane] = any >> lane & 1;
      for (int i = 0; any >> lane & 1 && i < outputs; ++i) {
        if (undecided[i] >> lane & 1 && group.has(lane, i))
          mark(result.data, result.dtype, group.at(lane, i));
      }
    }
  }

  Lanes<T> terms_[3 * kMovingSteps];
  typename R::State states_[kMovingSteps];
  typename Walk::Count counts_[kMovingSteps];
};

void run(const MovingWork& work, cpu::SubsequenceRange pieces, const cpu::Staging& staging,
         char* workspace) {
  visit_moving_reducer(work.problem, [&]<class R>(Tag<R>) {
    reinterpret_cast<Windows<R>*>(workspace)->run(work, pieces.first, pieces.count, staging);
  });
}

}  // namespace

extern const cpu::MovingKernels kMoving = {sizeof(Windows<VarianceWithRange>), run};

}  // namespace jaxreduce::inline JR_TARGET
