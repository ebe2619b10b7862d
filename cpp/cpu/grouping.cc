#include "cpu/grouping.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/layout.h"
#include "cpu/memory.h"

namespace jaxreduce::cpu {
namespace {

// Equal pieces of the rows, one for each task.
struct Chunks {
  int64_t rows;
  int64_t count = std::clamp<int64_t>(rows >> 16, 1, 64);

  Range operator[](int64_t i) const { return {rows * i / count, rows * (i + 1) / count}; }
};

// The first row from `begin` on whose key is at least `key`. The ids are sorted.
int64_t first_row_with(const SegmentProblem& problem, int64_t key, int64_t begin) {
  const auto before = [&](int64_t row) {
    uint32_t found;
    read_keys(problem, row, 1, &found);
    return found < key;
  };
  int64_t step = 1;
  for (; begin + step <= problem.rows && before(begin + step - 1); step *= 2) begin += step;
  for (; step > 0; step /= 2) {
    if (begin + step <= problem.rows && before(begin + step - 1)) begin += step;
  }
  return begin;
}

// A radix sort in at most two passes. The first deals the rows into so few buckets that their ends
// stay in cache, and the second sorts each bucket there.
template <class Payload, class PayloadOf>
void sort_rows(const SegmentProblem& problem, PayloadOf payload_of, Payload* sorted,
               uint32_t* starts, Threads& threads) {
  constexpr int kBucketBits = 8;
  const int64_t segments = problem.segments;
  const int shift = std::max(int(std::bit_width(uint64_t(segments - 1))) - kBucketBits, 0);
  const uint32_t buckets = ((segments - 1) >> shift) + 1;
  // A last bucket takes the dropped rows, which spares a branch.
  const auto bucket_of = [=](uint32_t key) { return key - 1 < segments ? (key - 1) >> shift : buckets; };

  const Chunks chunks{problem.rows};
  using Places = std::array<uint32_t, (1 << kBucketBits) + 1>;
  std::vector<Places> places(chunks.count);
  threads.run(chunks.count, [&](int64_t chunk) {
    Places counts[2] = {};  // two, so that equal neighbours do not wait for each other
    for_each_keys(problem, chunks[chunk].begin, chunks[chunk].end, [&](int64_t, const uint32_t* keys, int count) {
      for (int i = 0; i < count; ++i) ++counts[i & 1][bucket_of(keys[i])];
    });
    std::ranges::transform(counts[0], counts[1], places[chunk].begin(), std::plus<>());
  });
  Places bucket_starts;
  for (uint32_t bucket = 0, place = 0; bucket <= buckets; ++bucket) {
    bucket_starts[bucket] = place;
    for (Places& chunk : places) place += std::exchange(chunk[bucket], place);
  }

  struct Entry {
    uint32_t id;
    Payload payload;
  };
  const auto entries = allocate<Entry>(shift > 0 ? problem.rows : 0);
  const auto deal = [&](auto put) {
    threads.run(chunks.count, [&](int64_t chunk) {
      Places next = places[chunk];
      for_each_keys(problem, chunks[chunk].begin, chunks[chunk].end, [&](int64_t row, const uint32_t* keys, int count) {
        for (int i = 0; i < count; ++i) put(next[bucket_of(keys[i])]++, keys[i] - 1, payload_of(row + i));
      });
    });
  };
  starts[segments] = bucket_starts[buckets];
  if (shift == 0) {
    std::copy_n(bucket_starts.begin(), segments, starts);
    return deal([sorted](uint32_t place, uint32_t, Payload payload) { sorted[place] = payload; });
  }

  deal([to = entries.get()](uint32_t place, uint32_t id, Payload payload) {
    __builtin_prefetch(to + place + 16, 1);
    to[place] = {id, payload};
  });
  threads.run(buckets, [&](int64_t bucket) {
    uint32_t* const first = starts + (bucket << shift);
    uint32_t* const last = starts + std::min((bucket + 1) << shift, segments);
    const Entry* const begin = entries.get() + bucket_starts[bucket];
    const Entry* const end = entries.get() + bucket_starts[bucket + 1];
    std::fill(first, last, 0);
    for (const Entry* entry = begin; entry != end; ++entry) ++starts[entry->id];
    std::inclusive_scan(first, last, first, std::plus<>(), bucket_starts[bucket]);
    // Backwards, so that each segment's end moves down to its start.
    for (const Entry* entry = end; entry-- != begin;) sorted[--starts[entry->id]] = entry->payload;
  });
}

}  // namespace

void read_keys(const SegmentProblem& problem, int64_t first, int count, uint32_t* keys) {
  instruction_set().staging->keys(problem.ids.data + first * size_of(problem.ids.dtype),
                                  problem.ids.dtype, count, problem.segments, keys);
}

bool ids_are_sorted(const SegmentProblem& problem, Threads& threads) {
  const Chunks chunks{problem.rows};
  std::atomic<bool> sorted = true;
  threads.run(chunks.count, [&](int64_t chunk) {
    // Stretches overlap by a row.
    uint32_t keys[kKeyStretch + 1] = {};
    for (int64_t row = chunks[chunk].begin; row < chunks[chunk].end && sorted; row += kKeyStretch) {
      const int count = std::min<int64_t>(kKeyStretch + 1, problem.rows - row);
      read_keys(problem, row, count, keys);
      std::fill(keys + count, std::end(keys), keys[count - 1]);
      uint32_t descents = 0;
      for (int i = 0; i < kKeyStretch; ++i) descents |= keys[i + 1] - keys[i];
      if (descents >> 31) sorted = false;
    }
  });
  return sorted;
}

Grouping group_sorted(const SegmentProblem& problem, Threads& threads) {
  Grouping grouping{allocate<uint32_t>(problem.segments + 1), nullptr, nullptr};
  uint32_t* const starts = grouping.starts.get();
  const Chunks chunks{problem.segments + 1};
  threads.run(chunks.count, [&](int64_t chunk) {
    // starts[s] is the number of rows whose key is at most s.
    const auto [first, last] = chunks[chunk];
    int64_t begin = first_row_with(problem, first + 1, 0);
    const int64_t end = first_row_with(problem, last, begin);
    if (end - begin > 256 * (last - first)) {
      for (int64_t s = first; s < last; ++s) starts[s] = begin = first_row_with(problem, s + 1, begin);
      return;
    }
    std::fill(starts + first, starts + last, begin);
    for_each_keys(problem, begin, end, [&](int64_t row, const uint32_t* keys, int count) {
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
    sort_rows(problem, [values](int64_t row) { return values[row]; },
              reinterpret_cast<Bits*>(grouping.values.get()), grouping.starts.get(), threads);
  };
  switch (data.size == problem.rows ? size_of(data.dtype) : 0) {
    case 2: move_values(Tag<uint16_t>{}); break;
    case 4: move_values(Tag<uint32_t>{}); break;
    case 8: move_values(Tag<uint64_t>{}); break;
    default:
      grouping.order = allocate<uint32_t>(problem.rows);
      sort_rows(problem, [](int64_t row) { return uint32_t(row); }, grouping.order.get(),
                grouping.starts.get(), threads);
  }
  return grouping;
}

}  // namespace jaxreduce::cpu
