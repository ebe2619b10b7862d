// Groups rows by segment id, keeping their order. The ids are checked, never trusted.
#pragma once

#include <algorithm>
#include <memory>

#include "core/segments.h"
#include "cpu/layout.h"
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

// Calls visit(row, keys, count) for stretches of keys that cover the rows.
template <class Visit>
void for_each_keys(const SegmentProblem& problem, Range rows, Visit visit) {
  uint32_t keys[kKeyStretch];
  for (int64_t row = rows.begin; row < rows.end; row += kKeyStretch) {
    const int count = std::min<int64_t>(kKeyStretch, rows.end - row);
    read_keys(problem, row, count, keys);
    visit(row, keys, count);
  }
}

// The key of row - 1, or 0 before the first row.
uint32_t key_before(const SegmentProblem& problem, int64_t row);

// The first of `rows`, which are sorted, whose key is at least `key`, or else their end.
int64_t first_row_with(const SegmentProblem& problem, int64_t key, Range rows);

// Returns whether the ids ascend. Meanwhile it calls visit(rows, keys) for stretches of rows that
// do, and are still in cache. `keys` are those that end within the rows, or just before them:
// between them, the calls get each key up to the last segment's once.
bool scan_sorted(const SegmentProblem& problem, Threads& threads,
                 const std::function<void(Range, Range)>& visit);

// Its starts are null if the ids are not sorted.
Grouping group_if_sorted(const SegmentProblem& problem, Threads& threads);
Grouping group_unsorted(const SegmentProblem& problem, Threads& threads);

}  // namespace jaxreduce::cpu
