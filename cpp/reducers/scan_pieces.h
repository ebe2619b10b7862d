// Cuts long sequences into pieces that can be summed side by side. A first read gives each piece's
// exact total, and from those the sum that it starts from.
#pragma once

#include "core/sequences.h"
#include "reducers/records.h"
#include "reducers/running_sum.h"

namespace jaxreduce {

// Evenly spaced elements.
struct Strand {
  int64_t offset;
  int64_t stride;
  int64_t length;

  JR_INLINE int64_t at(int64_t step) const { return offset + step * stride; }
};

// The pieces are numbered as [outer][piece][inner], and each is a strand.
struct ScanPieces {
  int64_t outer, length, inner;
  bool reverse;
  RecordLayout layout;
  int64_t count;  // for each sequence
  int64_t steps;  // of each piece but the last
  const uint32_t* starts;
  uint32_t* records = nullptr;

  // There is at least one element.
  JR_INLINE ScanPieces(const ScanProblem& problem, int64_t most_strands, int64_t least_steps)
      : outer(problem.x.outer),
        length(problem.x.length),
        inner(problem.x.inner),
        reverse(problem.reverse),
        layout{Holds::kSums, problem.x.wide()},
        starts(problem.starts) {
    const int64_t most = lesser_of(most_strands / (outer * inner), length / least_steps);
    steps = most > 1 ? round_up(ceil_div(length, most), kMaxBlock) : length;
    count = ceil_div(length, steps);
  }

  JR_INLINE int64_t strands() const { return outer * count * inner; }

  // `memory` has room for a record for each strand.
  JR_INLINE void keep_in(uint32_t* memory) { starts = records = memory; }

  JR_INLINE Strand strand(int64_t index) const {
    const int64_t line = divide(index, inner), block = count == 1 ? line : divide(line, count);
    const int64_t first = (line - block * count) * steps;
    const int64_t row = block * length + (reverse ? length - 1 - first : first);
    return {index + (row - line) * inner, reverse ? -inner : inner,
            lesser_of(steps, length - first)};
  }
};

inline namespace JR_TARGET {

JR_INLINE void set_total(const ScanPieces& pieces, int64_t strand, StateView<const char> total) {
  uint32_t* const words = pieces.records + strand * pieces.layout.words();
  for (int i = 0; i < pieces.layout.words(); ++i) words[i] = 0;
  Record<uint32_t>{words, pieces.layout}.add_state(total);
}

// Turns the totals of a sequence's pieces into their starts.
JR_INLINE void chain(const ScanPieces& pieces, int64_t sequence, const uint32_t* given) {
  const int words = pieces.layout.words();
  const int64_t first =
      sequence + divide(sequence, pieces.inner) * (pieces.count - 1) * pieces.inner;
  uint32_t sum[RecordLayout{Holds::kSums, true}.words()];
  for (int i = 0; i < words; ++i) sum[i] = given ? given[sequence * words + i] : 0;
  for (int64_t piece = 0; piece < pieces.count; ++piece) {
    uint32_t* const record = pieces.records + (first + piece * pieces.inner) * words;
    Record<uint32_t>{record, pieces.layout}.add_record(sum);
    for (int i = 0; i < words; ++i) {
      const uint32_t before = sum[i];
      sum[i] = record[i];
      record[i] = before;
    }
  }
}

JR_INLINE void get_start(const ScanPieces& pieces, int64_t strand, StateView<char> start) {
  const RecordLayout layout = pieces.layout;
  Record<const uint32_t>{pieces.starts + strand * layout.words(), layout}.to_state(start, layout);
}

}  // namespace JR_TARGET
}  // namespace jaxreduce
