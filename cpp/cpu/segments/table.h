// Exact sums of narrow rows need no order, so a task can add its rows straight to a table of
// states.
#pragma once

#include "core/segments.h"
#include "cpu/runtime/kernel.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

enum class IdOrder { kUnknown, kUnsorted };

// Returns false if it does not apply, or left an output undecided.
bool sum_in_tables(const SegmentProblem& problem, IdOrder order, const Kernel& kernel,
                   const Staging& staging, Threads& threads);

}  // namespace jaxreduce::cpu
