// The CPU back end's FFI handlers, and the Python module that hands them to JAX.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/module.h"
#include "cpu/dispatch.h"
#include "cpu/driver.h"
#include "cpu/segments.h"

namespace jaxreduce::cpu {
namespace {

namespace nb = nanobind;

class XlaThreads final : public Threads {
 public:
  explicit XlaThreads(ffi::ThreadPool& pool) : pool_(pool) {}
  int64_t size() const override { return std::max<int64_t>(pool_.num_threads(), 1); }

 private:
  void schedule(std::function<void()> helper) override { pool_.Schedule(std::move(helper)); }
  ffi::ThreadPool& pool_;
};

template <Stage kStage>
ffi::Error reduce(ffi::ThreadPool pool, std::string_view op, ffi::Span<const int64_t> axes,
                  ffi::Span<const int64_t> orders, int32_t flags, double ddof,
                  ffi::RemainingArgs args, ffi::RemainingRets rets) {
  return report_errors(op, [&] {
    const InstructionSet& set = instruction_set();
    Problem problem;
    const Signature& reducer = decode({op, axes, orders, flags, ddof, args, rets, rets.size()},
                                      kStage, set.registry, problem);
    XlaThreads threads(pool);
    run(problem, static_cast<const Kernel&>(reducer), *set.staging, threads);
  });
}

template <Stage kStage>
XLA_FFI_Error* reduce_handler(XLA_FFI_CallFrame* frame) {
  static auto* const handler =
      bind_call(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()).To(reduce<kStage>).release();
  return handler->Call(frame);
}

ffi::Error segment(ffi::ThreadPool pool, std::string_view op, ffi::RemainingArgs args,
                   ffi::RemainingRets rets) {
  return report_errors(op, [&] {
    const InstructionSet& set = instruction_set();
    SegmentProblem problem;
    const Signature& reducer = decode_segments(op, args, rets, rets.size(), set.registry, problem);
    XlaThreads threads(pool);
    run_segments(problem, static_cast<const Kernel&>(reducer), *set.staging, threads);
  });
}

XLA_FFI_DEFINE_HANDLER(segment_handler, segment,
                       bind_segments(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()));

}  // namespace

NB_MODULE(_cpu, module) {
  define_handlers(module, {reduce_handler<Stage::kWhole>, reduce_handler<Stage::kPartial>,
                           reduce_handler<Stage::kCombine>, segment_handler});
  module.def("state_bytes", [] {
    nb::dict sizes;
    instruction_set().registry.for_each([&](const char* name, const Reduction& reduction) {
      const Signature* fallback = reduction.reducer->fallback;
      sizes[name] =
          nb::make_tuple(reduction.reducer->state_bytes, fallback ? fallback->state_bytes : 0);
    });
    return sizes;
  });
  module.def("available_instruction_sets", available_instruction_sets);
  module.def("use_instruction_set", use_instruction_set);
  module.def("instruction_set", [] { return instruction_set().name; });
  module.def("counters", [] {
    nb::dict totals;
    totals["calls"] = counters.calls.load();
    totals["tasks"] = counters.tasks.load();
    totals["redone"] = counters.redone.load();
    totals["largest_heap"] = counters.largest_heap.exchange(0);  // since the last look
    return totals;
  });
}

}  // namespace jaxreduce::cpu
