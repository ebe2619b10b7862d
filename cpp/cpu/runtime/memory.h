// Large buffers.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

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

// A local variable that is too large for the stack: a call may run on a user's thread, whose stack
// can be as small as 128 KiB. Each thread keeps the memory for its next one.
template <class T>
class OffStack {
 public:
  template <class... Arguments>
  explicit OffStack(const Arguments&... arguments)
      : slot_(spare_ ? std::move(spare_) : std::make_unique_for_overwrite<Slot>()) {
    spare_ = std::move(slot_->next);
    if constexpr (sizeof...(Arguments) > 0) {
      value_ = new (slot_->bytes) T(arguments...);
    } else {
      value_ = new (slot_->bytes) T;  // uninitialised
    }
  }

  ~OffStack() {
    slot_->next = std::move(spare_);
    spare_ = std::move(slot_);
  }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  static_assert(std::is_trivially_destructible_v<T>);
  struct Slot {
    alignas(T) char bytes[sizeof(T)];
    std::unique_ptr<Slot> next;
  };
  static inline thread_local std::unique_ptr<Slot> spare_;

  std::unique_ptr<Slot> slot_;
  T* value_;
};

}  // namespace jaxreduce::cpu
