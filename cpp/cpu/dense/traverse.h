// Walks the terms of a tile of outputs, as its layout says.
#pragma once

#include "cpu/dense/tile.h"

namespace jaxreduce::cpu {

// Folds the given rows of `outputs`. The first lanes of the result hold one state for each.
Tile fold_tile(const Problem& problem, const Kernel& kernel, const Layout& layout, Range outputs,
               Range rows, Workspace& workspace);

}  // namespace jaxreduce::cpu
