// Chooses the instruction set, once for the whole process.
#pragma once

#include <string>
#include <vector>

#include "cpu/runtime/matmul.h"
#include "cpu/runtime/sequences.h"
#include "cpu/runtime/table_fold.h"
#include "cpu/runtime/tiny.h"

namespace jaxreduce::cpu {

struct InstructionSet {
  const char* name;
  const Staging* staging;
  const MatmulKernels* matmul;
  SequenceKernels sequences;
  Registry registry;
  std::vector<const Registry*> table_folds;  // by their lanes, increasing
  Registry tiny_kernels = {};

  // Null unless the call is tiny and its reducer has such a form.
  const TinyKernel* tiny_kernel_for(std::string_view op, const Problem& problem,
                                    const ReducerInfo& reducer) const;

  // The one with the fewest lanes that hold a row, or else with the most.
  const TableFold& table_fold_for(std::string_view op, int64_t width) const;
};

// Those of this build that this machine can run, from the lowest up.
std::vector<std::string> available_instruction_sets();

// Throws std::invalid_argument unless `name` is available.
void use_instruction_set(const std::string& name);

// The best available, until use_instruction_set is called.
const InstructionSet& instruction_set();

// The one that it was compiled for. For a retired kernel, that is the lowest.
const InstructionSet& instruction_set_of(const Kernel& kernel);

}  // namespace jaxreduce::cpu
