#include "cpu/segments/keys.h"

#include <atomic>

#include "cpu/runtime/dispatch.h"

namespace jaxreduce::cpu {

void read_keys(const SegmentProblem& problem, int64_t first, int count, uint32_t* keys) {
  instruction_set().staging->make_keys(problem.ids.data + first * size_of(problem.ids.dtype),
                                       problem.ids.dtype, count, problem.segments, keys);
}

uint32_t key_before(const SegmentProblem& problem, int64_t row) {
  uint32_t key = 0;
  if (row > 0) {
    visit_dtype(problem.ids.dtype, [&]<class Id>(Tag<Id>) {
      if constexpr (!kIsFloat<Id>) {
        key = segment_key(reinterpret_cast<const Id*>(problem.ids.data)[row - 1], problem.segments);
      }
    });
  }
  return key;
}

int64_t first_row_with(const SegmentProblem& problem, int64_t key, Range rows) {
  const auto passes = [&](int64_t count) {
    return count <= rows.size() && key_before(problem, rows.begin + count) < key;
  };
  int64_t step = 64;
  for (; passes(step); step *= 2) rows.begin += step;
  for (; step > 0; step /= 2) rows.begin += passes(step) ? step : 0;
  return rows.begin;
}

bool scan_sorted(const SegmentProblem& problem, Threads& threads,
                 const std::function<void(Range, Range)>& visit) {
  constexpr int64_t kStretch = 1 << 12;
  const Chunks chunks{problem.rows};
  for (int64_t chunk = 0; chunk < chunks.count; ++chunk) {
    const auto [begin, end] = chunks[chunk];
    if (key_before(problem, begin) > key_before(problem, end)) return false;
  }
  std::atomic<bool> sorted = true;
  threads.run(chunks.count, [&](int64_t chunk) {
    const auto [begin, end] = chunks[chunk];
    const int64_t last_key = key_before(problem, end);
    for (int64_t row = begin; row < end && sorted; row += kStretch) {
      const Range rows{row, std::min(row + kStretch, end)};
      const int64_t from = std::max<int64_t>(row - 1, 0);
      const char* const ids = problem.ids.data + from * size_of(problem.ids.dtype);
      if (instruction_set().staging->ids_ascend(ids, problem.ids.dtype, rows.end - from) &&
          key_before(problem, rows.end) <= last_key) {
        visit(rows, {key_before(problem, row), key_before(problem, rows.end)});
      } else {
        sorted = false;
      }
    }
  });
  if (sorted)
    visit({problem.rows, problem.rows}, {key_before(problem, problem.rows), problem.segments + 1});
  return sorted;
}

}  // namespace jaxreduce::cpu
