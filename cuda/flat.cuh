// Launches simple kernels, whose threads each take some indices of one range.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "cuda/checks.h"

namespace jaxreduce::cuda {

inline constexpr int kThreads = 256;
inline constexpr int kMostBlocks = 2048;

template <class Visit>
__device__ __forceinline__ void for_each_index(int64_t count, Visit visit) {
  const int64_t step = int64_t{kThreads} * gridDim.x;
  for (int64_t i = int64_t{kThreads} * blockIdx.x + threadIdx.x; i < count; i += step) visit(i);
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t count, cudaStream_t stream,
            const Arguments&... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = int(std::min<int64_t>(count / kThreads + 1, kMostBlocks));
  config.blockDim = kThreads;
  config.stream = stream;
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace jaxreduce::cuda
