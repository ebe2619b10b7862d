// Enqueues the passes of a call.
#pragma once

#include <span>

#include "core/matmul.h"
#include "core/records.h"
#include "core/sequences.h"
#include "cuda/pass.h"

namespace jaxreduce::cuda {

// `scratch` may have any size and any contents. Throws std::runtime_error for a CUDA error.
void run(const Problem& problem, const Kernel& kernel, std::span<char> scratch,
         const Tuning& tuning, cudaStream_t stream);

// `scratch` must hold the grouping: see cpp/ffi/README.md.
void run_segments(const SegmentProblem& problem, const Kernel& kernel, std::span<char> scratch,
                  const Tuning& tuning, cudaStream_t stream);

// Without estimates, this is `run`.
void run_matmul(const MatmulProblem& matmul, const Kernel& kernel, std::span<char> scratch,
                const Tuning& tuning, cudaStream_t stream);

// Each problem of core/records.h and core/sequences.h specialises this.
template <class Checked>
void run(const Checked& problem, std::span<char> scratch, cudaStream_t stream);

}  // namespace jaxreduce::cuda
