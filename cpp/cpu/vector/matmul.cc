// The inner loops of matrix products. Compiled for each instruction set.
#include "cpu/runtime/matmul.h"

#include "cpu/vector/squares.h"
#include "reducers/estimate.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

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
// The outputs that stay in registers while a block is summed.
constexpr int kPlainRows = kRegisters / 4, kPlainMicroPanels = 3;
constexpr int kCompensatedRows = 4, kCompensatedMicroPanels = kRegisters / 16;

// The extra register keeps the micro-panels from sharing their sets in the cache.
JR_INLINE int micro_panel_pitch(int depth) { return (depth + 1) * kWidth; }

JR_INLINE Register multiply_add(Register a, Register b, Register c) {
  return native::kHasFma ? native::fma<double>(a, b, c) : a * b + c;
}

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

void pack(const Submatrix& submatrix, Summation summation, MicroPanels& micro_panels,
          Measures& measures) {
  visit_dtype(submatrix.dtype, [&]<class Stored>(Tag<Stored>) {
    if constexpr (kIsFloat<Stored> && sizeof(Stored) < 8) {
      if (summation == Summation::kPlain)
        return pack_as<Stored, Summation::kPlain>(submatrix, micro_panels, measures);
    }
    if constexpr (kIsFloat<Stored>)
      pack_as<Stored, Summation::kCompensated>(submatrix, micro_panels, measures);
  });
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
    add({rows, columns, depth, row, column}, depth, sums.heads + row * sums.pitch + column,
        sums.pitch, sums.blocks == 0);
  }
}

// Each head starts from a bias so large that it stays within a factor of 2 of it. Then the step
// that a product makes it take is exact, and one more FMA gives what the product lost.
void add_compensated(Corner corner, int depth, int row, int column, TileSums& sums) {
  constexpr int kRows = kCompensatedRows, kMicroPanels = kCompensatedMicroPanels;
  const auto bias = [&](int r, int s) JR_LAMBDA {
    return native::load<double>(sums.of_columns.block_size + column + s * kWidth) *
           (sums.of_rows.block_size[row + r] * (4 * depth));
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
      accumulate(sum,
                 {native::load<double>(sums.heads + at), native::load<double>(sums.tails + at)});
    }
    native::store<double>(sums.heads + at, sum.head);
    native::store<double>(sums.tails + at, sum.tail);
  });
}

// A few micro-panels of columns stay in the first-level cache while all the rows pass them.
void multiply(const MicroPanels& rows, const MicroPanels& columns, int depth, TileSums& sums) {
  const int padded = (sums.columns + kLanes - 1) & -kLanes;
  if (sums.summation == Summation::kCompensated) {
    for (int column = 0; column < padded; column += kCompensatedMicroPanels * kWidth) {
      for (int row = 0; row < sums.rows; row += kCompensatedRows)
        add_compensated({rows, columns, depth, row, column}, depth, row, column, sums);
    }
    return;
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
    double *const heads = sums.heads + lane, *const tails = sums.tails + lane;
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
  visit_dtype(columns.dtype, [&]<class Stored>(Tag<Stored>) {
    if constexpr (kIsFloat<Stored> && sizeof(Stored) < 8) {
      (sums.rows <= 4 ? multiply_unpacked_as<Stored, 4>
                      : multiply_unpacked_as<Stored, cpu::kMaxUnpackedRows>)(rows, columns, sums);
    }
  });
}

// The radii of a row. An error that is less than the common unit of the products is no error.
class RowBound {
 public:
  JR_INLINE RowBound(const TileSums& sums, int row)
      : columns_(sums.of_columns),
        size_(sums.of_rows.size[row]),
        error_weight_(sums.of_rows.error_weight[row]),
        common_unit_(sums.of_rows.common_unit[row]) {
    const double blocks = sums.blocks, steps = sums.depth + 2 + 2 * blocks;
    growth_ = 0x1p-104 * sums.depth * blocks * steps * steps;
  }

  JR_INLINE F64 plain(int column) const {
    const F64 common_unit = F64::load(columns_.common_unit + column) * common_unit_;
    return select(F64::load(columns_.size + column) * size_ < common_unit * 0x1p53, F64(0),
                  F64::load(columns_.error_weight + column) * error_weight_);
  }

  JR_INLINE F64 compensated(int column) const {
    const F64 size = F64::load(columns_.size + column);
    const F64 radius = size * size_ * growth_ + 0x1p-1000;  // which covers all underflow
    return select(radius < F64::load(columns_.common_unit + column) * common_unit_, F64(0), radius);
  }

  JR_INLINE MaskOf<double> holds_nan(int column) const {
    return is_nan(F64::load(columns_.size + column) + size_);
  }

 private:
  const Measures& columns_;
  double size_, error_weight_, common_unit_, growth_;
};

void bound(const TileSums& sums, int row, double* radii) {
  const RowBound bound(sums, row);
  for (int column = 0; column < sums.columns; column += kLanes) {
    (sums.summation == Summation::kPlain ? bound.plain(column) : bound.compensated(column))
        .store(radii + column);
  }
}

bool round(const TileSums& sums, int row, FloatFormat format, char* values, uint16_t* undecided) {
  const RowBound bound(sums, row);
  const double *heads = sums.heads + row * sums.pitch, *tails = sums.tails + row * sums.pitch;
  uint32_t any = 0;
  const auto for_each_vector = [&, columns = sums.columns](auto round_at) JR_LAMBDA {
    for (int column = 0; column < columns; column += kLanes, ++undecided) {
      const auto [value, certain] = round_at(column);
      canonical_nan(value).store(values + column * sizeof(value) / kLanes);
      any |= * undecided = lane_bits(!certain) & ((1u << lesser_of(columns - column, kLanes)) - 1);
    }
  };
  if (sums.summation == Summation::kPlain) {
    for_each_vector([&](int column) JR_LAMBDA {
      return Estimate{F64::load(heads + column), bound.plain(column)}.enclosure().round(format);
    });
  } else {
    for_each_vector([&](int column) JR_LAMBDA {
      const Wide sum = two_sum(F64::load(heads + column), F64::load(tails + column));
      const F64 radius = bound.compensated(column);
      const F64 slack = select(radius != 0.0, radius + magnitude(sum.tail) * 0x1p-51, 0.0);
      const auto [value, certain] = Ball{sum.head, sum.tail, slack}.round(format);
      const auto nan = bound.holds_nan(column);
      return Rounded<double>(select(nan, F64(kNan), value), certain | nan);
    });
  }
  return any;
}

void find_support(const MicroPanels& micro_panels, int lanes, int depth,
                  uint64_t (*bits)[cpu::kMaxSide]) {
  for (int lane = 0; lane < lanes; lane += kLanes) {
    const Corner corner(micro_panels, micro_panels, depth, 0, lane);
    for (int first = 0; first < cpu::kMaxDepth; first += 64) {
      U64 word(0);
      for (int term = first; term < lesser_of(first + 64, depth); ++term) {
        F64 x;
        x.part[0] = corner.micro_panel(0, term);
        x.part[1] = corner.micro_panel(1, term);
        word = select(x != 0.0, word | uint64_t{1} << term % 64, word);
      }
      word.store(bits[first / 64] + lane);
    }
  }
}

}  // namespace

extern const cpu::MatmulKernels kMatmul = {pack,  multiply, multiply_unpacked,
                                           bound, round,    find_support};

}  // namespace jaxreduce::inline JR_TARGET
