// Exact sums into few segments need no grouping: each task adds its rows to a table of states.
#pragma once

#include "core/segments.h"
#include "cpu/kernel.h"
#include "cpu/threads.h"

namespace jaxreduce::cpu {

// Returns false if it does not apply, or left an output undecided.
bool sum_in_tables(const SegmentProblem& problem, const Kernel& kernel, const Staging& staging,
                   Threads& threads);

}  // namespace jaxreduce::cpu
