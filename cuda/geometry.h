// Which thread takes which terms. One scheme covers every kind of shape:
//
//   thread = [ outer output | crew | lane | column ]       (bit fields of its index in the block)
//
// The threads that differ only in crew and lane are an output's team. The innermost reduced axis is
// cut into chunks; a crew takes a chunk at a time, and its lanes take the chunk's packets in turn.
//
//   short rows    no crews and few lanes, so a warp holds several rows
//   long rows     32 lanes, and up to a block of crews
//   one output    the same, with its chunks split over many blocks
//   columns       neighbouring threads take neighbouring outputs, and so load neighbouring terms
//   interleaved   crews take different runs of the innermost axis
#pragma once

#include "core/problem.h"
#include "cuda/tuning.h"

namespace jaxreduce::cuda {

struct Geometry {
  int thread_bits;
  int column_bits = 0;
  int lane_bits = 0;
  int crew_bits = 0;
  int packet_bits = 0;  // a packet is 16 aligned bytes of the first operand, or one element
  int terms_per_load = 1;
  int64_t chunks_per_run = 1;
  int64_t chunks = 0;  // of one output
  int64_t tiles = 0;   // of outputs; a block takes one split of one tile at a time
  int64_t splits = 1;

  JR_INLINE int team_bits() const { return lane_bits + crew_bits; }
  JR_INLINE int64_t tile_outputs() const { return int64_t{1} << (thread_bits - team_bits()); }
  JR_INLINE int64_t chunk_terms() const { return int64_t{terms_per_load} << lane_bits; }

  JR_INLINE int member(int thread) const {
    return (thread >> column_bits) & ((1 << team_bits()) - 1);
  }
  JR_INLINE int64_t output(int64_t tile, int thread) const {
    const int outer = thread >> (column_bits + team_bits());
    return tile * tile_outputs() + (outer << column_bits) + (thread & ((1 << column_bits) - 1));
  }

  // How far the term in a thread's `slot` lies past that in its slot 0.
  JR_INLINE int slot_distance(int slot) const {
    return (slot >> packet_bits << (packet_bits + lane_bits)) + (slot & ((1 << packet_bits) - 1));
  }
};

// For reading the terms of `outputs` outputs in at most `max_splits` splits.
Geometry term_geometry(const Problem& problem, int64_t outputs, int terms_per_load,
                       int64_t max_splits, const Tuning& tuning);

// For `outputs` outputs of ragged rows, of which each has about `rows`.
Geometry segment_geometry(int64_t outputs, int64_t width, int64_t rows, int terms_per_load,
                          const Tuning& tuning);

// For merging `parts` states for each of `outputs` outputs.
Geometry state_geometry(int64_t outputs, int64_t parts, const Tuning& tuning);

}  // namespace jaxreduce::cuda
