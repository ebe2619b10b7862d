#include "cpu/grouping.h"

#include <atomic>
#include <numeric>

#include "cpu/buckets.h"
#include "cpu/dispatch.h"

namespace jaxreduce::cpu {
namespace {

// A radix sort: into buckets and then, if a bucket has several ids, within each in cache.
template <class Payload, class PayloadOf>
void sort_rows(const SegmentProblem& problem, PayloadOf payload_of, Payload* sorted,
               uint32_t* starts, Threads& threads) {
  const Buckets buckets(problem, threads);
  starts[problem.segments] = buckets.places(buckets.count() - 1).end;
  if (buckets.count() == problem.segments) {
    for (int64_t s = 0; s < problem.segments; ++s) starts[s] = buckets.places(s).begin;
    return buckets.deal(
        sorted, [payload_of](int64_t row, uint32_t) { return payload_of(row); }, threads);
  }
  const auto entries = buckets.entries(payload_of, threads);
  threads.run(buckets.count(), [&](int64_t bucket) {
    const Range segments = buckets.segments(bucket), places = buckets.places(bucket);
    uint32_t *const first = starts + segments.begin, *const last = starts + segments.end;
    const Entry<Payload>*const begin = entries.get() + places.begin, *const end =
                                                                         begin + places.size();
    std::fill(first, last, 0);
    for (const auto* entry = begin; entry != end; ++entry) ++starts[entry->id];
    std::inclusive_scan(first, last, first, std::plus<>(), uint32_t(places.begin));
    // Backwards, so that each segment's end moves down to its start.
    for (const auto* entry = end; entry != begin; --entry)
      sorted[--starts[entry[-1].id]] = entry[-1].payload;
  });
}

}  // namespace

void read_keys(const SegmentProblem& problem, int64_t first, int count, uint32_t* keys) {
  instruction_set().staging->make_keys(problem.ids.data + first * size_of(problem.ids.dtype),
                                       problem.ids.dtype, count, problem.segments, keys);
}

int64_t first_row_with(const SegmentProblem& problem, int64_t key, int64_t begin) {
  const auto before = [&](int64_t row) {
    uint32_t found;
    read_keys(problem, row, 1, &found);
    return found < key;
  };
  int64_t step = 64;
  for (; begin + step <= problem.rows && before(begin + step - 1); step *= 2) begin += step;
  for (; step > 0; step /= 2) {
    if (begin + step <= problem.rows && before(begin + step - 1)) begin += step;
  }
  return begin;
}

bool ids_are_sorted(const SegmentProblem& problem, Threads& threads) {
  const Chunks chunks{problem.rows};
  std::atomic<bool> sorted = true;
  threads.run(chunks.count, [&](int64_t chunk) {
    constexpr int64_t kStretch = 1 << 14;  // and they overlap by a row
    const auto [begin, end] = chunks[chunk];
    for (int64_t row = begin; row < end && sorted; row += kStretch) {
      const int count = std::min({kStretch + 1, end + 1 - row, problem.rows - row});
      const char* const ids = problem.ids.data + row * size_of(problem.ids.dtype);
      if (!instruction_set().staging->ids_ascend(ids, problem.ids.dtype, count)) sorted = false;
    }
  });
  return sorted;
}

Grouping group_sorted(const SegmentProblem& problem, Threads& threads) {
  Grouping grouping{allocate<uint32_t>(problem.segments + 1), nullptr, nullptr};
  uint32_t* const starts = grouping.starts.get();
  const Chunks chunks{problem.segments + 1, std::min(Chunks{problem.rows + problem.segments}.count,
                                                     problem.segments + 1)};
  threads.run(chunks.count, [&](int64_t chunk) {
    // starts[s] is the number of rows whose key is at most s.
    const auto [first, last] = chunks[chunk];
    int64_t begin = first_row_with(problem, first + 1, 0);
    const int64_t end = first_row_with(problem, last, begin);
    if (end - begin > 256 * (last - first)) {
      for (int64_t s = first; s < last; ++s)
        starts[s] = begin = first_row_with(problem, s + 1, begin);
      return;
    }
    std::fill(starts + first, starts + last, begin);
    for_each_keys(problem, {begin, end}, [&](int64_t row, const uint32_t* keys, int count) {
      for (int i = 0; i < count; ++i) starts[keys[i]] = row + i + 1;
    });
    std::partial_sum(starts + first, starts + last, starts + first,
                     [](uint32_t a, uint32_t b) { return std::max(a, b); });
  });
  return grouping;
}

Grouping group_unsorted(const SegmentProblem& problem, Threads& threads) {
  Grouping grouping{allocate<uint32_t>(problem.segments + 1), nullptr, nullptr};
  const Operand& data = problem.columns.operands[kFirst];
  const auto move_values = [&]<class Bits>(Tag<Bits>) {
    grouping.values = allocate<char>(problem.rows * sizeof(Bits));
    const Bits* const values = reinterpret_cast<const Bits*>(data.data);
    sort_rows(
        problem, [values](int64_t row) { return values[row]; },
        reinterpret_cast<Bits*>(grouping.values.get()), grouping.starts.get(), threads);
  };
  switch (data.size == problem.rows ? size_of(data.dtype) : 0) {
    case 2: move_values(Tag<uint16_t>{}); break;
    case 4: move_values(Tag<uint32_t>{}); break;
    case 8: move_values(Tag<uint64_t>{}); break;
    default:
      grouping.order = allocate<uint32_t>(problem.rows);
      sort_rows(
          problem, [](int64_t row) { return uint32_t(row); }, grouping.order.get(),
          grouping.starts.get(), threads);
  }
  return grouping;
}

}  // namespace jaxreduce::cpu
