#include <cuda_runtime.h>

#include <algorithm>
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_segmented_radix_sort.cuh>
#include <memory>

#include "cuda/flat.cuh"
#include "cuda/grouping.h"

namespace jaxreduce::cuda {
namespace {

struct Ids {
  Operand ids;
  int64_t segments;

  // Calls `visit` with a function from a row to its segment_key. Negative ids come last, unless the
  // first id is one. So ids that are padded with -1 at one end are in order.
  template <class Visit>
  __device__ __forceinline__ void with_keys(Visit visit) const {
    visit_dtype(ids.dtype, [&]<class Id>(Tag<Id>) {
      if constexpr (!kIsFloat<Id>) {
        const auto key = [&](int64_t row) {
          return segment_key(reinterpret_cast<const Id*>(ids.data)[row], segments);
        };
        const uint32_t of_negative = ids.size > 0 && key(0) > 0 ? segments + 1 : 0;
        visit([&](int64_t row) { return key(row) > 0 ? key(row) : of_negative; });
      }
    });
  }
};

// Sets `shuffled`, which starts as 0, to the number of rows if any two are out of order.
__global__ void check_order(Ids all, uint32_t* shuffled) {
  bool descends = false;
  all.with_keys([&](auto key) {
    for_each_index(all.ids.size - 1, [&](int64_t row) { descends |= key(row) > key(row + 1); });
  });
  if (descends) atomicMax(shuffled, uint32_t(all.ids.size));
}

__global__ void make_keys(Ids all, const uint32_t* shuffled, uint32_t* keys, uint32_t* rows) {
  all.with_keys([&](auto key) {
    for_each_index(shuffled ? *shuffled : all.ids.size, [&](int64_t row) {
      keys[row] = key(row);
      rows[row] = row;
    });
  });
}

// starts[s] is the number of keys that are at most s.
__global__ void find_starts(Ids all, const uint32_t* shuffled, const uint32_t* keys,
                            uint32_t* starts) {
  const auto search = [&](auto key) {
    for_each_index(all.segments + 1, [&](int64_t segment) {
      uint32_t low = 0, high = all.ids.size;
      while (low < high) {
        const uint32_t middle = low + (high - low) / 2;
        if (key(middle) <= segment) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      starts[segment] = low;
    });
  };
  if (shuffled && *shuffled == 0) return all.with_keys(search);
  search([&](int64_t place) { return keys[place]; });
}

__global__ void fill_lists(const uint32_t* starts, int64_t segments,
                           const __grid_constant__ Tiers tiers) {
  const auto append = [](const JobList& list, const Job& job) {
    list.jobs[atomicAdd(list.count, 1u)] = job;
  };
  for_each_index(segments, [&](uint32_t segment) {
    const uint32_t begin = starts[segment], end = starts[segment + 1];
    int tier = 0;
    while (tier < tiers.count && end - begin > tiers.longest[tier]) ++tier;
    if (tier == 0) return;
    if (tier < tiers.count) return append(tiers.lists[tier], {segment, begin, end});

    const uint32_t length = tiers.longest[tier - 1], pieces = (end - begin - 1) / length + 1;
    const uint32_t first = atomicAdd(tiers.pieces.count, pieces);
    for (uint32_t i = 0, at = begin; i < pieces; ++i, at += length) {
      tiers.pieces.jobs[first + i] = {segment, at, i + 1 < pieces ? at + length : end};
    }
    append(tiers.merges, {segment, first, first + pieces});
  });
}

}  // namespace

Grouping group_rows(const SegmentProblem& problem, std::span<char>& scratch, cudaStream_t stream) {
  const int rows = problem.rows;
  const Ids ids{problem.ids, problem.segments};
  uint32_t* const starts = take<uint32_t>(scratch, problem.segments + 1);
  const auto take_rows = [&] { return take<uint32_t>(scratch, rows); };
  cub::DoubleBuffer<uint32_t> keys(take_rows(), take_rows()), order(take_rows(), take_rows());

  // The host cannot check the caller's word that the ids are sorted. So it enqueues a sort whose
  // extent the device sets: nothing if they are, and otherwise all the rows, in one slow block.
  uint32_t* const extent = problem.said_sorted ? take_zeros(scratch, 2, stream) : nullptr;
  uint32_t* const shuffled = extent ? extent + 1 : nullptr;
  if (extent) launch<check_order>(rows, stream, ids, shuffled);
  launch<make_keys>(rows, stream, ids, shuffled, keys.Current(), order.Current());

  size_t bytes = 0;
  const auto sort = [&](void* temporary) {
    const int bits = std::bit_width(uint64_t(problem.segments + 1));
    check(extent ? cub::DeviceSegmentedRadixSort::SortPairs(temporary, bytes, keys, order, rows, 1,
                                                            extent, shuffled, 0, bits, stream)
                 : cub::DeviceRadixSort::SortPairs(temporary, bytes, keys, order, rows, 0, bits,
                                                   stream));
  };
  sort(nullptr);  // only asks for the size
  require_scratch(bytes, scratch);
  sort(scratch.data());
  launch<find_starts>(problem.segments, stream, ids, shuffled, keys.Current(), starts);
  return {starts, order.Current(), shuffled};
}

void load_sorts(cudaStream_t stream) {
  constexpr int kRows = 1 << 16, kBytes = 64 * kRows;  // CUB has other kernels for a few rows
  char* memory;
  check(cudaMalloc(&memory, kBytes));
  const std::unique_ptr<char, decltype(&cudaFree)> owner(memory, cudaFree);
  check(cudaMemsetAsync(memory, 0, kBytes, stream));
  for (const auto& [rows, said_sorted] : {std::pair(2, false), {kRows, false}, {2, true}}) {
    std::span<char> scratch(memory + kRows, kBytes - kRows);
    group_rows({{}, {memory, DType::kU8, rows}, rows, 1000, "", said_sorted}, scratch, stream);
  }
  check(cudaStreamSynchronize(stream));
}

void list_jobs(const SegmentProblem& problem, const Grouping& grouping, Tiers& tiers,
               std::span<char>& scratch, cudaStream_t stream) {
  if (problem.rows <= tiers.longest[0]) return;
  uint32_t* count = take_zeros(scratch, Tiers::kMost + 1, stream);
  const auto new_list = [&](int64_t capacity) {
    return JobList{take<Job>(scratch, capacity), count++, capacity};
  };
  const auto longer_than = [&](int64_t rows) {
    return std::min(problem.rows / (rows + 1), problem.segments);
  };
  for (int tier = 1; tier < tiers.count; ++tier)
    tiers.lists[tier] = new_list(longer_than(tiers.longest[tier - 1]));
  const int64_t piece = tiers.longest[tiers.count - 1], cut = longer_than(piece);
  tiers.pieces = new_list(cut ? problem.rows / piece + cut : 0);
  tiers.merges = new_list(cut);
  launch<fill_lists>(problem.segments, stream, grouping.starts, problem.segments, tiers);
}

}  // namespace jaxreduce::cuda
