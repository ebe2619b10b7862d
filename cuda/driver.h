// Enqueues the passes of a call.
#pragma once

#include <span>

#include "core/contraction.h"
#include "cuda/pass.h"

namespace jaxreduce::cuda {

// `scratch` may have any size and any contents. Throws std::runtime_error for a CUDA error.
void run(const Problem& problem, const Kernel& kernel, std::span<char> scratch,
         const Tuning& tuning, cudaStream_t stream);

// `scratch` must hold the grouping: see docs/export.md.
void run_segments(const SegmentProblem& problem, const Kernel& kernel, std::span<char> scratch,
                  const Tuning& tuning, cudaStream_t stream);

// Without estimates, this is `run`.
void run_contraction(const Contraction& contraction, const Kernel& kernel, std::span<char> scratch,
                     const Tuning& tuning, cudaStream_t stream);

}  // namespace jaxreduce::cuda
