#include "cpu/matmul/driver.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "cpu/dense/driver.h"
#include "cpu/matmul/small.h"
#include "cpu/matmul/sums.h"
#include "cpu/runtime/counters.h"
#include "cpu/runtime/float_environment.h"
#include "cpu/runtime/memory.h"
#include "reducers/estimate.h"

namespace jaxreduce::cpu {
namespace {

// Summing an output in fixed point takes as long as so many plain ones of a tile.
constexpr int kRedoCost = 96;
// The corner of a tile that shows whether its first pass would be wasted.
constexpr int kProbeRows = 8, kProbeColumns = 16;

struct Cell {
  int row;
  int column;
};

class TileDriver {
 public:
  TileDriver(const Problem& dots, const Kernel& kernel, const InstructionSet& set, MatmulTile& tile,
             Threads& threads)
      : dots_(dots), kernel_(kernel), set_(set), tile_(tile), threads_(threads) {}

  // Returns whether the first pass left much undecided. A tile that is `suspect` looks first.
  bool run(bool suspect) {
    using enum Summation;
    const bool floats = kernel_.input == DType::kF32;
    const Summation first = floats ? kPlain : kCompensated;
    if (dots_.stage == Stage::kPartial) {
      tile_.sum(first, *sums_, threads_);
      write_states();
      return false;
    }
    const bool skips = suspect && corner_cancels(first);
    begin(!skips ? first : floats ? kCompensated : kThreeWords);
    const bool is_hard = skips || pays(4);
    if (sums_->summation == kPlain) {
      // Where magnitudes help, the bounds of compensated sums are no use either.
      const int64_t before = undecided_;
      if (pays(1) && sums_are_lost_in_their_bounds()) step(kMagnitudes, 1);
      if (2 * undecided_ > before) step(kCompensated, 4);
    } else if (has_special()) {
      step(kSigns, 1);
    }
    if (floats || !skips) step(kThreeWords, floats ? 10 : 16);
    step(kFourWords, 22);
    if (undecided_ > 0) redo();
    return is_hard;
  }

 private:
  void begin(Summation summation) {
    groups_ = set_.staging->groups(tile_.columns.count);
    tile_.sum(summation, *sums_, threads_);
    write_results(true);
  }

  void step(Summation summation, int cost) {
    if (!pays(cost)) return;
    counters.retried += undecided_;
    tile_.sum(summation, *sums_, threads_);
    write_results(false);
  }

  bool corner_cancels(Summation first) {
    if (tile_.rows.count < 8 * kProbeRows || tile_.columns.count < 4 * kProbeColumns) return false;
    const int rows = std::exchange(tile_.rows.count, kProbeRows);
    const int columns = std::exchange(tile_.columns.count, kProbeColumns);
    begin(first);
    if (first == Summation::kPlain) step(Summation::kMagnitudes, 1);
    const bool cancels = 2 * undecided_ > kProbeRows * kProbeColumns && !has_special();
    tile_.rows.count = rows, tile_.columns.count = columns;
    return cancels;
  }

  // Whether a pass is quicker than redoing what is undecided. One of few rows is bound by reading.
  bool pays(int cost) const {
    return undecided_ * kRedoCost > cost * std::max(tile_.rows.count, 8) * tile_.columns.count;
  }

  bool has_special() const {
    const auto all_finite = [](const Measures& measures, int lanes) {
      return std::all_of(measures.size, measures.size + lanes, is_finite<double>);
    };
    return !all_finite(sums_->of_rows, sums_->rows) ||
           !all_finite(sums_->of_columns, sums_->columns);
  }

  // That is so where the products are tiny beside the operands. What cancels leaves more than that.
  bool sums_are_lost_in_their_bounds() const {
    int64_t lost = 0, seen = 0;
    double radii[kMaxSide];
    for (int row = 0; row < tile_.rows.count; row += 7) {
      set_.matmul->bound(*sums_, row, radii);
      for_each_column(pending(row), [&](int column) {
        ++seen;
        lost += magnitude(sums_->words[0][row * sums_->pitch + column]) < radii[column] * 64;
      });
    }
    return 4 * lost >= seen;
  }

  // A bit for each undecided output of each vector of a row.
  uint16_t* pending(int row) const { return pending_->bits + row * groups_; }

  template <class Visit>
  void for_each_column(const uint16_t* flags, Visit visit) const {
    for (int group = 0; group < groups_; ++group) {
      for (unsigned bits = flags[group]; bits; bits &= bits - 1)
        visit(group * set_.staging->lanes + std::countr_zero(bits));
    }
  }

  int64_t output_at(int row, int column) const {
    return tile_.origin[kResult] + tile_.rows.results[row].offset +
           tile_.columns.results[column].offset;
  }

  char* result_at(int row, int column) const {
    return dots_.results[0].data + output_at(row, column) * size_of(dots_.results[0].dtype);
  }

  // A later pass writes a whole row only if it decides all that was decided before.
  void write_results(bool is_first) {
    const DType from = sums_->summation <= Summation::kMagnitudes ? DType::kF32 : DType::kF64;
    const DType to = dots_.results[0].dtype;
    const int columns = tile_.columns.count;
    alignas(64) char values[(kMaxSide + kMaxLanes) * sizeof(double)], narrowed[sizeof values];
    uint16_t flags[kMaxSide / 4];
    undecided_ = 0;
    for (int row = 0; row < tile_.rows.count; ++row) {
      set_.matmul->round(*sums_, row, dots_.options.format, values, flags);
      bool is_whole = true;
      for (int group = 0; group < groups_; ++group) {
        const uint16_t before = is_first ? 0xffff : pending(row)[group];
        is_whole &= (flags[group] & ~before) == 0;
        if ((pending(row)[group] = flags[group] & before))
          undecided_ += std::popcount(pending(row)[group]);
        flags[group] = before & ~flags[group];
      }
      if (is_whole && (tile_.columns.results->run > 1 || columns == 1)) {
        for (int column = 0, run; column < columns; column += run) {
          run = std::min<int64_t>(tile_.columns.results[column].run, columns - column);
          set_.staging->store(values + column * size_of(from), from, result_at(row, column), to,
                              run);
        }
        continue;
      }
      set_.staging->store(values, from, narrowed, to, columns);
      visit_size(size_of(to), [&]<class Bits>(Tag<Bits>) {
        for_each_column(flags, [&](int column) {
          if (column < columns)
            std::memcpy(result_at(row, column), narrowed + column * sizeof(Bits), sizeof(Bits));
        });
      });
    }
  }

  // Many outputs get a lane each, and a few get whole vectors.
  void redo() const {
    counters.redone += undecided_;
    std::vector<Cell> cells;
    for (int row = 0; row < tile_.rows.count; ++row)
      for_each_column(pending(row), [&](int column) { cells.push_back({row, column}); });
    if (2 * undecided_ < set_.staging->lanes || dots_.plan.kept.count > INT32_MAX)
      return threads_.run(cells.size(), [&](int64_t i) { redo(cells[i]); });

    std::vector<int32_t> outputs;
    for (const Cell& cell : cells) outputs.push_back(output_at(cell.row, cell.column));
    const int bytes = size_of(dots_.results[0].dtype);
    std::vector<char> values(cells.size() * bytes);
    Problem listed = dots_;
    listed.plan.innermost_reduced = false;
    listed.exchange.list = outputs.data();
    listed.exchange.count = undecided_;
    listed.results[0].data = values.data();
    run_outputs(listed, *static_cast<const Kernel*>(kernel_.slow_path), *set_.staging,
                {0, undecided_}, threads_);
    for (size_t i = 0; i < cells.size(); ++i)
      std::memcpy(result_at(cells[i].row, cells[i].column), &values[i * bytes], bytes);
  }

  void redo(Cell cell) const {
    Problem one = dots_;
    one.plan.kept = {1, 1, {{1, {}}}};
    one.plan.innermost_reduced = true;
    one.results[0].data = result_at(cell.row, cell.column);
    for (const auto& [side, at] :
         {std::pair(&tile_.rows, cell.row), {&tile_.columns, cell.column}}) {
      Operand& operand = one.operands[side->role];
      const int64_t offset = tile_.origin[side->role] + side->terms[at].offset;
      operand.data += offset * size_of(operand.dtype);
      operand.size -= offset;
    }
    OneThread alone;
    run_outputs(one, kernel_, *set_.staging, {0, 1}, alone);
  }

  void write_states() const {
    const StateExchange& exchange = dots_.exchange;
    double radii[kMaxSide];
    for (int row = 0; row < tile_.rows.count; ++row) {
      set_.matmul->bound(*sums_, row, radii);
      const auto write = [&](auto state_of) {
        for (int column = 0; column < tile_.columns.count; ++column) {
          const auto state = state_of(row * sums_->pitch + column, radii[column]);
          std::memcpy(exchange.states + output_at(row, column) * exchange.pitch, &state,
                      sizeof state);
        }
      };
      if (sums_->summation == Summation::kPlain) {
        write([&](int at, double radius) { return Estimate{sums_->words[0][at], radius}.state(); });
      } else {
        write([&](int at, double radius) {
          const auto [head, tail] = two_sum(sums_->words[0][at], sums_->words[1][at]);
          if (radius != 0) radius += magnitude(tail) * 0x1p-51;
          return ExactSum<Product<double>>::State{{head, {tail + radius, radius - tail}}, 0};
        });
      }
    }
  }

  const Problem& dots_;
  const Kernel& kernel_;
  const InstructionSet& set_;
  MatmulTile& tile_;
  Threads& threads_;
  const OffStack<TileSums> sums_;
  struct Pending {
    uint16_t bits[kMaxTileOutputs / 4];
  };
  const OffStack<Pending> pending_;
  int groups_ = 0;
  int64_t undecided_ = 0;
};

// Whether the call is for results, or for the fast states of all the outputs, end to end.
bool wants_every_estimate(const Problem& dots, const Kernel& kernel) {
  const StateExchange& exchange = dots.exchange;
  return dots.stage == Stage::kWhole ||
         (kernel.slow_path && exchange.page && *exchange.page == 0 &&
          exchange.count >= dots.plan.kept.count && exchange.pitch == kernel.state_bytes);
}

}  // namespace

void run_matmul(const MatmulProblem& matmul, const Kernel& kernel, const InstructionSet& set,
                Threads& threads) {
  const Problem& dots = matmul.dots;
  const StateExchange& exchange = dots.exchange;
  const int64_t outputs = dots.plan.kept.count;
  if (run_small_products(dots, kernel, *set.staging, threads)) return;
  const MatmulShape shape(dots, threads.size());
  if (dots.operands[kMask].data || !shape.suits_tiles() || !wants_every_estimate(dots, kernel))
    return run(dots, kernel, *set.staging, threads);

  counters.calls.fetch_add(1, std::memory_order_relaxed);
  counters.tiles += shape.tiles();
  const FloatEnvironment environment(FloatEnvironment::kNearest);
  prefer_huge_results(dots, outputs);
  if (dots.stage == Stage::kPartial) {
    prefer_huge_pages(exchange.states, exchange.count * exchange.pitch);
    std::memset(exchange.states + outputs * exchange.pitch, 0,
                (exchange.count - outputs) * exchange.pitch);
  }
  std::atomic<bool> is_hard = true;  // the last tile that ended
  const auto run_tiles = [&](int64_t begin, int64_t end, Threads& helpers) {
    for (int64_t index = begin; index < std::min(end, shape.tiles()); ++index) {
      const OffStack<MatmulTile> tile(dots, shape, *set.matmul, index);
      is_hard = TileDriver(dots, kernel, set, *tile, helpers).run(is_hard);
    }
  };
  const int64_t tasks = ceil_div(shape.tiles(), shape.tiles_per_task);
  if (shape.splits > 1 || tasks == 1) return run_tiles(0, shape.tiles(), threads);
  counters.tasks += tasks;
  threads.run(tasks, [&](int64_t task) {
    OneThread alone;
    run_tiles(task * shape.tiles_per_task, (task + 1) * shape.tiles_per_task, alone);
  });
}

}  // namespace jaxreduce::cpu
