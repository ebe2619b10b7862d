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

}  // namespace jaxreduce::inline JR_TARGET
