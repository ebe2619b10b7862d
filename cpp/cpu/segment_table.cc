#include "cpu/segment_table.h"

#include <algorithm>
#include <vector>

#include "cpu/dispatch.h"
#include "cpu/driver.h"
#include "cpu/float_environment.h"
#include "cpu/grouping.h"
#include "reducers/bounded_sum.h"

namespace jaxreduce::cpu {
namespace {

// A table stays in the second-level cache.
constexpr int64_t kMaxTableBytes = 768 << 10;
// From this width on, whole vectors of a row are worth the grouping.
constexpr int64_t kMaxWidth = 8;

// With one lane, a state has the layout of a StateExchange.
template <class T>
using State = typename ExactSum<Value<T>>::State;

template <class T, bool kCounts, bool kScalars>
__attribute__((noinline)) void scatter(const T* values, const uint32_t* keys, int count, int width,
                                       State<T>* table) {
  for (int i = 0; i < count; ++i) {
    for (int column = 0; column < (kScalars ? 1 : width); ++column) {
      State<T>& state = table[kScalars ? keys[i] : keys[i] * width + column];
      state.sum.add(*values++);
      if constexpr (kCounts) state.count += 1;
    }
  }
}

template <class T>
bool run_tables(const SegmentProblem& problem, const Kernel& kernel, const Staging& staging,
                Threads& threads) {
  const int width = problem.width();
  const Operand& data = problem.columns.operands[kFirst];
  const bool counts = problem.columns.options.divide;
  const auto add_rows = width == 1 ? (counts ? scatter<T, true, true> : scatter<T, false, true>)
                                   : (counts ? scatter<T, true, false> : scatter<T, false, false>);
  // The result is exact, so here alone the threads may decide how the work is cut.
  const int64_t tasks = std::clamp<int64_t>(problem.rows / std::max<int64_t>(8 * problem.segments, 1 << 16), 1, threads.size());
  // The first and the last rows of a table take the rows that are dropped.
  const int64_t entries = (problem.segments + 2) * width;
  std::vector<State<T>> tables(tasks * entries);
  std::atomic<int64_t> claimed = 0;
  threads.run(tasks, [&](int64_t task) {
    constexpr int64_t kClaim = 1 << 16;
    alignas(64) T values[kKeyStretch * kMaxWidth + kMaxLanes];
    for (int64_t begin; (begin = claimed.fetch_add(kClaim)) < problem.rows;) {
      for_each_keys(problem, begin, std::min(begin + kClaim, problem.rows), [&](int64_t row, const uint32_t* keys, int count) {
        const Runs rows{data.data + row * width * size_of(data.dtype), 0, 1, count * width, 4096};
        staging.convert(rows, data.dtype, reinterpret_cast<char*>(values), kDTypeOf<T>, false);
        const FloatEnvironment upward(FloatEnvironment::kUpward);
        add_rows(values, keys, count, width, &tables[task * entries]);
      });
    }
  });

  const int64_t outputs = problem.outputs();
  for (int64_t task = 0; task < tasks; ++task) {
    std::copy_n(&tables[task * entries + width], outputs, &tables[task * outputs]);
  }
  std::vector<uint8_t> undecided(outputs);
  Problem combine = problem.columns;
  combine.stage = Stage::kCombine;
  combine.exchange = {reinterpret_cast<char*>(tables.data()), tasks, outputs, sizeof(State<T>),
                      nullptr, undecided.data()};
  run(combine, kernel, staging, threads);
  return std::ranges::count(undecided, 1) == 0;
}

}  // namespace

bool sum_in_tables(const SegmentProblem& problem, const Kernel& kernel, const Staging& staging,
                   Threads& threads) {
  if (problem.width() > kMaxWidth || problem.outputs() * kernel.state_bytes > kMaxTableBytes ||
      problem.rows < 2 * problem.segments) {
    return false;
  }
  const Registry& registry = instruction_set().registry;
  if (&kernel == registry.find("sum_f32")->reducer) return run_tables<float>(problem, kernel, staging, threads);
  if (&kernel == registry.find("sum_f64")->reducer) return run_tables<double>(problem, kernel, staging, threads);
  return false;
}

}  // namespace jaxreduce::cpu
