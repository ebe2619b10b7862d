// Decoding a tiny call takes longer than running it. So a thread remembers the ones that it has
// decoded, and knows one again by its attributes and by the types of its buffers.
#pragma once

#include <cstring>
#include <memory>
#include <tuple>

#include "cpu/runtime/counters.h"
#include "cpu/runtime/tiny.h"
#include "xla/ffi/api/c_api.h"

namespace jaxreduce::cpu {

class TinyCalls {
 public:
  static TinyCalls& of_this_thread() {
    static thread_local TinyCalls calls;
    return calls;
  }

  // Returns whether it knew the call, and gave all its results.
  bool repeat(const XLA_FFI_CallFrame& frame) {
    frame_ = &frame;
    const bool asks_for_metadata =
        frame.extension_start && frame.extension_start->type == XLA_FFI_Extension_Metadata;
    if (asks_for_metadata || frame.stage != XLA_FFI_ExecutionStage_EXECUTE) return false;
    Entry* const entry = slot().get();
    if (!entry) return false;
    size_t at = 0;
    const bool same = describe(
        [&](uint64_t word) JR_LAMBDA { return at < kMaxWords && entry->words[at++] == word; });
    if (!same) return false;
    Problem& problem = entry->problem;
    for (int i = 0; i < frame.args.size; ++i)
      problem.operands[i ^ entry->swapped].data = data_of(frame.args.args[i]);
    problem.results[0].data = data_of(frame.rets.rets[0]);
    return run(*entry->kernel, problem);
  }

  // For the call that `repeat` has just turned down, once it is checked.
  bool run_and_remember(const TinyKernel& kernel, const Problem& problem, int64_t first_size) {
    if (frame_->args.size == kernel.operands) {
      std::unique_ptr<Entry>& entry = slot();
      if (!entry) entry = std::make_unique<Entry>();
      *entry = {{}, &kernel, problem.operands[kFirst].size != first_size, problem};
      size_t at = 0;
      if (!describe(
              [&](uint64_t word) { return at < kMaxWords && (entry->words[at++] = word, true); }))
        entry.reset();
    }
    return run(kernel, problem);
  }

 private:
  static constexpr size_t kSlotBits = 7, kMaxWords = 64;

  struct Entry {
    uint64_t words[kMaxWords];
    const TinyKernel* kernel;
    bool swapped;  // a matrix product takes its larger operand first
    Problem problem;
  };

  static char* data_of(void* buffer) {
    return static_cast<char*>(static_cast<XLA_FFI_Buffer*>(buffer)->data);
  }

  static bool run(const TinyKernel& kernel, const Problem& problem) {
    if (!kernel.run(problem)) return false;
    counters.tiny.fetch_add(1, std::memory_order_relaxed);
    return true;
  }

  // A place in a program keeps its attributes at one address. Another may get that address later.
  std::unique_ptr<Entry>& slot() {
    return slots_[uintptr_t(frame_->attrs.attrs) * 0x9e3779b97f4a7c15 >> (64 - kSlotBits)];
  }

  // Passes all that decoding reads to `take`, for as long as that returns true. Counts come before
  // what they count. The names of the attributes, which are sorted, are told by their lengths.
  template <class Take>
  JR_INLINE bool describe(Take take) const {
    const auto& [args, rets, attrs] = std::tie(frame_->args, frame_->rets, frame_->attrs);
    const auto take_all = [&](uint64_t tag, const auto* items, size_t count) JR_LAMBDA {
      if (!take(tag | count << 32)) return false;
      for (size_t i = 0; i < count; ++i) {
        if (!take(items[i])) return false;
      }
      return true;
    };
    const auto take_buffer = [&](const void* any) JR_LAMBDA {
      const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(any);
      return take_all(buffer.dtype, buffer.dims, buffer.rank);
    };
    const auto take_attribute = [&](int i) JR_LAMBDA {
      const uint64_t tag = attrs.types[i] << 8 | uint16_t(attrs.names[i]->len) << 12;
      if (attrs.types[i] == XLA_FFI_AttrType_STRING) {
        const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(attrs.attrs[i]);
        return take_all(tag, text.ptr, text.len);
      }
      if (attrs.types[i] == XLA_FFI_AttrType_ARRAY) {
        const auto& array = *static_cast<const XLA_FFI_Array*>(attrs.attrs[i]);
        return array.dtype == XLA_FFI_DataType_S64 &&
               take_all(tag, static_cast<const int64_t*>(array.data), array.size);
      }
      if (attrs.types[i] != XLA_FFI_AttrType_SCALAR) return false;
      const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(attrs.attrs[i]);
      if (scalar.dtype == XLA_FFI_DataType_S32)
        return take_all(tag | scalar.dtype, static_cast<const int32_t*>(scalar.value), 1);
      if (scalar.dtype != XLA_FFI_DataType_F64) return false;
      uint64_t bits;
      std::memcpy(&bits, scalar.value, sizeof bits);
      return take_all(tag | scalar.dtype, &bits, 1);
    };
    if (rets.size != 1 || !take(args.size | attrs.size << 32) || !take_buffer(rets.rets[0]))
      return false;
    for (int i = 0; i < args.size; ++i) {
      if (!take_buffer(args.args[i])) return false;
    }
    for (int i = 0; i < attrs.size; ++i) {
      if (!take_attribute(i)) return false;
    }
    return true;
  }

  const XLA_FFI_CallFrame* frame_ = nullptr;
  std::unique_ptr<Entry> slots_[1 << kSlotBits];
};

}  // namespace jaxreduce::cpu
