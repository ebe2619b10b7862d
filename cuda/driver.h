// Enqueues the passes of a call.
#pragma once

#include <span>

#include "core/contraction.h"
#include "core/records.h"
#include "core/sequences.h"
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

// In these, a thread has a record, an element, a piece of a sequence or a quantile to itself.
void run(const RecordProblem& problem, std::span<char> scratch, cudaStream_t stream);
void run(const SoftmaxProblem& problem, std::span<char> scratch, cudaStream_t stream);
void run(const ScanProblem& problem, std::span<char> scratch, cudaStream_t stream);
void run(const QuantileProblem& problem, std::span<char> scratch, cudaStream_t stream);

}  // namespace jaxreduce::cuda
