// The CUDA back end's FFI handlers, and the Python module that hands them to JAX. Importing it
// makes no CUDA call, so it needs no GPU and no driver.
#include <nanobind/nanobind.h>

#include <mutex>

#include "core/module.h"
#include "cuda/driver.h"

namespace jaxreduce::cuda {
namespace {

namespace nb = nanobind;

#ifdef JR_EMULATED_CUDA
using StreamContext = ffi::DeviceOrdinal;  // the host has no streams
#else
using StreamContext = ffi::PlatformStream<cudaStream_t>;
#endif

std::mutex tuning_lock;
Tuning shared_tuning;

Tuning current_tuning() {
  const std::lock_guard lock(tuning_lock);
  return shared_tuning;
}

void set_tuning(int thread_bits, int column_bits, int64_t enough_blocks, int64_t loads_per_thread,
                int64_t loads_per_split, int64_t piece_rows, int64_t max_blocks) {
  require(thread_bits >= kWarpBits && thread_bits < 31 && 1 << thread_bits <= kMaxThreads &&
              column_bits >= 0 && loads_per_thread > 0 && loads_per_split > 0 && piece_rows > 0 &&
              max_blocks > 0 && max_blocks <= INT32_MAX,
          "the tuning is out of range");
  const std::lock_guard lock(tuning_lock);
  shared_tuning = {thread_bits,     column_bits, enough_blocks, loads_per_thread,
                   loads_per_split, piece_rows,  max_blocks};
}

std::span<char> scratch_of(const ffi::RemainingRets& rets) {
  const Buffer scratch = result(rets, std::max<size_t>(rets.size(), 1) - 1);
  require(scratch.dtype == DType::kU8, "the last result must be scratch, as uint8");
  return {scratch.data, size_t(scratch.size)};
}

template <Stage kStage>
ffi::Error reduce(cudaStream_t stream, std::string_view op, ffi::Span<const int64_t> axes,
                  ffi::Span<const int64_t> orders, int32_t flags, double ddof,
                  ffi::RemainingArgs args, ffi::RemainingRets rets) {
  return report_errors(op, [&] {
    const std::span<char> scratch = scratch_of(rets);
    Problem problem;
    const Signature& reducer = decode({op, axes, orders, flags, ddof, args, rets, rets.size() - 1},
                                      kStage, registry(), problem);
    run(problem, static_cast<const Kernel&>(reducer), scratch, current_tuning(), stream);
  });
}

template <Stage kStage>
XLA_FFI_Error* reduce_handler(XLA_FFI_CallFrame* frame) {
  static auto* const handler = bind_call(ffi::Ffi::Bind().Ctx<StreamContext>())
                                   .To(reduce<kStage>, {ffi::Traits::kCmdBufferCompatible})
                                   .release();
  return handler->Call(frame);
}

ffi::Error segment(cudaStream_t stream, std::string_view op, ffi::RemainingArgs args,
                   ffi::RemainingRets rets) {
  return report_errors(op, [&] {
    const std::span<char> scratch = scratch_of(rets);
    SegmentProblem problem;
    const Signature& reducer =
        decode_segments(op, args, rets, rets.size() - 1, registry(), problem);
    run_segments(problem, static_cast<const Kernel&>(reducer), scratch, current_tuning(), stream);
  });
}

XLA_FFI_DEFINE_HANDLER(segment_handler, segment,
                       bind_segments(ffi::Ffi::Bind().Ctx<StreamContext>()),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

NB_MODULE(_cuda, module) {
  using namespace nb::literals;
  define_handlers(module, {reduce_handler<Stage::kWhole>, reduce_handler<Stage::kPartial>,
                           reduce_handler<Stage::kCombine>, segment_handler});
  const Tuning defaults;
  module.def("set_tuning", set_tuning, "thread_bits"_a = defaults.thread_bits,
             "column_bits"_a = defaults.column_bits, "enough_blocks"_a = defaults.enough_blocks,
             "loads_per_thread"_a = defaults.loads_per_thread,
             "loads_per_split"_a = defaults.loads_per_split, "piece_rows"_a = defaults.piece_rows,
             "max_blocks"_a = defaults.max_blocks);
}

}  // namespace jaxreduce::cuda
