// Groups rows by segment id, keeping their order.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "core/segments.h"

namespace jaxreduce::cuda {

// Arrays in scratch. Segment s has the places from starts[s] up to starts[s + 1].
struct Grouping {
  const uint32_t* starts = nullptr;
  const uint32_t* order = nullptr;  // the row in each place
  const uint32_t* keys = nullptr;   // the segment_key in each place
  int64_t rows = 0;
  int64_t segments = 0;
};

// Enqueues the work, and takes what it keeps from the front of `scratch`.
Grouping group_rows(const SegmentProblem& problem, std::span<char>& scratch, cudaStream_t stream);

}  // namespace jaxreduce::cuda
