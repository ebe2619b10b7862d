#include "core/registry.h"

#include <functional>
#include <string>

namespace jaxreduce {

int Registry::slot_for(std::string_view name) const {
  int slot = std::hash<std::string_view>{}(name) % kSlots;
  while (slots_[slot].reduction.reducer && name != slots_[slot].name) slot = (slot + 1) % kSlots;
  return slot;
}

void Registry::add(const KernelName& name, const ReducerInfo* reducer, const Options& options,
                   const char* output_names) {
  const std::string prefix = options.is_unsigned                   ? "unsigned_"
                             : options.complex == Complex::kAsPair ? "complex_"
                                                                   : "";
  const std::string key = prefix + name.stored + (is_float(reducer->input) ? "_f" : "_i") +
                          std::to_string(8 * size_of(reducer->input));
  Slot& slot = slots_[slot_for(key)];
  key.copy(slot.name, sizeof slot.name - 1);
  slot.reduction = {name, output_names, reducer, options};
}

const NamedKernel* Registry::find(std::string_view name) const {
  const NamedKernel& reduction = slots_[slot_for(name)].reduction;
  return reduction.reducer ? &reduction : nullptr;
}

}  // namespace jaxreduce
