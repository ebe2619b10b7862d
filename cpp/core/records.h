// A record is an exact sum as users store it: one long integer, with every carry made. Equal terms
// give equal bytes. docs/export.md has the layout, which must never change.
#pragma once

#include "core/problem.h"

namespace jaxreduce {

// A record of integers has no header. It is their sum modulo 2^64.
enum class Holds : uint8_t { kSums, kSquares, kVariance, kLogSumExp, kIntegers };

struct RecordLayout {
  static constexpr int kHeaderWords = 2;

  Holds holds;
  bool wide;  // its terms are doubles

  // Whether a record is a kernel's own state, which takes no single terms.
  JR_INLINE constexpr bool is_a_state() const { return holds >= Holds::kLogSumExp; }

  JR_INLINE constexpr int lowest() const { return wide ? -1074 : -149; }  // of a term's bits

  // The words of the sum of the terms to this power. There is room for 2^53 terms.
  JR_INLINE constexpr int words_of(int power) const {
    if (holds != Holds::kVariance && holds != (power == 1 ? Holds::kSums : Holds::kSquares))
      return 0;
    return power == 1 ? (wide ? 68 : 11) : (wide ? 133 : 19);
  }
  JR_INLINE constexpr int start_of(int power) const {
    return kHeaderWords + (power == 2) * words_of(1);
  }
  JR_INLINE constexpr int words() const {
    if (holds == Holds::kIntegers) return 2;
    return holds == Holds::kLogSumExp ? 8 + 2 * wide : start_of(2) + words_of(2);
  }

  // The state of the slow path that has the same sums: for each, limbs and three more fields.
  JR_INLINE constexpr int limbs_of(int power) const {
    if (words_of(power) == 0) return 0;
    return power == 1 ? (wide ? 45 : 7) : (wide ? 89 : 13) + (holds == Holds::kVariance);
  }
  JR_INLINE constexpr int state_start_of(int power) const {
    return power == 2 && limbs_of(1) > 0 ? limbs_of(1) + 3 : 0;
  }
  JR_INLINE constexpr int state_words() const {
    if (is_a_state()) return words();
    return 2 * (state_start_of(2) + (limbs_of(2) > 0 ? limbs_of(2) + 3 : 0));
  }
};

enum class RecordAction : uint8_t { kAddTerms, kAddStates, kAddRecords, kToStates };

// A checked call that works on each of `count` records alone.
struct RecordProblem {
  RecordLayout layout;
  RecordAction action;
  int64_t count;
  const uint32_t* records;
  uint32_t* result;  // it may be `records`

  Operand addends;  // [parts][count] terms, states or records
  int64_t parts = 0;
  const uint8_t* mask = nullptr;  // for each term
  RecordLayout of_states;
};

}  // namespace jaxreduce
