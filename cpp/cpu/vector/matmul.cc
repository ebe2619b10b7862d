// The inner loops of matrix products. Compiled for each instruction set.
#include "cpu/vector/matmul_rounding.h"
#include "cpu/vector/squares.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

// The outputs that stay in registers while a block is summed.
constexpr int kPlainRows = kRegisters / 4, kPlainMicroPanels = 3;
constexpr int kCompensatedRows = 4, kCompensatedMicroPanels = kRegisters / 16;

// The value of the lowest bit that is set, or at least half of it. For 0 it is infinity.
template <class V>
JR_INLINE V common_unit_of(V x) {
  using T = ElementOf<V>;
  const auto bits = bits_of(magnitude(x));
  return select(x != T(0), magnitude(x) - reinterpret<T>(bits & (bits - 1)), Float<T>::kInfinity);
}

// Of two magnitudes. NaN is the larger.
JR_INLINE F64 larger(F64 a, F64 b) {
  return reinterpret<double>(greater_of(reinterpret<int64_t>(a), reinterpret<int64_t>(b)));
}

// Measures a square, and calls use(term, its lanes as doubles).
template <Summation kSummation, class V, class Use>
JR_INLINE void measure(const V* square, int count, int lane, bool starts_block, Measures& measures,
                       Use use) {
  F64 size = starts_block ? F64(0) : F64::load(measures.block_size + lane), error_weight(0);
  V common_unit(Float<ElementOf<V>>::kInfinity);
#pragma GCC unroll 2
  for (int term = 0; term < count; ++term) {
    F64 x;
    if constexpr (sizeof(V) == sizeof(F64)) {
      x = square[term];
    } else {
      x = load_as_doubles(reinterpret_cast<const char*>(square + term));
    }
    use(term, x);
    common_unit = lesser_of(common_unit_of(square[term]), common_unit);
    if constexpr (kSummation == Summation::kPlain) {
      size = multiply_add(x, x, size);
      error_weight = error_weight + size;
    } else {
      size = larger(size, magnitude(x));
    }
  }
  size.store(measures.block_size + lane);
  (F64::load(measures.error_weight + lane) + error_weight).store(measures.error_weight + lane);
  lesser_of(cast<double>(common_unit), F64::load(measures.common_unit + lane))
      .store(measures.common_unit + lane);
}

template <Summation kSummation>
JR_INLINE void end_block(int lanes, Measures& measures) {
  for (int lane = 0; lane < lanes; lane += kLanes) {
    const F64 before = F64::load(measures.size + lane), own = F64::load(measures.block_size + lane);
    const F64 size = kSummation == Summation::kPlain ? before + own : larger(before, own);
    size.store(measures.size + lane);
    (F64::load(measures.error_weight + lane) + size).store(measures.error_weight + lane);
  }
}

template <class Stored, Summation kSummation>
void pack_as(const Submatrix submatrix, MicroPanels& micro_panels, Measures& measures) {
  const int pitch = micro_panel_pitch(submatrix.depth);
  for_each_square<Stored>(submatrix, [&](int lane, int first, int count,
                                         const auto* square) JR_LAMBDA {
    double* const to = micro_panels.data + lane / kWidth * pitch + first * kWidth;
    measure<kSummation>(square, count, lane, first == 0, measures, [&](int term, F64 x) JR_LAMBDA {
      native::store<double>(to + term * kWidth, x.part[0]);
      native::store<double>(to + term * kWidth + pitch, x.part[1]);
    });
  });
  end_block<kSummation>(submatrix.lane_count, measures);
}

void pack(const Submatrix& submatrix, Summation summation, double scale, MicroPanels& micro_panels,
          Measures& measures) {
  visit_dtype(submatrix.dtype, [&]<class Stored>(Tag<Stored>) {
    if constexpr (kIsFloat<Stored> && sizeof(Stored) < 8) {
      if (summation == Summation::kPlain)
        return pack_as<Stored, Summation::kPlain>(submatrix, micro_panels, measures);
    }
    if constexpr (kIsFloat<Stored>)
      pack_as<Stored, Summation::kCompensated>(submatrix, micro_panels, measures);
  });
  if (summation != Summation::kMagnitudes && summation != Summation::kSigns && scale == 1) return;
  for_each_packed(micro_panels, submatrix.lane_count, submatrix.depth,
                  [=](int, int, F64 x) JR_LAMBDA {
                    if (summation == Summation::kMagnitudes) return magnitude(x);
                    if (summation != Summation::kSigns) return x * scale;
                    return select(is_finite(x) & (x != 0.0), with_sign_of(F64(1), x), x);
                  });
}

// Lanes that do not exist may hold other elements of the operand, which makes this cautious.
void survey(const MicroPanels& micro_panels, int lanes, int depth, cpu::Survey& survey) {
  F64 largest(survey.largest), least(0);
  for_each_packed(micro_panels, lanes, depth, [&](int, int, F64 x) JR_LAMBDA {
    largest = greater_of(select(is_finite(x), magnitude(x), 0.0), largest);
    least = lesser_of(x, least);
  });
  for (int at = 0; at < kLanes; ++at)
    survey.largest = greater_of(lane(largest, at), survey.largest);
  survey.has_negative |= any_of(least < 0.0);
}

// For each lane of a block, a bit for each term that is not 0.
struct Support {
  static constexpr int kWords = cpu::kMaxDepth / 64;

  alignas(64) uint64_t bits[kWords][cpu::kMaxSide];

  JR_INLINE Support(const MicroPanels& micro_panels, int lanes, int depth) {
    U64 word(0);
    for (int lane = 0; lane < lanes; lane += kLanes) {
      for (auto& each : bits) word.store(each + lane);
    }
    for_each_packed(micro_panels, lanes, depth, [&](int lane, int term, F64 x) JR_LAMBDA {
      word = select(x != 0.0, word | uint64_t{1} << term % 64, word);
      if (term % 64 == 63 || term + 1 == depth)
        std::exchange(word, U64(0)).store(bits[term / 64] + lane);
    });
  }
};

// Whether the first term of a block is 0 in no lane.
bool starts_dense(const MicroPanels& micro_panels, int lanes, int depth) {
  const Corner corner(micro_panels, micro_panels, depth, 0, 0);
  for (int lane = 0; lane < lanes; ++lane) {
    if (corner.row(lane, 0)[0] == 0) return false;
  }
  return true;
}

__attribute__((noinline)) void find_overlaps(const MicroPanels& rows, const MicroPanels& columns,
                                             int depth, TileSums& sums) {
  const Support of_rows(rows, sums.rows, depth), of_columns(columns, sums.columns, depth);
  const int count = sums.columns;
  const bool fresh = sums.blocks == 0;
  uint32_t apart = 0;
  for (int row = 0; row < sums.rows; ++row) {
    uint64_t* const to = sums.overlaps + row * sums.pitch;
    for (int column = 0; column < count; column += kLanes) {
      U64 overlap = fresh ? U64(0) : U64::load(to + column);
      for (int k = 0; k < Support::kWords; ++k)
        overlap = overlap | (U64::load(of_columns.bits[k] + column) & of_rows.bits[k][row]);
      overlap.store(to + column);
      apart |= lane_bits(overlap == uint64_t{0}) & ((1u << lesser_of(count - column, kLanes)) - 1);
    }
  }
  sums.all_overlap = !apart;
}

template <int kRows, int kMicroPanels>
__attribute__((noinline)) void add_plainly(Corner corner, int depth, double* heads, int pitch,
                                           bool fresh) {
  Register sums[kRows][kMicroPanels];
  for_each_register<kRows, kMicroPanels>([&](int r, int s) JR_LAMBDA {
    sums[r][s] = Register{};
    __builtin_prefetch(heads + r * pitch + s * kWidth, 1);
  });
#pragma GCC unroll 2
  for (int term = 0; term < depth; ++term) {
    for_each_register<kRows, kMicroPanels>([&](int r, int s) JR_LAMBDA {
      sums[r][s] = multiply_add(corner.row(r, term), corner.micro_panel(s, term), sums[r][s]);
    });
  }
  for_each_register<kRows, kMicroPanels>([&](int r, int s) JR_LAMBDA {
    double* const to = heads + r * pitch + s * kWidth;
    native::store<double>(to, fresh ? sums[r][s] : native::load<double>(to) + sums[r][s]);
  });
}

template <int kMicroPanels>
JR_INLINE void add_micro_panels(const MicroPanels& rows, const MicroPanels& columns, int depth,
                                int column, TileSums& sums) {
  for (int row = 0; row < sums.rows; row += kPlainRows) {
    const auto add = sums.rows - row > kPlainRows / 2 ? add_plainly<kPlainRows, kMicroPanels>
                                                      : add_plainly<kPlainRows / 2, kMicroPanels>;
    add({rows, columns, depth, row, column}, depth, sums.words[0] + row * sums.pitch + column,
        sums.pitch, sums.blocks == 0);
  }
}

// Each head starts from a bias so large that it stays within a factor of 2 of it. Then the step
// that a product makes it take is exact, and one more FMA gives what the product lost.
void add_compensated(Corner corner, int depth, int row, int column, TileSums& sums) {
  constexpr int kRows = kCompensatedRows, kMicroPanels = kCompensatedMicroPanels;
  const auto bias = [&](int r, int s) JR_LAMBDA {
    // The sizes meet first, so that it is flushed to 0 only if all the products are.
    return native::load<double>(sums.of_columns.block_size + column + s * kWidth) *
           sums.of_rows.block_size[row + r] * double(4 * depth);
  };
  Register heads[kRows][kMicroPanels], tails[kRows][kMicroPanels];
  for_each_register<kRows, kMicroPanels>([&](int r, int s) JR_LAMBDA {
    heads[r][s] = bias(r, s);
    tails[r][s] = Register{};
  });
  for (int term = 0; term < depth; ++term) {
    for_each_register<kRows, kMicroPanels>([&](int r, int s) JR_LAMBDA {
      const Register a = corner.row(r, term), b = corner.micro_panel(s, term);
      const Register head = native::fma<double>(a, b, heads[r][s]);
      tails[r][s] += native::fma<double>(a, b, heads[r][s] - head);
      heads[r][s] = head;
    });
  }
  for_each_register<kRows, kMicroPanels>([&](int r, int s) JR_LAMBDA {
    const int at = (row + r) * sums.pitch + column + s * kWidth;
    DoubleWord<Register> sum{heads[r][s] - bias(r, s), tails[r][s]};
    if (sums.blocks > 0) {
      accumulate(sum, {native::load<double>(sums.words[0] + at),
                       native::load<double>(sums.words[1] + at)});
    }
    native::store<double>(sums.words[0] + at, sum.head);
    native::store<double>(sums.words[1] + at, sum.tail);
  });
}

// A few micro-panels of columns stay in the first-level cache while all the rows pass them.
void multiply(const MicroPanels& rows, const MicroPanels& columns, int depth, TileSums& sums) {
  const int padded = (sums.columns + kLanes - 1) & -kLanes;
  sums.all_overlap |=
      starts_dense(rows, sums.rows, depth) && starts_dense(columns, sums.columns, depth);
  if (!sums.all_overlap) find_overlaps(rows, columns, depth, sums);
  const auto for_each_corner = [&](int height, int width, auto add) JR_LAMBDA {
    for (int column = 0; column < padded; column += width) {
      for (int row = 0; row < sums.rows; row += height)
        add(Corner(rows, columns, depth, row, column), row, column);
    }
  };
  if (sums.summation == Summation::kCompensated) {
    return for_each_corner(kCompensatedRows, kCompensatedMicroPanels * kWidth,
                           [&](Corner corner, int row, int column)
                               JR_LAMBDA { add_compensated(corner, depth, row, column, sums); });
  }
  if (sums.summation > Summation::kCompensated) {
    const auto add = sums.summation == Summation::kFourWords ? add_in_words<4>
                     : sums.of_floats                        ? add_in_words<3, true>
                                                             : add_in_words<3>;
    return for_each_corner(kWordRows, kWidth, [&](Corner corner, int row, int column) JR_LAMBDA {
      add(corner, depth, row * sums.pitch + column, sums);
    });
  }
  // The count of micro-panels is even, so threes and twos cover it.
  for (int column = 0; column < padded;) {
    const int left = (padded - column) / kWidth,
              micro_panels = left == 2 || left == 4 ? 2 : kPlainMicroPanels;
    (micro_panels == 2 ? add_micro_panels<2>(rows, columns, depth, column, sums)
                       : add_micro_panels<kPlainMicroPanels>(rows, columns, depth, column, sums));
    column += micro_panels * kWidth;
  }
}

// The block's own sums wait in the tails, so that the additions are those that `multiply` makes.
template <class Stored, int kRows>
void multiply_unpacked_as(const MicroPanels& rows, const Submatrix submatrix, TileSums& sums) {
  const Corner corner(rows, rows, submatrix.depth, 0, 0);
  const int pitch = sums.pitch;
  for_each_square<Stored>(submatrix, [&](int lane, int first, int count,
                                         const F32* square) JR_LAMBDA {
    double *const heads = sums.words[0] + lane, *const tails = sums.words[1] + lane;
    Register own[kRows][2];
    for_each_register<kRows, 2>([&](int r, int s) JR_LAMBDA {
      own[r][s] = first == 0 ? Register{} : native::load<double>(tails + r * pitch + s * kWidth);
    });
    const auto add = [&](int term, F64 x) JR_LAMBDA {
      for_each_register<kRows, 2>([&](int r, int s) JR_LAMBDA {
        own[r][s] = multiply_add(corner.row(r, first + term), x.part[s], own[r][s]);
      });
    };
    measure<Summation::kPlain>(square, count, lane, first == 0, sums.of_columns, add);
    const bool ends = first + count == submatrix.depth;
    for_each_register<kRows, 2>([&](int r, int s) JR_LAMBDA {
      double* const to = (ends ? heads : tails) + r * pitch + s * kWidth;
      native::store<double>(
          to, ends && sums.blocks > 0 ? native::load<double>(to) + own[r][s] : own[r][s]);
    });
  });
  end_block<Summation::kPlain>(submatrix.lane_count, sums.of_columns);
}

void multiply_unpacked(const MicroPanels& rows, const Submatrix& columns, TileSums& sums) {
  sums.all_overlap = true;
  visit_dtype(columns.dtype, [&]<class Stored>(Tag<Stored>) {
    if constexpr (kIsFloat<Stored> && sizeof(Stored) < 8) {
      (sums.rows <= 4 ? multiply_unpacked_as<Stored, 4>
                      : multiply_unpacked_as<Stored, cpu::kMaxUnpackedRows>)(rows, columns, sums);
    }
  });
}

void merge(TileSums& into, const TileSums& from) {
  const int words = words_of(into.summation);
  if (words > 2) return (words == 3 ? merge_words<3> : merge_words<4>)(into, from);
  for (int at = 0; at < into.rows * into.pitch; at += kWidth) {
    const auto load = [&](const TileSums& sums) JR_LAMBDA {
      return DoubleWord<Register>{
          native::load<double>(sums.words[0] + at),
          words == 2 ? native::load<double>(sums.words[1] + at) : Register{}};
    };
    DoubleWord<Register> sum = load(from);
    if (into.blocks > 0) accumulate(sum, load(into));
    native::store<double>(into.words[0] + at, sum.head);
    if (words == 2) native::store<double>(into.words[1] + at, sum.tail);
  }
}

}  // namespace

extern const cpu::MatmulKernels kMatmul = {pack,  survey,    multiply, multiply_unpacked,
                                           merge, bound_row, round_row};

}  // namespace jaxreduce::inline JR_TARGET
