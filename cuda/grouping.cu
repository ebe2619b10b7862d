#include <cuda_runtime.h>

#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "cuda/checks.h"
#include "cuda/grouping.h"

namespace jaxreduce::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void make_keys(Operand ids, int64_t segments, uint32_t* keys, uint32_t* rows) {
  const int64_t row = int64_t{kThreads} * blockIdx.x + threadIdx.x;
  if (row >= ids.size) return;
  rows[row] = row;
  visit_dtype(ids.dtype, [&]<class Id>(Tag<Id>) {
    if constexpr (!kIsFloat<Id>)
      keys[row] = segment_key(reinterpret_cast<const Id*>(ids.data)[row], segments);
  });
}

// starts[s] is the number of keys that are at most s.
__global__ void find_starts(const uint32_t* keys, int64_t rows, int64_t segments,
                            uint32_t* starts) {
  const int64_t segment = int64_t{kThreads} * blockIdx.x + threadIdx.x;
  if (segment > segments) return;
  uint32_t low = 0, high = rows;
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (keys[middle] <= segment) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  starts[segment] = low;
}

cudaLaunchConfig_t one_thread_each(int64_t count, cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = int(count / kThreads + 1);
  config.blockDim = kThreads;
  config.stream = stream;
  return config;
}

uint32_t* take(std::span<char>& scratch, int64_t words) {
  const size_t bytes = round_up(4 * words, 256);
  require_scratch(bytes, scratch);
  char* const taken = scratch.data();
  scratch = scratch.subspan(bytes);
  return reinterpret_cast<uint32_t*>(taken);
}

}  // namespace

Grouping group_rows(const SegmentProblem& problem, std::span<char>& scratch, cudaStream_t stream) {
  const int64_t rows = problem.rows, segments = problem.segments;
  uint32_t* const starts = take(scratch, segments + 1);
  cub::DoubleBuffer<uint32_t> keys(take(scratch, rows), take(scratch, rows));
  cub::DoubleBuffer<uint32_t> order(take(scratch, rows), take(scratch, rows));

  const cudaLaunchConfig_t for_rows = one_thread_each(rows, stream);
  check(cudaLaunchKernelEx(&for_rows, make_keys, problem.ids, segments, keys.Current(),
                           order.Current()));
  size_t bytes = 0;
  const auto sort = [&](void* temporary) {
    const int bits = std::bit_width(uint64_t(segments + 1));
    check(
        cub::DeviceRadixSort::SortPairs(temporary, bytes, keys, order, int(rows), 0, bits, stream));
  };
  sort(nullptr);  // only asks for the size
  require_scratch(bytes, scratch);
  sort(scratch.data());
  const cudaLaunchConfig_t for_segments = one_thread_each(segments, stream);
  check(cudaLaunchKernelEx(&for_segments, find_starts, keys.Current(), rows, segments, starts));
  return {starts, order.Current(), keys.Current(), rows, segments};
}

}  // namespace jaxreduce::cuda
