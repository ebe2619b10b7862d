// Chooses the instruction set, once for the whole process.
#pragma once

#include <string>
#include <vector>

#include "cpu/runtime/kernel.h"

namespace jaxreduce::cpu {

// Those that this machine can run, from the baseline up.
std::vector<std::string> available_instruction_sets();

// Throws std::invalid_argument unless `name` is available.
void use_instruction_set(const std::string& name);

// The best available, until use_instruction_set is called.
const InstructionSet& instruction_set();

}  // namespace jaxreduce::cpu
