// What the stress tests share: random shapes, real threads, and buffers of exactly their size.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "cpu/runtime/threads.h"
#include "ffi/call.h"

namespace jaxreduce::cpu {

using Shape = std::vector<int64_t>;

inline std::mt19937 generator;
inline int64_t below(int64_t limit) { return generator() % limit; }

class Helpers final : public Threads {
  int64_t size() const override { return 3; }
  void schedule(std::function<void()> helper) override { threads_.emplace_back(std::move(helper)); }
  std::vector<std::jthread> threads_;
};

inline int64_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

struct Array {
  ffi::DataType type;
  Shape shape;
  std::vector<char> bytes = std::vector<char>(count_of(shape) * ffi::ByteWidth(type));

  template <class Visit>
  auto visit(Visit f) {
    const auto as = [&]<class T>(T) { return f(reinterpret_cast<T*>(bytes.data())); };
    switch (type) {
      case ffi::F32:
      case ffi::C64: return as(float{});
      case ffi::F64: return as(double{});
      case ffi::S32: return as(int32_t{});
      case ffi::S64: return as(int64_t{});
      default: return as(int8_t{});
    }
  }
  double get(int64_t i) {
    return visit([=](auto* data) { return double(data[i]); });
  }
  void set(int64_t i, double value) {
    if (type == ffi::BF16) {
      const float wide = value;
      std::memcpy(&bytes[2 * i], reinterpret_cast<const char*>(&wide) + 2, 2);
    } else {
      visit([=](auto* data) { data[i] = value; });
    }
  }
};

// Presents arrays as XLA presents buffers.
struct Frame {
  std::deque<XLA_FFI_Buffer> buffers;
  std::vector<void*> pointers;
  std::vector<XLA_FFI_ArgType> arg_types;
  std::vector<XLA_FFI_RetType> ret_types;
  XLA_FFI_Args args{};
  XLA_FFI_Rets rets{};

  explicit Frame(std::vector<Array>& arrays)
      : arg_types(arrays.size(), XLA_FFI_ArgType_BUFFER),
        ret_types(arrays.size(), XLA_FFI_RetType_BUFFER) {
    for (Array& a : arrays) {
      pointers.push_back(&buffers.emplace_back(XLA_FFI_Buffer_STRUCT_SIZE, nullptr,
                                               XLA_FFI_DataType(a.type), a.bytes.data(),
                                               a.shape.size(), a.shape.data()));
    }
    args = {XLA_FFI_Args_STRUCT_SIZE, nullptr, int64_t(arrays.size()), arg_types.data(),
            pointers.data()};
    rets = {XLA_FFI_Rets_STRUCT_SIZE, nullptr, int64_t(arrays.size()), ret_types.data(),
            pointers.data()};
  }
};

inline Shape random_shape(int rank, bool large) {
  Shape shape(rank);
  double bits = large ? 18.5 : below(15);
  for (int d = 0; d < rank; ++d) {
    const double share = d + 1 == rank ? bits : bits * below(100) / 100;
    shape[d] = below(50) ? int64_t(std::exp2(share)) + below(3) : 0;
    bits -= share;
  }
  std::ranges::shuffle(shape, generator);
  return shape;
}

// Runs a product, records, a softmax, a cumsum and quantiles. Returns the results checked.
int64_t run_sequences();

}  // namespace jaxreduce::cpu
