// Sums of products in three or four words, for outputs that cancel or that are far smaller than
// their operands. docs/proofs.md derives the bounds.
#pragma once

#include "cpu/vector/micro_panels.h"

namespace jaxreduce::inline JR_TARGET {

// What a word of a block may reach, as a share of the word above it.
inline constexpr double kWordRatio = 0x1p-43;
// It covers all that underflow can take from a block.
inline constexpr double kUnderflowError = 0x1p-1000;

// Adds `addend` to the output at `at`. Only the last word is rounded.
template <int kWords>
JR_INLINE void add_words(const Register (&addend)[kWords], Register error, int at, TileSums& sums) {
  Register own[kWords] = {};
  if (sums.blocks > 0) {
    for (int k = 0; k < kWords; ++k) own[k] = native::load<double>(sums.words[k] + at);
    error += native::load<double>(sums.errors + at);
  }
  for (int k = 0; k < kWords; ++k) {
    DoubleWord<Register> step{{}, addend[k]};
    for (int j = k; j + 1 < kWords; ++j) own[j] = (step = two_sum(own[j], step.tail)).head;
    own[kWords - 1] += step.tail;
    error += native::abs<double>(own[kWords - 1]) * 0x1p-53;
  }
  for (int k = 0; k < kWords; ++k) native::store<double>(sums.words[k] + at, own[k]);
  native::store<double>(sums.errors + at, error);
}

inline constexpr int kWordRows = kRegisters / 8;

// Each word but the last starts from a bias, in whose binade it stays. So it takes a multiple of
// its last place from what it is given, and passes the rest on exactly.
template <int kWords, bool kOfFloats = false>
void add_in_words(Corner corner, int depth, int at, TileSums& sums) {
  using Bits = native::Register<uint64_t>;
  // Some processors add and multiply in separate units. An unknown factor keeps both busy.
  static const volatile double kOne = 1;
  const Register one = native::splat<double>(kOne);
  Register sizes[kWordRows] = {}, words[kWordRows][kWords] = {};
  for (int term = 0; term < depth; ++term) {
    for_each_register<kWordRows, 1>([&](int r, int) JR_LAMBDA {
      sizes[r] += native::abs<double>(corner.row(r, term) * corner.micro_panel(0, term));
    });
  }
  const auto for_each_bias = [&](int r, auto visit) JR_LAMBDA {
    Register size = Register(Bits(sizes[r]) & Float<double>::kExponentMask);
#pragma GCC unroll 4
    for (int k = 0; k + 1 < kWords; ++k, size *= kWordRatio) visit(words[r][k], size * 12);
    return size * kWordRatio;
  };
  for_each_register<kWordRows, 1>([&](int r, int) JR_LAMBDA {
    for_each_bias(r, [](Register& word, Register bias) JR_LAMBDA { word = bias; });
  });
  // A bit is set if anything reached the last word, which alone can err.
  Bits reached[kWordRows] = {}, any_size{};
  for (const Register& size : sizes) any_size |= Bits(size);
  const bool is_empty = !native::lane_bits<double>(
      native::compare<native::kUnequal, double>(Register(any_size), Register{}));
  for (int term = 0; term < (is_empty ? 0 : depth); ++term) {
    for_each_register<kWordRows, 1>([&](int r, int) JR_LAMBDA {
      const auto add = [&](Register x, int first) JR_LAMBDA {
#pragma GCC unroll 4
        for (int k = first; k + 1 < kWords; ++k) {
          const Register before = words[r][k];
          words[r][k] = multiply_add(x, one, before);
          x -= words[r][k] - before;
        }
        words[r][kWords - 1] = multiply_add(x, one, words[r][kWords - 1]);
        return Bits(x);
      };
      const Register a = corner.row(r, term), b = corner.micro_panel(0, term), product = a * b;
      reached[r] |= add(product, 0);
      if (!kOfFloats) reached[r] |= add(native::fma<double>(a, b, -product), 1);
    });
  }
  for_each_register<kWordRows, 1>([&](int r, int) JR_LAMBDA {
    const Register bound =
        for_each_bias(r, [](Register& word, Register bias) JR_LAMBDA { word -= bias; });
    const auto errs = native::compare<native::kUnequal, double>(Register(reached[r]), Register{});
    const Register error = native::blend<double>(errs, bound, Register{}) + kUnderflowError;
    add_words(words[r], error, at + r * sums.pitch, sums);
  });
}

template <int kWords>
void merge_words(TileSums& into, const TileSums& from) {
  for (int at = 0; at < into.rows * into.pitch; at += kWidth) {
    Register addend[kWords];
    for (int k = 0; k < kWords; ++k) addend[k] = native::load<double>(from.words[k] + at);
    add_words(addend, native::load<double>(from.errors + at), at, into);
  }
}

}  // namespace jaxreduce::inline JR_TARGET
