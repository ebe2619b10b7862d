// The loops that touch every segment id. See Staging in kernel.h.
#pragma once

#include "core/segments.h"
#include "lanes/lanes.h"

namespace jaxreduce::inline JR_TARGET {

template <class Id>
JR_INLINE auto load_ids(const Id* ids) {
  __builtin_prefetch(ids + 1024, 0, 2);
  if constexpr (sizeof(Id) >= 4) {
    if constexpr (sizeof(Lanes<Id>) > 64) __builtin_prefetch(ids + 1024 + kLanes / 2, 0, 2);
    return Lanes<Id>::load(ids);
  } else {
    I32 wide;
    wide.part[0] = native::load_small<Id>(ids);
    return wide;
  }
}

inline void make_keys(const char* data, DType type, int count, int64_t segments, uint32_t* keys) {
  visit_dtype(type, [=]<class Id>(Tag<Id>) {
    if constexpr (!kIsFloat<Id>) {
      const Id* const ids = reinterpret_cast<const Id*>(data);
      using Ids = decltype(load_ids(ids));
      constexpr int kLeast = std::is_signed_v<ElementOf<Ids>> ? -1 : 0;
      int i = 0;
      for (; i + kLanes <= count; i += kLanes) {
        const Ids clamped = lesser_of(greater_of(load_ids(ids + i), Ids(kLeast)), Ids(segments));
        (cast<uint32_t>(clamped) + 1).store(keys + i);
      }
      for (; i < count; ++i) keys[i] = segment_key(ids[i], segments);
    }
  });
}

inline bool ids_ascend(const char* data, DType type, int count) {
  bool ascend = true;
  visit_dtype(type, [&]<class Id>(Tag<Id>) {
    if constexpr (!kIsFloat<Id>) {
      const Id* const ids = reinterpret_cast<const Id*>(data);
      int i = 1;
      while (i + kLanes <= count && !any_of(load_ids(ids + i) < load_ids(ids + i - 1))) i += kLanes;
      while (i < count && ids[i] >= ids[i - 1]) ++i;
      ascend = i >= count;
    }
  });
  return ascend;
}

inline void add_to_bounds(const double* terms, const uint32_t* keys, int count, uint32_t first_key,
                          double* table) {
  using Pair = double __attribute__((vector_size(16), aligned(8), may_alias));
  constexpr size_t kStateBytes = 3 * sizeof(double);
  const uintptr_t origin = reinterpret_cast<uintptr_t>(table) - first_key * kStateBytes;
  const auto add = [=](int i) JR_LAMBDA {
    Pair& bounds = *reinterpret_cast<Pair*>(origin + keys[i] * kStateBytes);
#if JR_VECTOR_BYTES >= 32
    bounds = _mm_fmadd_pd(_mm_set1_pd(terms[i]), Pair{1, -1}, bounds);
#else
    bounds += Pair{terms[i], -terms[i]};
#endif
  };
  // Neighbours often share a key, and would wait for each other.
  const int share = count / 8;
  for (int i = 0; i < share; ++i) {
#pragma GCC unroll 8
    for (int part = 0; part < 8; ++part) add(part * share + i);
  }
  for (int i = 8 * share; i < count; ++i) add(i);
}

}  // namespace jaxreduce::inline JR_TARGET
