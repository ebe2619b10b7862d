// A stand-in for CUB's stable sort of pairs, which also ends in either of the two buffers.
#pragma once

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "cuda_runtime_api.h"

namespace cub {

template <class T>
struct DoubleBuffer {
  T* buffers[2];
  int selector = 0;

  DoubleBuffer(T* current, T* alternate) : buffers{current, alternate} {}
  T* Current() const { return buffers[selector]; }
};

struct DeviceRadixSort {
  template <class T>
  static cudaError_t SortPairs(void* scratch, size_t& bytes, DoubleBuffer<T>& keys,
                               DoubleBuffer<T>& values, int count, int, int end_bit, cudaStream_t) {
    if (!scratch) {
      bytes = count / 2 + 4096;
      return cudaSuccess;
    }
    std::memset(scratch, 0xa5, bytes);
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {},
                             [&](int i) { return uint64_t{keys.Current()[i]} << (64 - end_bit); });
    for (DoubleBuffer<T>* buffer : {&keys, &values}) {
      for (int i = 0; i < count; ++i)
        buffer->buffers[!buffer->selector][i] = buffer->Current()[order[i]];
      buffer->selector ^= 1;
    }
    return cudaSuccess;
  }
};

}  // namespace cub
