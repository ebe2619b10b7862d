#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "cpu/runtime/counters.h"
#include "cpu/runtime/memory.h"
#include "cpu/sequences/drivers.h"

namespace jaxreduce::cpu {
namespace {

constexpr int kChunk = 1024;     // elements whose probabilities are made at once
constexpr int kBatch = 1 << 13;  // elements whose parts are found at once
constexpr int kLeastSharedRun = 64;

template <class T>
class Softmax {
 public:
  Softmax(const SoftmaxProblem& problem, const InstructionSet& set)
      : problem_(problem),
        x_(problem.x),
        staging_(*set.staging),
        kernels_(set.sequences.softmax[sizeof(T) == 8]) {}

  // For a range of elements, whose parts are given.
  void run_elements(int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += kBatch) {
      const int count = std::min<int64_t>(end - first, kBatch);
      give_probabilities(read(first, count, 0), first, count,
                         reinterpret_cast<const T*>(problem_.peaks),
                         reinterpret_cast<const T*>(problem_.scaled_sums), 0);
    }
  }

  void run_rows(int64_t begin, int64_t end) {
    const int64_t fitting = std::max<int64_t>(kBatch / x_.length, 1);
    const int batch =
        fitting > kMaxLanes ? std::min<int64_t>(fitting, kChunk) & -kMaxLanes : fitting;
    for (int64_t first = begin; first < end; first += batch) {
      const int rows = std::min<int64_t>(end - first, batch);
      const int64_t count = rows * x_.length;
      const int64_t unused = batch >= kMaxLanes ? staging_.padded(rows) - rows : 0;
      const T* const terms = read(first * x_.length, count, unused * x_.length + kMaxLanes);
      char* const parts[] = {bytes(parts_[0]), bytes(parts_[1]), bytes(parts_[2]),
                             bytes(parts_[3])};
      const char* const next = x_.data + (first + rows) * x_.length * size_of(x_.dtype);
      kernels_.find_parts(bytes(terms), next, rows, x_.length, problem_.options, parts);
      for (int k = 0; k < problem_.part_count; ++k)
        write(parts_[k], problem_.parts[k], first, rows);
      if (problem_.probabilities.data)
        give_probabilities(terms, first * x_.length, count, parts_[0], parts_[1], first);
    }
  }

 private:
  static char* bytes(T* values) { return reinterpret_cast<char*>(values); }
  static const char* bytes(const T* values) { return reinterpret_cast<const char*>(values); }

  // Elements as Ts, masked, and with `slack` readable ones after them.
  const T* read(int64_t first, int64_t count, int64_t slack) {
    const char* const from = x_.data + first * size_of(x_.dtype);
    if (x_.dtype == kDTypeOf<T> && !x_.mask && first + count + slack <= x_.size)
      return reinterpret_cast<const T*>(from);
    staged_.resize(std::max<size_t>(staged_.size(), count + slack + kMaxLanes));
    for (int64_t done = 0; done < count; done += kBatch) {
      const int length = std::min<int64_t>(count - done, kBatch);
      char* const to = bytes(&staged_[done]);
      staging_.convert({from + done * size_of(x_.dtype), 0, 1, length, 2048}, x_.dtype, to,
                       kDTypeOf<T>, false);
      if (x_.mask) kernels_.hide(to, x_.mask + first + done, length, -INFINITY);
    }
    return staged_.data();
  }

  void write(const T* values, const ResultBuffer& result, int64_t first, int count) const {
    staging_.store(bytes(values), kDTypeOf<T>, result.data + first * size_of(result.dtype),
                   result.dtype, count);
  }

  // `peaks` and `sums` begin with those of the sequence `first_sequence`.
  void give_probabilities(const T* terms, int64_t begin, int64_t total, const T* peaks,
                          const T* sums, int64_t first_sequence) {
    const ResultBuffer& result = problem_.probabilities;
    const bool shared = x_.inner == 1 && x_.length >= kLeastSharedRun && !problem_.ids.data;

    for (int64_t first = begin, count; first < begin + total; first += count) {
      count = std::min<int64_t>(begin + total - first, kChunk);
      const T *own_peaks = spread_[0], *own_sums = spread_[1];
      const uint8_t* mask = x_.mask ? x_.mask + first : nullptr;
      if (shared) {
        const int64_t row = divide(first, x_.length);
        count = std::min(count, (row + 1) * x_.length - first);
        own_peaks = peaks + (row - first_sequence), own_sums = sums + (row - first_sequence);
      } else if (problem_.ids.data) {
        mask = look_up(first, count);
      } else {
        spread(peaks, first_sequence, first, count, spread_[0]);
        spread(sums, first_sequence, first, count, spread_[1]);
      }
      const bool direct = result.dtype == kDTypeOf<T> && !mask;
      char* const to = direct ? result.data + first * sizeof(T) : bytes(values_);
      kernels_.give_probabilities(bytes(terms + (first - begin)), bytes(own_peaks), bytes(own_sums),
                                  shared, count, to);
      if (mask) kernels_.hide(to, mask, count, 0);
      if (!direct) write(values_, result, first, count);
    }
  }

  // Gives each of `count` elements the part of its sequence.
  void spread(const T* parts, int64_t first_sequence, int64_t first, int count, T* to) const {
    const int64_t inner = x_.inner, length = x_.length, block = length * inner;
    int64_t at = modulo(first, block);
    parts += divide(first, block) * inner - first_sequence;
    if (length == 1) return void(std::copy_n(parts + at, count, to));
    for (T* const end = to + count; to < end; parts += inner, at = 0) {
      const int64_t run = std::min<int64_t>(block - at, end - to);
      if (inner == 1) {
        const T part = *parts;
        for (int i = 0; i < run; i += 4) to[i] = to[i + 1] = to[i + 2] = to[i + 3] = part;
      } else {
        const int64_t column = modulo(at, inner), head = std::min(inner - column, run);
        std::copy_n(parts + column, head, to);
        std::copy_n(parts, std::min(column, run - head), to + head);
        for (int64_t done = inner; done < run; done *= 2)
          std::copy_n(to, std::min(done, run - done), to + done);
      }
      to += run;
    }
  }

  // Gives each of `count` elements the parts of its segment. Returns a mask if any is dropped.
  const uint8_t* look_up(int64_t first, int count) {
    const int64_t width = x_.inner, segments = problem_.segments, first_row = divide(first, width);
    const int rows = divide(first + count - 1, width) - first_row + 1;
    const Operand& ids = problem_.ids;
    staging_.make_keys(ids.data + first_row * size_of(ids.dtype), ids.dtype, rows, segments, keys_);
    const T* const peaks = reinterpret_cast<const T*>(problem_.peaks);
    const T* const sums = reinterpret_cast<const T*>(problem_.scaled_sums);
    bool drops = false;
    const auto copy = [&](int64_t width) JR_LAMBDA {
      int64_t column = first - first_row * width;
      for (int row = 0, at = 0; row < rows; ++row, column = 0) {
        const int run = width == 1 ? 1 : std::min<int64_t>(width - column, count - at);
        if (const int64_t id = keys_[row] - 1; id < segments) [[likely]] {
          std::memcpy(spread_[0] + at, peaks + id * width + column, run * sizeof(T));
          std::memcpy(spread_[1] + at, sums + id * width + column, run * sizeof(T));
        } else {
          if (!std::exchange(drops, true)) std::fill_n(kept_, count, 1);
          std::fill_n(kept_ + at, run, 0);
        }
        at += run;
      }
    };
    width == 1 ? copy(1) : copy(width);
    return drops ? kept_ : nullptr;
  }

  const SoftmaxProblem& problem_;
  const Sequences& x_;
  const Staging& staging_;
  const SoftmaxKernels& kernels_;
  std::vector<T> staged_;
  alignas(64) T parts_[SoftmaxProblem::kParts][kChunk];
  alignas(64) T spread_[2][kChunk + kMaxLanes] = {};
  alignas(64) T values_[kChunk];
  uint32_t keys_[kChunk];
  uint8_t kept_[kChunk];
};

template <class T>
void run_as(const SoftmaxProblem& problem, const InstructionSet& set, Threads& threads) {
  const Sequences& x = problem.x;
  const int64_t elements = std::max(kTaskElements, x.size / (16 * threads.size()));
  const bool by_element = problem.peaks || problem.ids.data;
  const int64_t count = by_element ? x.size : x.outer;
  const int64_t per_task = by_element ? elements : ceil_div(elements, x.length);
  counters.tasks += count > per_task ? ceil_div(count, per_task) : 0;
  run_in_ranges(threads, count, per_task, [&](int64_t begin, int64_t end) {
    const auto softmax = std::make_unique<Softmax<T>>(problem, set);
    by_element ? softmax->run_elements(begin, end) : softmax->run_rows(begin, end);
  });
}

}  // namespace

template <>
void run(const SoftmaxProblem& problem, const InstructionSet& set, Threads& threads) {
  if (problem.x.size == 0) return;
  const ResultBuffer& result = problem.probabilities;
  if (result.data) prefer_huge_pages(result.data, problem.x.size * size_of(result.dtype));
  for (int k = 0; k < problem.part_count; ++k)
    prefer_huge_pages(problem.parts[k].data, problem.x.outer * size_of(problem.parts[k].dtype));
  (problem.x.wide() ? run_as<double> : run_as<float>)(problem, set, threads);
}

}  // namespace jaxreduce::cpu
