// Moving windows. A thread has a piece, and neighbouring threads have neighbouring sequences.
#include "cuda/driver.h"
#include "cuda/flat.cuh"
#include "sequences/moving.h"

namespace jaxreduce::cuda {
namespace {

// A thread keeps so many states on its stack. The scratch that exports hold is sized for it.
constexpr int kSteps = 16;

template <class R>
struct Piece {
  using Walk = MovingWalk<R>;

  const MovingProblem& problem;
  const MovingPieces& pieces;
  const Walk walk;
  int64_t start, place;

  __device__ Piece(const MovingProblem& problem, const MovingPieces& pieces, int64_t index)
      : problem(problem),
        pieces(pieces),
        walk{problem.options, problem.skip_nan},
        start(problem.x.start(modulo(index, pieces.sequences))),
        place(divide(index, pieces.sequences) * pieces.steps) {}

  __device__ __forceinline__ typename R::Input operator()(int i) const {
    const Sequences& x = problem.x;
    const int64_t t = place + i - (i < pieces.before ? pieces.lag() : pieces.before);
    return t >= 0 && t < x.length ? read_float(x.data, x.dtype, start + t * x.inner)
                                  : walk.nothing();
  }
};

template <class R, class Total = typename MovingWalk<R>::Total>
__global__ void total_pieces(const __grid_constant__ MovingProblem problem,
                             const __grid_constant__ MovingPieces pieces, Total* totals) {
  for_each_index(pieces.count(), [&](int64_t i) {
    const Piece<R> piece(problem, pieces, i);
    totals[i] = piece.walk.total(pieces, piece);
  });
}

template <class R, class Total = typename MovingWalk<R>::Total>
__global__ void join_pieces(Total* to, const Total* own, const Total* earlier, int64_t back,
                            int64_t count) {
  for_each_index(count, [&](int64_t i) { join_totals<R>(to, own, earlier, back, i); });
}

template <class R, class Total = typename MovingWalk<R>::Total>
__global__ void give_windows(const __grid_constant__ MovingProblem problem,
                             const __grid_constant__ MovingPieces pieces, const Total* cores,
                             uint8_t* has_marks) {
  const ResultBuffer& result = problem.result;
  for_each_index(pieces.count(), [&](int64_t i) {
    const Piece<R> piece(problem, pieces, i);
    const int outputs = lesser_of(problem.x.length - piece.place, int64_t{pieces.steps});
    const Total core = cores && piece.place > 0 ? cores[i - pieces.sequences] : piece.walk.none();
    typename R::State suffixes[kSteps];
    bool is_marked = false;
    piece.walk.windows(pieces, outputs, core, piece, suffixes, [&](int k, auto& state, auto count) {
      const auto [value, certain] = piece.walk.finish(state, count, problem.min_count);
      const int64_t at = piece.start + (piece.place + k) * problem.x.inner;
      certain ? write_float(result.data, result.dtype, at, value)
              : mark(result.data, result.dtype, at);
      is_marked |= !certain;
    });
    has_marks[i] = is_marked;
  });
}

// The sliding sums lie in scratch, since the driver reserves the largest stack for every thread.
template <class Slow>
__global__ void redo_runs(const __grid_constant__ MovingProblem problem,
                          const __grid_constant__ MovingPieces pieces, const uint8_t* has_marks,
                          typename Slow::State* held, int64_t threads) {
  for_each_index(threads, [&](int64_t thread) {
    for (int64_t run = thread; run < pieces.runs(); run += threads)
      redo_windows<Slow>(problem, pieces, has_marks, run, held[thread]);
  });
}

template <class R>
void run_with(const MovingProblem& problem, std::span<char> scratch, cudaStream_t stream) {
  using Total = typename MovingWalk<R>::Total;
  using Slow = typename R::SlowPath;
  const MovingPieces pieces(problem, kSteps);
  const int64_t count = pieces.count();
  uint8_t* const has_marks = take<uint8_t>(scratch, count);
  const Total* cores = nullptr;
  if (std::span<char> rest = scratch; pieces.core > 0) {
    Total* const totals = take<Total>(rest, 3 * count);
    launch<total_pieces<R>>(count, stream, problem, pieces, totals);
    cores = pieces.find_cores(totals, [&](Total* to, auto* own, auto* earlier, int64_t k) {
      launch<join_pieces<R>>(count, stream, to, own, earlier, k * pieces.sequences, count);
    });
  }
  launch<give_windows<R>>(count, stream, problem, pieces, cores, has_marks);
  if constexpr (!std::is_void_v<Slow>) {
    using Held = typename Slow::State;
    require_scratch(sizeof(Held), scratch);
    const int64_t threads = std::min<int64_t>(pieces.runs(), scratch.size() / sizeof(Held));
    launch<redo_runs<Slow>>(threads, stream, problem, pieces, has_marks,
                            reinterpret_cast<Held*>(scratch.data()), threads);
  }
}

}  // namespace

template <>
void run(const MovingProblem& problem, std::span<char> scratch, cudaStream_t stream) {
  if (problem.x.size == 0) return;
  visit_moving_reducer(problem, [&]<class R>(Tag<R>) { run_with<R>(problem, scratch, stream); });
}

}  // namespace jaxreduce::cuda
