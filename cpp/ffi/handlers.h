// The FFI handlers, written once for both back ends. A Backend has:
//
//   using Context = ...;                     what XLA is asked for, such as a stream
//   static constexpr bool kIsDevice;         its last result is scratch, and it only enqueues work
//   Backend(context, const Call&);
//   const Registry& registry();
//   void run(const Problem&, const ReducerInfo&);
//   void run(const SegmentProblem&, const ReducerInfo&);
//   void run(const MatmulProblem&, const ReducerInfo&);
//   void run(const P&);                      for the problems of records.h and sequences.h
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>

#include "core/records.h"
#include "core/sequences.h"
#include "ffi/call.h"
#include "ffi/matmul.h"

namespace jaxreduce {

// In sequences.cc. Each reads its attributes too, and throws std::invalid_argument.
void decode_records(const ffi::Dictionary& attributes, Call& call, RecordProblem& problem);
void decode_softmax(const ffi::Dictionary& attributes, Call& call, SoftmaxProblem& problem);
void decode_segment_softmax(const ffi::Dictionary& attributes, Call& call, SoftmaxProblem& problem);
void decode_row_softmax(const ffi::Dictionary& attributes, Call& call, SoftmaxProblem& problem);
void decode_cumsum(const ffi::Dictionary& attributes, Call& call, CumsumProblem& problem);
void decode_moving(const ffi::Dictionary& attributes, Call& call, MovingProblem& problem);
void decode_quantile(const ffi::Dictionary& attributes, Call& call, QuantileProblem& problem);

// Runs a handler's body, and turns what it throws into an error for XLA.
template <class Body>
ffi::Error report_errors(const Call& call, Body body) {
  const auto error = [&](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, "jaxreduce " + std::string(call.op) + ": " + what);
  };
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& e) {
    return error(ffi::ErrorCode::kInvalidArgument, e.what());
  } catch (const std::bad_alloc&) {
    return error(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch");
  } catch (const std::exception& e) {
    return error(ffi::ErrorCode::kInternal, e.what());
  }
}

template <Stage kStage>
struct DenseTarget {
  template <class Backend>
  static void run(const ffi::Dictionary& attributes, Call& call, Backend backend) {
    read_attributes(attributes, call);
    Problem problem;
    backend.run(problem, decode(call, kStage, backend.registry(), problem));
  }
};

template <Stage kStage>
struct SegmentTarget {
  template <class Backend>
  static void run(const ffi::Dictionary& attributes, Call& call, Backend backend) {
    read_segment_attributes(attributes, kStage, call);
    SegmentProblem problem;
    backend.run(problem, decode_segments(call, kStage, backend.registry(), problem));
  }
};

template <Stage kStage>
struct MatmulTarget {
  template <class Backend>
  static void run(const ffi::Dictionary& attributes, Call& call, Backend backend) {
    MatmulProblem problem;
    backend.run(problem, decode_matmul(attributes, call, kStage, backend.registry(), problem));
  }
};

// One that needs no reducer from the registry.
template <class Checked, void kDecode(const ffi::Dictionary&, Call&, Checked&)>
struct PlainTarget {
  template <class Backend>
  static void run(const ffi::Dictionary& attributes, Call& call, Backend backend) {
    Checked problem{};
    kDecode(attributes, call, problem);
    backend.run(problem);
  }
};

template <class Backend, class Target>
XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  static auto* const bound = [] {
    const auto serve = [](auto context, ffi::Dictionary attributes, ffi::RemainingArgs args,
                          ffi::RemainingRets rets) {
      Call call{args, rets};
      return report_errors(call, [&] {
        if (Backend::kIsDevice) require(call.ret_count--, "a result is missing");
        Target::run(attributes, call, Backend(context, call));
      });
    };
    auto binding =
        ffi::Ffi::Bind().Ctx<typename Backend::Context>().Attrs().RemainingArgs().RemainingRets();
    if constexpr (Backend::kIsDevice) {
      return binding.To(serve, {ffi::Traits::kCmdBufferCompatible}).release();
    } else {
      return binding.To(serve).release();
    }
  }();
  return bound->Call(frame);
}

using Handlers = std::map<std::string, XLA_FFI_Handler*>;

// The targets that every back end has. One may add its own.
template <class Backend>
Handlers common_handlers() {
  return {
      {"jaxreduce_reduce_v1", handler<Backend, DenseTarget<Stage::kWhole>>},
      {"jaxreduce_partial_v1", handler<Backend, DenseTarget<Stage::kPartial>>},
      {"jaxreduce_combine_v1", handler<Backend, DenseTarget<Stage::kCombine>>},
      {"jaxreduce_segment_v1", handler<Backend, SegmentTarget<Stage::kWhole>>},
      {"jaxreduce_segment_partial_v1", handler<Backend, SegmentTarget<Stage::kPartial>>},
      {"jaxreduce_contract_v1", handler<Backend, MatmulTarget<Stage::kWhole>>},
      {"jaxreduce_contract_partial_v1", handler<Backend, MatmulTarget<Stage::kPartial>>},
      {"jaxreduce_records_v1", handler<Backend, PlainTarget<RecordProblem, decode_records>>},
      {"jaxreduce_softmax_v1", handler<Backend, PlainTarget<SoftmaxProblem, decode_softmax>>},
      {"jaxreduce_row_softmax_v1",
       handler<Backend, PlainTarget<SoftmaxProblem, decode_row_softmax>>},
      {"jaxreduce_moving_v1", handler<Backend, PlainTarget<MovingProblem, decode_moving>>},
      {"jaxreduce_cumsum_v1", handler<Backend, PlainTarget<CumsumProblem, decode_cumsum>>},
      {"jaxreduce_quantile_v1", handler<Backend, PlainTarget<QuantileProblem, decode_quantile>>}};
}

inline void define_handlers(nanobind::module_& module, const Handlers& handlers) {
  module.attr("JAXLIB_VERSION") = JR_JAXLIB_VERSION;
  module.def("handlers", [handlers] {
    nanobind::dict targets;
    for (const auto& [target, function] : handlers) {
      targets[target.c_str()] = nanobind::capsule(reinterpret_cast<void*>(function));
    }
    return targets;
  });
}

}  // namespace jaxreduce
