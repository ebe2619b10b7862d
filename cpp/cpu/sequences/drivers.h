// Deals records and sequences to threads.
#pragma once

#include "core/records.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

// Waking a thread takes as long as working on this many elements.
inline constexpr int64_t kTaskElements = 1 << 16;

struct alignas(64) CacheLine {
  char bytes[64];
};

// Each problem of core/records.h and core/sequences.h specialises this, in a file of its own.
template <class Checked>
void run(const Checked& problem, const InstructionSet& set, Threads& threads);

// Calls task(begin, end) for ranges of at most `size` that cover `count` things.
template <class Task>
void run_in_ranges(Threads& threads, int64_t count, int64_t size, Task task) {
  threads.run(ceil_div(count, size),
              [&](int64_t i) { task(i * size, std::min((i + 1) * size, count)); });
}

}  // namespace jaxreduce::cpu
