// The vector loops of running sums. Compiled for each instruction set.
#include "cpu/runtime/sequences.h"
#include "cpu/vector/strands.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

using cpu::StrandRange;

template <class T>
struct Group {
  const ScanProblem* problem;
  StrandGroup strands;
  Scanner<T> scanner;

  JR_INLINE void start(const ScanProblem& of, const ScanPieces& pieces, int64_t first, int live) {
    problem = &of;
    const int64_t column = modulo(first, pieces.inner);
    if (pieces.count == 1) {
      strands.assign_whole(live, pieces.strand(first), column, pieces.inner);
    } else {
      strands.assign(live, pieces.inner - column,
                     [&](int i) JR_LAMBDA { return pieces.strand(first + i); });
    }
    scanner.start_from_zero();
  }

  JR_INLINE void load(int64_t first, int steps, Lanes<T>* terms) const {
    visit_stored<T>(problem->x.dtype, [&]<class Stored>(Tag<Stored>) JR_LAMBDA {
      strands.template load<Stored>(problem->x.data, first, steps, terms);
    });
    if (!problem->skip_nan) return;
    for (int i = 0; i < steps; ++i) terms[i] = select(is_nan(terms[i]), Lanes<T>(0), terms[i]);
  }
};

template <class T>
void total(const ScanProblem& problem, const ScanPieces& pieces, StrandRange range) {
  for (int done = 0; done < range.count; done += kLanes) {
    Group<T> group;
    group.start(problem, pieces, range.first + done, lesser_of(range.count - done, kLanes));
    const char* const totals =
        reinterpret_cast<const char*>(&group.scanner.catch_up(group, group.strands.longest()));
    for (int i = 0; i < group.strands.live(); ++i)
      set_total(pieces, range.first + done + i, {totals + i * sizeof(int64_t), sizeof(I64)});
  }
}

template <class T>
bool scan(const ScanProblem& problem, const ScanPieces& pieces, StrandRange range,
          const cpu::Staging& staging, char* workspace) {
  Group<T>* const groups = reinterpret_cast<Group<T>*>(workspace);
  // Neighbouring columns advance together, so that memory is read in long runs.
  const int together = pieces.inner >= kLanes ? range.count : kLanes;
  const int at_once = together > kLanes ? 16 : StrandGroup::kMaxSteps;
  bool redone = false;
  for (int done = 0; done < range.count; done += together) {
    const int count = ceil_div(together, kLanes);
    int64_t longest = 0;
    for (int g = 0; g < count; ++g) {
      const int64_t first = range.first + done + g * kLanes;
      const int live = lesser_of(range.count - done - g * kLanes, kLanes);
      groups[g].start(problem, pieces, first, live);
      longest = greater_of(groups[g].strands.longest(), longest);
      if (!pieces.starts) continue;
      const auto fill = [&](auto& exact) JR_LAMBDA {
        for (int i = 0; i < live; ++i)
          get_start(pieces, first + i,
                    {reinterpret_cast<char*>(&exact) + i * sizeof(int64_t), sizeof(I64)});
      };
      groups[g].scanner.start_from(fill, live);
    }
    for (int64_t first = 0; first < longest; first += at_once) {
      for (Group<T>* group = groups; group < groups + count; ++group) {
        const int steps = lesser_of(group->strands.longest() - first, int64_t{at_once});
        if (first >= group->strands.longest()) continue;
        Lanes<T> sums[StrandGroup::kMaxSteps];
        group->scanner.scan(*group, first, steps, problem.format, group->strands.live(), sums);
        group->strands.store(sums, first, steps, problem.result, staging);
        redone |= group->scanner.has_redone();
      }
    }
  }
  return redone;
}

template <class T>
constexpr cpu::ScanKernels kKernels = {cpu::kMaxScanGroups * sizeof(Group<T>), total<T>, scan<T>};

}  // namespace

extern const cpu::ScanKernels kScan[2] = {kKernels<float>, kKernels<double>};

}  // namespace jaxreduce::inline JR_TARGET
