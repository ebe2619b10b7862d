// Writes results and unfinished states.
#pragma once

#include "cuda/pass.h"
#include "math/half.h"

namespace jaxreduce::cuda {

template <class T>
__device__ inline __attribute__((noinline)) void store_result(const ResultBuffer& result,
                                                              int64_t output, T value) {
  visit_dtype(result.dtype, [&]<class Stored>(Tag<Stored>) {
    Stored& to = reinterpret_cast<Stored*>(result.data)[output];
    if constexpr (kIsFloat<Stored> && kIsFloat<T> && sizeof(Stored) == 2) {
      to.bits = to_bits(Tag<Stored>{}, canonical_nan(float(value)));
    } else if constexpr (kIsFloat<Stored> && kIsFloat<T>) {
      to = canonical_nan(Stored(value));
    } else if constexpr (!kIsFloat<Stored> && !kIsFloat<T>) {
      to = Stored(value);
    }
  });
}

// States travel as 32-bit words, which is all the alignment that their buffers promise.
template <class State>
struct Words {
  static constexpr int kCount = sizeof(State) / 4;
  static constexpr bool kFew = kCount <= 32;  // enough to stay in registers
  uint32_t at[kCount];

  __device__ __forceinline__ static Words of(const State& state) {
    Words words;
    memcpy(&words, &state, sizeof state);
    return words;
  }

  __device__ __forceinline__ State state() const {
    State state;
    memcpy(&state, this, sizeof state);
    return state;
  }
};

__device__ __forceinline__ uint32_t* state_at(const StateBuffer& buffer, int64_t index) {
  return reinterpret_cast<uint32_t*>(buffer.data + index * buffer.pitch);
}

template <class State>
__device__ __forceinline__ State load_state(const StateBuffer& buffer, int64_t index) {
  Words<State> words;
  JR_UNROLL_IF(Words<State>::kFew)
  for (int i = 0; i < words.kCount; ++i) words.at[i] = state_at(buffer, index)[i];
  return words.state();
}

template <class State>
__device__ __forceinline__ void store_state(const StateBuffer& buffer, int64_t index,
                                            const State& state) {
  const Words<State> words = Words<State>::of(state);
  JR_UNROLL_IF(Words<State>::kFew)
  for (int i = 0; i < words.kCount; ++i) state_at(buffer, index)[i] = words.at[i];
  for (int i = words.kCount; i < buffer.pitch / 4; ++i) state_at(buffer, index)[i] = 0;
}

}  // namespace jaxreduce::cuda
