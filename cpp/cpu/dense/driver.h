// Runs a problem: it deals tiles to threads, and gives undecided outputs to the slow path.
#pragma once

#include "cpu/dense/layout.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

void run(const Problem& problem, const Kernel& kernel, const Staging& staging, Threads& threads);

// The two steps of `run` for a whole problem.
void prefer_huge_results(const Problem& problem, int64_t outputs);
void run_outputs(const Problem& problem, const Kernel& kernel, const Staging& staging,
                 Range outputs, Threads& threads);

}  // namespace jaxreduce::cpu
