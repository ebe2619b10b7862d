#include "sequences/quantile.h"
#include "cpu/sequences/quantile_search.h"

namespace jaxreduce::cpu {
namespace {

// With more columns than this, reading one where it lies wastes most of each cache line.
constexpr int64_t kMostStridedColumns = 4;

template <class T>
class Quantiles {
 public:
  using Key = IntOf<T>;

  Quantiles(const QuantileProblem& problem, const InstructionSet& set, Threads& threads)
      : problem_(problem),
        x_(problem.x),
        kernels_(set.sequences.quantile[sizeof(T) == 8]),
        lanes_(set.staging->lanes),
        threads_(threads) {}

  void run(int64_t begin, int64_t end) {
    // The extra vector keeps the rows from sharing their sets in the cache.
    const int64_t pitch = round_up(x_.length, kMaxLanes) + kMaxLanes;
    const bool in_groups = x_.inner > kMostStridedColumns;
    if (!in_groups && x_.length > Selection<Key>::kCachedKeys) {
      for (int64_t sequence = begin; sequence < end; ++sequence) {
        const auto read = [&](int64_t first, int count, Key* buffer) {
          kernels_.read_keys(problem_, sequence, first, count, reinterpret_cast<char*>(buffer));
          return buffer;
        };
        finish(sequence, {kernels_, threads_, x_.length, read});
      }
      return;
    }
    const int group = in_groups ? std::min<int64_t>(lanes_, end - begin) : 1;
    const auto keys = allocate<Key>(group * pitch);
    counters.note_heap(group * pitch * sizeof(Key));
    char* const rows = reinterpret_cast<char*>(keys.get());
    for (int64_t first = begin; first < end; first += group) {
      const int count = std::min<int64_t>(group, end - first);
      in_groups ? kernels_.copy_keys(problem_, first, count, rows, pitch * sizeof(Key))
                : kernels_.read_keys(problem_, first, 0, x_.length, rows);
      for (int i = 0; i < count; ++i)
        finish(first + i, {kernels_, threads_, x_.length, &keys[i * pitch]});
    }
  }

 private:
  void finish(int64_t sequence, const Selection<Key>& selection) {
    const KeySummary summary = selection.summarize();
    const int64_t numbers = summary.has_nan ? 0 : summary.numbers;
    positions_.clear(), wanted_.clear();
    for (int64_t k = 0; k < problem_.quantiles; ++k) {
      const Position position =
          positions_.emplace_back(position_of(problem_, sequence, k, numbers));
      wanted_.insert(wanted_.end(), {{position.rank, 0}, {position.upper_rank(), 0}});
    }
    std::ranges::sort(wanted_, {}, &Ranked::rank);
    if (numbers > 0) selection.find(wanted_, summary.least, summary.greatest);

    const auto element = [&](int64_t rank) {
      return reinterpret<T>(
          flip_order(Key(std::ranges::lower_bound(wanted_, rank, {}, &Ranked::rank)->key)));
    };
    for (int64_t k = 0; k < problem_.quantiles; ++k) {
      const Position& position = positions_[k];
      const double a = element(position.rank), b = element(position.upper_rank());
      const double found[] = {interpolate(a, b, position.fraction, problem_.format), a, b,
                              position.fraction};
      for (int r = 0; r < problem_.result_count; ++r)
        write_float(problem_.results[r].data, problem_.results[r].dtype, k * x_.count() + sequence,
                    found[r]);
    }
  }

  const QuantileProblem& problem_;
  const Sequences& x_;
  const QuantileKernels& kernels_;
  const int lanes_;
  Threads& threads_;
  std::vector<Position> positions_;
  std::vector<Ranked> wanted_;
};

}  // namespace

template <>
void run(const QuantileProblem& problem, const InstructionSet& set, Threads& threads) {
  const Sequences& x = problem.x;
  if (x.count() == 0 || problem.quantiles == 0) return;
  for (int r = 0; r < problem.result_count; ++r)
    prefer_huge_pages(problem.results[r].data,
                      problem.quantiles * x.count() * size_of(problem.results[r].dtype));
  const auto select = [&](int64_t begin, int64_t end, Threads& helpers) {
    if (x.length <= kMaxSortedLength)
      return set.sequences.quantile[x.wide()].sort_and_pick(problem, begin, end - begin,
                                                            *set.staging);
    x.wide() ? Quantiles<double>(problem, set, helpers).run(begin, end)
             : Quantiles<float>(problem, set, helpers).run(begin, end);
  };
  const int64_t unit =
      x.inner > kMostStridedColumns || x.length <= kMaxSortedLength ? set.staging->lanes : 1;
  if (x.length > 4 * kTaskElements && x.count() < 2 * unit * threads.size())
    return threads.run(1, [&](int64_t) { select(0, x.count(), threads); });
  const int64_t per_task = round_up(ceil_div(kTaskElements, x.length + problem.quantiles), unit);
  counters.tasks += x.count() > per_task ? ceil_div(x.count(), per_task) : 0;
  run_in_ranges(threads, x.count(), per_task, [&](int64_t begin, int64_t end) {
    OneThread alone;
    select(begin, end, alone);
  });
}

}  // namespace jaxreduce::cpu
