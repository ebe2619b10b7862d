// The least that a custom call can cost: the sum of a vector, or a matrix times one, in float32.
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error run(ffi::RemainingArgs arguments, ffi::ResultBuffer<ffi::F32> result) {
  const auto vector = *arguments.get<ffi::Buffer<ffi::F32>>(arguments.size() - 1);
  const float* const x = vector.typed_data();
  const float* row =
      arguments.size() > 1 ? arguments.get<ffi::Buffer<ffi::F32>>(0)->typed_data() : nullptr;
  const size_t n = vector.element_count();
  for (size_t i = 0; i < result->element_count(); ++i) {
    float sum = 0;
    for (size_t k = 0; k < n; ++k) sum += row ? row[i * n + k] * x[k] : x[k];
    result->typed_data()[i] = sum;
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(bare, run,
                              ffi::Ffi::Bind().RemainingArgs().Ret<ffi::Buffer<ffi::F32>>());
