#include "cpu/runtime/dispatch.h"

#include <atomic>
#include <stdexcept>

namespace jaxreduce {

#define JR_SCATTERS(target)              \
  namespace target {                     \
  void add_scatters(Registry& registry); \
  static const Registry* scatters() {    \
    static Registry registry;            \
    add_scatters(registry);              \
    return &registry;                    \
  }                                      \
  }

// The arguments after the name are the scatters with fewer lanes.
#define JR_INSTRUCTION_SET(target, ...)                                                            \
  JR_SCATTERS(target)                                                                              \
  namespace target {                                                                               \
  extern const cpu::Staging kStaging;                                                              \
  extern const cpu::ProductKernels kProducts;                                                      \
  extern const cpu::SoftmaxKernels kSoftmax[2];                                                    \
  extern const cpu::ScanKernels kScan[2];                                                          \
  extern const cpu::RankKernels kRanks[2];                                                         \
  JR_FOR_EACH_FAMILY(JR_DECLARE_FAMILY)                                                            \
  static const cpu::InstructionSet* build() {                                                      \
    auto* set = new cpu::InstructionSet{                                                           \
        #target, &kStaging, &kProducts, {kSoftmax, kScan, kRanks}, {}, {__VA_ARGS__, scatters()}}; \
    Registry& registry = set->registry;                                                            \
    JR_FOR_EACH_FAMILY(JR_ADD_FAMILY)                                                              \
    return set;                                                                                    \
  }                                                                                                \
  }

JR_SCATTERS(baseline_single)
JR_INSTRUCTION_SET(baseline, baseline_single::scatters())
#ifdef JR_HAS_AVX
JR_SCATTERS(avx2_single)
JR_SCATTERS(avx2_half)
JR_INSTRUCTION_SET(avx2, avx2_single::scatters(), avx2_half::scatters())
JR_INSTRUCTION_SET(avx512, avx2_single::scatters(), avx2_half::scatters(), avx2::scatters())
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

const Scatter& InstructionSet::scatter_for(std::string_view op, int64_t width) const {
  const Scatter* scatter = nullptr;
  for (const Registry* each : scatters) {
    scatter = static_cast<const Scatter*>(each->find(op)->reducer);
    if (scatter->lanes >= width) break;
  }
  return *scatter;
}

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
