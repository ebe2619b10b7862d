// Launch tuning. No result that promises the same bits depends on it, and all keep their bounds.
// The values are reasoned from an H100's latency and bandwidth; none has been tuned by measurement.
#pragma once

#include <cstdint>

namespace jaxreduce::cuda {

inline constexpr int kWarpBits = 5;
inline constexpr int kMaxThreads = 512;

// What a thread loads before it folds. With 1024 threads resident, a multiprocessor then has 64 KiB
// in flight, which is enough to cover the latency of memory.
inline constexpr int kBytesPerThread = 64;

struct Tuning {
  // A block has 2^thread_bits threads: from one warp to kMaxThreads.
  int thread_bits = 9;
  // Up to 2^column_bits neighbouring columns share a block.
  int column_bits = 6;
  // Outputs get more threads, and then more blocks, until there are this many blocks.
  int64_t enough_blocks = 1024;
  // Where there are enough outputs, a thread gets this many loads before it must merge.
  int64_t loads_per_thread = 8;
  // Splitting costs further launches, so each thread of a split gets at least this many loads.
  int64_t loads_per_split = 8;
  // A segment of more rows than this is cut into pieces.
  int64_t piece_rows = 4096;
  // Blocks beyond these take their work in turns.
  int64_t max_blocks = 1 << 16;
};

}  // namespace jaxreduce::cuda
