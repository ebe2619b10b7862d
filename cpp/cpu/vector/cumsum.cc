// The vector loops of cumsums. Compiled for each instruction set.
#include "cpu/runtime/sequences.h"
#include "cpu/vector/subsequences.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

using cpu::SubsequenceRange;

template <class T>
struct Group {
  const CumsumProblem* problem;
  SubsequenceGroup subsequences;
  Cumsum<T> cumsum;

  JR_INLINE void start(const CumsumProblem& of, const CumsumPieces& pieces, int64_t first,
                       int live) {
    problem = &of;
    const int64_t column = modulo(first, pieces.inner);
    if (pieces.count == 1) {
      subsequences.assign_whole(live, pieces.subsequence(first), column, pieces.inner);
    } else {
      subsequences.assign(live, pieces.inner - column,
                          [&](int i) JR_LAMBDA { return pieces.subsequence(first + i); });
    }
    cumsum.start_from_zero();
  }

  JR_INLINE void load(int64_t first, int steps, Lanes<T>* terms) const {
    visit_stored<T>(problem->x.dtype, [&]<class Stored>(Tag<Stored>) JR_LAMBDA {
      subsequences.template load<Stored>(problem->x.data, first, steps, terms);
    });
    if (!problem->skip_nan) return;
    for (int i = 0; i < steps; ++i) terms[i] = select(is_nan(terms[i]), Lanes<T>(0), terms[i]);
  }
};

template <class T>
void total(const CumsumProblem& problem, const CumsumPieces& pieces, SubsequenceRange range) {
  for (int done = 0; done < range.count; done += kLanes) {
    Group<T> group;
    group.start(problem, pieces, range.first + done, lesser_of(range.count - done, kLanes));
    const char* const totals =
        reinterpret_cast<const char*>(&group.cumsum.catch_up(group, group.subsequences.longest()));
    for (int i = 0; i < group.subsequences.live(); ++i)
      set_total(pieces, range.first + done + i, {totals + i * sizeof(int64_t), sizeof(I64)});
  }
}

template <class T>
bool prefixes(const CumsumProblem& problem, const CumsumPieces& pieces, SubsequenceRange range,
              const cpu::Staging& staging, char* workspace) {
  Group<T>* const groups = reinterpret_cast<Group<T>*>(workspace);
  // Neighbouring columns advance together, so that memory is read in long runs.
  const int together = pieces.inner >= kLanes ? range.count : kLanes;
  const int at_once = together > kLanes ? 16 : SubsequenceGroup::kMaxSteps;
  bool redone = false;
  for (int done = 0; done < range.count; done += together) {
    const int count = ceil_div(together, kLanes);
    int64_t longest = 0;
    for (int g = 0; g < count; ++g) {
      const int64_t first = range.first + done + g * kLanes;
      const int live = lesser_of(range.count - done - g * kLanes, kLanes);
      groups[g].start(problem, pieces, first, live);
      longest = greater_of(groups[g].subsequences.longest(), longest);
      if (!pieces.starts) continue;
      const auto fill = [&](auto& exact) JR_LAMBDA {
        for (int i = 0; i < live; ++i)
          get_start(pieces, first + i,
                    {reinterpret_cast<char*>(&exact) + i * sizeof(int64_t), sizeof(I64)});
      };
      groups[g].cumsum.start_from(fill, live);
    }
    for (int64_t first = 0; first < longest; first += at_once) {
      for (Group<T>* group = groups; group < groups + count; ++group) {
        const int steps = lesser_of(group->subsequences.longest() - first, int64_t{at_once});
        if (first >= group->subsequences.longest()) continue;
        Lanes<T> sums[SubsequenceGroup::kMaxSteps];
        group->cumsum.advance(*group, first, steps, problem.format, group->subsequences.live(),
                              sums);
        group->subsequences.store(sums, first, steps, problem.result, staging);
        redone |= group->cumsum.has_redone();
      }
    }
  }
  return redone;
}

template <class T>
constexpr cpu::CumsumKernels kKernels = {cpu::kMaxCumsumGroups * sizeof(Group<T>), total<T>,
                                         prefixes<T>};

}  // namespace

extern const cpu::CumsumKernels kCumsum[2] = {kKernels<float>, kKernels<double>};

}  // namespace jaxreduce::inline JR_TARGET
