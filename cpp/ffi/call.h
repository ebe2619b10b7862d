// Checks an FFI call and turns it into a Problem. cpp/ffi/README.md describes the format.
#pragma once

#include <stdexcept>
#include <string_view>

#include "core/registry.h"
#include "core/segments.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce {

namespace ffi = xla::ffi;

// The bits of the `flags` attribute.
enum Flag : int32_t {
  kHasMask = 1,
  kHasInitial = 2,
  kSkipNan = 4,
  kUseSlowPath = 8,
  kHasDdof = 16
};

// The attributes and buffers of a call. The segment targets have no axes or orders.
struct Call {
  ffi::RemainingArgs args;
  ffi::RemainingRets rets;
  size_t arg_count = args.size();  // without ballast
  size_t ret_count = rets.size();  // without a back end's scratch
  std::string_view op = {};
  ffi::Span<const int64_t> axes = {};
  ffi::Span<const int64_t> orders = {};
  int32_t flags = 0;
  double ddof = 0;
  ffi::Span<const int64_t> rounding = {};
  bool sorted = false;
};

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

// All of these throw std::invalid_argument.
void read_attributes(const ffi::Dictionary& attributes, Call& call);
void read_segment_attributes(const ffi::Dictionary& attributes, Stage stage, Call& call);

// Both fill `problem` and return its reducer.
const ReducerInfo& decode(const Call& call, Stage stage, const Registry& registry,
                          Problem& problem);
const ReducerInfo& decode_segments(const Call& call, Stage stage, const Registry& registry,
                                   SegmentProblem& problem);

}  // namespace jaxreduce
