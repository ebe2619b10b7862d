#include "cpu/matmul/driver.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/dense/driver.h"
#include "cpu/matmul/sums.h"
#include "cpu/runtime/counters.h"
#include "cpu/runtime/float_environment.h"
#include "cpu/runtime/memory.h"
#include "reducers/estimate.h"

namespace jaxreduce::cpu {
namespace {

// Redoing one output in so many takes as long as another pass over the tile.
constexpr size_t kOverlapBreakEven = 256, kCompensationBreakEven = 32;

class TileDriver {
 public:
  TileDriver(const Problem& dots, const Kernel& kernel, const InstructionSet& set,
             const MatmulTile& tile, Threads& threads)
      : dots_(dots), kernel_(kernel), set_(set), tile_(tile), threads_(threads) {}

  void run() {
    const bool plain = kernel_.input == DType::kF32;
    tile_.sum(plain ? Summation::kPlain : Summation::kCompensated, *sums_, threads_);
    if (dots_.stage == Stage::kPartial) return write_states();
    write_results();
    settle_zeros();
    if (plain && undecided_.size() * kCompensationBreakEven > cost()) {
      counters.compensated += undecided_.size();
      tile_.sum(Summation::kCompensated, *sums_, threads_);
      write_results();
      settle_zeros();
    }
    if (undecided_.empty()) return;
    counters.redone += undecided_.size();
    threads_.run(undecided_.size(), [&](int64_t i) { redo(undecided_[i]); });
  }

 private:
  // Of a pass, in outputs. A tile of few rows is bound by reading its columns.
  size_t cost() const { return std::max(tile_.rows.count, 8) * tile_.columns.count; }

  int64_t output_at(int row, int column) const {
    return tile_.origin[kResult] + tile_.rows.results[row].offset +
           tile_.columns.results[column].offset;
  }

  char* result_at(int row, int column) const {
    return dots_.results[0].data + output_at(row, column) * size_of(dots_.results[0].dtype);
  }

  void write_results() {
    const DType from = sums_->summation == Summation::kPlain ? DType::kF32 : DType::kF64;
    const DType to = dots_.results[0].dtype;
    const int lanes = set_.staging->lanes, columns = tile_.columns.count;
    alignas(64) char values[(kMaxSide + kMaxLanes) * sizeof(double)];
    uint16_t flags[kMaxSide / 4];
    undecided_.clear();
    for (int row = 0; row < tile_.rows.count; ++row) {
      const bool any = set_.matmul->round(*sums_, row, dots_.options.format, values, flags);
      if (tile_.columns.results->run > 1 || columns == 1) {
        for (int column = 0, run; column < columns; column += run) {
          run = tile_.columns.results[column].run;
          set_.staging->store(values + column * size_of(from), from, result_at(row, column), to,
                              run);
        }
      } else {
        fold_row(values, from, row);
      }
      for (int group = 0; any && group * lanes < columns; ++group) {
        for (unsigned bits = flags[group]; bits; bits &= bits - 1)
          undecided_.push_back({uint16_t(row), uint16_t(group * lanes + std::countr_zero(bits))});
      }
    }
  }

  void fold_row(const char* values, DType from, int row) const {
    alignas(64) char narrowed[kMaxSide * sizeof(double)];
    const DType to = dots_.results[0].dtype;
    set_.staging->store(values, from, narrowed, to, tile_.columns.count);
    visit_size(size_of(to), [&]<class Bits>(Tag<Bits>) {
      for (int column = 0; column < tile_.columns.count; ++column)
        std::memcpy(result_at(row, column), narrowed + column * sizeof(Bits), sizeof(Bits));
    });
  }

  // No bound tells 0 from the least float, and sparse operands give many zeros.
  void settle_zeros() {
    if (undecided_.size() * kOverlapBreakEven <= cost()) return;
    const auto is_zero = [&](Cell cell) {
      const int at = cell.row * sums_->pitch + cell.column;
      return sums_->heads[at] == 0 &&
             (sums_->summation == Summation::kPlain || sums_->tails[at] == 0);
    };
    std::vector<Cell> zeros;
    zeros.reserve(undecided_.size());
    std::ranges::copy_if(undecided_, std::back_inserter(zeros), is_zero);
    if (zeros.size() * kOverlapBreakEven <= cost()) return;
    std::erase_if(undecided_, is_zero);
    const size_t overlapping = tile_.partition_by_overlap(zeros);
    undecided_.insert(undecided_.end(), zeros.begin(), zeros.begin() + overlapping);
    visit_size(size_of(dots_.results[0].dtype), [&]<class Bits>(Tag<Bits>) {
      for (size_t i = overlapping; i < zeros.size(); ++i)
        std::memset(result_at(zeros[i].row, zeros[i].column), 0, sizeof(Bits));
    });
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
    run_outputs(one, kernel_, *set_.staging, alone);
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
        write([&](int at, double radius) { return Estimate{sums_->heads[at], radius}.state(); });
      } else {
        write([&](int at, double radius) {
          const auto [head, tail] = two_sum(sums_->heads[at], sums_->tails[at]);
          if (radius != 0) radius += magnitude(tail) * 0x1p-51;
          return ExactSum<Product<double>>::State{{head, {tail + radius, radius - tail}}, 0};
        });
      }
    }
  }

  const Problem& dots_;
  const Kernel& kernel_;
  const InstructionSet& set_;
  const MatmulTile& tile_;
  Threads& threads_;
  const OffStack<TileSums> sums_;
  std::vector<Cell> undecided_;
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
  const auto run_tiles = [&](int64_t begin, int64_t end, Threads& helpers) {
    for (int64_t index = begin; index < std::min(end, shape.tiles()); ++index) {
      const OffStack<MatmulTile> tile(dots, shape, *set.matmul, index);
      TileDriver(dots, kernel, set, *tile, helpers).run();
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
