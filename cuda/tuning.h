// Launch tuning. No result that promises the same bits depends on it, and all keep their bounds.
// The values are reasoned from an H100's latency and bandwidth; none has been tuned by measurement.
#pragma once

#include <cstdint>

namespace jaxreduce::cuda {

inline constexpr int kWarpBits = 5;
inline constexpr int kMaxThreads = 256;
// This leaves a thread 128 registers. With 80, it spills.
inline constexpr int kBlocksPerMultiprocessor = 2;

// The registers that a thread fills before it folds. Terms in half precision take half as much
// memory, so a thread then has 64 bytes in flight, and a multiprocessor at least 32 KiB.
inline constexpr int kBatchBytes = 128;
// The slow path is bound by its arithmetic, and its code is long.
inline constexpr int kSlowBatchDepth = 8;
// Segments with no more rows than this, on average, are taken in groups.
inline constexpr int kSparseBatchDepth = 4;
inline constexpr int kLargestGroup = 16;
// Each tier of segments is for those about this many times as long as the longest of the last.
inline constexpr int kTierRatio = 16;
// The states of a multi-output bundle must fit in the registers that its batch leaves.
inline constexpr int kBundleStateBytes = 128;
// Neighbouring threads read this much of one run together: a line of the cache.
inline constexpr int kLineBytes = 128;
// Of dynamic shared memory. With a team's own, it fits every card, and twice on an H100.
inline constexpr int kMostSharedBytes = 80 << 10;

struct Tuning {
  // A block has 2^thread_bits threads: from one warp to kMaxThreads.
  int thread_bits = 8;
  // Up to 2^column_bits neighbouring bundles of columns share a block.
  int column_bits = 5;
  // Outputs get more threads, and then more blocks, until there are this many blocks. It is six
  // waves on 132 multiprocessors.
  int64_t enough_blocks = 1584;
  // Where there are enough outputs, a thread gets this many batches before it must merge.
  int64_t loads_per_thread = 8;
  // Splitting costs further launches, so each thread of a split gets at least this many batches.
  int64_t loads_per_split = 4;
  // A segment of more rows than this is cut into pieces.
  int64_t piece_rows = 4096;
  // Blocks beyond these take their work in turns.
  int64_t max_blocks = 1 << 16;
};

}  // namespace jaxreduce::cuda
