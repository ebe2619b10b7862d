// A checked call that reduces rows by segment id.
#pragma once

#include <string_view>

#include "core/problem.h"

namespace jaxreduce {

// Rows and segments are numbered in 31 bits, with one number to spare at each end.
inline constexpr int64_t kMaxSegmentRows = INT32_MAX - 1;

// An id as a key that sorts alike: 0 if negative, id + 1 if in range, and segments + 1 beyond.
template <class Id>
JR_INLINE uint32_t segment_key(Id id, int64_t segments) {
  using Common = std::conditional_t<sizeof(Id) < 4, int32_t, Id>;
  Common value = id;
  if constexpr (std::is_signed_v<Common>) value = value < -1 ? -1 : value;
  return uint32_t(value > Common(segments) ? Common(segments) : value) + 1;
}

struct SegmentProblem {
  // The reduction of all the rows down their columns, with the results of all the segments.
  Problem columns;
  Operand ids;  // any integers; a row whose id is negative or too large is dropped
  int64_t rows;
  int64_t segments;
  std::string_view op;       // the name of the kernel
  bool said_sorted = false;  // by the caller, who may be wrong

  JR_INLINE int64_t width() const { return columns.plan.kept.count; }  // outputs of one segment
  JR_INLINE int64_t outputs() const { return segments * width(); }
};

}  // namespace jaxreduce
