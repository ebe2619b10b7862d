#include "cpu/segments/table.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <vector>

#include "cpu/dense/tile.h"
#include "cpu/runtime/counters.h"
#include "cpu/segments/buckets.h"

namespace jaxreduce::cpu {
namespace {

// A table stays in the second-level cache. For rows of a few bytes, the third is good enough.
constexpr int64_t kTableBytes = 768 << 10, kNarrowTableBytes = 3 << 20;
// Sorting costs the same for any row, so it pays for wide ones, whose states then stay in
// registers.
constexpr int64_t kMaxWidth = 128, kMaxWidthOfMany = 32;
// Sorted segments of this many rows are worth vectors along them.
constexpr int64_t kLongOnAverage = 48;
// The elements that are converted, and the outputs that are finished, at a time.
constexpr int kStretchElements = 2048, kFinishedTogether = kMaxTileLanes / 2;

// Uninitialised bytes that start at a line of the cache. An aligned `new` would fragment the heap.
class TableMemory {
 public:
  explicit TableMemory(int64_t bytes) : memory_(allocate<char>(bytes + 64)) {}
  char* data() const { return memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % 64; }

 private:
  std::unique_ptr<char[]> memory_;
};

class Tables {
 public:
  Tables(const SegmentProblem& problem, const Kernel& kernel, const InstructionSet& set,
         Threads& threads)
      : problem_(problem),
        data_(problem.columns.operands[kFirst]),
        kernel_(kernel),
        staging_(*set.staging),
        threads_(threads),
        table_fold_(set.table_fold_for(problem.op, problem.width())),
        width_(std::min(problem.width(), kMaxWidth + 1)),
        groups_(ceil_div(width_, table_fold_.lanes)),
        key_bytes_(groups_ * table_fold_.lanes * table_fold_.state_bytes) {}

  bool run_sorted() {
    const bool applies = can_fold() && width_ <= kMaxWidthOfMany &&
                         problem_.rows < kLongOnAverage * problem_.segments && !mostly_empty();
    return applies && by_stretches() && decided_;
  }

  bool run_unsorted() {
    if (!can_fold() || mostly_empty()) return false;
    if (problem_.segments * key_bytes_ <= (width_ <= 4 ? kNarrowTableBytes : kTableBytes)) {
      by_tasks();
    } else if (width_ <= kMaxWidthOfMany &&
               key_bytes_ << Buckets::shift_for(problem_.segments) <= kNarrowTableBytes) {
      by_buckets();
    } else {
      return false;
    }
    return decided_;
  }

 private:
  // Terms of 8 bytes at most, and a vector more.
  struct Buffers {
    alignas(64) char gathered[kStretchElements * 8];
    alignas(64) char converted[(kStretchElements + 2 * kMaxLanes) * 8];
  };

  bool can_fold() const {
    return table_fold_.fold && table_fold_.state_bytes == kernel_.state_bytes &&
           width_ <= kMaxWidth;
  }

  // If most segments are empty, filling their results is quicker than finishing every state.
  bool mostly_empty() const { return problem_.rows * std::max(32 / width_, 2) < problem_.segments; }

  // Sorted ids: neighbouring segments have neighbouring rows. Returns whether they were sorted.
  bool by_stretches() {
    struct Table {
      alignas(64) char bytes[kStateBytes];
    };
    const int64_t most = std::min<int64_t>(kFinishedTogether / width_, kStateBytes / key_bytes_);
    return scan_sorted(problem_, threads_, [&](Range rows, Range keys) {
      if (keys.size() == 0) return;
      if (keys.begin == 0) rows.begin = first_row_with(problem_, ++keys.begin, rows);
      while (key_before(problem_, rows.begin) == keys.begin) --rows.begin;
      const OffStack<Table> memory;
      char* const table = memory->bytes;
      for (int64_t key = keys.begin; key < keys.end; key += most) {
        const int64_t count = std::min(most, keys.end - key);
        const int64_t end = first_row_with(problem_, key + count, rows);
        table_fold_.clear(table, count * groups_);
        fold_rows({std::exchange(rows.begin, end), end}, key, table);
        finish({key - 1, key - 1 + count}, {&table, 1}, 0);
      }
    });
  }

  // Few segments: each task has a table of them all. Only the shape decides how the rows are cut.
  void by_tasks() {
    const int64_t rows = problem_.rows, segments = problem_.segments;
    const int64_t affordable =
        std::max<int64_t>(rows / (48 * segments), rows > 8 * segments ? 2 : 1);
    const int64_t tasks = std::bit_floor(
        uint64_t(std::clamp<int64_t>(std::min(affordable, rows * width_ >> 15), 1, 16)));
    // The first and the last key take the dropped rows.
    const int64_t keys = segments + 2, pitch = round_up(keys * key_bytes_, 128);
    const TableMemory memory(tasks * pitch);
    counters.note_heap(tasks * pitch);
    std::vector<char*> tables(tasks);
    threads_.run(tasks, [&](int64_t task) {
      tables[task] = memory.data() + task * pitch;
      table_fold_.clear(tables[task], keys * groups_);
      fold_rows(Chunks{rows, tasks}[task], 0, tables[task]);
    });
    const Chunks shares{segments, std::clamp<int64_t>(tasks * pitch >> 19, 1, segments)};
    threads_.run(shares.count, [&](int64_t i) { finish(shares[i], tables, shares[i].begin + 1); });
  }

  // Many segments: the rows are dealt into buckets, each of which has few.
  void by_buckets() {
    const int row_bytes = width_ * size_of(data_.dtype);
    if (row_bytes <= 8 && std::has_single_bit(unsigned(row_bytes))) {
      return visit_size(row_bytes, [&]<class Bits>(Tag<Bits>) {
        const auto row_itself = [data = data_.data](int64_t row) {
          Bits bits;
          std::memcpy(&bits, data + row * sizeof bits, sizeof bits);
          return bits;
        };
        fold_buckets(row_itself, [](const Entry<Bits>* entries, int count, char* to) {
          for (int i = 0; i < count; ++i)
            std::memcpy(to + i * sizeof(Bits), &entries[i].payload, sizeof(Bits));
        });
      });
    }
    const auto fetch = [&](const Entry<uint32_t>* entries, int count, char* to) {
      int64_t rows[kKeyStretch];
      for (int i = 0; i < count; ++i) {
        rows[i] = entries[i].payload;
        __builtin_prefetch(data_.data + rows[i] * row_bytes, 0, 2);
        __builtin_prefetch(data_.data + (rows[i] + 1) * row_bytes - 1, 0, 2);
      }
      staging_.copy_pieces({data_.data, 0, 1, rows, count, row_bytes, row_bytes}, to);
    };
    fold_buckets([](int64_t row) { return uint32_t(row); }, fetch);
  }

  // `fetch(entries, count, to)` lines up the rows of some entries.
  template <class PayloadOf, class Fetch>
  void fold_buckets(PayloadOf payload_of, Fetch fetch) {
    const Buckets buckets(problem_, threads_);
    const auto entries = buckets.entries(payload_of, threads_);
    const Chunks tasks{buckets.count(), std::min<int64_t>(buckets.count(), 32)};
    threads_.run(tasks.count, [&](int64_t task) {
      const TableMemory memory(buckets.segments(0).size() * key_bytes_);
      char* const table = memory.data();
      const OffStack<Buffers> buffers;
      for (int64_t bucket = tasks[task].begin; bucket < tasks[task].end; ++bucket) {
        const Range segments = buckets.segments(bucket), places = buckets.places(bucket);
        table_fold_.clear(table, segments.size() * groups_);
        for (int64_t place = places.begin; place < places.end; place += stretch()) {
          const int count = std::min<int64_t>(stretch(), places.end - place);
          uint32_t ids[kKeyStretch];
          for (int i = 0; i < count; ++i) ids[i] = entries[place + i].id;
          fetch(&entries[place], count, buffers->gathered);
          fold({convert(buffers->gathered, count, 0, *buffers), count, width_, ids,
                uint32_t(segments.begin)},
               table);
        }
        finish(segments, {&table, 1}, 0);
      }
    });
  }

  int stretch() const { return std::min(kKeyStretch, kStretchElements / width_); }

  void fold_rows(Range rows, uint32_t first_key, char* table) const {
    const OffStack<Buffers> buffers;
    const int bytes = size_of(data_.dtype);
    const bool as_stored =
        is_stored_as(data_.dtype, kernel_.input) && !problem_.columns.options.truth;
    for (int64_t row = rows.begin; row < rows.end; row += stretch()) {
      const int count = std::min<int64_t>(stretch(), rows.end - row);
      uint32_t keys[kKeyStretch];
      read_keys(problem_, row, count, keys);
      const char* terms = data_.data + row * width_ * bytes;
      if (!as_stored || (row + count) * width_ + table_fold_.lanes > data_.size)
        terms = convert(terms, count, 4096, *buffers);
      fold({terms, count, width_, keys, first_key}, table);
    }
  }

  const char* convert(const char* rows, int count, ptrdiff_t prefetch_bytes,
                      Buffers& buffers) const {
    staging_.convert({rows, 0, 1, count * width_, prefetch_bytes}, data_.dtype, buffers.converted,
                     kernel_.input, problem_.columns.options.truth);
    std::memset(buffers.converted + count * width_ * size_of(kernel_.input), 0, kMaxLanes * 8);
    return buffers.converted;
  }

  void fold(const KeyedRows& rows, char* table) const {
    in_mode(table_fold_.mode, [&] { table_fold_.fold(table, rows, problem_.columns.options); });
  }

  // Merges the tables in order. In each, the first of `segments` has the key `first_key`.
  void finish(Range segments, std::span<char* const> tables, int64_t first_key) {
    const OffStack<Workspace> workspace(staging_);
    const int most = kFinishedTogether / width_;
    for (int64_t done = 0; done < segments.size(); done += most) {
      const int count = std::min<int64_t>(most, segments.size() - done);
      Tile tile(problem_.columns, kernel_, *workspace, count * width_);
      tile.merge_parts(tables.size(), [&](int64_t part, States to) {
        table_fold_.to_planes(tables[part] + (first_key + done) * key_bytes_, count, width_, to);
      });
      const int64_t first = (segments.begin + done) * width_;
      Undecided undecided;
      if (tile.finish({first, first + count * width_}, undecided)) decided_ = false;
    }
  }

  const SegmentProblem& problem_;
  const Operand& data_;
  const Kernel& kernel_;
  const Staging& staging_;
  Threads& threads_;
  const TableFold& table_fold_;
  const int width_, groups_;
  const int64_t key_bytes_;
  std::atomic<bool> decided_ = true;
};

}  // namespace

bool fold_sorted_in_tables(const SegmentProblem& problem, const Kernel& kernel,
                           const InstructionSet& set, Threads& threads) {
  return Tables(problem, kernel, set, threads).run_sorted();
}

bool fold_unsorted_in_tables(const SegmentProblem& problem, const Kernel& kernel,
                             const InstructionSet& set, Threads& threads) {
  const bool done = Tables(problem, kernel, set, threads).run_unsorted();
  counters.tables += done;
  return done;
}

}  // namespace jaxreduce::cpu
