// One launch: from terms or states, to states or results.
#pragma once

#include <cuda_runtime_api.h>

#include "core/registry.h"
#include "cuda/geometry.h"
#include "cuda/grouping.h"

namespace jaxreduce::cuda {

// Bytes of shape [parts][outputs][pitch].
struct StateBuffer {
  char* data = nullptr;
  int64_t parts = 0;
  int64_t pitch = 0;
};

// What the outputs of a pass belong to. See segments.cuh.
enum class SegmentStep : uint8_t {
  kNone,
  kShort,   // segments, of which the long ones are left out
  kPieces,  // the two pieces of each stretch
  kLong,    // the long segment that starts in each stretch
};

struct SegmentPass {
  SegmentStep step = SegmentStep::kNone;
  Grouping grouping = {};
  int64_t piece_rows = 0;
  StateBuffer pieces = {};
};

struct Pass {
  Geometry geometry = {};
  int64_t outputs;
  StateBuffer from = {};          // if absent, the pass folds terms
  StateBuffer to = {};            // if absent, it writes results
  const uint8_t* only = nullptr;  // if present, the outputs to work on
  // Where undecided outputs are flagged. If absent, the block that owns one redoes it in place.
  uint8_t* undecided = nullptr;
  SegmentPass segments = {};
};

struct Kernel : Signature {
  int terms_per_load;
  // Enqueues the pass. It neither allocates nor waits.
  cudaError_t (*launch)(const Problem& problem, const Pass& pass, int blocks, cudaStream_t stream);
};

const Registry& registry();

}  // namespace jaxreduce::cuda
