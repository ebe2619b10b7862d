// Chooses the instruction set, once for the whole process.
#pragma once

#include <string>
#include <vector>

#include "cpu/runtime/products.h"
#include "cpu/runtime/scatter.h"
#include "cpu/runtime/sequences.h"

namespace jaxreduce::cpu {

struct InstructionSet {
  const char* name;
  const Staging* staging;
  const ProductKernels* products;
  SequenceKernels sequences;
  Registry registry;
  std::vector<const Registry*> scatters;  // by their lanes, increasing

  // The one with the fewest lanes that hold a row, or else with the most.
  const Scatter& scatter_for(std::string_view op, int64_t width) const;
};

// Those that this machine can run, from the baseline up.
std::vector<std::string> available_instruction_sets();

// Throws std::invalid_argument unless `name` is available.
void use_instruction_set(const std::string& name);

// The best available, until use_instruction_set is called.
const InstructionSet& instruction_set();

}  // namespace jaxreduce::cpu
