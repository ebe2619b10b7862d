// Moves the elements of a vector of subsequences between memory and vectors, one vector for each
// step.
#pragma once

#include <utility>

#include "cpu/runtime/kernel.h"
#include "cpu/vector/loads.h"
#include "cpu/vector/transposer.h"
#include "sequences/cumsum.h"

namespace jaxreduce::inline JR_TARGET {

template <class T>
JR_INLINE Lanes<T> lane_numbers() {
  constexpr T kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Lanes<T>::load(kCounting);
}

// Up to kLanes elements. Zeros follow them.
template <class Stored>
JR_INLINE auto load_some(const char* from, int count) {
  if (count >= kLanes) return load_lanes<Stored>(from);
  alignas(JR_VECTOR_BYTES) char padded[2 * JR_VECTOR_BYTES];
  native::load_partial(padded, from, count * sizeof(Stored));
  return load_lanes<Stored>(padded);
}

// Calls `visit` with the Tag of a dtype whose elements are read as T.
template <class T, class Visit>
JR_INLINE void visit_stored([[maybe_unused]] DType dtype, Visit visit) {
  if constexpr (sizeof(T) == 4) {
    if (dtype == DType::kF16) return visit(Tag<Float16>{});
    if (dtype == DType::kBF16) return visit(Tag<BFloat16>{});
  }
  visit(Tag<T>{});
}

// The subsequences have one stride. A step that a subsequence does not have is read as 0, and not
// written.
class SubsequenceGroup {
 public:
  static constexpr int kMaxSteps = 64;

  // `subsequence_at(i)` gives subsequence i. The first `adjacent` of them are known to be
  // neighbours.
  template <class SubsequenceAt>
  JR_INLINE void assign(int live, int64_t adjacent, SubsequenceAt subsequence_at) {
    const Subsequence first = subsequence_at(0);
    live_ = live, stride_ = first.stride, shortest_ = longest_ = first.length;
    adjacent_ = adjacent >= live, whole_rows_ = false;
    for (int i = 0; i < live; ++i) {
      const Subsequence subsequence =
          i < adjacent ? Subsequence{first.offset + i, stride_, first.length} : subsequence_at(i);
      offsets_[i] = subsequence.offset, lengths_[i] = subsequence.length;
      shortest_ = lesser_of(subsequence.length, shortest_);
      longest_ = greater_of(subsequence.length, longest_);
    }
  }

  // Whole sequences of [outer][length][inner], from the one in this column on.
  JR_INLINE void assign_whole(int live, Subsequence first, int64_t column, int64_t inner) {
    live_ = live, stride_ = first.stride, shortest_ = longest_ = first.length;
    adjacent_ = (inner > 1 && column + live <= inner) || first.length == 1;
    whole_rows_ = live == kLanes && inner == 1 && stride_ == 1;
    offsets_[0] = first.offset;
    if (adjacent_) return;
    const int64_t to_next_line = (first.length - 1) * inner + 1;
    int64_t offset = first.offset;
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      offsets_[i] = offset, lengths_[i] = first.length;
      const bool ends_line = ++column == inner;
      offset += ends_line ? to_next_line : 1;
      column = ends_line ? 0 : column;
    }
  }

  JR_INLINE int live() const { return live_; }
  JR_INLINE int64_t longest() const { return longest_; }

  template <class Stored, class V>
  JR_OUTLINE void load(const char* data, int64_t first, int steps, V* to) const {
    using T = ElementOf<V>;
    const auto at = [&](int i, int64_t step) JR_LAMBDA {
      return data + (offsets_[i] + step * stride_) * int64_t{sizeof(Stored)};
    };
    if (adjacent_) {
      for (int step = 0; step < steps; ++step) {
        __builtin_prefetch(at(0, first + step) + 4 * kLanes * sizeof(Stored), 0, 2);
        to[step] = load_some<Stored>(at(0, first + step), live_);
      }
    } else if (lie_in_rows(first, steps)) {
      // Rows that are far apart would evict each other if they were transposed where they lie.
      T rows[kLanes][kMaxSteps];
      for (int i = 0; i < kLanes; ++i) {
        const char* const from =
            at(lesser_of(i, live_ - 1), stride_ > 0 ? first : first + steps - 1);
        for (int step = 0; step < steps; step += kLanes) {
          __builtin_prefetch(from + (step + stride_ * 2 * kMaxSteps) * int64_t{sizeof(Stored)}, 0,
                             2);
          load_some<Stored>(from + step * sizeof(Stored), steps - step).store(&rows[i][step]);
        }
      }
      V* const start = stride_ > 0 ? to : to + steps - 1;
      for (int part = 0; part < V::kParts; ++part) {
        Transposer<T>::micro_panel(
            [&](int i) JR_LAMBDA {
              return reinterpret_cast<const char*>(rows[part * native::kCount<T> + i]);
            },
            steps, reinterpret_cast<char*>(&start->part[part]), stride_ * int64_t{sizeof(V)});
      }
    } else if (is_one_block(steps) && std::is_same_v<Stored, float>) {
      if constexpr (std::is_same_v<Stored, float>) {
        alignas(JR_VECTOR_BYTES) char rows[(kLeastRowSteps + 1) * sizeof(V)];
        for (int i = 0; i <= steps; ++i)
          (i < steps ? V::load(at(0, 0) + i * sizeof(V)) : V(0)).store(rows + i * sizeof(V));
        RowTransposer{steps}(rows, to);
      }
    } else {
      char gathered[kMaxSteps][kLanes * sizeof(Stored)];
      if (live_ < kLanes || first + steps > shortest_)
        memset(gathered, 0, steps * sizeof *gathered);
      for_each_element(first, steps, [&](int i, int step, int64_t offset) JR_LAMBDA {
        memcpy(gathered[step] + i * sizeof(Stored), data + offset * sizeof(Stored), sizeof(Stored));
      });
      for (int step = 0; step < steps; ++step) to[step] = load_lanes<Stored>(gathered[step]);
    }
  }

  // `from` has room for kMaxSteps vectors.
  template <class V>
  JR_OUTLINE void store(const V* from, int64_t first, int steps, const ResultBuffer& to,
                        const cpu::Staging& staging) const {
    using T = ElementOf<V>;
    const int bytes = size_of(to.dtype);
    const auto write = [&](const void* values, int64_t offset, int count) JR_LAMBDA {
      const char* source = static_cast<const char*>(values);
      char* target = to.data + offset * bytes;
      for (; bytes == sizeof(T) && count >= kLanes;
           count -= kLanes, source += sizeof(V), target += sizeof(V))
        V::load(source).store(target);
      if (count > 0) staging.store(source, kDTypeOf<T>, target, to.dtype, count);
    };
    if (adjacent_) {
      for (int step = 0; step < steps; ++step)
        write(from + step, offsets_[0] + (first + step) * stride_, live_);
    } else if (lie_in_rows(first, steps)) {
      T rows[kLanes][kMaxSteps];
      for (int column = 0; column < steps; column += native::kCount<T>) {
        const auto run_at = [&](int i) JR_LAMBDA {
          const int step = lesser_of(column + i, steps - 1);
          return reinterpret_cast<const char*>(from + (stride_ > 0 ? step : steps - 1 - step));
        };
        Transposer<T>::micro_panel(run_at, kLanes, reinterpret_cast<char*>(&rows[0][column]),
                                   sizeof *rows);
      }
      for (int i = 0; i < live_; ++i)
        write(rows[i], offsets_[i] + (stride_ > 0 ? first : 1 - first - steps), steps);
    } else {
      char narrowed[kMaxSteps * sizeof(V)];
      const char* values = reinterpret_cast<const char*>(from);
      if (bytes != sizeof(T))
        staging.store(std::exchange(values, narrowed), kDTypeOf<T>, narrowed, to.dtype,
                      steps * kLanes);
      visit_size(bytes, [&, data = to.data]<class Bits>(Tag<Bits>) JR_LAMBDA {
        for_each_element(first, steps, [&](int i, int step, int64_t offset) JR_LAMBDA {
          memcpy(data + offset * sizeof(Bits), values + (step * kLanes + i) * sizeof(Bits),
                 sizeof(Bits));
        });
      });
    }
  }

 private:
  static constexpr int kLeastRowSteps = 12;

  // Whether these steps are whole short rows that lie end to end.
  JR_INLINE bool is_one_block(int steps) const { return whole_rows_ && steps == longest_; }

  JR_INLINE bool lie_in_rows(int64_t first, int steps) const {
    return (stride_ == 1 || stride_ == -1) && steps >= kLeastRowSteps && first + steps <= shortest_;
  }

  template <class Visit>
  JR_INLINE void for_each_element(int64_t first, int steps, Visit visit) const {
    const int64_t stride = stride_;
    if (live_ == kLanes && first + steps <= shortest_) {
      for (int step = 0; step < steps; ++step) {
        const int64_t row = (first + step) * stride;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) visit(i, step, offsets_[i] + row);
      }
      return;
    }
    for (int i = 0, live = live_; i < live; ++i) {
      const int count = lesser_of(lengths_[i] - first, int64_t{steps});
      int64_t offset = offsets_[i] + first * stride;
#pragma GCC unroll 4
      for (int step = 0; step < count; ++step, offset += stride) visit(i, step, offset);
    }
  }

  int64_t offsets_[kLanes];
  int64_t lengths_[kLanes];
  int64_t stride_, shortest_, longest_;
  int live_;
  bool adjacent_;
  bool whole_rows_;
};

}  // namespace jaxreduce::inline JR_TARGET
