// Walks a thread's share of a bundle's terms.
#pragma once

#include "cuda/batch.cuh"
#include "cuda/share.cuh"

namespace jaxreduce::cuda {

__device__ __forceinline__ uint32_t low_bits(int count) {
  return uint32_t((uint64_t{1} << count) - 1);
}

// The slots that hold a term, if slot 0 is at `first` in a run of `length`.
template <class Shape>
__device__ __forceinline__ uint32_t present_slots(const Walk& walk, int64_t first, int64_t length) {
  if (first >= 0 && first + walk.reach < length) return low_bits(Shape::kSlots);
  constexpr int kPacketBits = Shape::kPacket / 2;
  const int left = int(lesser_of(greater_of(length - first, int64_t{0}), int64_t{1} << 20));
  const int group_bits = kPacketBits + walk.lane_bits;
  const int in_last =
      ((left & ((1 << group_bits) - 1)) + (1 << walk.step_bits) - 1) >> walk.step_bits;
  const int terms = (left >> group_bits << kPacketBits) + lesser_of(in_last, Shape::kPacket);
  const uint32_t present = low_bits(lesser_of(terms, Shape::kDepth) * Shape::kWidth);
  return Shape::kWidth == 1 && first < 0 ? present & ~low_bits(int(-first)) : present;
}

// The terms of a bundle's first output.
struct OutputTerms {
  Offsets origin = {};
  int64_t run_length = 0;
  int64_t chunks = 0;
  const uint32_t* rows = nullptr;  // if given, the rows that the one run goes over
};

template <class Shape>
__device__ __forceinline__ OutputTerms terms_of(const Problem& problem, const Pass& pass,
                                                const Walk& walk, const Share& share) {
  const Plan& plan = problem.plan;
  if (share.outputs == 0) return {};
  if (problem.by_segment) {
    const uint32_t* const order = pass.grouping.order_unless_sorted();
    const uint32_t length = share.end - share.begin;
    const int64_t offset = plan.kept.axis[0].stride[kFirst] * share.column +
                           (order ? 0 : walk.stride[kFirst] * share.begin);
    const uint32_t batches = (length + walk.misalignment + Shape::kDepth - 1) / Shape::kDepth;
    return {{{offset, offset, 0}},
            length,
            (batches + (1 << walk.lane_bits) - 1) >> walk.lane_bits,
            order ? order + share.begin : nullptr};
  }
  // A page or a list may name outputs that do not exist. They have no terms.
  const StateExchange& exchange = problem.exchange;
  int64_t output = share.result;
  if (problem.stage == Stage::kPartial) {
    output = exchange.list ? exchange.list[output] : output + exchange.page_start(plan.kept.count);
    if (output < 0 || output >= plan.kept.count) return {};
  }
  return {pass.kept.locate(plan.kept, output, plan.kept.rank), walk.run_length, walk.chunks};
}

template <class R, class Shape>
__device__ __forceinline__ void fold_terms(typename R::State (&states)[Shape::kWidth],
                                           const Problem& problem, const Pass& pass,
                                           const Walk& walk, const Share& share) {
  const Geometry& geometry = pass.geometry;
  const Axes& reduced = problem.plan.reduced;
  const OutputTerms all = terms_of<Shape>(problem, pass, walk, share);
  const int member = geometry.member(threadIdx.x);
  const int lane = member & ((1 << walk.lane_bits) - 1);
  const int lane_start = walk.packets == Packets::kAlong ? lane * Shape::kPacket : lane;
  const uint32_t existing = low_bits(share.outputs) * (~0u / low_bits(Shape::kWidth));

  // Splits take the chunks in turn, so that the blocks at work read neighbouring memory.
  const int first_chunk = (blockIdx.y << geometry.crew_bits) + (member >> walk.lane_bits);
  for (int64_t chunk = first_chunk; chunk < all.chunks; chunk += gridDim.y << geometry.crew_bits) {
    Offsets start = all.origin;
    int64_t in_run = chunk, position = 0;
    if (reduced.rank > 1) {
      const int64_t run = walk.to_run.divide(chunk);
      start = start + pass.reduced.locate(reduced, run, reduced.rank - 1);
      in_run -= run * walk.chunks_per_run;
      position = run * all.run_length;
    }
    const int misalignment = Shape::kWidth == 1 ? start[kFirst] & walk.misalignment : 0;
    const int64_t first = (in_run * Shape::kDepth << walk.lane_bits) + (lane_start - misalignment);
    const uint32_t present = present_slots<Shape>(walk, first, all.run_length) & existing;
    if (present == 0) continue;

    Batch<R, Shape> batch{walk, position + first};
    batch.load(problem, all.rows ? start : start + walk.stride * first,
               all.rows ? all.rows + first : nullptr, present);
    JR_UNROLL
    for (int output = 0; output < Shape::kWidth; ++output)
      R::fold(states[output], Block(batch, output), problem.options);
  }
}

}  // namespace jaxreduce::cuda
