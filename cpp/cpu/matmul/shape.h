// Dot products seen as a batch of matrix products, and cut into tiles. The results are correctly
// rounded, so unlike a Layout, this may depend on the number of threads.
#pragma once

#include "cpu/runtime/matmul.h"

namespace jaxreduce::cpu {

// The third stride of each of these axes is that of the result.
inline constexpr int kResult = kMask;

struct Side {
  int role;  // of the operand that varies along it
  Axes axes;
  int tile;

  int64_t tiles() const { return ceil_div(axes.count, tile); }
};

struct MatmulShape {
  MatmulShape(const Problem& dots, int64_t threads);

  // Whether tiles are quicker than the dense driver.
  bool suits_tiles() const;
  int64_t tiles() const { return batch.count * rows.tiles() * columns.tiles(); }

  Axes batch;
  Side rows;
  Side columns;
  int64_t terms;
  int depth;               // of a block
  int64_t splits = 1;      // of each tile's terms; if they are split, tiles take turns
  int64_t tiles_per_task;  // if they are not
};

// The places of `count` positions of `axes` in one operand, from `first` on.
void find_places(const Axes& axes, int role, int64_t first, int count, Place* places);

}  // namespace jaxreduce::cpu
