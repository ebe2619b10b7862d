// Runs a matmul. An output is decided by the first of these that can:
//
//   1. plain sums in double precision, for products of floats;
//   2. seeing that all its products are zero, where a tile has many such outputs;
//   3. compensated sums, where a tile has many undecided outputs;
//   4. the dense driver's exact dot product.
#pragma once

#include "core/matmul.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

void run_matmul(const MatmulProblem& matmul, const Kernel& kernel, const InstructionSet& set,
                Threads& threads);

}  // namespace jaxreduce::cpu
