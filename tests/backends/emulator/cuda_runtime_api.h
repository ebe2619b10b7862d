// As much of CUDA as the back end uses, for running its kernels on the host.
#pragma once

#include <cstdint>
#include <functional>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static thread_local

using cudaStream_t = int32_t;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct Index {
  int x;
};
extern thread_local Index threadIdx, blockIdx, gridDim;

// Like the device, this refuses a misaligned packet.
uint4 __ldg(const uint4* packet);
float __fadd_ru(float a, float b);
double __dadd_ru(double a, double b);
double __fma_ru(double a, double b, double c);

// The kernels call these from all the threads of a block, so each is a barrier for the whole block.
void __syncthreads();
bool __syncthreads_or(bool predicate);
uint32_t __shfl_xor_sync(uint32_t mask, uint32_t word, int lanes);

struct cudaLaunchConfig_t {
  int gridDim;
  int blockDim;
  cudaStream_t stream;
};

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel,
                               const Arguments&... arguments) {
  return run_grid(*config, [&] { kernel(arguments...); });
}
