#include <vector>

#include "cpu/runtime/counters.h"
#include "cpu/runtime/memory.h"
#include "cpu/sequences/drivers.h"
#include "sequences/cumsum.h"

namespace jaxreduce::cpu {
namespace {

// A piece's start costs about as much as 50 steps.
constexpr int64_t kLeastPieceSteps = 512;

// Turns the totals of a sequence's pieces into their starts.
void chain(const CumsumPieces& pieces, int64_t sequence, const uint32_t* given) {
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

}  // namespace

template <>
void run(const CumsumProblem& problem, const InstructionSet& set, Threads& threads) {
  const Sequences& x = problem.x;
  if (x.size == 0) return;
  prefer_huge_pages(problem.result.data, x.size * size_of(problem.result.dtype));
  const CumsumKernels& kernels = set.sequences.cumsum[x.wide()];
  const int lanes = set.staging->lanes;

  // Pieces take a second read, so they are cut only if lanes or threads would be idle.
  const int64_t workers = std::clamp<int64_t>(x.size / kTaskElements, 1, threads.size());
  const bool is_idle = x.count() < lanes * workers;
  CumsumPieces pieces(problem, is_idle ? lanes * workers * 4 : 0, kLeastPieceSteps);

  // A vector should not straddle two lines of columns that are wide enough to fill it.
  const int64_t line = x.inner >= lanes ? x.inner : pieces.subsequences();
  const int64_t wanted = x.inner >= lanes ? ceil_div(pieces.subsequences(), workers) : 1;
  const int64_t width = x.inner >= lanes
                            ? std::min<int64_t>(round_up(wanted, lanes), kMaxCumsumGroups * lanes)
                            : lanes * std::clamp<int64_t>(4096 / pieces.steps, 1, 1024);
  const int64_t per_line = ceil_div(line, width), ranges = pieces.subsequences() / line * per_line;
  const int64_t per_task = ceil_div(kTaskElements, std::min(width, line) * pieces.steps);
  const auto range_at = [&](int64_t i) {
    const int64_t column = i % per_line * width;
    return SubsequenceRange{i / per_line * line + column, int(std::min(width, line - column))};
  };

  std::vector<uint32_t> records(pieces.count > 1 ? pieces.subsequences() * pieces.layout.words()
                                                 : 0);
  if (pieces.count > 1) {
    pieces.keep_in(records.data());
    threads.run(ranges, [&](int64_t i) { kernels.total(problem, pieces, range_at(i)); });
    for (int64_t i = 0; i < x.count(); ++i) chain(pieces, i, problem.starts);
  }
  counters.tasks += ranges > per_task ? ceil_div(ranges, per_task) : 0;
  run_in_ranges(threads, ranges, per_task, [&](int64_t begin, int64_t end) {
    const auto workspace =
        allocate<CacheLine>(ceil_div(kernels.workspace_bytes, sizeof(CacheLine)));
    for (int64_t i = begin; i < end; ++i) {
      if (kernels.prefixes(problem, pieces, range_at(i), *set.staging, workspace[0].bytes))
        ++counters.redone;
    }
  });
}

}  // namespace jaxreduce::cpu
