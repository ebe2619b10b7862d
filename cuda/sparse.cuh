// The kernel for segments of a row or two each, as in the gradient of an embedding. A batch of one
// such segment would be nearly empty. So a thread takes a bundle of columns down a group of
// segments, and loads their rows in full batches, wherever the segments end.
#pragma once

#include "cuda/reduce.cuh"

namespace jaxreduce::cuda {

template <class R>
inline constexpr bool kHasSparseKernel =
    ShapesOf<R>::kHasMultiple && R::kOperands == 1 && !R::kPositional;

// Hands out one row at a time, from places that follow each other.
template <class R>
class RowQueue {
 public:
  static constexpr int kWidth = ShapesOf<R>::kPacket;
  using Shape = FixedShape<kWidth, kSparseBatchDepth, kWidth>;

  __device__ __forceinline__ RowQueue(const Problem& problem, const Pass& pass, int64_t column,
                                      uint32_t end)
      : problem_(problem),
        column_(column),
        end_(end),
        order_(pass.grouping.order_unless_sorted()),
        batch_{pass.walk} {}

  __device__ __forceinline__ void fold(typename R::State (&states)[kWidth], uint32_t place) {
    if (waiting_ == 0) refill(place);
    --waiting_;
    batch_.valid = low_bits(kWidth);
    JR_UNROLL
    for (int i = 0; i < kWidth; ++i)
      R::fold(states[i], Block<Batch<R, Shape>, 0, 1>(batch_, i), problem_.options);
    auto& values = batch_.values[kFirst];
    JR_UNROLL
    for (int slot = kWidth; slot < Shape::kSlots; ++slot) values[slot - kWidth] = values[slot];
  }

  __device__ __forceinline__ void clear() { waiting_ = 0; }

 private:
  __device__ __forceinline__ void refill(uint32_t place) {
    waiting_ = lesser_of(end_ - place, uint32_t{Shape::kDepth});
    const int64_t offset = column_ + (order_ ? 0 : place * batch_.walk.stride[kFirst]);
    batch_.load_operands(problem_, {{offset}}, order_ ? order_ + place : nullptr,
                         low_bits(waiting_ * kWidth));
  }

  const Problem& problem_;
  int64_t column_;
  uint32_t end_;
  const uint32_t* order_;
  Batch<R, Shape> batch_;
  int waiting_ = 0;
};

template <class R>
__global__ void __launch_bounds__(kMaxThreads, kBlocksPerMultiprocessor)
    sparse_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  constexpr int kWidth = RowQueue<R>::kWidth;
  const uint32_t* const starts = pass.grouping.starts;
  bool marked = false;
  for_each_bundle(pass, kWidth, [&](const Bundle& bundle) JR_LAMBDA {
    if (bundle.outputs == 0) return;
    const uint32_t first = bundle.row * pass.group,
                   last = lesser_of(first + pass.group, uint32_t(pass.rows));
    RowQueue<R> queue(problem, pass, bundle.column, starts[last]);
    Share share{.outputs = kWidth,
                .result = first * pass.geometry.columns + bundle.column,
                .end = starts[first]};
    JR_UNROLL_IF(false)
    for (uint32_t segment = first; segment < last;
         ++segment, share.result += pass.geometry.columns) {
      share.begin = share.end;
      share.end = starts[segment + 1];
      if (share.end - share.begin > pass.longest) {
        queue.clear();
        continue;
      }
      typename R::State states[kWidth];
      JR_UNROLL
      for (auto& state : states) state = R::identity();
      JR_UNROLL_IF(false)
      for (uint32_t place = share.begin; place < share.end; ++place) queue.fold(states, place);
      marked |= finish<R>(states, problem, pass, share);
    }
  });
  redo_if_marked<R>(problem, pass, marked);
}

}  // namespace jaxreduce::cuda
