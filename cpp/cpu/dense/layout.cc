#include "cpu/layout.h"

#include <algorithm>
#include <numeric>

namespace jaxreduce::cpu {
namespace {

// From this many vectors on, merging a row's lanes costs less than transposing it.
constexpr int kLongRowVectors = 8;
// Tiles of rows are small enough to be in the second-level cache when a fallback reads them again.
constexpr int kRowTileElements = 1 << 16;
// Short rows are transposed, folded and finished in the first-level cache.
constexpr int kShortRowTile = 512;
// The most rows of wide columns that are read side by side.
constexpr int kMaxStreams = 32;
// Gathering this many terms costs as much as the calls around a tile, a fold, and a tile that is
// reduced at once.
constexpr int kTileCost = 256, kFoldCost = 128, kAtOnceCost = 64;
// Waking a thread takes as long as reading this much.
constexpr int64_t kTaskBytes = 256 << 10;
// Enough tasks to balance a large machine.
constexpr int64_t kEnoughTasks = 128;

int floor_to(int64_t x, int multiple) {
  return std::max<int64_t>(divide(x, multiple), 1) * multiple;
}

}  // namespace

int lane_capacity(const Kernel& kernel, int lanes) {
  return std::min(floor_to(kStateBytes / kernel.state_bytes - lanes, lanes), kMaxTileLanes);
}

bool can_reduce_at_once(const Problem& problem, const Kernel& kernel) {
  return kernel.reduce && problem.stage == Stage::kWhole && !problem.initial.data;
}

Layout choose_layout(const Problem& problem, const Kernel& kernel, int lanes) {
  const Plan& plan = problem.plan;
  const int element_bytes = size_of(problem.operands[kFirst].dtype);
  const int capacity = lane_capacity(kernel, lanes);
  const int tile_elements = kTileBytes / size_of(kernel.input);
  const int64_t row = plan.reduced.last().size, columns = plan.kept.last().size;
  Layout layout{.stream = plan.reduced.rank - 1,
                .rows = plan.reduced.count,
                .line = columns,
                .tile = 0,
                .steps = 0};

  if (plan.innermost_reduced) {
    const bool interleaved = plan.reduced.rank > 1 && plan.reduced.count >= 16 * row &&
                             row < kLongRowVectors * lanes && row * lanes <= capacity;
    if (interleaved) {
      layout.inner = row;
      layout.rows /= row;
      layout.stream -= 1;
    } else if (row >= kLongRowVectors * lanes || (row >= lanes && columns < lanes / 2)) {
      layout.along = true;
      // The states of several rows are merged by transposing them, a square of lanes at a time.
      const int most = std::max(capacity / (lanes * lanes) * lanes, 1);
      layout.tile = std::clamp<int64_t>(divide(kRowTileElements, row), 1, most);
      if (layout.tile > lanes) layout.tile = floor_to(layout.tile, lanes);
      layout.steps = tile_elements / lanes;
      return layout;
    }
  }

  const bool transposed = plan.innermost_reduced && layout.inner == 1;
  const int64_t width = columns * layout.inner;
  const int64_t stream_size = plan.reduced.axis[layout.stream].size;
  if (!transposed && !problem.row_order && width < 16 * lanes) {
    const int wrap = lanes / std::gcd<int64_t>(width, lanes);
    // Regrouping pads the outputs of each of an interleaved tile's slots to whole vectors.
    const int64_t needed =
        wrap * (layout.inner > 1 ? layout.inner * round_up(columns, lanes) : width);
    if (needed <= capacity && stream_size >= (width < lanes ? 2 : 8) * wrap) layout.wrap = wrap;
  }
  const bool few_terms = can_reduce_at_once(problem, kernel) && !problem.row_order &&
                         plan.reduced.rank == 1 && row > 0 &&
                         row <= (transposed ? kMaxStepsAtOnce : kMaxStreams);
  if (few_terms && columns >= lanes / 2) layout.wrap = 1;
  const bool small = few_terms ? columns * row < kAtOnceCost
                               : columns * layout.rows < kTileCost || columns * row < kFoldCost;
  if (layout.wrap == 1 && layout.inner == 1 && (columns < lanes / 2 || small)) {
    layout.line = std::max<int64_t>(plan.kept.count, 1);
  }

  layout.at_once = few_terms && layout.wrap == 1 && layout.line == columns;
  if (layout.at_once) {
    layout.tile = std::min(floor_to(tile_elements / row, lanes), kMaxTileLanes);
  } else if (transposed) {
    layout.steps = std::clamp<int64_t>(row, 1, tile_elements / lanes);
    layout.tile =
        std::min({floor_to(tile_elements / layout.steps, lanes), kShortRowTile, capacity});
  } else {
    layout.tile = layout.wrap > 1 ? columns : floor_to(capacity / layout.inner, lanes);
    const int fewest = std::max(kernel.min_block, element_bytes < 4 ? 16 : 0);
    // Narrow tiles take more rows at a time. More rows of wide ones would overflow the TLB.
    const int64_t tile_lanes =
        std::min<int64_t>(layout.tile, layout.line) * layout.inner * layout.wrap;
    layout.steps = std::max<int64_t>(tile_elements / round_up(tile_lanes, lanes), fewest);
    if (stream_size <= kMaxStreams) layout.steps = std::max<int64_t>(layout.steps, stream_size);
  }
  return layout;
}

Tiling::Tiling(const Layout& layout, Range outputs)
    : outputs_(outputs),
      line_(layout.line),
      tile_(layout.tile),
      per_line_(ceil_div(line_, tile_)),
      first_(tile_of(outputs.begin)),
      end_(tile_of(outputs.end - 1) + 1) {}

int64_t Tiling::tile_of(int64_t output) const {
  return divide(output, line_) * per_line_ + divide(modulo(output, line_), tile_);
}

Range Tiling::operator[](int64_t index) const {
  const int64_t line = divide(first_ + index, per_line_), line_start = line * line_;
  const int64_t begin = line_start + (first_ + index - line * per_line_) * tile_;
  return {std::max(begin, outputs_.begin),
          std::min({begin + tile_, line_start + line_, outputs_.end})};
}

Schedule choose_schedule(const Layout& layout, int64_t tiles, int64_t outputs, int element_bytes,
                         int64_t tile_state_bytes) {
  // Finishing an output costs about as much as reading a few terms.
  const int64_t bytes = outputs * (layout.rows * layout.inner + 2) * element_bytes;
  if (bytes < 2 * kTaskBytes) return {1, tiles, layout.rows};
  const int64_t tile_bytes = bytes / tiles;
  const int64_t affordable = (bytes / 256 + (256 << 10)) / (tiles * tile_state_bytes);
  const int64_t splits = std::min({kEnoughTasks / tiles, tile_bytes / kTaskBytes, affordable});
  if (splits <= 1) {
    const int64_t task_bytes = std::max(kTaskBytes, bytes / (4 * kEnoughTasks));
    return {1, ceil_div(task_bytes, tile_bytes), layout.rows};
  }
  const int64_t granule = layout.along ? 1024 : 64 * layout.wrap;
  const int64_t rows = round_up(ceil_div(layout.rows, splits), granule);
  return {ceil_div(layout.rows, rows), 1, rows};
}

}  // namespace jaxreduce::cpu
