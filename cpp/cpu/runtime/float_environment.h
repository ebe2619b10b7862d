// Sets the thread's floating-point mode for a scope. XLA's threads flush subnormals to zero.
#pragma once

#include <cstdint>

#include "core/portability.h"

namespace jaxreduce::inline JR_TARGET {

class FloatEnvironment {
 public:
#ifdef __x86_64__
  using Mode = uint32_t;
  static constexpr Mode kNearest = 0x1f80, kUpward = kNearest | 0x4000;
  static constexpr Mode kFlushing = kNearest | 0x8000;  // results, and not operands
#else
  using Mode = uint64_t;
  static constexpr Mode kNearest = 0, kUpward = 1 << 22;
  static constexpr Mode kFlushing = kNearest;  // subnormals cost nothing here
#endif

  // A compiler may move arithmetic across these, but not a call that reads and writes memory.
  JR_INLINE explicit FloatEnvironment(Mode mode) : saved_(get()) { change_to(mode); }
  JR_INLINE ~FloatEnvironment() { set(saved_); }
  FloatEnvironment(const FloatEnvironment&) = delete;

  JR_INLINE void change_to(Mode mode) const { set(mode | (saved_ & kFlags)); }

 private:
#ifdef __x86_64__
  // Clearing the sticky exception flags would make the next inexact operation slow.
  static constexpr Mode kFlags = 0x3f;
  JR_INLINE static Mode get() {
    Mode mode;
    asm volatile("stmxcsr %0" : "=m"(mode) : : "memory");
    return mode;
  }
  JR_INLINE static void set(Mode mode) { asm volatile("ldmxcsr %0" : : "m"(mode) : "memory"); }
#else
  static constexpr Mode kFlags = 0;
  JR_INLINE static Mode get() {
    Mode mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode) : : "memory");
    return mode;
  }
  JR_INLINE static void set(Mode mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif

  Mode saved_;
};

}  // namespace jaxreduce::inline JR_TARGET
