#include "cpu/matmul/shape.h"

#include <algorithm>

namespace jaxreduce::cpu {
namespace {

// The sums and both packed sides of such a tile fit a second-level cache of 1 MiB.
constexpr int kTileSide = 256;
// Below this, packing costs more than a finer balance of the threads gains.
constexpr int kLeastTileSide = 64;
constexpr int kTasksPerThread = 4;
// Waking a thread takes as long as this many products.
constexpr int64_t kTaskMatmul = 1 << 19;
// Merging the sums of a split costs about as much as 30 terms.
constexpr int64_t kLeastSplitTerms = 1024;
// Packing an element, or rounding an output, costs as much as this many products.
constexpr int kElementCost = 12;

// As near `most` as cuts `count` evenly into whole vectors.
int even_tile(int64_t count, int most) {
  return round_up(ceil_div(count, ceil_div(count, most)), kMaxLanes);
}

}  // namespace

MatmulShape::MatmulShape(const Problem& dots, int64_t threads) : terms(dots.plan.reduced.count) {
  Plan plans[3];  // by the operand that varies alone, or else the batch
  PlanBuilder builders[] = {PlanBuilder(plans[0]), PlanBuilder(plans[1]), PlanBuilder(plans[2])};
  const Axes& kept = dots.plan.kept;
  int64_t result_stride = 1;
  for (int d = kept.rank - 1; d >= 0; result_stride *= kept.axis[d--].size) {
    Axis axis = kept.axis[d];
    axis.stride.of[kResult] = result_stride;
    const bool in_first = axis.stride[kFirst], in_second = axis.stride[kSecond];
    builders[in_first == in_second ? 2 : in_first ? kFirst : kSecond].add_outer(axis, false);
  }
  for (PlanBuilder& builder : builders) builder.finish();
  batch = plans[2].kept;
  rows = {kFirst, plans[kFirst].kept, 0};
  columns = {kSecond, plans[kSecond].kept, 0};

  // Columns fill the lanes of vectors. They are the long side, or else the result's innermost one.
  const bool is_thin = std::min(rows.axes.count, columns.axes.count) <= kMaxUnpackedRows;
  if (is_thin ? rows.axes.count > columns.axes.count : rows.axes.last().stride[kResult] == 1)
    std::swap(rows, columns);
  if (!suits_tiles()) return;

  rows.tile = even_tile(rows.axes.count, kTileSide);
  columns.tile = even_tile(columns.axes.count, kTileSide);
  depth = kMaxDepth;
  if (is_thin && dots.plan.reduced.last().stride[columns.role] == 1) {
    columns.tile = even_tile(columns.axes.count, kLeastTileSide);  // each is a stream from memory
  } else if (is_thin) {
    columns.tile = even_tile(columns.axes.count, kMaxSide);  // so that each term has a long run
    depth = std::min(kMaxPacked / columns.tile / kMaxLanes * kMaxLanes, kMaxDepth);
  }

  const auto tile_cost = [&] {
    const int64_t m = std::min<int64_t>(rows.tile, rows.axes.count), n = columns.tile;
    return m * n * terms + kElementCost * ((m + n) * terms + m * n);
  };
  const int64_t wanted = threads > 1 ? kTasksPerThread * threads : 1;
  const int64_t most_splits = terms / (is_thin ? depth : kLeastSplitTerms);
  if (tiles() < wanted && most_splits >= wanted / 2)
    splits = std::clamp<int64_t>(tile_cost() / kTaskMatmul, 1, std::min(most_splits, wanted));
  while (splits == 1 && tiles() < wanted && tile_cost() > 2 * kTaskMatmul) {
    Side& longer = rows.tile >= columns.tile ? rows : columns;
    if (longer.tile < 2 * kLeastTileSide) break;
    longer.tile = even_tile(longer.axes.count, round_up(longer.tile / 2, kMaxLanes));
  }
  tiles_per_task = ceil_div(kTaskMatmul, tile_cost());
}

bool MatmulShape::suits_tiles() const {
  const int64_t outputs = rows.axes.count * columns.axes.count;
  // Measuring a column costs more than a few short dot products with it.
  const Offsets& across = columns.axes.last().stride;
  if (rows.axes.count <= kMaxUnpackedRows && terms <= 8 && across[columns.role] == 1 &&
      across[kResult] == 1)
    return false;
  // One row reuses no column, so plain dot products read the columns faster.
  return batch.count > 0 && rows.axes.count > 1 && outputs >= 16 && outputs * terms >= 512;
}

void find_places(const Axes& axes, int role, int64_t first, int count, Place* places) {
  const int64_t length = axes.last().size, stride = axes.last().stride[role];
  for (int i = 0; i < count;) {
    const int run = std::min<int64_t>(length - modulo(first + i, length), count - i);
    const int64_t start = axes.locate(first + i)[role];
    for (int j = 0; j < run; ++j) places[i++] = {start + j * stride, stride == 1 ? run - j : 1};
  }
}

}  // namespace jaxreduce::cpu
