// The one kernel. See geometry.h for who does what, and driver.cc for the passes of a call.
#pragma once

#include "cuda/load.cuh"
#include "cuda/team.cuh"

namespace jaxreduce::cuda {

// Which of a thread's slots hold a term, if slot 0 is at `first` in a run of `length`.
template <int kCount>
__device__ __forceinline__ uint32_t present_slots(const Geometry& geometry, int64_t first, int64_t length) {
  if (first >= 0 && first + geometry.slot_distance(kCount - 1) < length) return (1u << kCount) - 1;
  const int start = int(lesser_of(first, int64_t{0}));
  const int left = int(lesser_of(length - first, int64_t{1} << 20));
  uint32_t present = 0;
  JR_UNROLL
  for (int slot = 0; slot < kCount; ++slot) {
    const int distance = geometry.slot_distance(slot);
    present |= uint32_t{start + distance >= 0 && distance < left} << slot;
  }
  return present;
}

template <class R>
__device__ __forceinline__ void fold_terms(typename R::State& state, const Problem& problem,
                                           const Geometry& geometry, int64_t output, int64_t split) {
  const Axes& reduced = problem.plan.reduced;
  const Axis& inner = reduced.last();
  const Offsets origin = problem.plan.kept.locate(output);
  const Operand& operand = problem.operands[kFirst];
  const uint64_t base = reinterpret_cast<uintptr_t>(operand.data) / size_of(operand.dtype);
  const int member = geometry.member(threadIdx.x);
  const int lane = member & ((1 << geometry.lane_bits) - 1);

  // Splits take the chunks in turn, so that the blocks at work read neighbouring memory.
  const int64_t first_chunk = (split << geometry.crew_bits) + (member >> geometry.lane_bits);
  for (int64_t chunk = first_chunk; chunk < geometry.chunks; chunk += geometry.splits << geometry.crew_bits) {
    const int64_t run = reduced.rank == 1 ? 0 : chunk / geometry.chunks_per_run;
    const Offsets start = origin + reduced.locate(run, reduced.rank - 1);
    // Packets are aligned in memory, so the first of a misaligned run starts before the run does.
    const int64_t misalignment = (base + start[kFirst]) & ((1 << geometry.packet_bits) - 1);
    const int64_t first = (chunk - run * geometry.chunks_per_run) * geometry.chunk_terms() +
                          (lane << geometry.packet_bits) - misalignment;
    const uint32_t present = present_slots<Terms<R>::kCount>(geometry, first, inner.size);
    if (present == 0) continue;
    Terms<R> terms{geometry, run * inner.size + first};
    terms.load(problem, start + inner.stride * first, inner.stride, present);
    R::fold(state, Block(terms), problem.options);
  }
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
__device__ __attribute__((noinline)) void run_output_apart(const Problem& problem, const Pass& pass,
                                                           int64_t output, int64_t split, bool active) {
  run_output<R>(problem, pass, output, split, active);
}

// All the threads of a block call this together. Those that are not `active` have no output.
template <class R>
__device__ __forceinline__ void run_output(const Problem& problem, const Pass& pass, int64_t output,
                                           int64_t split, bool active) {
  using State = typename R::State;
  const Geometry& geometry = pass.geometry;
  const int member = geometry.member(threadIdx.x);

  State state = R::identity();
  if (active && pass.from.data) {
    for (int64_t part = member; part < pass.from.parts; part += 1 << geometry.team_bits()) {
      R::merge(state, load_state<State>(pass.from, part * pass.outputs + output));
    }
  } else if (active) {
    const int64_t outputs = problem.plan.kept.count;
    const int64_t index = output + (problem.exchange.window ? problem.exchange.window_start(outputs) : 0);
    if (index < outputs) fold_terms<R>(state, problem, geometry, index, split);
  }
  merge_team<R>(state, geometry);

  const bool leads = active && member == 0;
  if (pass.to.data) {
    if (leads) store_state(pass.to, split * pass.outputs + output, state);
    return;
  }
  const bool undecided = leads && !finish<R>(state, problem, geometry, output);
  if (pass.undecided) {
    if (leads) pass.undecided[output] = undecided;
  } else if constexpr (!std::is_void_v<typename R::Fallback>) {
    if (!__syncthreads_or(undecided)) return;
    shared_word(0, threadIdx.x) = undecided;
    __syncthreads();
    const bool redo = shared_word(0, threadIdx.x - (member << geometry.column_bits));
    __syncthreads();
    run_output_apart<typename R::Fallback>(problem, pass, output, 0, redo);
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
    const bool active = output < pass.outputs && (!pass.only || pass.only[output]);
    if (pass.only && !__syncthreads_or(active)) continue;
    run_output<R>(problem, pass, output, split, active);
  }
}

}  // namespace jaxreduce::cuda
