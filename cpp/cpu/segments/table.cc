#include "cpu/segments/table.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <vector>

#include "cpu/dense/tile.h"
#include "cpu/runtime/float_environment.h"
#include "cpu/segments/buckets.h"
#include "reducers/bounded_sum.h"

namespace jaxreduce::cpu {
namespace {

// A table stays in the second-level cache.
constexpr int64_t kMaxTableBytes = 768 << 10;
// From this width on, whole vectors of a row are worth the grouping.
constexpr int64_t kMaxWidth = 8;
// Sorted segments of this many rows are worth vectors too.
constexpr int64_t kLongOnAverage = 48;

template <class T>
class TableSum {
 public:
  TableSum(const SegmentProblem& problem, const Kernel& kernel, const Staging& staging,
           Threads& threads)
      : problem_(problem),
        data_(problem.columns.operands[kFirst]),
        kernel_(kernel),
        staging_(staging),
        threads_(threads),
        width_(problem.width()) {}

  bool run(IdOrder order) {
    const auto fits = [&](int64_t segments) {
      return segments * width_ * int64_t{sizeof(State)} <= kMaxTableBytes;
    };
    if (order == IdOrder::kUnknown) {
      if (problem_.rows >= kLongOnAverage * problem_.segments || !by_stretches()) return false;
    } else if (fits(problem_.segments)) {
      by_threads();
    } else if (width_ == 1 && fits(int64_t{1} << Buckets::shift_for(problem_.segments))) {
      visit_size(size_of(data_.dtype), [&]<class Bits>(Tag<Bits>) { by_buckets<Bits>(); });
    } else {
      return false;
    }
    return decided_;
  }

 private:
  // With one lane, a state has the layout of a StateExchange.
  using State = typename ExactSum<Value<T>>::State;
  static_assert(sizeof(ExactSum<Value<float>>::State) == 3 * sizeof(double));

  // Sorted ids: neighbouring segments have neighbouring rows. Returns whether they were sorted.
  bool by_stretches() {
    const int64_t most = kMaxTileLanes / 2 / width_;
    return scan_sorted(problem_, threads_, [&](Range rows, Range keys) {
      if (keys.size() == 0) return;
      if (keys.begin == 0) rows.begin = first_row_with(problem_, ++keys.begin, rows);
      while (key_before(problem_, rows.begin) == keys.begin) --rows.begin;
      const OffStack<std::array<State, kMaxTileLanes / 2>> states;
      State* const table = states->data();
      for (int64_t key = keys.begin; key < keys.end; key += most) {
        const int64_t count = std::min(most, keys.end - key);
        const int64_t end = first_row_with(problem_, key + count, rows);
        std::memset(table, 0, count * width_ * sizeof(State));
        add_rows({std::exchange(rows.begin, end), end}, key, table);
        finish({key - 1, key - 1 + count}, table, 1, 0);
      }
    });
  }

  // Few segments. The result is exact, so here alone the threads may decide how the work is cut.
  void by_threads() {
    constexpr int64_t kClaim = 1 << 16;
    const int64_t tasks = std::clamp<int64_t>(
        problem_.rows / std::max(8 * problem_.segments, kClaim), 1, threads_.size());
    // The first and the last rows of a table take the dropped rows. More keep the tables apart.
    const int64_t pitch = (problem_.segments + 2) * width_ + 16;
    std::vector<State> tables(tasks * pitch);
    std::atomic<int64_t> claimed = 0;
    threads_.run(tasks, [&](int64_t task) {
      for (int64_t begin; (begin = claimed.fetch_add(kClaim)) < problem_.rows;) {
        add_rows({begin, std::min(begin + kClaim, problem_.rows)}, 0, &tables[task * pitch]);
      }
    });
    finish({0, problem_.segments}, &tables[width_], tasks, pitch);
  }

  // Many segments of scalars: each bucket has few.
  template <class Bits>
  void by_buckets() {
    const Buckets buckets(problem_, threads_);
    const Bits* const values = reinterpret_cast<const Bits*>(data_.data);
    const auto entries = buckets.entries([values](int64_t row) { return values[row]; }, threads_);
    threads_.run(buckets.count(), [&](int64_t bucket) {
      const Range segments = buckets.segments(bucket), places = buckets.places(bucket);
      std::vector<State> table(segments.size());
      for (int64_t place = places.begin; place < places.end; place += kKeyStretch) {
        const int count = std::min<int64_t>(kKeyStretch, places.end - place);
        uint32_t ids[kKeyStretch];
        Bits terms[kKeyStretch];
        for (int i = 0; i < count; ++i)
          ids[i] = entries[place + i].id, terms[i] = entries[place + i].payload;
        add({reinterpret_cast<const char*>(terms), 0, 1, count}, ids, segments.begin, table.data());
      }
      finish(segments, table.data(), 1, 0);
    });
  }

  void add_rows(Range rows, uint32_t first_key, State* table) const {
    for_each_keys(problem_, rows, [&](int64_t row, const uint32_t* keys, int count) {
      add({data_.data + row * width_ * size_of(data_.dtype), 0, 1, count * width_, 4096}, keys,
          first_key, table);
    });
  }

  void add(const Runs& rows, const uint32_t* keys, uint32_t first_key, State* table) const {
    struct Doubles {
      alignas(64) double at[kKeyStretch * kMaxWidth + kMaxLanes];
    };
    const OffStack<Doubles> doubles;
    double* const terms = doubles->at;
    staging_.convert(rows, data_.dtype, reinterpret_cast<char*>(terms), DType::kF64, false);
    const FloatEnvironment upward(FloatEnvironment::kUpward);
    if (std::is_same_v<T, float> && width_ == 1 && !problem_.columns.options.divide) {
      staging_.add_to_bounds(terms, keys, rows.length, first_key, reinterpret_cast<double*>(table));
    } else {
      scatter(terms, terms + rows.length, keys, first_key, width_, table);
    }
  }

  __attribute__((noinline)) static void scatter(const double* term, const double* end,
                                                const uint32_t* key, uint32_t first_key, int width,
                                                State* table) {
    for (; term != end; ++key) {
      State* state = table + (*key - first_key) * width;
      for (int column = 0; column < width; ++column, ++state) {
        state->sum.add(*term++);
        state->count += 1;
      }
    }
  }

  void finish(Range segments, const State* tables, int64_t parts, int64_t pitch) {
    const OffStack<Workspace> workspace(staging_);
    const int64_t outputs = segments.size() * width_;
    for (int64_t first = 0; first < outputs; first += kMaxTileLanes / 2) {
      const int count = std::min<int64_t>(kMaxTileLanes / 2, outputs - first);
      Tile tile(problem_.columns, kernel_, *workspace, count);
      tile.unpack(reinterpret_cast<const char*>(tables + first), sizeof(State), parts,
                  pitch * sizeof(State));
      const int64_t begin = segments.begin * width_ + first;
      Undecided undecided;
      if (tile.finish({begin, begin + count}, undecided)) decided_ = false;
    }
  }

  const SegmentProblem& problem_;
  const Operand& data_;
  const Kernel& kernel_;
  const Staging& staging_;
  Threads& threads_;
  const int width_;
  std::atomic<bool> decided_ = true;
};

}  // namespace

bool sum_in_tables(const SegmentProblem& problem, IdOrder order, const Kernel& kernel,
                   const Staging& staging, Threads& threads) {
  if (!kernel.is_plain_sum || problem.width() > kMaxWidth) return false;
  if (kernel.input == DType::kF64)
    return TableSum<double>(problem, kernel, staging, threads).run(order);
  // Terms go straight to doubles, so they must not be ones that a float would round.
  const DType stored = problem.columns.operands[kFirst].dtype;
  return (size_of(stored) < 4 || stored == DType::kF32) &&
         TableSum<float>(problem, kernel, staging, threads).run(order);
}

}  // namespace jaxreduce::cpu
