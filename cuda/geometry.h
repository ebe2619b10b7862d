// Which thread takes which terms. One scheme covers every kind of shape:
//
//   thread = [ outer bundle | crew | lane | column ]       (bit fields of its index in the block)
//
// A bundle is the outputs that one thread works on: a single output, or a few from one
// row of outputs. The threads that differ only in crew and lane are a bundle's team.
// The innermost reduced axis is cut into chunks. A crew takes a chunk at a time, and each of its
// lanes loads one batch of it. A packet is four neighbouring elements (two for a reducer of 64-bit
// terms), which one instruction loads.
//
//   short rows    multi-output bundles, no crews and few lanes, so a warp holds many rows
//   long rows     single-output bundles, packets along the row, and up to a block of crews
//   one output    the same, with its chunks split over many blocks
//   columns       multi-output bundles, with packets across their outputs, unless misaligned
//   interleaved   crews take different runs of the innermost axis
#pragma once

#include "core/problem.h"
#include "cuda/divisor.h"
#include "cuda/tuning.h"

namespace jaxreduce::cuda {

// What a thread loads before it folds: `depth` terms for each of `width` outputs.
struct BatchShape {
  int width;
  int depth;
  int packet;
};

// The same, known when compiling. A slot is the place of one term in a batch.
template <int kWidthValue, int kDepthValue, int kPacketValue>
struct FixedShape {
  static constexpr int kWidth = kWidthValue, kDepth = kDepthValue, kPacket = kPacketValue;
  static constexpr int kSlots = kWidth * kDepth;
  static constexpr BatchShape kValue = {kWidth, kDepth, kPacket};

  JR_INLINE static constexpr int slot(int output, int term) { return term * kWidth + output; }
};

// A kernel is compiled for both. `multiple` is `single` again where the states are too large.
struct BatchShapes {
  BatchShape single;
  BatchShape multiple;
};

enum class Packets {
  kNone,
  kAlong,   // a packet holds terms of one output
  kAcross,  // a packet holds one term of each output of a bundle
};

struct Geometry {
  int thread_bits;
  int column_bits = 0;
  int lane_bits = 0;
  int crew_bits = 0;
  BatchShape batch = {1, 1, 1};
  Packets packets = Packets::kNone;

  int64_t columns = 0;  // the outputs in a row
  int64_t bundles_per_row = 0;
  Divisor to_row = {};  // divides by that
  int64_t spacing = 1;  // between the outputs of a bundle
  int64_t splits = 1;   // blocks that share the terms of a bundle

  JR_INLINE int team_bits() const { return lane_bits + crew_bits; }
  // A tile is the bundles that a block takes at once.
  JR_INLINE int tile_bits() const { return thread_bits - team_bits(); }
  JR_INLINE int64_t tiles(int64_t rows) const {
    return (rows * bundles_per_row + (1 << tile_bits()) - 1) >> tile_bits();
  }

  JR_INLINE int member(int thread) const {
    return (thread >> column_bits) & ((1 << team_bits()) - 1);
  }
  JR_INLINE int bundle_in_tile(int thread) const {
    const int outer = thread >> (column_bits + team_bits());
    return (outer << column_bits) + (thread & ((1 << column_bits) - 1));
  }
};

// How batches of one shape cover the terms of an output.
struct Walk {
  Packets packets = Packets::kNone;
  int lane_bits = 0;
  int step_bits = 0;     // how far apart a lane's terms lie, within a group of a packet's size
  int reach = 0;         // from a lane's first term to its last
  int misalignment = 0;  // the most by which a run's first packet starts before the run
  int64_t run_length = 0;
  int64_t chunks = 0;  // of one output
  int64_t chunks_per_run = 1;
  Divisor to_run = {};  // divides by that

  Offsets stride = {};  // of a run
  struct Reading {
    const char* data = nullptr;
    int bytes = 0;  // of an element
    int needs_converting = false;
    // Distances in bytes. A lane's terms come in groups of a packet's size.
    int64_t along = 0;          // between the terms of a run
    int64_t to_next_term = 0;   // of a lane, within a group
    int64_t to_next_group = 0;  // from the last term of one
    int64_t across = 0;         // between the outputs of a bundle
    // The last offset from which a batch of packets stays inside the operand. By default there is
    // none, not even a negative one: a batch may start before its run.
    int64_t last_packed = INT64_MIN;
  } operands[kRoles] = {};

  // How far a lane's term lies past its first.
  JR_INLINE int distance(unsigned term, unsigned packet) const {
    return (term / packet * packet << lane_bits) + (term % packet << step_bits);
  }
};

// For reading the terms of `outputs` outputs in at most `max_splits` splits.
Geometry term_geometry(const Problem& problem, int64_t outputs, const BatchShapes& shapes,
                       int64_t max_splits, const Tuning& tuning);

// For segments that have about `rows` rows each.
Geometry segment_geometry(const Problem& problem, int64_t rows, bool sorted,
                          const BatchShapes& shapes, const Tuning& tuning);

// For merging `parts` states for each output, in rows of `columns` outputs.
Geometry state_geometry(int64_t columns, int64_t parts, const Tuning& tuning);

// `batch` is that of the geometry, or that of the slow path which redoes one of its outputs.
Walk walk_for(const Problem& problem, const Geometry& geometry, const BatchShape& batch,
              DType input);

}  // namespace jaxreduce::cuda
