// A checked matrix product or convolution.
#pragma once

#include "core/problem.h"

namespace jaxreduce {

struct MatmulProblem {
  // The same sums as dot products. Windows make the strides of their axes overlap.
  Problem dots;
  // If these are given, each true sum lies within radii[i] of estimates[i], with room to spare for
  // rounding the two ends.
  const double* estimates = nullptr;
  const double* radii = nullptr;
};

}  // namespace jaxreduce
