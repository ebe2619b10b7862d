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

// A fast pass marks each output that it leaves undecided, in the result itself. See elements.h.
enum class Marks : uint8_t {
  kRedo,   // the block that made a mark runs the slow path for it at once
  kLeave,  // a later pass does
  kOnly,   // this is that pass, and it works on marked outputs alone
};

struct Pass {
  Geometry geometry;
  int64_t rows;           // of outputs; for a list of jobs, the most that it can hold
  StateBuffer from = {};  // if absent, the pass folds terms
  StateBuffer to = {};    // if absent, it writes results
  Marks marks = Marks::kRedo;
  uint8_t* undecided = nullptr;  // if present, it gets a flag for each output

  // For segments, a row of outputs is one of `jobs`. Without a list it is a segment, and those of
  // more than `longest` rows are left out.
  Grouping grouping = {};
  JobList jobs = {};
  uint32_t longest = 0;
  bool of_pieces = false;  // a job has states of its own, and not those of its segment
  int group = 1;           // more than one segment to a thread selects the kernel in sparse.cuh

  // The driver derives these from the above.
  int64_t bundles = 0;
  Walk walk = {};
  Walk slow_walk = {};
  Locator kept = {};
  Locator reduced = {};
};

struct Kernel : ReducerInfo {
  BatchShapes batches;
  bool has_sparse_kernel;
  // Enqueues the pass. It neither allocates nor waits.
  void (*launch)(const Problem& problem, const Pass& pass, int blocks, cudaStream_t stream);

  const Kernel* slow() const { return static_cast<const Kernel*>(slow_path); }
};

const Registry& registry();

}  // namespace jaxreduce::cuda
