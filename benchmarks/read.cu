// What GPU speeds are compared with: a plain read kernel, and CUB's sum.
#include <cstdint>
#include <cub/device/device_reduce.cuh>

namespace {

__device__ uint32_t sink;

__global__ void read_kernel(const uint4* data, int64_t packets) {
  uint32_t all = 0;
#pragma unroll 4
  for (int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x; i < packets;
       i += int64_t{gridDim.x} * blockDim.x) {
    const uint4 packet = data[i];
    all ^= packet.x ^ packet.y ^ packet.z ^ packet.w;
  }
  if (all == 0x9e3779b9) sink = all;  // keeps the loads alive
}

}  // namespace

extern "C" uint64_t plain_read(const char* data, int64_t bytes, int) {
  read_kernel<<<4096, 256>>>(reinterpret_cast<const uint4*>(data), bytes / sizeof(uint4));
  return cudaGetLastError();
}

extern "C" uint64_t cub_sum(const char* data, int64_t bytes, int) {
  constexpr size_t kScratch = 1 << 20;
  static char* scratch = nullptr;
  if (!scratch) cudaMalloc(&scratch, kScratch + sizeof(float));
  size_t available = kScratch;
  cub::DeviceReduce::Sum(scratch, available, reinterpret_cast<const float*>(data),
                         reinterpret_cast<float*>(scratch + kScratch), bytes / sizeof(float));
  return cudaGetLastError();
}

extern "C" int synchronize() { return cudaDeviceSynchronize(); }
