// A long segment is an ordinary reduction down columns. Short ones share a tile: wide rows give
// each segment its own vectors, and narrow rows are gathered so that each output has a lane.
#include "cpu/segments/driver.h"

#include <algorithm>
#include <bit>
#include <bitset>
#include <cstring>
#include <mutex>
#include <ranges>
#include <vector>

#include "cpu/dense/driver.h"
#include "cpu/dense/tile.h"
#include "cpu/runtime/counters.h"
#include "cpu/runtime/float_environment.h"
#include "cpu/segments/grouping.h"
#include "cpu/segments/ragged.h"
#include "cpu/segments/table.h"

namespace jaxreduce::cpu {
namespace {

// A segment of more than this many elements is left until all the threads can share it.
constexpr int64_t kHugeSegment = 1 << 18;
constexpr int64_t kTaskElements = 1 << 17;
// Empty segments with this many outputs together are filled with the results of one.
constexpr int64_t kFillElements = 32;

class Segments {
 public:
  Segments(const SegmentProblem& problem, const Grouping& grouping, const Kernel& kernel,
           const Staging& staging)
      : all_(problem.columns),
        grouping_(grouping),
        whole_kernel_(kernel),
        kernel_(kernel),
        staging_(staging),
        starts_(grouping.starts.get()),
        order_(grouping.order.get()),
        segments_(problem.segments),
        width_(problem.width()),
        unit_(all_.options.complex == Complex::kAsPair ? 2 : 1) {
    if (all_.reads_twice) kernel_.operands = 1;
    if (!grouping.values) return;
    for (int role = 0; role < kernel_.operands; ++role) {
      const ptrdiff_t in_row = all_.operands[role].data - problem.columns.operands[kFirst].data;
      all_.operands[role].data = grouping.values.get() + in_row;
    }
  }

  void run(Threads& threads) const {
    // Tasks get about equal numbers of rows and segments together.
    const auto cost = [&](int64_t segment) { return starts_[segment] + segment; };
    const int64_t per_task = ceil_div(kTaskElements, width_);
    const auto first_of = [&](int64_t task) {
      const auto indices = std::views::iota(int32_t{0}, int32_t(segments_));
      return std::ranges::partition_point(indices,
                                          [&](int32_t s) { return cost(s) < task * per_task; }) -
             indices.begin();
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
    one.exchange.first = -segment * width_;
    run_outputs(one, whole_kernel_, staging_, {0, width_}, threads);
  }

  // The empty segments from `first` on, if they are enough to be worth a fill.
  Range empty_run(int64_t first, int64_t limit) const {
    const int64_t least = first + ceil_div(kFillElements, width_);
    if (least > limit || starts_[least] != starts_[first]) return {first, first};
    return {first,
            std::upper_bound(starts_ + least, starts_ + limit + 1, starts_[first]) - starts_ - 1};
  }

  void repeat_results(int64_t from, Range segments) const {
    const auto repeat = [&](char* data, int64_t output_bytes) {
      const int64_t row = width_ * output_bytes, total = segments.size() * row;
      char* const to = data + segments.begin * row;
      const std::span model(data + from * row, row);
      if (std::ranges::all_of(model, std::logical_not())) return void(std::memset(to, 0, total));
      if (total > 0) std::memcpy(to, model.data(), row);
      // Each copy doubles the filled part, until that outgrows the first-level cache.
      for (int64_t done = row, step = row; done < total;
           done += step, step = done <= kTileBytes ? done : step) {
        std::memcpy(to + done, to, std::min(step, total - done));
      }
    };
    if (all_.stage == Stage::kPartial) repeat(all_.exchange.states, all_.exchange.pitch);
    for (int k = 0; k < all_.result_count; ++k)
      repeat(all_.results[k].data, size_of(all_.results[k].dtype));
  }

  // Calls `leave` for the segments that are long, or that it cannot decide.
  template <class Leave>
  void run_short(Range segments, Leave leave) const {
    const OffStack<Workspace> workspace(staging_);
    const bool narrow = width_ < staging_.lanes / 2;
    const int capacity =
        std::min(lane_capacity(kernel_, staging_.lanes), narrow ? kRaggedOutputs : kMaxTileLanes);
    const bool at_once = can_reduce_at_once(all_, kernel_) &&
                         (width_ == staging_.padded(width_) || width_ > 8 * staging_.lanes);
    int64_t done_empty = -1;
    for (int64_t first = segments.begin; first < segments.end;) {
      if (const Range empty = empty_run(first, segments.end); empty.size() > 0) {
        if (done_empty < 0) leave(done_empty = first++);
        repeat_results(done_empty, {first, empty.end});
        first = empty.end;
        continue;
      }
      if (!is_short(first) || at_once) {
        if (!is_short(first) || !reduce_at_once(first, *workspace)) leave(first);
        ++first;
        continue;
      }
      const int64_t limit =
          std::min(first + divide(narrow ? capacity : capacity / 2, width_), segments.end);
      Range some{first, first + 1};
      while (some.end < limit && is_short(some.end) &&
             (narrow || length(some.end) > 0 || width_ < kFillElements) &&
             (!narrow || (starts_[some.end + 1] - starts_[first]) * width_ <= kRaggedTerms)) {
        ++some.end;
      }
      std::bitset<kMaxTileLanes> redo;
      for (int64_t column = 0; column < width_; column += capacity) {
        const int columns = std::min<int64_t>(capacity, width_ - column);
        const Range outputs{first * width_ + column, (some.end - 1) * width_ + column + columns};
        Tile tile(all_, kernel_, *workspace, outputs.size());
        Panel panel;
        narrow ? fold_ragged(all_, grouping_, some, kernel_, staging_, tile, panel)
               : fold_wide(tile, panel, some, column, columns);
        Undecided undecided;
        if (!tile.finish(outputs, undecided)) continue;
        for (int i = 0; i < outputs.size(); ++i) {
          if (undecided.has(i, staging_.lanes)) redo.set(i / columns);
        }
      }
      for (int i = 0; redo.any() && i < some.size(); ++i) {
        if (redo[i]) leave(first + i);
      }
      first = some.end;
    }
  }

  Patch patch_at(int64_t place, int rows, int64_t column, int columns) const {
    const Offsets stride{{unit_, unit_, 0}};
    Patch patch{.origin = stride * (column + (order_ ? 0 : place * width_)),
                .run_stride = stride * width_,
                .stride = stride,
                .runs = rows,
                .length = columns};
    if (order_) patch.run_order = {order_ + place, size_t(starts_[segments_] - place)};
    return patch;
  }

  // Returns whether all the segment's outputs are decided.
  bool reduce_at_once(int64_t segment, Workspace& workspace) const {
    static_assert(kShortSegment <= kMaxStepsAtOnce);
    const int rows = length(segment), most = fitting(rows);
    Tile tile(all_, kernel_, workspace, 0);
    for (int64_t column = 0; column < width_; column += most) {
      Patch patch =
          patch_at(starts_[segment], rows, column, std::min<int64_t>(most, width_ - column));
      patch.extent = Patch::kAtOnce;
      const int64_t first = segment * width_ + column;
      Undecided undecided;
      if (tile.reduce(patch, {first, first + patch.length}, undecided)) return false;
    }
    return true;
  }

  // A segment's last vector spills into the lanes of the next, whose first fold starts afresh.
  void fold_wide(Tile& tile, Panel& panel, Range segments, int64_t column, int columns) const {
    panel.fresh = true;
    for (int64_t s = segments.begin; s < segments.end; ++s) {
      const int lane = (s - segments.begin) * columns, rows = length(s), most = fitting(rows);
      if (rows == 0) kernel_.clear(tile.at(tile.states(), lane), staging_.groups(columns));
      for (int done = 0; rows > 0 && done < columns; done += most) {
        Patch patch = patch_at(starts_[s], rows, column + done, std::min(most, columns - done));
        tile.fold(all_.operands, patch, panel, lane + done);
      }
    }
  }

  // How many columns of a short segment fit in one patch.
  int fitting(int rows) const {
    const int capacity = kTileBytes / size_of(kernel_.input);
    return std::min(capacity >> std::countr_zero(std::bit_ceil(unsigned(rows))), kMaxTileLanes);
  }

  Problem all_;
  const Grouping& grouping_;
  const Kernel& whole_kernel_;
  Kernel kernel_;  // with one operand, if its first read gives the other
  const Staging& staging_;
  const uint32_t* const starts_;
  const uint32_t* const order_;
  const int64_t segments_, width_;
  const int unit_;  // elements from one column to the next
};

}  // namespace

void run_segments(const SegmentProblem& problem, const Kernel& kernel, const InstructionSet& set,
                  Threads& threads) {
  counters.calls.fetch_add(1, std::memory_order_relaxed);
  if (problem.outputs() == 0) return;
  const FloatEnvironment environment(FloatEnvironment::kNearest);
  prefer_huge_results(problem.columns, problem.outputs());
  if (fold_sorted_in_tables(problem, kernel, set, threads)) return;
  Grouping grouping = group_if_sorted(problem, threads);
  if (!grouping.starts) {
    if (fold_unsorted_in_tables(problem, kernel, set, threads)) return;
    grouping = group_unsorted(problem, threads);
  }
  Segments(problem, grouping, kernel, *set.staging).run(threads);
}

}  // namespace jaxreduce::cpu
