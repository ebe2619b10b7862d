// The one kernel. See geometry.h for who does what, and driver.cc for the passes of a call.
#pragma once

#include "cuda/segments.cuh"
#include "cuda/team.cuh"

namespace jaxreduce::cuda {

// An output past the end of a window has no terms.
__device__ __forceinline__ OutputTerms dense_terms(const Problem& problem, const Geometry& geometry,
                                                   int64_t output) {
  const Plan& plan = problem.plan;
  if (problem.exchange.window) output += problem.exchange.window_start(plan.kept.count);
  if (output >= plan.kept.count) return {};
  return {plan.kept.locate(output), plan.reduced.last().size, geometry.chunks};
}

// Adds `initial`, writes the results, and returns whether they are decided.
template <class R>
__device__ __forceinline__ bool finish(typename R::State& state, const Problem& problem,
                                       const Geometry& geometry, int64_t output) {
  if (problem.initial.data) {
    Terms<R, 1> initial{geometry};
    initial.load_one(problem.initial, problem.initial_offset(output), problem.options.truth);
    R::fold(state, Block(initial), problem.options);
  }
  const auto finished = R::finish(state, problem.options, 1);
  JR_UNROLL
  for (int k = 0; k < R::kOutputs; ++k) {
    if (k < problem.result_count) store_result(problem.results[k], output, finished.values[k]);
  }
  return finished.decided;
}

template <class R>
__device__ __forceinline__ void run_output(const Problem& problem, const Pass& pass, int64_t output,
                                           int64_t split, bool active);

// Not inlined, so that the slow path costs the fast one nothing until it is needed.
template <class R>
__device__ __attribute__((noinline)) void redo_output(const Problem& problem, const Pass& pass,
                                                      int64_t output, bool active) {
  run_output<R>(problem, pass, output, 0, active);
}

// All the threads of a block call this together. Those that are not `active` have no output.
template <class R>
__device__ __forceinline__ void run_output(const Problem& problem, const Pass& pass, int64_t output,
                                           int64_t split, bool active) {
  using State = typename R::State;
  const Geometry& geometry = pass.geometry;
  const int member = geometry.member(threadIdx.x);

  State state = R::identity();
  int64_t result = output;
  if (active && pass.from.data) {
    for (int64_t part = member; part < pass.from.parts; part += 1 << geometry.team_bits()) {
      R::merge(state, load_state<State>(pass.from, part * pass.outputs + output));
    }
  } else if (active) {
    OutputTerms terms;
    if (pass.segments.step == SegmentStep::kNone) {
      terms = dense_terms(problem, geometry, output);
    } else {
      const SegmentShare share = share_of(pass.segments, problem.plan.kept.count, output);
      terms = segment_terms<R>(state, problem, pass, share);
      result = share.segment * problem.plan.kept.count + share.column;
    }
    fold_terms<R>(state, problem, geometry, terms, split);
  }
  merge_team<R>(state, geometry);

  const bool leads = active && member == 0;
  if (pass.to.data) {
    if (leads) store_state(pass.to, split * pass.outputs + output, state);
    return;
  }
  const bool undecided = leads && !finish<R>(state, problem, geometry, result);
  if (pass.undecided) {
    if (leads) pass.undecided[output] = undecided;
  } else if constexpr (!std::is_void_v<typename R::SlowPath>) {
    if (!__syncthreads_or(undecided)) return;
    shared_word(0, threadIdx.x) = undecided;
    __syncthreads();
    const bool redo = shared_word(0, threadIdx.x - (member << geometry.column_bits));
    __syncthreads();
    redo_output<typename R::SlowPath>(problem, pass, output, redo);
  }
}

// Reducers of 32-bit terms get by on 64 registers, which lets two blocks share a multiprocessor.
template <class R>
__global__ void __launch_bounds__(kMaxThreads, sizeof(typename R::Input) == 4 ? 2 : 1)
    reduce_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  const Geometry& geometry = pass.geometry;
  for (int64_t work = blockIdx.x; work < geometry.tiles * geometry.splits; work += gridDim.x) {
    const int64_t split = geometry.splits == 1 ? 0 : work / geometry.tiles;
    const int64_t output = geometry.output(work - split * geometry.tiles, threadIdx.x);
    const bool of_segments = pass.segments.step != SegmentStep::kNone;
    const bool active = output < pass.outputs &&
                        (of_segments ? has_segment_work(pass, problem.plan.kept.count, output)
                                     : !pass.only || pass.only[output]);
    if ((pass.only || of_segments) && !__syncthreads_or(active)) continue;
    run_output<R>(problem, pass, output, split, active);
  }
}

}  // namespace jaxreduce::cuda
