// Runs any reducer over the ragged rows of segments.
#pragma once

#include "core/segments.h"
#include "cpu/runtime/kernel.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

void run_segments(const SegmentProblem& problem, const Kernel& kernel, const Staging& staging,
                  Threads& threads);

}  // namespace jaxreduce::cpu
