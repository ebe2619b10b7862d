// Reads segment ids as keys. See segment_key.
#pragma once

#include <algorithm>

#include "core/segments.h"
#include "cpu/dense/layout.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

// Equal pieces of a range, one for each task.
struct Chunks {
  int64_t size;
  int64_t count = std::clamp<int64_t>(size >> 16, 1, 64);

  Range operator[](int64_t i) const { return {size * i / count, size * (i + 1) / count}; }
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

// Returns whether the ids ascend. It checks a stretch of rows at a time, and calls visit(rows,
// keys) for each that does while it is still in cache. `keys` runs from the key before the stretch
// up to, not including, the key of its last row: these are the keys that no later row can have. A
// last call, with no rows, gets the keys that remain.
bool scan_sorted(const SegmentProblem& problem, Threads& threads,
                 const std::function<void(Range, Range)>& visit);

}  // namespace jaxreduce::cpu
