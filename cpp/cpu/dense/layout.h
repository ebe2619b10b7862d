// How a plan's terms are dealt to vector lanes, and its work to tasks. Only the shape decides, so
// the bits of a result never depend on the number of threads.
#pragma once

#include "cpu/runtime/kernel.h"

namespace jaxreduce::cpu {

// Both buffers fit the first-level cache, with room left for the terms that are being folded.
inline constexpr int kTileBytes = 16 << 10;
inline constexpr int kStateBytes = 48 << 10;
inline constexpr int kMaxTileLanes = 1024;

struct Range {
  int64_t begin;
  int64_t end;

  int64_t size() const { return end - begin; }
};

enum class LayoutKind : uint8_t {
  kLongRows,     // [outputs, many terms]: each output has a vector, which runs along its terms
  kColumns,      // [terms, outputs]: each output has a lane, and a step loads neighbouring outputs
  kShortRows,    // [outputs, some terms]: the same, with the tile transposed on the way
  kFewColumns,   // [terms, few outputs]: `wrap` rows stand side by side, to fill whole vectors
  kInterleaved,  // [terms, outputs, `inner` terms]: the last axis is spread over lanes too
  kFewTerms,     // short rows or columns that are folded and finished in one call
};

struct Layout {
  LayoutKind kind = LayoutKind::kColumns;
  int wrap = 1;
  int inner = 1;
  int axis;       // the reduced axis that steps run along
  int64_t rows;   // the number of terms, counting `inner` of them as one
  int64_t line;   // no tile crosses a multiple of this many outputs
  int tile = 0;   // the most outputs that are folded together
  int steps = 0;  // the most terms that one fold gives to a lane
  // How many distant places are read in turn. Along rows, each is in other outputs, and gets `turn`
  // steps at a time. Across them, each gives one step of a fold.
  int streams = 1;
  int turn = INT32_MAX;

  bool along() const { return kind == LayoutKind::kLongRows; }
};

// The most lanes whose states, and a vector of padding, fit in kStateBytes.
int lane_capacity(const Kernel& kernel, int lanes);

bool can_reduce_at_once(const Problem& problem, const Kernel& kernel);

Layout choose_layout(const Problem& problem, const Kernel& kernel, int lanes);

// The tiles that cover a range of outputs.
class Tiling {
 public:
  Tiling(const Layout& layout, Range outputs);

  int64_t count() const { return end_ - first_; }
  Range operator[](int64_t index) const;

 private:
  int64_t tile_of(int64_t output) const;

  Range outputs_;
  int64_t line_, tile_, per_line_, first_, end_;
};

struct Schedule {
  int64_t splits;          // of each tile's rows
  int64_t tiles_per_task;  // 1 if the rows are split
  int64_t rows_per_split;
};

Schedule choose_schedule(const Layout& layout, int64_t tiles, int64_t outputs, int element_bytes,
                         int64_t tile_state_bytes);

}  // namespace jaxreduce::cpu
