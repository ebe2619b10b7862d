// Writes results and unfinished states.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/share.cuh"
#include "math/elements.h"

namespace jaxreduce::cuda {

template <class T>
__device__ inline __attribute__((noinline)) void store_converted(char* data, DType dtype,
                                                                 int64_t output, T value) {
  visit_dtype(dtype, [&]<class Stored>(Tag<Stored>) {
    Stored& to = reinterpret_cast<Stored*>(data)[output];
    if constexpr (kIsFloat<Stored> && kIsFloat<T> && sizeof(Stored) == 2) {
      to.bits = to_bits(Tag<Stored>{}, canonical_nan(float(value)));
    } else if constexpr (kIsFloat<Stored> && kIsFloat<T>) {
      to = canonical_nan(Stored(value));
    } else if constexpr (!kIsFloat<Stored> && !kIsFloat<T>) {
      to = Stored(value);
    }
  });
}

template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Packet {
  T at[kCount];
};

// One result of each output of a bundle.
template <class T, int kWidth>
__device__ __forceinline__ void store_results(const ResultBuffer& result, const Geometry& geometry,
                                              const Share& share, Packet<T, kWidth> values) {
  if (!is_stored_as(result.dtype, kDTypeOf<T>)) {
    JR_UNROLL
    for (int i = 0; i < kWidth; ++i) {
      if (i < share.outputs)
        store_converted(result.data, result.dtype, share.result + i * geometry.spacing,
                        values.at[i]);
    }
    return;
  }
  if constexpr (kIsFloat<T>) {
    JR_UNROLL
    for (int i = 0; i < kWidth; ++i) values.at[i] = canonical_nan(values.at[i]);
  }
  T* to = reinterpret_cast<T*>(result.data) + share.result;
  if (kWidth > 1 && geometry.packets == Packets::kAcross &&
      reinterpret_cast<uintptr_t>(to) % sizeof values == 0) {
    *reinterpret_cast<Packet<T, kWidth>*>(to) = values;
    return;
  }
  JR_UNROLL
  for (int i = 0; i < kWidth; ++i, to += geometry.spacing) {
    if (i < share.outputs) *to = values.at[i];
  }
}

template <class State>
__device__ __forceinline__ State& state_at(const StateBuffer& buffer, int64_t index) {
  return *reinterpret_cast<State*>(buffer.data + index * buffer.pitch);
}

// Fills the rest of the pitch too, since all of it travels between devices.
template <class State>
__device__ __forceinline__ void store_state(const StateBuffer& buffer, int64_t index,
                                            const State& state) {
  State& to = state_at<State>(buffer, index);
  to = state;
  uint32_t* const rest = reinterpret_cast<uint32_t*>(&to + 1);
  JR_UNROLL_IF(false)
  for (int i = 0; i < int(buffer.pitch - sizeof state) / 4; ++i) rest[i] = 0;
}

}  // namespace jaxreduce::cuda
