// Walks the terms of a tile of outputs, as its layout says.
#pragma once

#include "cpu/dense/tile.h"

namespace jaxreduce::cpu {

struct Folded {
  Tile tile;
  bool settled;  // no later term can change any of its outputs
};

// Folds the given rows of `outputs`. The first lanes of the result hold one state for each.
Folded fold_tile(const Problem& problem, const Kernel& kernel, const Layout& layout, Range outputs,
                 Range rows, Workspace& workspace);

// For kFewTerms. Writes the results, and returns whether any output is undecided.
bool reduce_tile(const Problem& problem, const Kernel& kernel, const Layout& layout, Range outputs,
                 Workspace& workspace, Undecided& undecided);

}  // namespace jaxreduce::cpu
