// What the exact sums add up. A term is made of one or two doubles, with no rounding.
#pragma once

#include "reducers/reducer.h"

namespace jaxreduce::inline JR_TARGET {

enum class Form { kSingle, kProduct, kSum };

struct Parts {
  F64 a;
  F64 b;
};

template <class T, Form kFormValue, int kOperandCount = 1>
struct Term {
  using Input = T;
  static constexpr Form kForm = kFormValue;
  static constexpr int kOperands = kOperandCount;
  // A double holds a product of floats, and sums of them cannot overflow it.
  static constexpr bool kNarrow = std::is_same_v<T, float>;

  // Whether the sum's root is wanted in its unit too. See unit_of_result.
  static constexpr bool kHasUnit = false;

  // Terms are multiples of 2^kLowest, and less than 2^kHighest.
  static constexpr int kFactors = kForm == Form::kProduct ? 2 : 1;
  static constexpr int kLowest = kFactors * (kNarrow ? -149 : kIsFloat<T> ? -1074 : 0);
  static constexpr int kHighest = kFactors * (kNarrow ? 128 : kIsFloat<T> ? 1024 : 65);
};

template <class T>
struct Value : Term<T, Form::kSingle> {
  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    return {block.wide(i, 0), F64(0)};
  }
};

template <class T>
struct Magnitude : Term<T, Form::kSingle> {
  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    return {magnitude(block.wide(i, 0)), F64(0)};
  }
};

template <class T>
struct Square : Term<T, Form::kProduct> {
  static constexpr bool kHasUnit = true;

  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    const F64 x = block.wide(i, 0);
    return {x, x};
  }
};

template <class T>
struct Product : Term<T, Form::kProduct, 2> {
  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    return {block.wide(i, 0), block.wide(i, 0, kSecond)};
  }
};

// A 64-bit integer, which no one double holds. `Half` is int32_t or uint32_t.
template <class Half>
struct LongInteger : Term<int64_t, Form::kSum> {
  template <class Block>
  JR_INLINE static Parts read(const Block& block, int i) {
    const I64 x = block.get(i, 0);
    return {cast<double>(cast<Half>(x >> 32)) * 0x1p32, cast<double>(cast<uint32_t>(x))};
  }
};

}  // namespace jaxreduce::inline JR_TARGET
