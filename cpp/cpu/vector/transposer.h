// Transposition in registers: each of a vector's worth of rows becomes a lane.
#pragma once

#include "lanes/lanes.h"

namespace jaxreduce::inline JR_TARGET {

// A register is a row of 16-byte pieces. Shuffles within pieces are cheap on every machine, and so
// is loading a register piece by piece.
template <class T>
struct Transposer {
  using Register = native::Register<T>;
  static constexpr int kSide = 16 / sizeof(T);
  static constexpr int kCount = native::kCount<T>;

  template <class Address>
  JR_INLINE static auto load_pieces(Address piece_at) {
#if JR_VECTOR_BYTES >= 32
    const auto piece = [&](int i) JR_LAMBDA { return native::load_vector<__m128>(piece_at(i)); };
#if JR_VECTOR_BYTES == 64
    __m512 x = _mm512_castps128_ps512(piece(0));
    x = _mm512_insertf32x4(x, piece(1), 1);
    x = _mm512_insertf32x4(x, piece(2), 2);
    return Register(_mm512_insertf32x4(x, piece(3), 3));
#else
    return Register(_mm256_insertf128_ps(_mm256_castps128_ps256(piece(0)), piece(1), 1));
#endif
#else
    return native::load<T>(piece_at(0));
#endif
  }

  // Alternates between the low, or high, halves of two registers' pieces.
  template <int kHigh>
  static constexpr int interleaved(int i) {
    return i / kSide * kSide + i % kSide / 2 + kHigh * kSide / 2 + i % 2 * kCount;
  }

  // Transposes kCount runs. `run_at` gives the address of each.
  template <class Address>
  JR_INLINE static void micro_panel(Address run_at, int length, char* to, ptrdiff_t to_pitch) {
    for (int column = 0; column < length; column += kSide) {
      Register x[kSide], y[kSide];
#pragma GCC unroll 4
      for (int r = 0; r < kSide; ++r) {
        x[r] = load_pieces(
            [&](int piece) JR_LAMBDA { return run_at(piece * kSide + r) + column * sizeof(T); });
      }
#pragma GCC unroll 2
      for (int round = 1; round < kSide; round *= 2) {
#pragma GCC unroll 2
        for (int r = 0; r < kSide / 2; ++r) {
          y[2 * r] = native::shuffle<kCount, interleaved<0>>(x[r], x[r + kSide / 2]);
          y[2 * r + 1] = native::shuffle<kCount, interleaved<1>>(x[r], x[r + kSide / 2]);
        }
#pragma GCC unroll 4
        for (int r = 0; r < kSide; ++r) x[r] = y[r];
      }
#pragma GCC unroll 4
      for (int r = 0; r < kSide; ++r) {
        if (column + r < length) native::store<T>(to + (column + r) * to_pitch, x[r]);
      }
    }
  }
};

// For kLanes rows of 4-byte elements that lie end to end. It reads less than a vector past them.
class RowTransposer {
 public:
  JR_INLINE explicit RowTransposer(int length) : length_(length) {
#if JR_VECTOR_BYTES == 64
    // A load holds kLanes / side whole rows, and a round of shuffles keeps half of each.
    const int half_side_bits = length <= 2 ? 0 : length <= 4 ? 1 : 2;
    const I32 lane = I32::load(kCounting), row = (lane & 7) >> half_side_bits;
    first_evens_ = (lane >> 3 << 4) + row * length + (lane & ((1 << half_side_bits) - 1)) * 2;
#endif
  }

  // Writes a vector for each column.
  JR_INLINE void operator()(const char* rows, F32* columns) const {
#if JR_VECTOR_BYTES == 64
    if (length_ <= 2) return deal<2>(rows, columns);
    if (length_ <= 4) return deal<4>(rows, columns);
    if (length_ <= 8) return deal<8>(rows, columns);
#endif
    Transposer<float>::micro_panel([&](int r) JR_LAMBDA { return rows + r * length_ * 4; }, length_,
                                   reinterpret_cast<char*>(columns), sizeof(F32));
  }

 private:
  int length_;

#if JR_VECTOR_BYTES == 64
  static constexpr int32_t kCounting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  I32 first_evens_;

  // Transposes rows of at most kSide elements in log2(kSide) rounds. A round takes two registers
  // and gives one with their even elements and one with their odd ones, which moves the lowest bit
  // of the column's number into the register's. The first round also pads each row to kSide.
  template <int kSide>
  JR_INLINE void deal(const char* rows, F32* columns) const {
    __m512 x[kSide], y[kSide];
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) x[i] = native::load<float>(rows + i * (64 / kSide) * length_);
#pragma GCC unroll 3
    for (int round = 1; round < kSide; round *= 2) {
      const I32 evens = round == 1 ? first_evens_ : I32::load(kCounting) * 2, odds = evens + 1;
#pragma GCC unroll 4
      for (int i = 0; i < kSide / 2; ++i) {
        y[i] = _mm512_permutex2var_ps(x[2 * i], __m512i(evens.part[0]), x[2 * i + 1]);
        y[i + kSide / 2] = _mm512_permutex2var_ps(x[2 * i], __m512i(odds.part[0]), x[2 * i + 1]);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kSide; ++i) x[i] = y[i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kSide; ++i) native::store<float>(columns + i, x[i]);
  }
#endif
};

}  // namespace jaxreduce::inline JR_TARGET
