// Finds the reducer for a reduction's name and the type of its terms.
#pragma once

#include <string_view>

#include "core/problem.h"

// Each family is a header in reducers/ that ends with its register_<family> function. It is a unit
// of compilation too: CMakeLists.txt reads this list.
#define JR_FOR_EACH_FAMILY(X) X(sum) X(norm) X(product) X(select) X(logsumexp) X(variance)

namespace jaxreduce {

// What checking a call needs to know of a reducer. Each back end adds its code to it.
struct Signature {
  DType input;
  DType output;
  int operands;
  int outputs;
  int state_bytes;
  const Signature* fallback;
};

template <class Reducer>
constexpr Signature signature_of(const Signature* fallback) {
  return {kDTypeOf<typename Reducer::Input>, kDTypeOf<typename Reducer::Output>,
          Reducer::kOperands, Reducer::kOutputs,
          sizeof(typename Reducer::State) / Reducer::kLanesPerState, fallback};
}

struct Reduction {
  const Signature* reducer;
  Options options;
};

// Names are "<reduction>_<type of the terms>", as in "mean_f32".
class Registry {
 public:
  void add(const char* name, const Signature* reducer, const Options& options);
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

// What a family's register function is given. `Compiled<R>::kValue` is a back end's code for R.
template <template <class> class Compiled>
struct Registrar {
  Registry& registry;

  template <class... Reducers>
  void add(const char* name, const Options& options = {}) {
    (registry.add(name, &Compiled<Reducers>::kValue, options), ...);
  }
};

}  // namespace jaxreduce
