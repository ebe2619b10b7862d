// Finds the reducer for a reduction's name and the type of its terms.
#pragma once

#include <string_view>

#include "core/problem.h"

// Each family is a header in reducers/ that ends with its register_<family> function. It is a unit
// of compilation too: CMakeLists.txt reads this list.
#define JR_FOR_EACH_FAMILY(X) \
  X(sum)                      \
  X(norm)                     \
  X(product)                  \
  X(select) X(logsumexp) X(softmax) X(variance) X(moments) X(distance) X(average) X(exponentials)

#define JR_DECLARE_FAMILY(family) void add_##family##_kernels(Registry& registry);
#define JR_ADD_FAMILY(family) add_##family##_kernels(registry);
#define JR_DEFINE_FAMILY(family, Compiled) JR_DEFINE_EXPANDED_FAMILY(family, Compiled)
#define JR_DEFINE_EXPANDED_FAMILY(family, Compiled)   \
  void add_##family##_kernels(Registry& registry) {   \
    register_##family(Registrar<Compiled>{registry}); \
  }

namespace jaxreduce {

// What checking a call needs to know of a reducer. Each back end adds its code to it.
struct Signature {
  DType input;
  DType output;
  int operands;
  int outputs;
  bool positional;
  int state_bytes;
  const Signature* slow_path;
  const Signature* first_read;
};

// `Compiled<R>::kValue` is a back end's code for the reducer R.
template <class Reducer, template <class> class Compiled>
constexpr Signature signature_of() {
  const auto find = []<class R>(Tag<R>) -> const Signature* {
    if constexpr (!std::is_void_v<R>) return &Compiled<R>::kValue;
    return nullptr;
  };
  return {kDTypeOf<typename Reducer::Input>,
          kDTypeOf<typename Reducer::Output>,
          Reducer::kOperands,
          Reducer::kOutputs,
          Reducer::kPositional,
          sizeof(typename Reducer::State) / Reducer::kLanesPerState,
          find(Tag<typename Reducer::SlowPath>{}),
          find(Tag<typename Reducer::FirstRead>{})};
}

struct Reduction {
  const char* operation;
  const char* output_names;
  const Signature* reducer;
  Options options;
};

// A kernel's name is "[unsigned_ | complex_]<operation>_<type of the terms>", as in "mean_f32".
class Registry {
 public:
  void add(const char* operation, const Signature* reducer, const Options& options,
           const char* output_names);
  const Reduction* find(std::string_view name) const;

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
    Reduction reduction = {};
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
  void add(const char* operation, const Options& options = {}, const char* output_names = nullptr) {
    (registry.add(operation, &Compiled<Reducers>::kValue, options,
                  output_names ? output_names : Reducers::kOutputNames),
     ...);
  }
};

}  // namespace jaxreduce
