// Launches kernels, and helps those whose threads each take some indices of one range.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "core/integers.h"
#include "cuda/checks.h"
#include "cuda/loading.h"
#include "cuda/tuning.h"

namespace jaxreduce::cuda {

inline constexpr int kThreadBits = 8, kThreads = 1 << kThreadBits;
inline constexpr int kMostBlocks = 2048;

template <class Visit>
__device__ __forceinline__ void for_each_index(int64_t count, Visit visit) {
  const int64_t step = int64_t{kThreads} * gridDim.x;
  for (int64_t i = int64_t{kThreads} * blockIdx.x + threadIdx.x; i < count; i += step) visit(i);
}

// Naming this anywhere lists the kernel before the program starts.
template <auto kKernel>
const bool kIsListed = list_kernel(reinterpret_cast<const void*>(kKernel));

struct Grid {
  dim3 blocks;
  int threads = kThreads;
  int shared_bytes = 0;
};

template <auto kKernel, class... Arguments>
void launch_grid(const Grid& grid, cudaStream_t stream, const Arguments&... arguments) {
  static_cast<void>(&kIsListed<kKernel>);
  if (grid.shared_bytes > 0) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kKernel),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kKernel, arguments...));
}

// For a kernel that calls for_each_index.
template <auto kKernel, class... Arguments>
void launch(int64_t count, cudaStream_t stream, const Arguments&... arguments) {
  launch_grid<kKernel>({unsigned(std::min<int64_t>(count / kThreads + 1, kMostBlocks))}, stream,
                       arguments...);
}

// Takes an array from the front of the scratch.
template <class T>
T* take(std::span<char>& scratch, int64_t count) {
  const size_t bytes = round_up(count * sizeof(T), 256);
  require_scratch(bytes, scratch);
  char* const taken = scratch.data();
  scratch = scratch.subspan(bytes);
  return reinterpret_cast<T*>(taken);
}

inline uint32_t* take_zeros(std::span<char>& scratch, int count, cudaStream_t stream) {
  uint32_t* const words = take<uint32_t>(scratch, count);
  check(cudaMemsetAsync(words, 0, count * sizeof *words, stream));
  return words;
}

}  // namespace jaxreduce::cuda
