// The reads of a softmax, for rows that stay in cache. Compiled for each instruction set.
#include "cpu/runtime/sequences.h"
#include "cpu/vector/subsequences.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

// Rows up to this many bytes are transposed, so that each has a lane and no lanes are merged.
constexpr int kShortRowBytes = 1024;

template <class R>
JR_INLINE void fold_all(typename R::State& state, const char* terms, int64_t count,
                        Lanes<typename R::Input> second, ptrdiff_t prefetch_bytes) {
  for (int64_t i = 0; i < count; i += kMaxBlock) {
    const int steps = lesser_of(count - i, int64_t{kMaxBlock});
    R::fold(state,
            ArrayBlock<typename R::Input>(terms + i * sizeof second, steps, second, prefetch_bytes),
            {});
  }
}

// Calls visit(word of `a`, word of `b`) for the vectors that two states are made of.
template <class R, class Visit>
JR_INLINE void for_each_word(typename R::State& a, const typename R::State& b, Visit visit) {
  using Words = Lanes<typename R::Word>;
#pragma GCC unroll 8
  for (size_t at = 0; at < sizeof a; at += sizeof(Words)) {
    char* const own = reinterpret_cast<char*>(&a) + at;
    visit(Words::load(own), Words::load(reinterpret_cast<const char*>(&b) + at)).store(own);
  }
}

template <int kDistance>
constexpr int partner_of(int i) {
  return i ^ kDistance;
}

// Afterwards every lane has the state of them all.
template <class R, int kDistance = kLanes / 2>
JR_INLINE void merge_lanes(typename R::State& state) {
  using Word = typename R::Word;
  constexpr int kCount = native::kCount<Word>;
  typename R::State other = state;
  for_each_word<R>(other, state, [](Lanes<Word> x, const Lanes<Word>& from) JR_LAMBDA {
    for (int p = 0; p < x.kParts; ++p) {
      if constexpr (kDistance >= kCount) {
        x.part[p] = from.part[1 - p];
      } else {
        x.part[p] = native::shuffle<kCount, partner_of<kDistance>>(from.part[p], from.part[p]);
      }
    }
    return x;
  });
  R::merge(state, other);
  if constexpr (kDistance > 1) merge_lanes<R, kDistance / 2>(state);
}

template <class T>
JR_INLINE auto sum_long_row(const char* row, int64_t length, ptrdiff_t ahead) {
  using V = Lanes<T>;
  const int64_t vectors = length / kLanes;
  const V last = select(lane_numbers<T>() < T(length % kLanes), V::load(row + vectors * sizeof(V)),
                        V(-Float<T>::kInfinity));
  const auto read = [&]<class R>(Tag<R>, V second, ptrdiff_t prefetch_bytes) JR_LAMBDA {
    typename R::State state = R::identity();
    fold_all<R>(state, row, vectors, second, prefetch_bytes);
    if (length % kLanes) R::fold(state, ArrayBlock<T>(&last, 1, second), {});
    merge_lanes<R>(state);
    return state;
  };
  // Later rows come from memory while the exponentials of this one are computed.
  const V runner_up = read(Tag<TopTwo<T>>{}, V(0), 0).runner_up;
  return read(Tag<ExponentialSum<T>>{}, runner_up, ahead);
}

template <class T>
JR_INLINE auto sum_short_rows(const char* rows, int length, ptrdiff_t ahead,
                              const RowTransposer& transpose) {
  using V = Lanes<T>;
  V columns[kShortRowBytes / sizeof(T)];
  if constexpr (sizeof(T) == 4) {
    transpose(rows, columns);
  } else {
    for (int p = 0; p < V::kParts; ++p) {
      Transposer<T>::micro_panel(
          [&](int i) JR_LAMBDA { return rows + (p * native::kCount<T> + i) * length * sizeof(T); },
          length, reinterpret_cast<char*>(&columns->part[p]), sizeof(V));
    }
  }
  const char* const terms = reinterpret_cast<const char*>(columns);
  auto top = TopTwo<T>::identity();
  fold_all<TopTwo<T>>(top, terms, length, V(0), 0);
  auto state = ExponentialSum<T>::identity();
  fold_all<ExponentialSum<T>>(state, terms, length, top.runner_up,
                              intptr_t(rows) + ahead - intptr_t(terms));
  return state;
}

template <class T>
void find_parts(const char* x, const char* next, int rows, int64_t length,
                const Options& shared_options, char* const* parts) {
  using R = ExponentialSum<T>;
  const Options options = shared_options;
  const ptrdiff_t ahead = intptr_t(next) - intptr_t(x);
  const RowTransposer transpose(lesser_of(length, int64_t{kShortRowBytes}));
  for (int first = 0; first < rows; first += kLanes) {
    const int live = lesser_of(rows - first, kLanes);
    typename R::State state = R::identity();
    if (length * sizeof(T) <= kShortRowBytes) {
      state = sum_short_rows<T>(x + first * length * sizeof(T), length, ahead, transpose);
    } else {
      for (int i = 0; i < live; ++i) {
        const auto own = lane_numbers<double>() == double(i);
        for_each_word<R>(state,
                         sum_long_row<T>(x + (first + i) * length * sizeof(T), length, ahead),
                         [&](F64 others, F64 row) JR_LAMBDA { return select(own, row, others); });
      }
    }
    const auto finished = R::finish(state, options, live);
#pragma GCC unroll 4
    for (int k = 0; k < R::kOutputs; ++k)
      canonical_nan(finished.values[k]).store(parts[k] + first * sizeof(T));
  }
}

template <class T>
void give_probabilities(const char* x, const char* peaks, const char* scaled_sums, bool shared,
                        int count, char* to) {
  using V = Lanes<T>;
  const auto for_each_vector = [&](auto part_at) JR_LAMBDA {
    const auto at = [&](int i) JR_LAMBDA {
      return probability(load_some<T>(x + i * sizeof(T), count - i), part_at(peaks, i),
                         part_at(scaled_sums, i));
    };
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) {
      __builtin_prefetch(x + i * sizeof(T) + 2048, 0, 2);
      at(i).store(to + i * sizeof(T));
    }
    if (i == count) return;
    const V last = at(i);
    memcpy(to + i * sizeof(T), &last, (count - i) * sizeof(T));
  };
  if (!shared)
    return for_each_vector([](const char* parts, int i)
                               JR_LAMBDA { return V::load(parts + i * sizeof(T)); });
  for_each_vector([](const char* parts, int)
                      JR_LAMBDA { return V(*reinterpret_cast<const T*>(parts)); });
}

template <class T>
void hide(char* values, const uint8_t* mask, int count, double fill) {
  for (int i = 0; i < count; i += kLanes) {
    const auto kept =
        cast<IntOf<T>>(load_some<uint8_t>(reinterpret_cast<const char*>(mask + i), count - i)) != 0;
    select(kept, Lanes<T>::load(values + i * sizeof(T)), Lanes<T>(fill))
        .store(values + i * sizeof(T));
  }
}

template <class T>
constexpr cpu::SoftmaxKernels kKernels = {find_parts<T>, give_probabilities<T>, hide<T>};

}  // namespace

extern const cpu::SoftmaxKernels kSoftmax[2] = {kKernels<float>, kKernels<double>};

}  // namespace jaxreduce::inline JR_TARGET
