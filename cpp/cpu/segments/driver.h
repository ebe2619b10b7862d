// Runs any reducer over the ragged rows of segments.
#pragma once

#include "core/segments.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

void run_segments(const SegmentProblem& problem, const Kernel& kernel, const InstructionSet& set,
                  Threads& threads);

}  // namespace jaxreduce::cpu
