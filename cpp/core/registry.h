// Finds the reducer for a reduction's name and the type of its terms.
#pragma once

#include <string_view>

#include "core/problem.h"

// Each family is a header in reducers/ that ends with its register_<family> function. It is a unit
// of compilation too: CMakeLists.txt reads this list. Each back end adds `retired` itself.
// clang-format off
#define JR_FOR_EACH_FAMILY(X) \
  X(average) X(complex_variance) X(distance) X(logsumexp) X(norm) X(prod) \
  X(select) X(softmax) X(sum) X(variance) X(weighted_logsumexp)
// clang-format on

#define JR_DECLARE_FAMILY(family) void add_##family##_kernels(Registry& registry);
#define JR_ADD_FAMILY(family) add_##family##_kernels(registry);
#define JR_DEFINE_FAMILY(family, Compiled) JR_DEFINE_EXPANDED_FAMILY(family, Compiled)
#define JR_DEFINE_EXPANDED_FAMILY(family, Compiled)   \
  void add_##family##_kernels(Registry& registry) {   \
    register_##family(Registrar<Compiled>{registry}); \
  }

namespace jaxreduce {

// What checking a call needs to know of a reducer. Each back end adds its code to it.
struct ReducerInfo {
  DType input;
  DType output;
  int operands;
  int outputs;
  bool positional;
  bool repeats;  // its bits depend on nothing but the terms
  int state_bytes;
  const ReducerInfo* slow_path;
  const ReducerInfo* first_read;
};

// `Compiled<R>::kValue` is a back end's code for the reducer R.
template <class Reducer, template <class> class Compiled>
constexpr ReducerInfo info_of() {
  const auto find = []<class R>(Tag<R>) -> const ReducerInfo* {
    if constexpr (!std::is_void_v<R>) return &Compiled<R>::kValue;
    return nullptr;
  };
  return {kDTypeOf<typename Reducer::Input>,
          kDTypeOf<typename Reducer::Output>,
          Reducer::kOperands,
          Reducer::kOutputs,
          Reducer::kPositional,
          Reducer::kAnyOrder || !std::is_void_v<typename Reducer::SlowPath> ||
              std::is_integral_v<typename Reducer::Output>,
          sizeof(typename Reducer::State) / Reducer::kLanesPerState,
          find(Tag<typename Reducer::SlowPath>{}),
          find(Tag<typename Reducer::FirstRead>{})};
}

// What sets a kernel apart from the others of its op and dtype.
enum class Variant : uint8_t {
  kUsual,
  kInexact,  // for `exact=False`
  kPacked,   // its two operands are the parts of one complex array, as a segment target needs
  kRetired,  // only stored exports name it
};

struct KernelName {
  KernelName(const char* op = "") : KernelName(op, op) {}
  KernelName(const char* op, const char* stored, Variant variant = Variant::kUsual)
      : op(op), stored(stored), variant(variant) {}

  const char* op;      // as the code and its users say it
  const char* stored;  // as exports have it, which never changes
  Variant variant;
};

struct NamedKernel {
  KernelName name;
  const char* output_names;
  const ReducerInfo* reducer;
  Options options;
};

// A call names a kernel as "[unsigned_ | complex_]<stored name>_<type of the terms>": "mean_f32".
class Registry {
 public:
  void add(const KernelName& name, const ReducerInfo* reducer, const Options& options,
           const char* output_names);
  const NamedKernel* find(std::string_view name) const;

  template <class Visit>
  void for_each(Visit visit) const {
    for (const Slot& slot : slots_) {
      if (slot.reduction.reducer) visit(slot.name, slot.reduction);
    }
  }

 private:
  // A flat hash table: every call looks its name up, and small calls feel a slower one.
  static constexpr int kSlots = 512;
  struct Slot {
    char name[32] = {};
    NamedKernel reduction = {};
  };
  int slot_for(std::string_view name) const;

  Slot slots_[kSlots];
};

// What a family's register function is given.
template <template <class> class Compiled>
struct Registrar {
  Registry& registry;

  // `output_names` is for an option that changes what the outputs are.
  template <class... Reducers>
  void add(const KernelName& name, const Options& options = {},
           const char* output_names = nullptr) {
    (registry.add(name, &Compiled<Reducers>::kValue, options,
                  output_names ? output_names : Reducers::kOutputNames),
     ...);
  }
};

}  // namespace jaxreduce
