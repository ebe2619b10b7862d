// A thread's terms, converted and masked, in registers. Every index is known when compiling, or
// they would move to memory.
#pragma once

#include "cuda/load.cuh"
#include "reducers/block.h"

namespace jaxreduce::cuda {

template <class R>
struct ShapesOf {
  static constexpr int kPacket = 16 / sizeof(typename R::Input);
  static constexpr int kSlots = kBatchBytes / (sizeof(typename R::Input) * R::kOperands);
  // One state leaves room for a full batch of each of two operands, which may be in half precision.
  static constexpr int kDepth = sizeof(typename R::Input) == 4 ? kSlots * R::kOperands : kSlots;
  static constexpr bool kHasMultiple =
      !kMergesInPlace<R> && kPacket * sizeof(typename R::State) <= kBundleStateBytes;

  using Single = FixedShape<1, kMergesInPlace<R> ? kSlowBatchDepth : kDepth, kPacket>;
  using Multiple =
      std::conditional_t<kHasMultiple, FixedShape<kPacket, kSlots / kPacket, kPacket>, Single>;
};

template <class R, class ShapeType>
struct Batch {
  using Element = typename R::Input;
  using Shape = ShapeType;

  const Walk& walk;
  int64_t position = 0;  // of slot 0 among the terms of its output
  uint32_t valid = 0;
  Element values[R::kOperands][Shape::kSlots] = {};

  __device__ __forceinline__ void load_operands(const Problem& problem, const Offsets& offsets,
                                                const uint32_t* rows, uint32_t present) {
    JR_UNROLL
    for (int role = 0; role < R::kOperands; ++role) {
      UintOf<Element> words[Shape::kSlots];
      const Slots<Shape> slots{walk, walk.operands[role], offsets[role], rows, present};
      load_terms<Element>(slots, problem.operands[role].dtype, problem.options.truth, words);
      JR_UNROLL
      for (int i = 0; i < Shape::kSlots; ++i) values[role][i] = reinterpret<Element>(words[i]);
    }
  }

  __device__ __forceinline__ void load(const Problem& problem, const Offsets& offsets,
                                       const uint32_t* rows, uint32_t present) {
    const Slots<Shape> mask_slots{walk, walk.operands[kMask], offsets[kMask], nullptr, present};
    MaskReader<Shape> mask;
    if (mask_slots.reading.data) mask.start(mask_slots);
    load_operands(problem, offsets, rows, present);
    valid = mask_slots.reading.data ? present & mask.finish(mask_slots) : present;
    if (kIsFloat<Element> && problem.skip_nan) {
      JR_UNROLL
      for (int i = 0; i < Shape::kSlots; ++i)
        valid = is_nan(values[kFirst][i]) ? valid & ~(1u << i) : valid;
    }
  }
};

// The terms from kBegin to kEnd of one output of a batch.
template <class Batch, int kBegin = 0, int kEnd = Batch::Shape::kDepth>
class Block : public BlockReading<Block<Batch, kBegin, kEnd>, typename Batch::Element> {
 public:
  static constexpr bool kGuarded = true;

  __device__ __forceinline__ Block(const Batch& batch, int output)
      : batch_(batch), output_(output) {}

  __device__ __forceinline__ int size() const { return kEnd - kBegin; }
  __device__ __forceinline__ typename Batch::Element raw(int i, int role = kFirst) const {
    return batch_.values[role][Shape::slot(output_, kBegin + i)];
  }
  __device__ __forceinline__ bool valid(int i) const {
    return batch_.valid >> Shape::slot(output_, kBegin + i) & 1;
  }
  __device__ __forceinline__ int64_t position(int64_t i) const {
    return batch_.position + batch_.walk.distance(kBegin + int(i & 31), Shape::kPacket);
  }

  template <class Visit>
  __device__ __forceinline__ void peek_each(Visit visit) const {
    JR_UNROLL
    for (int i = 0; i < kEnd - kBegin; ++i) {
      // Short runs stop early. A test at every term would keep their work from overlapping.
      const bool is_tested = Shape::kWidth == 1 ? i > 0 && i % 8 == 0 : i == 3 || i == 4;
      if (is_tested && batch_.valid >> Shape::slot(0, kBegin + i) == 0) break;
      visit(i);
    }
  }

  template <class Visit>
  __device__ __forceinline__ double for_each(Visit visit) const {
    peek_each(visit);
    uint32_t own = 0;
    JR_UNROLL
    for (int i = kBegin; i < kEnd; ++i) own |= 1u << Shape::slot(output_, i);
    return __popc(batch_.valid & own);
  }

  template <class Visit>
  __device__ __forceinline__ void peek_pairs(Visit visit) const {
    peek_each([&](int i) JR_LAMBDA { visit(i, i); });
  }

  template <int kRun, class Visit>
  __device__ __forceinline__ void for_each_run(Visit visit) const {
    if constexpr (kBegin + kRun < kEnd) {
      visit(Block<Batch, kBegin, kBegin + kRun>(batch_, output_));
      if (batch_.valid >> Shape::slot(0, kBegin + kRun) == 0) return;
      Block<Batch, kBegin + kRun, kEnd>(batch_, output_).template for_each_run<kRun>(visit);
    } else {
      visit(*this);
    }
  }

 private:
  using Shape = typename Batch::Shape;

  const Batch& batch_;
  int output_;
};

}  // namespace jaxreduce::cuda
