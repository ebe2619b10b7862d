// Groups rows by segment id, keeping their order. The ids are checked, never trusted.
#pragma once

#include <memory>

#include "core/segments.h"
#include "cpu/threads.h"

namespace jaxreduce::cpu {

struct Grouping {
  // Segment s has the places from starts[s] up to starts[s + 1].
  std::unique_ptr<uint32_t[]> starts;
  // The row in each place. It is null if that is the place itself, in `values` or else in the data.
  std::unique_ptr<uint32_t[]> order;
  // Rows of one element are moved, since fetching them later would miss the cache for each.
  std::unique_ptr<char[]> values;
};

// Writes the ids of some rows as their segment_key.
void read_keys(const SegmentProblem& problem, int64_t first, int count, uint32_t* keys);

inline constexpr int kKeyStretch = 512;

// Calls visit(row, keys, count) for stretches of keys that cover the rows from `begin` to `end`.
template <class Visit>
void for_each_keys(const SegmentProblem& problem, int64_t begin, int64_t end, Visit visit) {
  uint32_t keys[kKeyStretch];
  for (int64_t row = begin; row < end; row += kKeyStretch) {
    const int count = end - row < kKeyStretch ? end - row : kKeyStretch;
    read_keys(problem, row, count, keys);
    visit(row, keys, count);
  }
}

bool ids_are_sorted(const SegmentProblem& problem, Threads& threads);
Grouping group_sorted(const SegmentProblem& problem, Threads& threads);
Grouping group_unsorted(const SegmentProblem& problem, Threads& threads);

}  // namespace jaxreduce::cpu
