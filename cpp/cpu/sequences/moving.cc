#include "sequences/moving.h"

#include <algorithm>

#include "cpu/runtime/counters.h"
#include "cpu/runtime/float_environment.h"
#include "cpu/runtime/memory.h"
#include "cpu/sequences/drivers.h"

namespace jaxreduce::cpu {
namespace {

void run_pieces(const MovingWork& work, const InstructionSet& set, Threads& threads) {
  const MovingPieces& pieces = work.pieces;
  const MovingKernels& kernels = *set.sequences.moving;
  const int64_t lanes = set.staging->lanes;
  // A vector of rows is followed to its end, so that memory is read in long runs.
  const bool by_rows = work.problem.x.inner < lanes && pieces.sequences >= 4 * lanes;
  const int64_t lines = by_rows ? pieces.per_sequence : 1, line = pieces.count() / lines;
  const int64_t groups = lines * ceil_div(line, lanes);
  const int64_t steps = std::min<int64_t>(pieces.steps, work.problem.x.length);
  const int64_t per_task = ceil_div(kTaskElements, lanes * steps);
  counters.tasks += groups > per_task ? ceil_div(groups, per_task) : 0;
  run_in_ranges(threads, groups, per_task, [&](int64_t begin, int64_t end) {
    const auto workspace =
        allocate<CacheLine>(ceil_div(kernels.workspace_bytes, sizeof(CacheLine)));
    for (int64_t group = begin; group < end; ++group) {
      const int64_t along = divide(group, lines) * lanes;
      kernels.run(work, {modulo(group, lines) * line + along, int(std::min(lanes, line - along))},
                  *set.staging, workspace[0].bytes);
    }
  });
}

template <class R>
void run_with(const MovingProblem& problem, const InstructionSet& set, Threads& threads) {
  using Total = typename MovingWalk<R>::Total;
  const MovingPieces pieces(problem, kMovingSteps);
  const auto has_marks = allocate<uint8_t>(pieces.count());
  const auto totals = allocate<Total>(pieces.core > 0 ? 3 * pieces.count() : 0);
  const Total* cores = nullptr;
  if (pieces.core > 0) {
    run_pieces({problem, pieces, reinterpret_cast<char*>(totals.get())}, set, threads);
    cores = pieces.find_cores(totals.get(), [&](Total* to, auto* own, auto* earlier, int64_t k) {
      run_in_ranges(threads, pieces.count(), kTaskElements / 8, [&](int64_t begin, int64_t end) {
        const FloatEnvironment upward(FloatEnvironment::kUpward);
        for (int64_t i = begin; i < end; ++i)
          join_totals<R>(to, own, earlier, k * pieces.sequences, i);
      });
    });
  }
  run_pieces({problem, pieces, nullptr, reinterpret_cast<const char*>(cores), has_marks.get()}, set,
             threads);
  if constexpr (!std::is_void_v<typename R::SlowPath>) {
    const int64_t marked = std::count(has_marks.get(), has_marks.get() + pieces.count(), 1);
    counters.redone += marked;
    const int64_t runs = marked > 0 ? pieces.runs() : 0;
    run_in_ranges(threads, runs, runs / 64 + 1, [&](int64_t begin, int64_t end) {
      typename R::SlowPath::State held;
      for (int64_t run = begin; run < end; ++run)
        redo_windows<typename R::SlowPath>(problem, pieces, has_marks.get(), run, held);
    });
  }
}

}  // namespace

template <>
void run(const MovingProblem& problem, const InstructionSet& set, Threads& threads) {
  if (problem.x.size == 0) return;
  prefer_huge_pages(problem.result.data, problem.x.size * size_of(problem.result.dtype));
  visit_moving_reducer(problem, [&]<class R>(Tag<R>) { run_with<R>(problem, set, threads); });
}

}  // namespace jaxreduce::cpu
