// The terms of a segment. A team takes a segment of up to `piece_rows` rows whole. Longer ones are
// cut wherever their places cross a multiple of that, and an earlier pass folds the pieces. Between
// two such cuts lie at most two pieces: one holds the first place, and the other the last.
#pragma once

#include "cuda/fold.cuh"
#include "cuda/store.cuh"

namespace jaxreduce::cuda {

struct Places {
  int64_t begin = 0;
  int64_t end = 0;
};

__device__ __forceinline__ Places places_of_segment(const Grouping& grouping, int64_t segment) {
  return {grouping.starts[segment], grouping.starts[segment + 1]};
}

__device__ __forceinline__ Places places_of_piece(const SegmentPass& pass, int64_t piece) {
  const Grouping& grouping = pass.grouping;
  const int64_t begin = piece / 2 * pass.piece_rows;
  const int64_t end = lesser_of(begin + pass.piece_rows, grouping.rows);
  const uint32_t key = grouping.keys[piece % 2 ? end - 1 : begin];
  if (key == 0 || key > grouping.segments || (piece % 2 && key == grouping.keys[begin])) return {};
  const Places whole = places_of_segment(grouping, key - 1);
  if (whole.end - whole.begin <= pass.piece_rows) return {};
  return {greater_of(whole.begin, begin), lesser_of(whole.end, end)};
}

// Merges the pieces of a long segment and returns nothing, or else returns the rows to fold.
// A fallback has no pieces.
template <class R>
__device__ __forceinline__ OutputTerms segment_terms(typename R::State& state,
                                                     const Problem& problem, const Pass& pass,
                                                     int64_t output, bool has_pieces) {
  const SegmentPass& segments = pass.segments;
  const int64_t width = problem.plan.kept.count, index = divide(output, width);
  const int64_t column = output - index * width;
  Places places =
      pass.to.data ? places_of_piece(segments, index) : places_of_segment(segments.grouping, index);
  if (!pass.to.data && has_pieces && places.end - places.begin > segments.piece_rows) {
    const Geometry& geometry = pass.geometry;
    for (int64_t cut = places.begin / segments.piece_rows + geometry.member(threadIdx.x);
         cut * segments.piece_rows < places.end; cut += 1 << geometry.team_bits()) {
      const int64_t piece = 2 * cut + (places.begin > cut * segments.piece_rows);
      R::merge(state, load_state<typename R::State>(segments.pieces, piece * width + column));
    }
    places = {};
  }
  const int64_t length = places.end - places.begin;
  return {problem.plan.kept.locate(column), length, ceil_div(length, pass.geometry.chunk_terms()),
          segments.grouping.order + places.begin};
}

}  // namespace jaxreduce::cuda
