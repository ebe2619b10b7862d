// Groups rows by segment id, keeping their order, and lists the long segments by their length.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "core/segments.h"

namespace jaxreduce::cuda {

// Arrays in scratch. Segment s has the places from starts[s] up to starts[s + 1].
struct Grouping {
  const uint32_t* starts = nullptr;
  const uint32_t* order = nullptr;     // the row in each place
  const uint32_t* shuffled = nullptr;  // if this is given and holds 0, each row is in its own place

  JR_INLINE const uint32_t* order_unless_sorted() const {
    return shuffled && *shuffled == 0 ? nullptr : order;
  }
};

// Some places of a segment or, where a segment is merged from pieces, some pieces.
struct Job {
  uint32_t segment;
  uint32_t begin;
  uint32_t end;
};

// Only the device knows the count. The order varies from run to run, and no result depends on it.
struct JobList {
  Job* jobs = nullptr;
  uint32_t* count = nullptr;
  int64_t capacity = 0;
};

// Segments that are much longer than the mean get larger teams, in passes of their own.
struct Tiers {
  static constexpr int kMost = 3;

  int count = 0;
  uint32_t longest[kMost] = {};  // of the segments in each tier, increasing
  JobList lists[kMost] = {};     // the first tier has none: it goes through all the segments
  // A segment that is longer still is cut into pieces of the last tier's length.
  JobList pieces = {};
  JobList merges = {};
};

// Both enqueue work, and take what they keep from the front of `scratch`.
Grouping group_rows(const SegmentProblem& problem, std::span<char>& scratch, cudaStream_t stream);
// Fills the lists of `tiers`, whose lengths are given.
void list_jobs(const SegmentProblem& problem, const Grouping& grouping, Tiers& tiers,
               std::span<char>& scratch, cudaStream_t stream);

// CUB does not name its kernels, so this loads them by sorting a little. It allocates and waits.
void load_sorts(cudaStream_t stream);

}  // namespace jaxreduce::cuda
