// Groups rows by segment id, keeping their order. The ids are checked, never trusted.
#pragma once

#include <memory>

#include "core/segments.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

struct Grouping {
  // Segment s has the places from starts[s] up to starts[s + 1].
  std::unique_ptr<uint32_t[]> starts;
  // The row in each place. It is null if that is the place itself, in `values` or else in the data.
  std::unique_ptr<uint32_t[]> order;
  // Rows of 2, 4 or 8 bytes are moved, since fetching them later would miss the cache for each.
  std::unique_ptr<char[]> values;
};

// Its starts are null if the ids are not sorted.
Grouping group_if_sorted(const SegmentProblem& problem, Threads& threads);
Grouping group_unsorted(const SegmentProblem& problem, Threads& threads);

}  // namespace jaxreduce::cpu
