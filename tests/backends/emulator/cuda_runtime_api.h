// As much of CUDA as the back end uses, for running its kernels on the host.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__ static thread_local

using cudaStream_t = int32_t;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

#define CUDART_VERSION 0
inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};
extern thread_local dim3 threadIdx, blockIdx, gridDim;

void expect(bool condition, const char* fault);

// What the running kernel may read with __ldg.
inline thread_local std::vector<std::span<const char>> readable;

// Like the device, this refuses a misaligned address. Like a sanitizer, it refuses an overrun.
template <class T>
T __ldg(const T* from) {
  const volatile uintptr_t address = reinterpret_cast<uintptr_t>(from);
  expect(address % sizeof(T) == 0, "a load is misaligned");
  const auto holds = [from = reinterpret_cast<const char*>(from)](std::span<const char> buffer) {
    return buffer.data() <= from && from + sizeof(T) <= buffer.data() + buffer.size();
  };
  expect(std::ranges::any_of(readable, holds), "a load is outside its buffer");
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline int __popc(uint32_t x) { return std::popcount(x); }
inline int __clz(uint32_t x) { return std::countl_zero(x); }
inline uint32_t atomicAdd(uint32_t* to, uint32_t x) { return std::exchange(*to, *to + x); }
inline void atomicMax(uint32_t* to, uint32_t x) { *to = std::max(*to, x); }

float __fadd_ru(float a, float b);
double __dadd_ru(double a, double b);
float __fmaf_ru(float a, float b, float c);
double __fma_ru(double a, double b, double c);

// The kernels call these from all the threads of a block, so each is a barrier for the whole block.
void __syncthreads();
bool __syncthreads_or(bool predicate);
uint32_t __shfl_xor_sync(uint32_t mask, uint32_t word, int lanes);

struct cudaLaunchConfig_t {
  dim3 gridDim;
  int blockDim;
  cudaStream_t stream;
};

inline cudaError_t cudaMemsetAsync(void* to, int byte, size_t count, cudaStream_t) {
  std::memset(to, byte, count);
  return cudaSuccess;
}

cudaError_t run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread);

void find_readable(const auto& first, const auto& second, const auto&...) {
  readable.clear();
  if constexpr (requires { first.operands; }) {
    for (const auto& operand : first.operands) {
      readable.emplace_back(operand.data, operand.size * size_of(operand.dtype));
    }
    if (const auto* order = reinterpret_cast<const char*>(second.grouping.order)) {
      readable.emplace_back(order, first.plan.reduced.count * sizeof(uint32_t));
    }
  }
}

template <class Kernel, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, Kernel kernel,
                               const Arguments&... arguments) {
  find_readable(arguments...);
  return run_grid(*config, [&] { kernel(arguments...); });
}
