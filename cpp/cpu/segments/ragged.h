// Folds short segments of narrow rows, one output to a lane. Each output's terms are laid end to
// end, and a transposition then takes one run for each lane. So does the mask, from a run of ones.
#pragma once

#include "cpu/dense/tile.h"
#include "cpu/segments/grouping.h"

namespace jaxreduce::cpu {

inline constexpr int kShortSegment = 64;

// The outputs that `fold_ragged` takes at most, and the terms that they may have between them.
inline constexpr int kRaggedOutputs = 256;
inline constexpr int kRaggedTerms = 4096;

// Every one of `segments` is short. `columns` describes the rows, in their places if they moved.
void fold_ragged(const Problem& columns, const Grouping& grouping, Range segments,
                 const Kernel& kernel, const Staging& staging, Tile& tile, Panel& panel);

}  // namespace jaxreduce::cpu
