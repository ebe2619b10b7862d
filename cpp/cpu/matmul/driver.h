// Runs a matmul. A tile is summed again by each further Summation while that is quicker than giving
// its undecided outputs, one by one, to the dense driver's exact dot product.
#pragma once

#include "core/matmul.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

void run_matmul(const MatmulProblem& matmul, const Kernel& kernel, const InstructionSet& set,
                Threads& threads);

}  // namespace jaxreduce::cpu
