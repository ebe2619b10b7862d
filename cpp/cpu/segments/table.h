// Folds each row straight into its segment's states, wherever those fit in cache. That needs no
// sort, which takes longer and up to three times the memory of the data.
#pragma once

#include "core/segments.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

// Both return false if they do not apply, or left an output undecided.

// For short segments, if the ids turn out to be sorted.
bool fold_sorted_in_tables(const SegmentProblem& problem, const Kernel& kernel,
                           const InstructionSet& set, Threads& threads);
bool fold_unsorted_in_tables(const SegmentProblem& problem, const Kernel& kernel,
                             const InstructionSet& set, Threads& threads);

}  // namespace jaxreduce::cpu
