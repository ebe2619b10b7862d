// Totals for the process, by which tests and benchmarks see which paths ran.
#pragma once

#include <atomic>
#include <cstdint>

namespace jaxreduce::cpu {

struct Counters {
  std::atomic<int64_t> calls;  // but for the tiny ones
  std::atomic<int64_t> tiny;
  std::atomic<int64_t> tasks;         // that were offered to other threads
  std::atomic<int64_t> redone;        // outputs that took the slow path
  std::atomic<int64_t> retried;       // outputs that took a second try
  std::atomic<int64_t> streamed;      // calls that read several distant places in turn
  std::atomic<int64_t> tables;        // calls with unsorted ids that needed no sort
  std::atomic<int64_t> small;         // matrix products that gave each small one a lane
  std::atomic<int64_t> tiles;         // of matrix products
  std::atomic<int64_t> stopped;       // walks that ended early, since the result was known
  std::atomic<int64_t> largest_heap;  // the most bytes of scratch that one call held

  void note_heap(int64_t bytes) {
    int64_t seen = largest_heap.load();
    while (seen < bytes && !largest_heap.compare_exchange_weak(seen, bytes)) {
    }
  }
};
inline Counters counters;

}  // namespace jaxreduce::cpu
