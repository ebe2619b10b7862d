// Runs a problem: it deals tiles to threads, and gives undecided outputs to the fallback.
#pragma once

#include <atomic>

#include "cpu/kernel.h"
#include "cpu/threads.h"

namespace jaxreduce::cpu {

// Totals for the process, by which tests and benchmarks see which paths ran.
struct Counters {
  std::atomic<int64_t> calls;
  std::atomic<int64_t> tasks;         // that were offered to other threads
  std::atomic<int64_t> redone;        // outputs that a fallback ran
  std::atomic<int64_t> largest_heap;  // the most bytes of scratch that one call held

  void note_heap(int64_t bytes);
};
extern Counters counters;

void run(const Problem& problem, const Kernel& kernel, const Staging& staging, Threads& threads);

// The two steps of `run` for a whole problem.
void prefer_huge_results(const Problem& problem, int64_t outputs);
void run_outputs(const Problem& problem, const Kernel& kernel, const Staging& staging,
                 Threads& threads);

}  // namespace jaxreduce::cpu
