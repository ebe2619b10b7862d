// Merges the states of a team, whatever the reducer. All the threads of a block must take part.
#pragma once

#include "cuda/batch.cuh"

namespace jaxreduce::cuda {

inline constexpr int kSharedWords = 8;

__device__ __forceinline__ uint32_t& shared_word(int word, int thread) {
  __shared__ uint32_t words[kSharedWords][kMaxThreads];
  return words[word][thread];
}

#ifndef JR_EMULATED_CUDA
__device__ __forceinline__ uint4* dynamic_shared() {
  extern __shared__ uint4 launched_with[];
  return launched_with;
}
#endif

// The value of the thread whose index differs from ours in one bit.
template <class T>
__device__ __forceinline__ T from_partner(T value, int bit) {
  constexpr int kWords = sizeof(T) / 4;
  uint32_t words[kWords];
  memcpy(words, &value, sizeof value);
  if (bit < kWarpBits) {
    JR_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = __shfl_xor_sync(0xffffffffu, words[i], 1 << bit);
  } else {
    JR_UNROLL
    for (int first = 0; first < kWords; first += kSharedWords) {
      const int count = lesser_of(kWords - first, int{kSharedWords});
      for (int i = 0; i < count; ++i) shared_word(i, threadIdx.x) = words[first + i];
      __syncthreads();
      for (int i = 0; i < count; ++i) words[first + i] = shared_word(i, threadIdx.x ^ 1 << bit);
      __syncthreads();
    }
  }
  memcpy(&value, words, sizeof value);
  return value;
}

// Afterwards, member 0 holds the states of the whole team.
template <class R, int kWidth>
__device__ __forceinline__ void merge_team(typename R::State (&states)[kWidth],
                                           const Geometry& geometry) {
  JR_UNROLL_IF(false)
  for (int bit = geometry.column_bits; bit < geometry.column_bits + geometry.team_bits(); ++bit) {
    JR_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if constexpr (kMergesInPlace<R>) {
        R::merge(states[i], states[i],
                 [bit](auto field) JR_LAMBDA { return from_partner(field, bit); });
      } else {
        R::merge(states[i], from_partner(states[i], bit));
      }
    }
  }
}

}  // namespace jaxreduce::cuda
