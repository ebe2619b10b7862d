// The CPU back end as its handlers see it, and the Python module that hands them to JAX.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "cpu/dense/driver.h"
#include "cpu/dense/tuning.h"
#include "cpu/matmul/driver.h"
#include "cpu/runtime/counters.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/segments/driver.h"
#include "cpu/sequences/drivers.h"
#include "cpu/tiny_calls.h"
#include "ffi/handlers.h"

namespace jaxreduce::cpu {
namespace {

namespace nb = nanobind;

class Backend final : Threads {
 public:
  using Context = ffi::ThreadPool;
  static constexpr bool kIsDevice = false;

  Backend(ffi::ThreadPool& pool, const Call& call) : pool_(pool), call_(call) {}

  const Registry& registry() const { return set_.registry; }

  void run(const Problem& problem, const ReducerInfo& reducer) {
    if (run_tiny(problem, reducer)) return;
    const Kernel& kernel = static_cast<const Kernel&>(reducer);
    cpu::run(problem, kernel, *kernel.staging, *this);
  }

  void run(const SegmentProblem& problem, const ReducerInfo& reducer) {
    const Kernel& kernel = static_cast<const Kernel&>(reducer);
    run_segments(problem, kernel, instruction_set_of(kernel), *this);
  }

  void run(const MatmulProblem& matmul, const ReducerInfo& reducer) {
    if (run_tiny(matmul.dots, reducer)) return;
    run_matmul(matmul, static_cast<const Kernel&>(reducer), set_, *this);
  }

  template <class Checked>
  void run(const Checked& problem) {
    counters.calls.fetch_add(1, std::memory_order_relaxed);
    cpu::run(problem, set_, *this);
  }

 private:
  bool run_tiny(const Problem& problem, const ReducerInfo& reducer) const {
    const TinyKernel* const kernel = set_.tiny_kernel_for(call_.op, problem, reducer);
    return kernel && TinyCalls::of_this_thread().run_and_remember(*kernel, problem,
                                                                  argument(call_.args, 0).size);
  }

  int64_t size() const override { return std::max<int64_t>(pool_.num_threads(), 1); }
  void schedule(std::function<void()> helper) override { pool_.Schedule(std::move(helper)); }

  const InstructionSet& set_ = instruction_set();
  ffi::ThreadPool& pool_;
  const Call& call_;
};

// For the targets whose calls can be tiny.
template <class Target>
XLA_FFI_Error* lean_handler(XLA_FFI_CallFrame* frame) {
  return TinyCalls::of_this_thread().repeat(*frame) ? nullptr : handler<Backend, Target>(frame);
}

// The fields of Kernel in jaxreduce/_kernels/catalogue.py.
nb::dict describe(const char* name, const NamedKernel& reduction) {
  const ReducerInfo& reducer = *reduction.reducer;
  const Options& options = reduction.options;
  const auto dtype_name = [](DType dtype) {
    return (is_float(dtype) ? "float" : "int") + std::to_string(8 * size_of(dtype));
  };
  nb::dict record;
  record["name"] = name;
  record["op"] = reduction.name.op;
  record["variant"] = std::array{"usual", "inexact", "packed"}[int(reduction.name.variant)];
  record["repeats"] = reducer.repeats;
  record["first_read_name"] = nb::none();
  instruction_set().registry.for_each([&](const char* other, const NamedKernel& first) {
    if (first.reducer == reducer.first_read) record["first_read_name"] = other;
  });
  record["term_dtype"] = dtype_name(reducer.input);
  record["output_dtype"] = dtype_name(reducer.output);
  record["outputs"] = reduction.output_names;
  record["state_bytes"] = reducer.state_bytes;
  record["slow_state_bytes"] = reducer.slow_path ? reducer.slow_path->state_bytes : 0;
  record["positional"] = reducer.positional;
  record["unsigned"] = options.is_unsigned;
  record["paired"] = options.complex == Complex::kAsPair;
  record["divides"] = options.divide;
  record["empty_is_zero"] = options.empty_is_zero;
  record["root"] = options.root;
  record["lowest"] = options.lowest;
  return record;
}

}  // namespace

NB_MODULE(_cpu, module) {
  Handlers handlers = common_handlers<Backend>();
  handlers["jaxreduce_reduce_v1"] = lean_handler<DenseTarget<Stage::kWhole>>;
  handlers["jaxreduce_contract_v1"] = lean_handler<MatmulTarget<Stage::kWhole>>;
  handlers["jaxreduce_segment_softmax_v1"] =
      handler<Backend, PlainTarget<SoftmaxProblem, decode_segment_softmax>>;
  define_handlers(module, handlers);
  module.def("kernels", [] {
    nb::list records;
    instruction_set().registry.for_each([&](const char* name, const NamedKernel& reduction) {
      if (reduction.name.variant != Variant::kRetired) records.append(describe(name, reduction));
    });
    return records;
  });
  module.def("available_instruction_sets", available_instruction_sets);
  module.def("use_instruction_set", use_instruction_set);
  module.def("instruction_set", [] { return instruction_set().name; });
  module.def("stream_rows", [](bool wanted) { return streams_rows.exchange(wanted); });
  module.def("counters", [] {
    nb::dict totals;
    totals["calls"] = counters.calls + counters.tiny;
    totals["tiny"] = counters.tiny.load();
    totals["tasks"] = counters.tasks.load();
    totals["redone"] = counters.redone.load();
    totals["retried"] = counters.retried.load();
    totals["streamed"] = counters.streamed.load();
    totals["tables"] = counters.tables.load();
    totals["small"] = counters.small.load();
    totals["tiles"] = counters.tiles.load();
    totals["stopped"] = counters.stopped.load();
    totals["largest_heap"] = counters.largest_heap.exchange(0);  // since the last look
    return totals;
  });
}

}  // namespace jaxreduce::cpu
