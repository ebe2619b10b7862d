#include "cpu/segments/grouping.h"

#include <cstring>
#include <numeric>
#include <span>

#include "cpu/segments/buckets.h"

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
    // The counts are kept apart from `starts`, whose cache lines other threads write too.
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
    const auto row_itself = [values = data.data](int64_t row) {
      Bits bits;
      std::memcpy(&bits, values + row * sizeof bits, sizeof bits);
      return bits;
    };
    sort_rows(problem, row_itself, reinterpret_cast<Bits*>(grouping.values.get()),
              grouping.starts.get(), threads);
  };
  switch (data.size / std::max<int64_t>(problem.rows, 1) * size_of(data.dtype)) {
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
