// Large buffers.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>

namespace jaxreduce::cpu {

// A large buffer is usually fresh from the system, and faulting it in by small pages takes longer
// than computing what goes into it.
inline void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kPage = 2 << 20;
  const int64_t address = reinterpret_cast<intptr_t>(data), begin = (address + kPage - 1) & -kPage;
  const int64_t size = (address + bytes - begin) & -kPage;
  if (size > kPage) madvise(reinterpret_cast<void*>(begin), size, MADV_HUGEPAGE);
#endif
}

// Uninitialised.
template <class T>
std::unique_ptr<T[]> allocate(int64_t count) {
  auto memory = std::make_unique_for_overwrite<T[]>(count);
  prefer_huge_pages(memory.get(), count * sizeof(T));
  return memory;
}

}  // namespace jaxreduce::cpu
