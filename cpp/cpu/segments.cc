// A long segment is an ordinary reduction down columns. Short ones share a tile: wide rows give
// each segment its own vectors, and narrow rows are gathered so that each output has a lane.
#include "cpu/segments.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <ranges>
#include <vector>

#include "cpu/driver.h"
#include "cpu/float_environment.h"
#include "cpu/grouping.h"
#include "cpu/memory.h"
#include "cpu/segment_table.h"
#include "cpu/tile.h"

namespace jaxreduce::cpu {
namespace {

constexpr int kShortSegment = 64;
// A segment of more than this many elements waits for all the threads.
constexpr int64_t kHugeSegment = 1 << 18;
constexpr int64_t kTaskElements = 1 << 17;

class OneThread final : public Threads {
  int64_t size() const override { return 1; }
  void schedule(std::function<void()>) override {}
};

class Segments {
 public:
  Segments(const SegmentProblem& problem, const Grouping& grouping, const Kernel& kernel,
           const Staging& staging)
      : all_(problem.columns),
        kernel_(kernel),
        staging_(staging),
        starts_(grouping.starts.get()),
        order_(grouping.order.get()),
        segments_(problem.segments),
        width_(problem.width()),
        unit_(all_.options.complex == Complex::kAsPair ? 2 : 1) {
    if (grouping.values) all_.operands[kFirst].data = grouping.values.get();
  }

  void run(Threads& threads) const {
    // Tasks get about equal numbers of rows and segments together.
    const auto cost = [&](int64_t segment) { return starts_[segment] + segment; };
    const int64_t per_task = ceil_div(kTaskElements, width_);
    const auto first_of = [&](int64_t task) {
      const auto indices = std::views::iota(int32_t{0}, int32_t(segments_));
      return std::ranges::partition_point(indices, [&](int32_t s) { return cost(s) < task * per_task; }) - indices.begin();
    };
    std::vector<int64_t> huge;
    std::mutex huge_lock;
    threads.run(ceil_div(cost(segments_), per_task), [&](int64_t task) {
      OneThread alone;
      run_short({first_of(task), first_of(task + 1)}, [&](int64_t segment) {
        if (length(segment) * width_ <= kHugeSegment) return run_whole(segment, alone);
        const std::lock_guard lock(huge_lock);
        huge.push_back(segment);
      });
    });
    for (const int64_t segment : huge) run_whole(segment, threads);
  }

 private:
  int64_t length(int64_t segment) const { return starts_[segment + 1] - starts_[segment]; }
  bool is_short(int64_t segment) const { return length(segment) <= kShortSegment; }

  void run_whole(int64_t segment, Threads& threads) const {
    Problem one = all_;
    one.plan.reduced.count = one.plan.reduced.axis[0].size = length(segment);
    one.plan.innermost_reduced = width_ == 1 && !order_;
    if (order_) {
      one.row_order = order_ + starts_[segment];
    } else {
      for (int role = 0; role < kernel_.operands; ++role) {
        const int64_t skipped = starts_[segment] * width_ * unit_;
        one.operands[role].data += skipped * size_of(one.operands[role].dtype);
        one.operands[role].size -= skipped;
      }
    }
    for (int k = 0; k < one.result_count; ++k) {
      one.results[k].data += segment * width_ * size_of(one.results[k].dtype);
    }
    run_outputs(one, kernel_, staging_, threads);
  }

  // Calls `leave` for the segments that are long, or that it cannot decide.
  template <class Leave>
  void run_short(Range segments, Leave leave) const {
    Workspace workspace(staging_);
    std::fill_n(workspace.lane_positions, kMaxLanes, 0);
    const bool narrow = width_ < staging_.lanes / 2;
    const int capacity = std::min(lane_capacity(kernel_, staging_.lanes), kTileBytes / 16);
    const int64_t together = std::max<int64_t>((narrow ? std::min(capacity, 256) : capacity / 2) / width_, 1);
    for (int64_t first = segments.begin; first < segments.end; first += together) {
      const Range some{first, std::min(first + together, segments.end)};
      bool redo[kMaxTileLanes];
      for (int64_t s = some.begin; s < some.end; ++s) redo[s - first] = !is_short(s);
      const bool any_short = std::count(redo, redo + some.size(), false) > 0;
      for (int64_t column = 0; any_short && column < width_; column += capacity) {
        const int columns = std::min<int64_t>(capacity, width_ - column);
        const Range outputs{first * width_ + column, (some.end - 1) * width_ + column + columns};
        Tile tile(all_, kernel_, workspace, outputs.size());
        Panel panel{};
        panel.lane_positions = workspace.lane_positions;
        narrow ? fold_narrow(tile, panel, some) : fold_wide(tile, panel, some, column, columns);
        Undecided undecided;
        if (!tile.finish(outputs, undecided)) continue;
        for (int i = 0; i < outputs.size(); ++i) redo[i / columns] |= undecided.has(i, staging_.lanes);
      }
      for (int64_t s = some.begin; s < some.end; ++s) {
        if (redo[s - first]) leave(s);
      }
    }
  }

  // A segment's last vector spills into the lanes of the next, whose first fold starts afresh.
  void fold_wide(Tile& tile, Panel& panel, Range segments, int64_t column, int columns) const {
    const int most = kTileBytes / size_of(kernel_.input) / staging_.padded(columns);
    const Offsets stride{{unit_, unit_, 0}};
    for (int64_t s = segments.begin; s < segments.end; ++s) {
      const int lane = (s - segments.begin) * columns, rows = is_short(s) ? length(s) : 0;
      if (rows == 0) kernel_.clear(tile.at(tile.states(), lane), staging_.groups(columns));
      for (int row = 0; row < rows; row += most) {
        const int64_t place = starts_[s] + row;
        Patch patch{stride * (column + (order_ ? 0 : place * width_)), stride * width_, stride,
                    std::min(most, rows - row), columns};
        if (order_) patch.run_order = {order_ + place, size_t(starts_[segments_] - place)};
        panel.fresh = row == 0;
        tile.fold(all_.operands, patch, panel, lane);
      }
    }
  }

  void fold_narrow(Tile& tile, Panel& panel, Range segments) const {
    const Operand& data = all_.operands[kFirst];
    const int lanes = segments.size() * width_, pitch = staging_.padded(lanes);
    uint32_t lengths[kMaxTileLanes], places[kMaxTileLanes], columns[kMaxTileLanes];
    uint32_t longest = 0;
    for (int64_t s = segments.begin, lane = 0; s < segments.end; ++s) {
      const uint32_t rows = is_short(s) ? length(s) : 0;
      longest = std::max(longest, rows);
      for (int column = 0; column < width_; ++column, ++lane) {
        lengths[lane] = rows, places[lane] = starts_[s], columns[lane] = column;
      }
    }
    std::fill(lengths + lanes, lengths + pitch, 0);
    if (longest == 0) return tile.clear();

    // Terms are laid out [step][lane]. What the mask hides is zeros, or terms of earlier steps.
    const int most = kTileBytes / 8 / pitch;
    alignas(64) char terms[2][kTileBytes], mask[kTileBytes / 8];
    const int bytes = size_of(data.dtype);
    for (int role = 0; role < kernel_.operands; ++role) {
      std::memset(terms[role], 0, std::min<int>(most, longest) * pitch * bytes);
    }
    for (uint32_t first = 0; first < longest; first += most) {
      const int steps = std::min<int>(most, longest - first);
      for (int step = 0; step < steps; ++step) {
        for (int lane = 0; lane < pitch; lane += 4) {
          for (int i = lane; i < lane + 4; ++i) mask[step * pitch + i] = first + step < lengths[i];
        }
      }
      visit_size(bytes, [&]<class Bits>(Tag<Bits>) {
        for (int role = 0; role < kernel_.operands; ++role) {
          const Bits* const from = reinterpret_cast<const Bits*>(all_.operands[role].data);
          Bits* const to = reinterpret_cast<Bits*>(terms[role]);
          const bool plain = width_ * unit_ == 1 && !order_;
          for (int lane = 0; lane < lanes; ++lane) {
            if (lengths[lane] <= first) continue;
            const int64_t place = places[lane] + first;
            if (plain && place + steps <= data.size) {
              // A fixed count reads on into the next segments, and spares a mispredicted branch.
              for (int step = 0; step < steps; ++step) to[step * pitch + lane] = from[place + step];
              continue;
            }
            for (int step = 0; step < std::min<int>(steps, lengths[lane] - first); ++step) {
              const int64_t row = order_ ? order_[place + step] : place + step;
              to[step * pitch + lane] = from[(row * width_ + columns[lane]) * unit_];
            }
          }
        }
      });
      const int64_t size = steps * pitch;
      panel.fresh = first == 0;
      tile.fold({{terms[0], data.dtype, size}, {terms[1], data.dtype, size}, {mask, DType::kBool, size}},
                {{}, {{pitch, pitch, pitch}}, {{1, 1, 1}}, steps, pitch}, panel, 0);
    }
  }

  Problem all_;
  const Kernel& kernel_;
  const Staging& staging_;
  const uint32_t* const starts_;
  const uint32_t* const order_;
  const int64_t segments_, width_;
  const int unit_;  // elements from one column to the next
};

}  // namespace

void run_segments(const SegmentProblem& problem, const Kernel& kernel, const Staging& staging,
                  Threads& threads) {
  counters.calls.fetch_add(1, std::memory_order_relaxed);
  if (problem.outputs() == 0) return;
  const FloatEnvironment environment(FloatEnvironment::kNearest);
  prefer_huge_results(problem.columns, problem.outputs());
  const bool sorted = ids_are_sorted(problem, threads);
  if (!sorted && sum_in_tables(problem, kernel, staging, threads)) return;
  const Grouping grouping = sorted ? group_sorted(problem, threads) : group_unsorted(problem, threads);
  Segments(problem, grouping, kernel, staging).run(threads);
}

}  // namespace jaxreduce::cpu
