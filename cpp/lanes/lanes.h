// Lanes<T> is what reducers compute on: a vector on the CPU, one number in a CUDA thread.
#pragma once

#include "lanes/scalar.h"
#ifdef JR_VECTOR_BYTES
#include "lanes/simd.h"
#endif

namespace jaxreduce::inline JR_TARGET {

#ifdef JR_VECTOR_BYTES
template <class T>
using Lanes = Vec<T>;
#else
inline constexpr int kLanes = 1;
inline constexpr bool kEmbedsRounding = false;  // on a host
template <class T>
using Lanes = T;
#endif

using F32 = Lanes<float>;
using F64 = Lanes<double>;
using I32 = Lanes<int32_t>;
using I64 = Lanes<int64_t>;
using U32 = Lanes<uint32_t>;
using U64 = Lanes<uint64_t>;

template <class T>
using MaskOf = decltype(Lanes<T>() == Lanes<T>());

template <class V>
using ElementOf = decltype(lane(V(), 0));

// The bits of `x`, as unsigned integers.
template <class V>
JR_INLINE auto bits_of(V x) {
  return reinterpret<UintOf<ElementOf<V>>>(x);
}

}  // namespace jaxreduce::inline JR_TARGET
