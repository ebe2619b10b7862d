// The CUDA back end as its handlers see it, and the Python module that hands them to JAX. Importing
// it makes no CUDA call, so it needs no GPU and no driver.
#include <nanobind/nanobind.h>

#include <mutex>

#include "cuda/checks.h"
#include "cuda/driver.h"
#include "cuda/loading.h"
#include "ffi/handlers.h"

namespace jaxreduce::cuda {
namespace {

namespace nb = nanobind;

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

class Backend {
 public:
#ifdef JR_EMULATED_CUDA
  using Context = ffi::DeviceOrdinal;  // the host has no streams
#else
  using Context = ffi::PlatformStream<cudaStream_t>;
#endif
  static constexpr bool kIsDevice = true;

  Backend(cudaStream_t stream, const Call& call) : stream_(stream) {
    const Buffer scratch = result(call.rets, call.ret_count);
    require(scratch.dtype == DType::kU8, "the last result must be scratch, as uint8");
    scratch_ = {scratch.data, size_t(scratch.size)};
  }

  const Registry& registry() const { return cuda::registry(); }

  void run(const Problem& problem, const ReducerInfo& reducer) const {
    require(!problem.reads_twice, "this reduction makes its own first read on the CPU alone");
    cuda::run(problem, static_cast<const Kernel&>(reducer), scratch_, current_tuning(), stream_);
  }

  void run(const SegmentProblem& problem, const ReducerInfo& reducer) const {
    require(!problem.columns.reads_twice, "this reduction has a segment form on the CPU alone");
    run_segments(problem, static_cast<const Kernel&>(reducer), scratch_, current_tuning(), stream_);
  }

  void run(const MatmulProblem& matmul, const ReducerInfo& reducer) const {
    run_matmul(matmul, static_cast<const Kernel&>(reducer), scratch_, current_tuning(), stream_);
  }

  template <class Checked>
  void run(const Checked& problem) const {
    cuda::run(problem, scratch_, stream_);
  }

 private:
  cudaStream_t stream_;
  std::span<char> scratch_;
};

// The initialize stage of every target.
XLA_FFI_Error* initialize(XLA_FFI_CallFrame* frame) {
  static auto* const bound = ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                                 .Ctx<Backend::Context>()
                                 .Attrs()
                                 .RemainingArgs()
                                 .RemainingRets()
                                 .To(
                                     [](cudaStream_t stream, ffi::Dictionary,
                                        ffi::RemainingArgs args, ffi::RemainingRets rets) {
                                       Call call{args, rets};
                                       call.op = "kernels";
                                       return report_errors(call, [&] { load_kernels(stream); });
                                     },
                                     {ffi::Traits::kCmdBufferCompatible})
                                 .release();
  return bound->Call(frame);
}

}  // namespace

NB_MODULE(_cuda, module) {
  using namespace nb::literals;
  define_handlers(module, common_handlers<Backend>());
  module.attr("initialize") = nb::capsule(reinterpret_cast<void*>(initialize));
  module.attr("ARCHITECTURES") = JR_ARCHITECTURES;
#ifdef JR_EMULATED_CUDA
  module.def("load_on", [](int capability) {
    emulated_capability = capability, loaded_kernels = 0;
    return load_kernels(0), loaded_kernels;
  });
  module.def("flags_raised", [] { return flags_raised; });
  module.def("rows_sorted", [] { return rows_sorted; });
#endif
  module.attr("RUNTIME_VERSION") = CUDART_VERSION;
  module.def("driver_version", [] {
    int version = 0;  // it stays so without a driver
    check(cudaDriverGetVersion(&version));
    return version;
  });
  const Tuning defaults;
  module.def("set_tuning", set_tuning, "thread_bits"_a = defaults.thread_bits,
             "column_bits"_a = defaults.column_bits, "enough_blocks"_a = defaults.enough_blocks,
             "loads_per_thread"_a = defaults.loads_per_thread,
             "loads_per_split"_a = defaults.loads_per_split, "piece_rows"_a = defaults.piece_rows,
             "max_blocks"_a = defaults.max_blocks);
}

}  // namespace jaxreduce::cuda
