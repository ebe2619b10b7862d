#include "core/plan.h"

#include <algorithm>

namespace jaxreduce {
namespace {

bool continues(const Axis& inner, const Axis& outer) {
  return std::ranges::equal((inner.stride * inner.size).of, outer.stride.of);
}

}  // namespace

PlanBuilder::PlanBuilder(Plan& plan) : plan_(plan) {
  plan.kept.rank = plan.reduced.rank = 0;
  plan.kept.count = plan.reduced.count = 1;
  plan.innermost_reduced = false;
}

bool PlanBuilder::add_outer(const Axis& axis, bool reduced) {
  if (axis.size == 1) return true;
  if (plan_.kept.rank + plan_.reduced.rank == 0) plan_.innermost_reduced = reduced;
  Axes& axes = reduced ? plan_.reduced : plan_.kept;
  axes.count *= axis.size;
  if (axes.rank > 0 && continues(axes.axis[axes.rank - 1], axis)) {
    axes.axis[axes.rank - 1].size *= axis.size;
    return true;
  }
  if (axes.rank == Axes::kCapacity) return false;
  axes.axis[axes.rank++] = axis;
  return true;
}

void PlanBuilder::finish() {
  for (Axes* axes : {&plan_.kept, &plan_.reduced}) {
    std::reverse(axes->axis, axes->axis + axes->rank);
    if (axes->rank == 0 || axes->count == 0) {
      axes->rank = 1;
      axes->axis[0] = {axes->count, {}};
    }
  }
}

}  // namespace jaxreduce
