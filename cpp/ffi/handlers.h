// What the Python modules of both back ends offer.
#pragma once

#include <nanobind/nanobind.h>

#include "core/call.h"

namespace jaxreduce {

struct Handlers {
  XLA_FFI_Handler* reduce;
  XLA_FFI_Handler* partial;
  XLA_FFI_Handler* combine;
  XLA_FFI_Handler* segment;
};

inline void define_handlers(nanobind::module_& module, const Handlers& handlers) {
  module.attr("JAXLIB_VERSION") = JR_JAXLIB_VERSION;
  module.def("handlers", [handlers] {
    nanobind::dict targets;
    const auto add = [&](const char* target, XLA_FFI_Handler* handler) {
      targets[target] = nanobind::capsule(reinterpret_cast<void*>(handler));
    };
    add(kReduceTarget, handlers.reduce);
    add(kPartialTarget, handlers.partial);
    add(kCombineTarget, handlers.combine);
    add(kSegmentTarget, handlers.segment);
    return targets;
  });
}

}  // namespace jaxreduce
