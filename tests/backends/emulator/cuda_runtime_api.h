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
enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidConfiguration,
  cudaErrorInvalidDeviceFunction,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion
};
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration"; }

#define CUDART_VERSION 0
inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

// Each compute capability stands for a device, and the kernels fit only this one.
#define JR_ARCHITECTURES "90"
inline int emulated_capability = 90, loaded_kernels = 0;
enum { cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaFuncAttributes {};
inline int rows_sorted = 0;  // by the last sort of a range

inline cudaError_t cudaGetDevice(int* device) { return *device = emulated_capability, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, int minor, int device) {
  return *value = minor ? device % 10 : device / 10, cudaSuccess;
}
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  return ++loaded_kernels,
         emulated_capability == 90 ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}
inline cudaError_t cudaFuncSetAttribute(const void*, int, int) { return cudaSuccess; }
inline cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
inline cudaError_t cudaMalloc(char** memory, size_t bytes) {
  return *memory = new char[bytes], cudaSuccess;
}
inline void cudaFree(char* memory) { delete[] memory; }

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct dim3 {
  dim3(unsigned x = 1, unsigned y = 1) : x(x), y(y) {}
  unsigned x, y;
};
extern thread_local dim3 threadIdx, blockIdx, gridDim;

// It has the size that the launch asked for.
inline thread_local std::vector<uint4> launched_with;
inline uint4* dynamic_shared() { return launched_with.data(); }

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
inline int flags_raised = 0;
inline void atomicMax(uint32_t* to, uint32_t x) { *to = std::max(*to, x), ++flags_raised; }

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
  size_t dynamicSmemBytes;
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
  launched_with = std::vector<uint4>(config->dynamicSmemBytes / sizeof(uint4));
  return run_grid(*config, [&] { kernel(arguments...); });
}
