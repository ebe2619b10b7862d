#include "cpu/dense/driver.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <vector>

#include "cpu/dense/traverse.h"
#include "cpu/runtime/counters.h"
#include "cpu/runtime/float_environment.h"

namespace jaxreduce::cpu {

namespace {

// What stays in the second-level cache from one read to the next.
constexpr int64_t kBlockBytes = 256 << 10;

class Driver {
 public:
  Driver(const Problem& problem, const Kernel& kernel, const Staging& staging)
      : problem_(problem),
        kernel_(kernel),
        staging_(staging),
        layout_(choose_layout(problem, kernel, staging.lanes)) {}

  void run(Range outputs, Threads& threads) const {
    const Tiling tiles(layout_, outputs);
    const int64_t pitch = round_up(std::min<int64_t>(layout_.tile, outputs.size()), staging_.lanes);
    Schedule schedule =
        choose_schedule(layout_, tiles.count(), outputs.size(),
                        size_of(problem_.operands[kFirst].dtype), pitch * kernel_.state_bytes);
    // Whole tiles end one after another, so the later ones can skip a first try that is no use.
    if (kernel_.second_try && tiles.count() >= 4 * threads.size()) schedule.splits = 1;
    if (layout_.streams > 1) ++counters.streamed;
    if (schedule.splits > 1) {
      for (const Range& range : run_split(tiles, schedule, pitch, threads)) {
        next_try().run(range, threads);
      }
      return;
    }
    const auto task = [&](int64_t index) {
      const OffStack<Workspace> workspace(staging_);
      const int64_t first = index * schedule.tiles_per_task;
      run_tiles(tiles, {first, std::min(first + schedule.tiles_per_task, tiles.count())},
                *workspace);
    };
    const int64_t tasks = ceil_div(tiles.count(), schedule.tiles_per_task);
    if (tasks == 1) return task(0);
    counters.tasks += tasks;
    threads.run(tasks, task);
  }

 private:
  Driver next_try() const {
    const ReducerInfo* next = kernel_.second_try ? kernel_.second_try : kernel_.slow_path;
    return Driver(problem_, *static_cast<const Kernel*>(next), staging_);
  }

  void run_tiles(const Tiling& tiles, Range which, Workspace& workspace) const {
    for (int64_t i = which.begin; i < which.end; ++i) {
      const Range outputs = tiles[i];
      int64_t redone = 0;
      const auto redo = [&](Range range) {
        const Driver next = next_try();
        const Tiling again(next.layout_, range);
        next.run_tiles(again, {0, again.count()}, workspace);
        if (kernel_.second_try && 2 * (redone += range.size()) > outputs.size())
          skips_first_try_ = true;
      };
      if (skips_first_try_) return redo({outputs.begin, tiles[which.end - 1].end});
      if (layout_.kind == LayoutKind::kFewTerms) {
        Undecided undecided;
        if (reduce_tile(problem_, kernel_, layout_, outputs, workspace, undecided))
          redo_undecided(undecided, outputs, redo);
      } else {
        Tile tile =
            fold_tile(problem_, kernel_, layout_, outputs, {0, layout_.rows}, workspace).tile;
        deliver(tile, outputs, redo);
      }
    }
  }

  // Each task folds some rows of one tile. Their states are merged in order. Returns the outputs
  // that are undecided.
  std::vector<Range> run_split(const Tiling& tiles, const Schedule& schedule, int64_t pitch,
                               Threads& threads) const {
    const int64_t tasks = tiles.count() * schedule.splits;
    const int64_t task_bytes = pitch * kernel_.state_bytes;
    const std::unique_ptr<char[]> memory(new char[tasks * task_bytes]);
    counters.note_heap(tasks * task_bytes);
    counters.tasks += tasks;
    const auto saved = [&](int64_t tile, int64_t split) {
      return States{memory.get() + (tile * schedule.splits + split) * task_bytes,
                    pitch * kernel_.word_bytes};
    };
    // For each tile, a split after which no term matters, counted from the end. 0 is none.
    std::vector<std::atomic<int64_t>> settled_at(tiles.count());
    threads.run(tasks, [&](int64_t task) {
      const OffStack<Workspace> workspace(staging_);
      const int64_t index = task % tiles.count(), split = task / tiles.count();
      const int64_t first_row = split * schedule.rows_per_split;
      const int64_t length =
          settled_at[index] > schedule.splits - split ? 0 : schedule.rows_per_split;
      const Range rows{first_row, std::min(first_row + length, layout_.rows)};
      const auto [tile, settled] =
          fold_tile(problem_, kernel_, layout_, tiles[index], rows, *workspace);
      if (settled) settled_at[index] = schedule.splits - split;
      tile.copy(tile.states(), saved(index, split), tiles[index].size());
    });

    std::vector<Range> undecided;
    const OffStack<Workspace> workspace(staging_);
    for (int64_t index = 0; index < tiles.count(); ++index) {
      const int count = tiles[index].size();
      Tile tile(problem_, kernel_, *workspace, count);
      tile.copy(saved(index, 0), tile.states(), count);
      for (int64_t split = 1; split < schedule.splits; ++split)
        tile.merge(saved(index, split), count);
      deliver(tile, tiles[index], [&](Range range) {
        if (undecided.empty() || undecided.back().end != range.begin) undecided.push_back(range);
        undecided.back().end = range.end;
      });
    }
    return undecided;
  }

  // Writes a tile's results or states, and calls `redo` with each range that needs the slow path.
  template <class Redo>
  void deliver(Tile& tile, Range outputs, Redo redo) const {
    Undecided undecided;
    if (tile.finish(outputs, undecided)) redo_undecided(undecided, outputs, redo);
  }

  // Outputs that share their vectors of terms are redone together, at no extra cost.
  template <class Redo>
  void redo_undecided(const Undecided& undecided, Range outputs, Redo redo) const {
    const int count = outputs.size(), lanes = staging_.lanes;
    const int unit = layout_.along() ? 1 : layout_.wrap > 1 ? count : lanes;
    const auto needs_redo = [&](int at) {
      return layout_.wrap > 1 ||
             (undecided.groups[at / lanes] >> at % lanes & ((1u << unit) - 1)) != 0;
    };
    for (int begin = 0; begin < count; begin += unit) {
      if (!needs_redo(begin)) continue;
      int end = begin + unit;
      while (end < count && needs_redo(end)) end += unit;
      const Range range{outputs.begin + begin, outputs.begin + std::min(end, count)};
      (kernel_.second_try ? counters.retried : counters.redone) += range.size();
      redo(range);
      begin = end;
    }
  }

  const Problem& problem_;
  const Kernel& kernel_;
  const Staging& staging_;
  const Layout layout_;
  // A second try costs little more than a first. Once most of a tile has needed it, all get it.
  mutable std::atomic<bool> skips_first_try_ = false;
};

// For a kernel whose second operand is what its first read finds.
void read_twice(const Problem& problem, const Kernel& kernel, const Staging& staging, Range outputs,
                Threads& threads) {
  const Kernel& first = *static_cast<const Kernel*>(kernel.first_read);
  const int64_t size = staging.padded(outputs.size()), bytes = size_of(first.output);
  const auto found = allocate<char>(size * bytes);
  char* const origin = found.get() - outputs.begin * bytes;
  Problem step = problem;
  step.results[0] = {origin, first.output};
  step.result_count = 1;
  step.initial = {};
  Driver(step, first, staging).run(outputs, threads);

  step = problem;
  step.operands[kSecond] = {origin, first.output, outputs.begin + size};
  Axes &kept = step.plan.kept, &reduced = step.plan.reduced;
  for (int d = 0; d < reduced.rank; ++d) reduced.axis[d].stride.of[kSecond] = 0;
  for (int64_t d = kept.rank - 1, stride = 1; d >= 0; stride *= kept.axis[d--].size)
    kept.axis[d].stride.of[kSecond] = stride;
  Driver(step, kernel, staging).run(outputs, threads);
}

// The same, by blocks that are still in cache for the second read, if the threads have enough.
void read_blocks_twice(const Problem& problem, const Kernel& kernel, const Staging& staging,
                       Range outputs, Threads& threads) {
  const Tiling tiles(choose_layout(problem, kernel, staging.lanes), outputs);
  const int64_t tile_bytes = tiles[0].size() * std::max<int64_t>(problem.plan.reduced.count, 1) *
                             size_of(problem.operands[kFirst].dtype);
  const int64_t per_block = ceil_div(kBlockBytes, tile_bytes);
  const int64_t blocks = ceil_div(tiles.count(), per_block);
  if (tile_bytes > kBlockBytes && blocks < 4 * threads.size())
    return read_twice(problem, kernel, staging, outputs, threads);
  threads.run(blocks, [&](int64_t block) {
    const int64_t last = std::min((block + 1) * per_block, tiles.count()) - 1;
    OneThread alone;
    read_twice(problem, kernel, staging, {tiles[block * per_block].begin, tiles[last].end}, alone);
  });
}

// A page or a list may name outputs that do not exist. Their states are zeros.
void emit_states(Problem problem, const Kernel& kernel, const Staging& staging, Threads& threads) {
  StateExchange& exchange = problem.exchange;
  const int64_t outputs = problem.plan.kept.count;
  exchange.first = exchange.list ? 0 : exchange.page_start(outputs);
  prefer_huge_pages(exchange.states, exchange.count * exchange.pitch);
  const auto exists = [&](int64_t i) {
    return exchange.list[i] >= 0 && exchange.list[i] < outputs;
  };
  for (int64_t begin = 0, end = 0; begin < exchange.count; begin = end) {
    if (exchange.list) {
      while (end < exchange.count && exists(end)) ++end;
    } else {
      end = std::min(exchange.count, outputs - exchange.first);
    }
    if (begin < end)
      Driver(problem, kernel, staging).run({exchange.first + begin, exchange.first + end}, threads);
    const int64_t gap = end;
    while (end < exchange.count && !(exchange.list && exists(end))) ++end;
    std::memset(exchange.states + gap * exchange.pitch, 0, (end - gap) * exchange.pitch);
  }
}

void combine_states(const Problem& problem, const Kernel& kernel, const Staging& staging,
                    Threads& threads) {
  const StateExchange& exchange = problem.exchange;
  const int lanes = staging.lanes, tile_size = lane_capacity(kernel, lanes);
  constexpr int kTilesPerTask = 16;
  threads.run(ceil_div(exchange.count, kTilesPerTask * tile_size), [&](int64_t task) {
    const OffStack<Workspace> workspace(staging);
    const int64_t end = std::min((task + 1) * kTilesPerTask * tile_size, exchange.count);
    for (int64_t first = task * kTilesPerTask * tile_size; first < end; first += tile_size) {
      const int count = std::min<int64_t>(tile_size, end - first);
      Tile tile(problem, kernel, *workspace, count);
      tile.unpack(exchange.states + first * exchange.pitch, exchange.pitch, exchange.parts,
                  exchange.count * exchange.pitch);
      Undecided undecided;
      const bool any = tile.finish({first, first + count}, undecided);
      std::memset(exchange.undecided + first, 0, count);
      for (int i = 0; any && i < count; ++i)
        exchange.undecided[first + i] = undecided.has(i, lanes);
    }
  });
}

}  // namespace

void prefer_huge_results(const Problem& problem, int64_t outputs) {
  for (int k = 0; k < problem.result_count; ++k) {
    prefer_huge_pages(problem.results[k].data, outputs * size_of(problem.results[k].dtype));
  }
}

void run_outputs(const Problem& problem, const Kernel& kernel, const Staging& staging,
                 Range outputs, Threads& threads) {
  if (outputs.size() <= 0) return;
  if (problem.reads_twice) return read_blocks_twice(problem, kernel, staging, outputs, threads);
  Driver(problem, kernel, staging).run(outputs, threads);
}

void run(const Problem& problem, const Kernel& kernel, const Staging& staging, Threads& threads) {
  counters.calls.fetch_add(1, std::memory_order_relaxed);
  const FloatEnvironment environment(FloatEnvironment::kNearest);
  if (problem.stage == Stage::kWhole) {
    prefer_huge_results(problem, problem.plan.kept.count);
    run_outputs(problem, kernel, staging, {0, problem.plan.kept.count}, threads);
  } else if (problem.exchange.count > 0) {
    problem.stage == Stage::kPartial ? emit_states(problem, kernel, staging, threads)
                                     : combine_states(problem, kernel, staging, threads);
  }
}

}  // namespace jaxreduce::cpu
