#include "cpu/runtime/dispatch.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

#include "cpu/runtime/features.h"

namespace jaxreduce {

namespace JR_LOWEST_SET {
JR_DECLARE_FAMILY(retired)
}

#define JR_TABLE_FOLDS(target)               \
  namespace target {                         \
  void add_table_folds(Registry& registry);  \
  void add_tiny_kernels(Registry& registry); \
  static const Registry* table_folds() {     \
    static Registry registry;                \
    add_table_folds(registry);               \
    return &registry;                        \
  }                                          \
  }

// The name is followed by that of its code for single numbers, and by the table folds between them.
#define JR_INSTRUCTION_SET(target, single, ...)                                                    \
  JR_TABLE_FOLDS(target)                                                                           \
  namespace target {                                                                               \
  extern const cpu::Staging kStaging;                                                              \
  extern const cpu::MatmulKernels kMatmul;                                                         \
  JR_DECLARE_SEQUENCE_KERNELS                                                                      \
  JR_FOR_EACH_FAMILY(JR_DECLARE_FAMILY)                                                            \
  static const cpu::InstructionSet* build() {                                                      \
    auto* set = new cpu::InstructionSet{                                                           \
        #target,    &kStaging, &kMatmul,                                                           \
        kSequences, {},        {single::table_folds(), __VA_ARGS__ __VA_OPT__(, ) table_folds()}}; \
    single::add_tiny_kernels(set->tiny_kernels);                                                   \
    Registry& registry = set->registry;                                                            \
    JR_FOR_EACH_FAMILY(JR_ADD_FAMILY)                                                              \
    JR_LOWEST_SET::add_retired_kernels(registry);                                                  \
    return set;                                                                                    \
  }                                                                                                \
  }

#ifdef JR_HAS_baseline
JR_TABLE_FOLDS(baseline_single)
JR_INSTRUCTION_SET(baseline, baseline_single)
#endif
#ifdef JR_HAS_avx2
JR_TABLE_FOLDS(avx2_single)
JR_TABLE_FOLDS(avx2_half)
JR_INSTRUCTION_SET(avx2, avx2_single, avx2_half::table_folds())
#endif
#ifdef JR_HAS_avx512
JR_INSTRUCTION_SET(avx512, avx2_single, avx2_half::table_folds(), avx2::table_folds())
#endif

namespace cpu {
namespace {

// Never freed: XLA's threads may outlive the destructors of statics.
const std::vector<const InstructionSet*>& supported() {
  static const auto* const sets = [] {
    auto* found = new std::vector<const InstructionSet*>;
#ifdef JR_HAS_baseline
    found->push_back(baseline::build());
#endif
#ifdef JR_HAS_avx2
    if (JR_RUNS_AVX2) found->push_back(avx2::build());
#endif
#ifdef JR_HAS_avx512
    if (JR_RUNS_AVX512) found->push_back(avx512::build());
#endif
    return found;
  }();
  return *sets;
}

std::atomic<const InstructionSet*> chosen = nullptr;

}  // namespace

const TableFold& InstructionSet::table_fold_for(std::string_view op, int64_t width) const {
  static constexpr TableFold kNone{{}, 1, {}};
  const TableFold* table_fold = &kNone;
  for (const Registry* each : table_folds) {
    const NamedKernel* const found = each->find(op);
    if (!found) break;  // it is retired
    table_fold = static_cast<const TableFold*>(found->reducer);
    if (table_fold->lanes >= width) break;
  }
  return *table_fold;
}

const TinyKernel* InstructionSet::tiny_kernel_for(std::string_view op, const Problem& problem,
                                                  const ReducerInfo& reducer) const {
  const NamedKernel* const found = is_tiny(problem, reducer) ? tiny_kernels.find(op) : nullptr;
  // A call may have asked for the slow path, whose state is larger.
  if (!found || found->reducer->state_bytes != reducer.state_bytes) return nullptr;
  const auto* const kernel = static_cast<const TinyKernel*>(found->reducer);
  return kernel->run ? kernel : nullptr;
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

const InstructionSet& instruction_set_of(const Kernel& kernel) {
  return **std::ranges::find(supported(), kernel.staging, &InstructionSet::staging);
}

}  // namespace cpu
}  // namespace jaxreduce
