#include "cpu/grouping.h"

#include <atomic>
#include <numeric>
#include <span>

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
    const std::span rows(entries.get() + places.begin, places.size());
    // Not `starts` itself, whose lines other threads share.
    std::vector<uint32_t> counters(segments.size());
    const auto next = [data = counters.data(), first = uint32_t(segments.begin)](uint32_t id) {
      return data + (id - first);
    };
#pragma GCC unroll 4
    for (const Entry<Payload>& row : rows) ++*next(row.id);
    std::exclusive_scan(counters.begin(), counters.end(), counters.begin(), uint32_t(places.begin));
    std::ranges::copy(counters, starts + segments.begin);
#pragma GCC unroll 4
    for (const Entry<Payload> row : rows) {
      Payload* const place = sorted + (*next(row.id))++;
      __builtin_prefetch(reinterpret_cast<char*>(place) + 64, 1);
      *place = row.payload;
    }
  });
}

}  // namespace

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

Grouping group_if_sorted(const SegmentProblem& problem, Threads& threads) {
  // starts[s] is the number of rows whose key is at most s.
  auto starts = allocate<uint32_t>(problem.segments + 1);
  const bool sorted = scan_sorted(problem, threads, [&, to = starts.get()](Range rows, Range keys) {
    if (rows.size() > 128 * keys.size()) {
      for (int64_t s = keys.begin; s < keys.end; ++s) {
        to[s] = rows.begin = first_row_with(problem, s + 1, rows);
      }
      return;
    }
    rows.end = first_row_with(problem, keys.end, rows);  // the last key may go on in the next rows
    std::fill(to + keys.begin, to + keys.end, rows.begin);
    for_each_keys(problem, rows, [to](int64_t row, const uint32_t* found, int count) {
#pragma GCC unroll 4
      for (int i = 0; i < count; ++i) to[found[i]] = row + i + 1;
    });
    std::partial_sum(to + keys.begin, to + keys.end, to + keys.begin,
                     [](uint32_t a, uint32_t b) { return std::max(a, b); });
  });
  return {sorted ? std::move(starts) : nullptr, nullptr, nullptr};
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
