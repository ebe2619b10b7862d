// The boundary to the code for calls so small that planning them would take longer than they do.
#pragma once

#include "core/registry.h"

namespace jaxreduce::cpu {

inline constexpr int kMaxTinyOutputs = 64, kMaxTinyTerms = 256;

struct TinyKernel : ReducerInfo {
  // Takes one number at a time. Returns whether all the outputs are decided. It may be null.
  bool (*run)(const Problem& problem);
};

// Whether it is small, and needs nothing but a fold and a finish.
inline bool is_tiny(const Problem& problem, const ReducerInfo& reducer) {
  const int64_t outputs = problem.plan.kept.count, terms = problem.plan.reduced.count;
  const auto is_as_read = [&](int role) {
    return role >= reducer.operands || is_stored_as(problem.operands[role].dtype, reducer.input);
  };
  return outputs <= kMaxTinyOutputs && outputs * terms <= kMaxTinyTerms &&
         problem.stage == Stage::kWhole && problem.plan.reduced.rank == 1 &&
         !problem.operands[kMask].data && !problem.skip_nan && !problem.initial.data &&
         !problem.options.truth && is_as_read(kFirst) && is_as_read(kSecond) &&
         problem.result_count == 1 && is_stored_as(problem.results[0].dtype, reducer.output);
}

}  // namespace jaxreduce::cpu
