// Walks a thread's share of one output's terms.
#pragma once

#include "cuda/load.cuh"

namespace jaxreduce::cuda {

// Which of a thread's slots hold a term, if slot 0 is at `first` in a run of `length`.
template <int kCount>
__device__ __forceinline__ uint32_t present_slots(const Geometry& geometry, int64_t first,
                                                  int64_t length) {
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

// The terms of one output.
struct OutputTerms {
  Offsets origin = {};
  int64_t run_length = 0;
  int64_t chunks = 0;
  const uint32_t* row_order = nullptr;  // if given, the rows that the one run goes over
};

template <class R>
__device__ __forceinline__ void fold_terms(typename R::State& state, const Problem& problem,
                                           const Geometry& geometry, const OutputTerms& all,
                                           int64_t split) {
  const Axes& reduced = problem.plan.reduced;
  const Offsets& stride = reduced.last().stride;
  const Operand& operand = problem.operands[kFirst];
  const uint64_t base = reinterpret_cast<uintptr_t>(operand.data) / size_of(operand.dtype);
  const int member = geometry.member(threadIdx.x);
  const int lane = member & ((1 << geometry.lane_bits) - 1);

  // Splits take the chunks in turn, so that the blocks at work read neighbouring memory.
  const int64_t first_chunk = (split << geometry.crew_bits) + (member >> geometry.lane_bits);
  for (int64_t chunk = first_chunk; chunk < all.chunks;
       chunk += geometry.splits << geometry.crew_bits) {
    const int64_t run = reduced.rank == 1 ? 0 : divide(chunk, geometry.chunks_per_run);
    const Offsets start = all.origin + reduced.locate(run, reduced.rank - 1);
    // Packets are aligned in memory, so the first of a misaligned run starts before the run does.
    const int64_t misalignment = (base + start[kFirst]) & ((1 << geometry.packet_bits) - 1);
    const int64_t first = (chunk - run * geometry.chunks_per_run) * geometry.chunk_terms() +
                          (lane << geometry.packet_bits) - misalignment;
    const uint32_t present = present_slots<Terms<R>::kCount>(geometry, first, all.run_length);
    if (present == 0) continue;
    Terms<R> terms{geometry, run * all.run_length + first};
    const uint32_t* const rows = all.row_order ? all.row_order + first : nullptr;
    terms.load(problem, rows ? start : start + stride * first, stride, rows, present);
    R::fold(state, Block(terms), problem.options);
  }
}

}  // namespace jaxreduce::cuda
