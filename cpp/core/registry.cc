#include "core/registry.h"

#include <functional>
#include <string>

namespace jaxreduce {

int Registry::slot_for(std::string_view name) const {
  int slot = std::hash<std::string_view>{}(name) % kSlots;
  while (slots_[slot].reduction.reducer && name != slots_[slot].name) slot = (slot + 1) % kSlots;
  return slot;
}

void Registry::add(const char* operation, const Signature* reducer, const Options& options,
                   const char* output_names) {
  const std::string prefix = options.is_unsigned                   ? "unsigned_"
                             : options.complex == Complex::kAsPair ? "complex_"
                                                                   : "";
  const std::string name = prefix + operation + (is_float(reducer->input) ? "_f" : "_i") +
                           std::to_string(8 * size_of(reducer->input));
  Slot& slot = slots_[slot_for(name)];
  name.copy(slot.name, sizeof slot.name - 1);
  slot.reduction = {operation, output_names, reducer, options};
}

const Reduction* Registry::find(std::string_view name) const {
  const Reduction& reduction = slots_[slot_for(name)].reduction;
  return reduction.reducer ? &reduction : nullptr;
}

}  // namespace jaxreduce
