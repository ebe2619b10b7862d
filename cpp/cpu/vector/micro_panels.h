// The packed sides of a block of a matrix product.
#pragma once

#include "cpu/runtime/matmul.h"
#include "math/double_word.h"

namespace jaxreduce::inline JR_TARGET {

using cpu::Measures;
using cpu::MicroPanels;
using cpu::Submatrix;
using cpu::Summation;
using cpu::TileSums;
using Register = native::Register<double>;

constexpr int kWidth = native::kCount<double>;
#if JR_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

// The extra register keeps the micro-panels from sharing their sets in the cache.
JR_INLINE int micro_panel_pitch(int depth) { return (depth + 1) * kWidth; }

JR_INLINE Register multiply_add(Register a, Register b, Register c) {
  return native::kHasFma ? native::fma<double>(a, b, c) : a * b + c;
}

// The part of a block that gives some outputs.
struct Corner {
  const double* rows;
  const double* columns;
  int pitch;

  JR_INLINE Corner(const MicroPanels& all_rows, const MicroPanels& all_columns, int depth, int row,
                   int column)
      : pitch(micro_panel_pitch(depth)) {
    rows = all_rows.data + row / kWidth * pitch + row % kWidth;
    columns = all_columns.data + column / kWidth * pitch;
  }
  JR_INLINE Register row(int r, int term) const {
    return native::splat(rows[r / kWidth * pitch + r % kWidth + term * kWidth]);
  }
  JR_INLINE Register micro_panel(int s, int term) const {
    return native::load<double>(columns + s * pitch + term * kWidth);
  }
};

// Calls visit(r, s) for each register of outputs. The loops must vanish for those to be registers.
template <int kRows, int kMicroPanels, class Visit>
JR_INLINE void for_each_register(Visit visit) {
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 3
    for (int s = 0; s < kMicroPanels; ++s) visit(r, s);
  }
}

// Calls visit(first lane, term, its lanes). What that returns takes their place.
template <class Panels, class Visit>
JR_INLINE void for_each_packed(Panels& micro_panels, int lanes, int depth, Visit visit) {
  const int pitch = micro_panel_pitch(depth);
  for (int lane = 0; lane < lanes; lane += kLanes) {
    auto* at = micro_panels.data + lane / kWidth * pitch;
    for (int term = 0; term < depth; ++term, at += kWidth) {
      F64 x;
      x.part[0] = native::load<double>(at), x.part[1] = native::load<double>(at + pitch);
      if constexpr (std::is_const_v<Panels>) {
        visit(lane, term, x);
      } else {
        x = visit(lane, term, x);
        native::store<double>(at, x.part[0]), native::store<double>(at + pitch, x.part[1]);
      }
    }
  }
}

}  // namespace jaxreduce::inline JR_TARGET
