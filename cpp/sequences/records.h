// Adds to records, and turns them into states. It works on one number at a time, on both back ends.
#pragma once

#include <cstddef>

#include "core/records.h"
#include "math/elements.h"
#include "reducers/logsumexp.h"
#include "reducers/variance.h"

namespace jaxreduce::inline JR_TARGET {

// One lane of a FixedTotal, whose fields are `stride` apart.
template <class Byte>
struct StateView {
  Byte* data;
  ptrdiff_t stride = sizeof(int64_t);

  template <class T>
  JR_INLINE T get(int field) const {
    T value;
    memcpy(&value, data + field * stride, sizeof value);
    return value;
  }
  template <class T>
  JR_INLINE void set(int field, T value) const {
    memcpy(data + field * stride, &value, sizeof value);
  }
};

template <class Word>
struct Record {
  Word* words;
  RecordLayout layout;

  // The header has the count, and above it a bit for each infinity. A NaN sets both.
  static constexpr int kSpecialShift = 30;

  JR_INLINE uint64_t count() const { return words[0] | uint64_t{words[1] << 2 >> 2} << 32; }
  JR_INLINE uint32_t specials() const { return words[1] >> kSpecialShift; }

  JR_INLINE void add_term(double x) const {
    add_to_header(1, specials_of(layout.holds == Holds::kSquares ? magnitude(x) : x));
    if (!is_finite(x) || x == 0) return;
    const ScaledInteger size(x);
    const int place = greater_of(size.exponent + (layout.wide ? 0 : 29) - layout.lowest(), 0);
    const int64_t mantissa = size.mantissa >> (place + layout.lowest() - size.exponent);
    if (layout.words_of(1) > 0) {
      const int64_t sign = reinterpret<int64_t>(x) >> 63, term = (mantissa ^ sign) - sign;
      layout.wide ? add_at<Int128>(1, place, term) : add_at<int64_t>(1, place, term);
    }
    if (layout.words_of(2) > 0) {
      const Uint128 square = Uint128(mantissa) * uint64_t(mantissa);
      add_at<Int128>(2, 2 * place, uint64_t(square) << 11 >> 11);
      if (layout.wide) add_at<Int128>(2, 2 * place + 53, square >> 53);
    }
  }

  JR_INLINE void add_record(const uint32_t* other_words) const {
    const Record<const uint32_t> other{other_words, layout};
    add_to_header(other.count(), other.specials());
    for (int power = 1; power <= 2; ++power) {
      uint64_t carry = 0;
      for (int i = layout.start_of(power), end = i + layout.words_of(power); i < end; ++i) {
        carry += uint64_t{words[i]} + other_words[i];
        words[i] = carry;
        carry >>= 32;
      }
    }
  }

  JR_INLINE void add_state(StateView<const char> state) const {
    for (int power = 1; power <= 2; ++power) {
      const int first = layout.state_start_of(power), limbs = layout.limbs_of(power);
      for (int j = 0; j < limbs; ++j)
        add_at<Int128>(power, j * kDigitBits, state.get<int64_t>(first + j));
      if (limbs > 0 && first == 0) {
        add_to_header(uint64_t(clamp(state.get<double>(limbs + 2), 0, 0x1p53)),
                      specials_of(state.get<double>(limbs + 1)));
      }
    }
  }

  // The state may be for wider terms than the record's.
  JR_INLINE void to_state(StateView<char> state, RecordLayout wanted) const {
    const double special = (specials() & 1 ? kInfinity : 0) + (specials() & 2 ? -kInfinity : 0);
    for (int power = 1; power <= 2; ++power) {
      const int first = wanted.state_start_of(power), limbs = wanted.limbs_of(power);
      if (limbs == 0) continue;
      const int offset = power * (wanted.lowest() - layout.lowest());
      for (int j = 0; j < limbs; ++j) {
        const int64_t top_aligned = bits_at(power, offset + j * kDigitBits) << (64 - kDigitBits);
        const int64_t digit = top_aligned >> (64 - kDigitBits);
        state.set<int64_t>(first + j, j + 1 < limbs ? digit & kDigitMask : digit);
      }
      state.set<int64_t>(first + limbs, 1);
      state.set<double>(first + limbs + 1, special);
      state.set<double>(first + limbs + 2, count());
    }
  }

 private:
  JR_INLINE static uint32_t specials_of(double x) {
    return (x < kInfinity ? 0 : 1) | (x > -kInfinity ? 0 : 2);
  }

  JR_INLINE void add_to_header(uint64_t terms, uint32_t more_specials) const {
    terms += count();
    words[1] = uint32_t(terms >> 32) << 2 >> 2 | (specials() | more_specials) << kSpecialShift;
    words[0] = terms;
  }

  // Adds value * 2^bit to the sum of a power. `Carry` must hold value * 2^32.
  template <class Carry>
  JR_INLINE void add_at(int power, int bit, int64_t value) const {
    Word* word = words + layout.start_of(power) + (bit >> 5);
    Word* const end = words + layout.start_of(power) + layout.words_of(power);
    Carry carry = Carry{value} << (bit & 31);
    if constexpr (sizeof(Carry) == 8) {
      // Whether a float reaches a second word cannot be predicted, and it never reaches the last.
      const int64_t low = carry + word[0], high = (low >> 32) + word[1];
      *word++ = low, *word++ = high, carry = high >> 32;
    }
    for (; carry != 0 && word < end; carry >>= 32) {
      carry += *word;
      *word++ = uint32_t(carry);
    }
  }

  // The 64 bits of a sum from `bit` on. Those beyond its top are its sign.
  JR_INLINE uint64_t bits_at(int power, int bit) const {
    Word* const sum = words + layout.start_of(power);
    const int last = layout.words_of(power) - 1;
    const auto word = [&](int i) JR_LAMBDA {
      return Uint128{i < 0 ? 0 : i > last ? uint32_t(int32_t(sum[last]) >> 31) : sum[i]};
    };
    const int i = bit >> 5;
    return (word(i) | word(i + 1) << 32 | word(i + 2) << 64) >> (bit & 31);
  }
};

#ifndef JR_VECTOR_BYTES

template <class T>
constexpr bool layouts_match_states() {
  const auto bytes = [](Holds holds) {
    return 4u * RecordLayout{holds, sizeof(T) == 8}.state_words();
  };
  using Sum = typename FixedSum<Value<T>>::State;
  return bytes(Holds::kSums) == sizeof(Sum) && offsetof(Sum, special) == sizeof(Sum) - 16 &&
         bytes(Holds::kSquares) == sizeof(typename FixedSum<Square<T>>::State) &&
         bytes(Holds::kVariance) == sizeof(typename FixedVariance<T>::State) &&
         bytes(Holds::kLogSumExp) == sizeof(typename ExponentialSum<T>::State);
}
static_assert(layouts_match_states<float>() && layouts_match_states<double>());

// A record of a logsumexp is the state, less the bits of the identity. So zeros hold no terms.
template <class T>
JR_INLINE void update_logsumexp(const RecordProblem& problem, int64_t index) {
  using R = ExponentialSum<T>;
  constexpr int kWords = sizeof(typename R::State) / 4;
  const auto flip = [](typename R::State& state) JR_LAMBDA {
    state.peak = reinterpret<double>(bits_of(state.peak) ^ bits_of(-kInfinity));
    state.runner_up = reinterpret<double>(bits_of(state.runner_up) ^ bits_of(-kInfinity));
  };
  typename R::State state, other;
  memcpy(&state, problem.records + index * kWords, sizeof state);
  flip(state);
  for (int64_t part = 0; part < problem.parts; ++part) {
    memcpy(&other, problem.addends.data + (part * problem.count + index) * sizeof other,
           sizeof other);
    if (problem.action == RecordAction::kAddRecords) flip(other);
    R::merge(state, other);
  }
  if (problem.action != RecordAction::kToStates) flip(state);
  memcpy(problem.result + index * kWords, &state, sizeof state);
}

JR_INLINE void update_integers(const RecordProblem& problem, int64_t index) {
  uint64_t sum, other;
  memcpy(&sum, problem.records + 2 * index, sizeof sum);
  for (int64_t at = index; at < problem.parts * problem.count; at += problem.count) {
    memcpy(&other, problem.addends.data + at * sizeof other, sizeof other);
    sum += other;
  }
  memcpy(problem.result + 2 * index, &sum, sizeof sum);
}

// `layout` is the problem's. A caller that knows it makes this much faster.
JR_INLINE void update_record(const RecordProblem& problem, RecordLayout layout, int64_t index) {
  if (layout.holds == Holds::kIntegers) return update_integers(problem, index);
  if (layout.holds == Holds::kLogSumExp) {
    return layout.wide ? update_logsumexp<double>(problem, index)
                       : update_logsumexp<float>(problem, index);
  }
  const uint32_t* const old = problem.records + index * layout.words();
  if (problem.action == RecordAction::kToStates) {
    uint32_t* const state = problem.result + index * problem.of_states.state_words();
    return Record<const uint32_t>{old, layout}.to_state({reinterpret_cast<char*>(state)},
                                                        problem.of_states);
  }
  const Record<uint32_t> record{problem.result + index * layout.words(), layout};
  if (record.words != old) memcpy(record.words, old, 4 * layout.words());
  const Operand& addends = problem.addends;
  for (int64_t at = index; at < problem.parts * problem.count; at += problem.count) {
    if (problem.action == RecordAction::kAddTerms) {
      if (!problem.mask || problem.mask[at])
        record.add_term(read_float(addends.data, addends.dtype, at));
    } else if (problem.action == RecordAction::kAddStates) {
      record.add_state({addends.data + at * 4 * layout.state_words()});
    } else {
      record.add_record(reinterpret_cast<const uint32_t*>(addends.data) + at * layout.words());
    }
  }
}

#endif

}  // namespace jaxreduce::inline JR_TARGET
