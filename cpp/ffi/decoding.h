// The checks that several targets share. All of them throw std::invalid_argument.
#pragma once

#include <string>

#include "ffi/call.h"

namespace jaxreduce {

// Counts of terms are held in doubles.
inline constexpr int64_t kMaxElements = int64_t{1} << 53;

template <class T>
T attribute(const ffi::Dictionary& attributes, std::string_view name) {
  const ffi::ErrorOr<T> value = attributes.get<T>(name);
  if (value.has_value()) return *value;
  throw std::invalid_argument(std::string(name) + " is missing, or has the wrong type");
}

// `taken` attributes have been read.
void read_optional_attributes(const ffi::Dictionary& attributes, size_t taken, Call& call);
FloatFormat read_rounding(ffi::Span<const int64_t> rounding, DType result);

const ReducerInfo& find_reducer(const Registry& registry, const Call& call, Problem& problem);

// Reads the first `count` results, each of which has so many outputs.
void read_results(const Call& call, size_t count, int64_t outputs, const ReducerInfo& reducer,
                  Problem& problem);

// Reads the states that a partial call gives, and the argument that says whose they are.
void read_page(const Call& call, const Buffer& page, const ReducerInfo& reducer,
               StateExchange& exchange);

}  // namespace jaxreduce
