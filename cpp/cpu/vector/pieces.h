// Copies many short pieces of one length end to end. A call of memcpy for each would cost far more.
#pragma once

#include <algorithm>

#include "cpu/runtime/kernel.h"
#include "lanes/lanes.h"

namespace jaxreduce::inline JR_TARGET {

template <int kBytes>
JR_INLINE void move_bytes(char* to, const char* from) {
  using Bytes =
      std::conditional_t < kBytes<16, char[kBytes], native::Register<char, std::max(kBytes, 16)>>;
  Bytes bytes;
  memcpy(&bytes, from, kBytes);
  memcpy(to, &bytes, kBytes);
}

// Each piece takes one move, which may spill into the place of the next.
template <int kMove>
JR_INLINE void copy_evenly_spaced(const cpu::PieceRuns pieces, char* to) {
  for (int run = 0; run < pieces.runs; ++run) {
    const char* from = pieces.data + run * pieces.pitch;
#pragma GCC unroll 4
    for (int i = 0; i < pieces.count; ++i, from += pieces.element_bytes, to += pieces.bytes)
      move_bytes<kMove>(to, from);
  }
}

// A piece of more than kMove bytes takes several moves, of which the last may overlap.
template <int kMove, bool kOneMove>
JR_INLINE void copy_pieces_in_moves(const cpu::PieceRuns pieces, char* to) {
  const int bytes = kOneMove ? kMove : pieces.bytes;
  const auto copy = [&](char* into, const char* from) JR_LAMBDA {
    move_bytes<kMove>(into, from);
    if constexpr (kOneMove) return;
    for (int at = kMove; kMove == JR_VECTOR_BYTES && at < bytes - kMove; at += kMove)
      move_bytes<kMove>(into + at, from + at);
    move_bytes<kMove>(into + bytes - kMove, from + bytes - kMove);
  };
  // Four runs at a time share the look into the table, and often a line of the cache.
  const ptrdiff_t to_pitch = pieces.count * bytes;
  int run = 0;
  const auto copy_runs = [&]<int kRuns>() JR_LAMBDA {
    for (; run + kRuns <= pieces.runs; run += kRuns) {
      const char* const origin = pieces.data + run * pieces.pitch;
      char* into = to + run * to_pitch;
#pragma GCC unroll 2
      for (int i = 0; i < pieces.count; ++i, into += bytes) {
        const char* const from =
            origin + (pieces.offsets ? pieces.offsets[i] : i) * pieces.element_bytes;
#pragma GCC unroll 4
        for (int r = 0; r < kRuns; ++r) copy(into + r * to_pitch, from + r * pieces.pitch);
      }
    }
  };
  copy_runs.template operator()<4>();
  copy_runs.template operator()<2>();
  copy_runs.template operator()<1>();
}

template <int kMove = 1>
void copy_pieces(const cpu::PieceRuns& pieces, char* to) {
  if (pieces.bytes == kMove) return copy_pieces_in_moves<kMove, true>(pieces, to);
  if constexpr (kMove < JR_VECTOR_BYTES) {
    if (pieces.bytes >= 2 * kMove) return copy_pieces<2 * kMove>(pieces, to);
    if (pieces.may_overread) return copy_evenly_spaced<2 * kMove>(pieces, to);
  }
  if constexpr (kMove > 1) copy_pieces_in_moves<kMove, false>(pieces, to);
}

}  // namespace jaxreduce::inline JR_TARGET
