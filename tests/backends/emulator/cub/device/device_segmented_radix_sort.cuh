// A stand-in for CUB's sort of segments, for one segment that starts at 0.
#pragma once

#include "cub/device/device_radix_sort.cuh"

namespace cub {

struct DeviceSegmentedRadixSort {
  template <class T>
  static cudaError_t SortPairs(void* scratch, size_t& bytes, DoubleBuffer<T>& keys,
                               DoubleBuffer<T>& values, int, int segments, const T* begin,
                               const T* end, int begin_bit, int end_bit, cudaStream_t stream) {
    expect(segments == 1 && *begin == 0, "this sort takes one segment, from 0 on");
    rows_sorted = *end;
    return DeviceRadixSort::SortPairs(scratch, bytes, keys, values, *end, begin_bit, end_bit,
                                      stream);
  }
};

}  // namespace cub
