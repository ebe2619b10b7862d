// The terms of a segment. A team takes a short segment whole. A long one, of more than `piece_rows`
// rows, is cut wherever its places cross a multiple of that. The stretch between two such cuts
// holds at most two pieces, one with its first place and one with its last, and at most one long
// segment starts in it.
#pragma once

#include "cuda/fold.cuh"
#include "cuda/store.cuh"

namespace jaxreduce::cuda {

// What one output of a pass stands for.
struct SegmentShare {
  int64_t segment = -1;  // if it stands for nothing
  int64_t column = 0;
  int64_t begin = 0;  // places
  int64_t end = 0;
};

__device__ inline __attribute__((noinline)) SegmentShare share_of(const SegmentPass& pass,
                                                                  int64_t width, int64_t output) {
  const Grouping& grouping = pass.grouping;
  const int64_t index = divide(output, width), column = output - index * width;
  const auto whole = [&](int64_t segment) JR_LAMBDA {
    return SegmentShare{segment, column, grouping.starts[segment], grouping.starts[segment + 1]};
  };
  if (pass.step == SegmentStep::kShort) {
    const SegmentShare share = whole(index);
    return share.end - share.begin <= pass.piece_rows ? share : SegmentShare{};
  }

  const bool is_piece = pass.step == SegmentStep::kPieces, holds_first = is_piece && index % 2 == 0;
  const int64_t begin = (is_piece ? index / 2 : index) * pass.piece_rows;
  const int64_t end = lesser_of(begin + pass.piece_rows, grouping.rows);
  const uint32_t key = grouping.keys[holds_first ? begin : end - 1];
  if (key == 0 || key > grouping.segments) return {};
  const SegmentShare share = whole(key - 1);
  if (share.end - share.begin <= pass.piece_rows) return {};
  if (!is_piece) return share.begin >= begin ? share : SegmentShare{};
  if (!holds_first && share.begin <= begin) return {};
  return {share.segment, column, greater_of(share.begin, begin), lesser_of(share.end, end)};
}

// A long segment's flags go by the stretch in which it starts.
__device__ __forceinline__ bool has_segment_work(const Pass& pass, int64_t width, int64_t output) {
  const SegmentPass& segments = pass.segments;
  const SegmentShare share = share_of(segments, width, output);
  if (share.segment < 0 || !pass.only) return share.segment >= 0;
  const int64_t stretch = divide(segments.grouping.starts[share.segment], segments.piece_rows);
  return pass.only[stretch * width + share.column];
}

// Merges the pieces of a long segment and returns nothing, or else returns the rows to fold.
template <class R>
__device__ __forceinline__ OutputTerms segment_terms(typename R::State& state,
                                                     const Problem& problem, const Pass& pass,
                                                     const SegmentShare& share) {
  const SegmentPass& segments = pass.segments;
  const Geometry& geometry = pass.geometry;
  if (segments.step != SegmentStep::kLong) {
    const int64_t length = share.end - share.begin;
    return {problem.plan.kept.locate(share.column), length,
            ceil_div(length, geometry.chunk_terms()), segments.grouping.order + share.begin};
  }
  for (int64_t stretch = divide(share.begin, segments.piece_rows) + geometry.member(threadIdx.x);
       stretch * segments.piece_rows < share.end; stretch += 1 << geometry.team_bits()) {
    const int64_t piece = 2 * stretch + (share.begin > stretch * segments.piece_rows);
    R::merge(state, load_state<typename R::State>(segments.pieces,
                                                  piece * problem.plan.kept.count + share.column));
  }
  return {};
}

}  // namespace jaxreduce::cuda
