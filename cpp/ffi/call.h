// Checks an FFI call and turns it into a Problem. docs/export.md describes the format.
#pragma once

#include <stdexcept>
#include <string_view>

#include "core/registry.h"
#include "core/segments.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce {

namespace ffi = xla::ffi;

inline constexpr char kReduceTarget[] = "jaxreduce_reduce_v1";
inline constexpr char kPartialTarget[] = "jaxreduce_partial_v1";
inline constexpr char kCombineTarget[] = "jaxreduce_combine_v1";
inline constexpr char kSegmentTarget[] = "jaxreduce_segment_v1";

// The bits of the `flags` attribute.
enum Flag : int32_t { kHasMask = 1, kHasInitial = 2, kSkipNan = 4, kUseFallback = 8 };

struct Call {
  std::string_view op;
  ffi::Span<const int64_t> axes;
  ffi::Span<const int64_t> orders;
  int32_t flags;
  double ddof;
  ffi::RemainingArgs args;
  ffi::RemainingRets rets;
  size_t ret_count;  // without a back end's scratch
};

// Adds the attributes and buffers of a Call to a binding, in the order of its fields.
template <class Binding>
auto bind_call(Binding binding) {
  return std::move(binding)
      .template Attr<std::string_view>("op")
      .template Attr<ffi::Span<const int64_t>>("axes")
      .template Attr<ffi::Span<const int64_t>>("orders")
      .template Attr<int32_t>("flags")
      .template Attr<double>("ddof")
      .RemainingArgs()
      .RemainingRets();
}

template <class Binding>
auto bind_segments(Binding binding) {
  return std::move(binding).template Attr<std::string_view>("op").RemainingArgs().RemainingRets();
}

inline void require(bool condition, const char* expectation) {
  if (!condition) [[unlikely]]
    throw std::invalid_argument(expectation);
}

// An FFI buffer, with a complex one seen as twice as many reals.
struct Buffer {
  explicit Buffer(const ffi::AnyBuffer& buffer);

  char* data;
  DType dtype;
  bool complex;
  int64_t size;
  ffi::Span<const int64_t> shape;
};

Buffer argument(const ffi::RemainingArgs& args, size_t index);
Buffer result(const ffi::RemainingRets& rets, size_t index);

// Both fill `problem` and return its reducer, or throw std::invalid_argument.
const Signature& decode(const Call& call, Stage stage, const Registry& registry, Problem& problem);
const Signature& decode_segments(std::string_view op, const ffi::RemainingArgs& args,
                                 const ffi::RemainingRets& rets, size_t ret_count,
                                 const Registry& registry, SegmentProblem& problem);

// Runs a handler's body, and turns what it throws into an error for XLA.
template <class Body>
ffi::Error report_errors(std::string_view op, Body body) {
  const auto error = [&](ffi::ErrorCode code, const char* what) {
    return ffi::Error(code, "jaxreduce " + std::string(op) + ": " + what);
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

}  // namespace jaxreduce
