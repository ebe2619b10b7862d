#include "cpu/runtime/dispatch.h"

#include <atomic>
#include <stdexcept>

namespace jaxreduce {

#define JR_INSTRUCTION_SET(target)                               \
  namespace target {                                             \
  extern const cpu::Staging kStaging;                            \
  JR_FOR_EACH_FAMILY(JR_DECLARE_FAMILY)                          \
  static const cpu::InstructionSet* build() {                    \
    auto* set = new cpu::InstructionSet{#target, &kStaging, {}}; \
    Registry& registry = set->registry;                          \
    JR_FOR_EACH_FAMILY(JR_ADD_FAMILY)                            \
    return set;                                                  \
  }                                                              \
  }

JR_INSTRUCTION_SET(baseline)
#ifdef JR_HAS_AVX
JR_INSTRUCTION_SET(avx2)
JR_INSTRUCTION_SET(avx512)
#endif

namespace cpu {
namespace {

// Never freed: XLA's threads may outlive the destructors of statics.
const std::vector<const InstructionSet*>& supported() {
  static const auto* const sets = [] {
    auto* found = new std::vector{baseline::build()};
#ifdef JR_HAS_AVX
    // Every processor with these has F16C and BMI2 as well.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found->push_back(avx2::build());
      if (__builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq")) {
        found->push_back(avx512::build());
      }
    }
#endif
    return found;
  }();
  return *sets;
}

std::atomic<const InstructionSet*> chosen = nullptr;

}  // namespace

std::vector<std::string> available_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet* set : supported()) names.push_back(set->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const InstructionSet* set : supported()) {
    if (set->name == name) return chosen.store(set);
  }
  throw std::invalid_argument("this machine cannot run the instruction set " + name);
}

const InstructionSet& instruction_set() {
  const InstructionSet* set = chosen.load();
  return set ? *set : *supported().back();
}

}  // namespace cpu
}  // namespace jaxreduce
