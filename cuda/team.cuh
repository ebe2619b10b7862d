// Merges the states of a team, whatever the reducer. All the threads of a block must take part.
#pragma once

#include "cuda/store.cuh"

namespace jaxreduce::cuda {

inline constexpr int kSharedWords = 8;

__device__ __forceinline__ uint32_t& shared_word(int word, int thread) {
  __shared__ uint32_t words[kSharedWords][kMaxThreads];
  return words[word][thread];
}

// The state of the thread whose index differs from ours in one bit.
template <class State>
__device__ __forceinline__ State from_partner(const State& state, int bit) {
  Words<State> words = Words<State>::of(state);
  if (bit < kWarpBits) {
    JR_UNROLL_IF(Words<State>::kFew)
    for (int i = 0; i < words.kCount; ++i)
      words.at[i] = __shfl_xor_sync(0xffffffffu, words.at[i], 1 << bit);
    return words.state();
  }
  JR_UNROLL_IF(Words<State>::kFew)
  for (int first = 0; first < words.kCount; first += kSharedWords) {
    const int count = lesser_of(words.kCount - first, int{kSharedWords});
    for (int i = 0; i < count; ++i) shared_word(i, threadIdx.x) = words.at[first + i];
    __syncthreads();
    for (int i = 0; i < count; ++i) words.at[first + i] = shared_word(i, threadIdx.x ^ 1 << bit);
    __syncthreads();
  }
  return words.state();
}

// Afterwards, member 0 holds the state of the whole team.
template <class R>
__device__ __forceinline__ void merge_team(typename R::State& state, const Geometry& geometry) {
  for (int bit = geometry.column_bits; bit < geometry.column_bits + geometry.team_bits(); ++bit) {
    R::merge(state, from_partner(state, bit));
  }
}

}  // namespace jaxreduce::cuda
