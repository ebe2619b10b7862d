// The boundary between the driver, which is compiled once, and the vector code, which is compiled
// for each instruction set. Only plain data and function pointers cross it.
#pragma once

#include <cstddef>

#include "core/registry.h"

namespace jaxreduce::cpu {

inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxStepsAtOnce = 64;
inline constexpr int32_t kZeroLanes[kMaxLanes] = {};

// The states of many lanes. Each word of a state has a plane of its own, so that a vector of states
// can start at any lane.
struct States {
  char* data;
  ptrdiff_t plane;  // bytes
};

// Vectors of terms, at data + step * step_bytes + group * group_bytes.
struct Stream {
  const char* data = nullptr;
  ptrdiff_t step_bytes = 0;
  ptrdiff_t group_bytes = 0;
  ptrdiff_t prefetch_bytes = 0;
};

// What one fold takes: `steps` terms for each of `groups` vectors of states.
struct Panel {
  Stream streams[kRoles];  // the mask, if any, as int32s
  int steps = 0;
  int groups = 0;
  int turn = INT32_MAX;  // the most steps that a group takes before the next has its turn
  int state_pitch = 1;   // vectors from one group's states to the next's
  bool fresh = false;    // the states hold nothing yet
  bool skip_nan = false;
  DType stored =
      DType::kF64;       // if it is one of the kernel's narrow dtypes, the first operand has it
  bool in_rows = false;  // each lane's terms lie together, and the kernel is to transpose them

  // A term stands at position + step * position_step + lane_positions[group * pitch + lane].
  int64_t position = 0;
  int64_t position_step = 0;
  const int32_t* lane_positions = kZeroLanes;
  int lane_positions_pitch = 0;
};

// Where a kernel writes: whole vectors of each output, and for each group a bit for each lane that
// is undecided.
struct Targets {
  char* outputs[Problem::kMaxResults];
  int output_count;
  int lanes;
  uint16_t* undecided;
};

enum class FloatMode : uint8_t {
  kNearest,
  kUpward,
  kFlushing,  // to nearest, and subnormal results may become 0
};

struct Staging;

struct Kernel : ReducerInfo {
  const Staging* staging;  // of the instruction set that it was compiled for
  int word_bytes;
  int min_block;
  FloatMode mode;          // in which fold, merge and reduce must be called
  uint32_t narrow_dtypes;  // a bit for each that it widens itself, if it is unmasked
  const Kernel* second_try;
  void (*clear)(States states, int groups);
  void (*fold)(States states, const Panel& panel, const Options& options);
  void (*merge)(States into, States from, int groups);
  // Returns whether any lane is undecided.
  bool (*finish)(States states, const Options& options, const Targets& targets);
  // Folds and finishes outputs of up to kMaxStepsAtOnce terms, with no states in memory. It may be
  // null.
  bool (*reduce)(const Panel& panel, const Options& options, const Targets& targets);
  // How many of the first `lanes` states no later term can change. It may be null.
  int (*count_settled)(States states, int lanes, const Options& options);

  // Whether it is a slow path. Such a state is long, and each block is read several times.
  bool adds_in_fixed_point() const { return min_block == kMaxStepsAtOnce; }
};

// `runs` runs of `length` elements each.
struct Runs {
  const char* data;
  ptrdiff_t pitch;  // bytes from one run to the next
  int runs;
  int length;
  ptrdiff_t prefetch_bytes = 0;
  const int32_t* starts = nullptr;  // if given to `transpose`, run r is at starts[r] * pitch
};

// For each of `runs` runs, `count` pieces. Piece i of run r starts offsets[i] elements past
// data + r * pitch, or i elements if there are no offsets.
struct PieceRuns {
  const char* data;
  ptrdiff_t pitch;
  int runs;
  const int64_t* offsets;
  int count;
  int bytes;  // of a piece
  ptrdiff_t element_bytes;
  bool may_overread = false;  // by less than a vector, if there are no offsets
};

// What moves terms into the shape and type that a fold takes, and results out of it.
struct Staging {
  int lanes;  // a power of two
  // Pads each run with zeros to whole vectors.
  void (*convert)(const Runs& from, DType from_type, char* to, DType to_type, bool truth);
  // Each run becomes a lane, and the last fills up its vector. Reads up to 15 bytes past each run.
  void (*transpose)(const Runs& from, int element_bytes, char* to, ptrdiff_t to_pitch);
  void (*store)(const char* from, DType from_type, char* to, DType to_type, int count);
  // It may write less than a vector past the end.
  void (*copy_pieces)(const PieceRuns& from, char* to);

  // Writes the segment_key of each id.
  void (*make_keys)(const char* ids, DType type, int count, int64_t segments, uint32_t* keys);
  bool (*ids_ascend)(const char* ids, DType type, int count);

  // Division is too slow for how often these are needed.
  JR_INLINE int64_t padded(int64_t count) const { return (count + lanes - 1) & -int64_t{lanes}; }
  JR_INLINE int groups(int64_t count) const { return padded(count) >> __builtin_ctz(lanes); }
};

}  // namespace jaxreduce::cpu
