#include "sequences/records.h"

#include "cpu/runtime/memory.h"
#include "cpu/sequences/drivers.h"

namespace jaxreduce::cpu {

template <>
void run(const RecordProblem& shared, const InstructionSet&, Threads& threads) {
  const int words = shared.action == RecordAction::kToStates ? shared.of_states.state_words()
                                                             : shared.layout.words();
  if (shared.result != shared.records) prefer_huge_pages(shared.result, 4 * words * shared.count);
  const int64_t per_task = ceil_div(kTaskElements / 8, std::max<int64_t>(shared.parts, 1));
  run_in_ranges(threads, shared.count, per_task, [&](int64_t begin, int64_t end) {
    const RecordProblem problem = shared;  // a copy that no store can alias
    constexpr RecordLayout kCommon{Holds::kSums, false};
    if (problem.layout.holds != kCommon.holds || problem.layout.wide) {
      for (int64_t i = begin; i < end; ++i) update_record(problem, problem.layout, i);
      return;
    }
    for (int64_t i = begin; i < end; ++i) {
      __builtin_prefetch(problem.records + (i + 32) * kCommon.words());
      update_record(problem, kCommon, i);
    }
  });
}

}  // namespace jaxreduce::cpu
