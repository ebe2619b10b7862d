#include "cpu/matmul/sums.h"

#include <algorithm>
#include <mutex>

#include "cpu/runtime/counters.h"
#include "cpu/runtime/float_environment.h"
#include "cpu/runtime/memory.h"
#include "math/double_word.h"

namespace jaxreduce::cpu {
namespace {

struct Packed {
  MicroPanels rows;
  MicroPanels columns;
};

void locate(const Side& side, int64_t tile, TileSide& to) {
  to.role = side.role;
  to.count = std::min<int64_t>(side.tile, side.axes.count - tile * side.tile);
  find_places(side.axes, side.role, tile * side.tile, to.count, to.terms);
  find_places(side.axes, kResult, tile * side.tile, to.count, to.results);
}

void clear(Measures& measures, int lanes) {
  lanes = round_up(lanes, kMaxLanes);
  std::fill_n(measures.size, lanes, 0);
  std::fill_n(measures.error_weight, lanes, 0);
  std::fill_n(measures.common_unit, lanes, kInfinity);
}

void merge(Measures& into, const Measures& from, int lanes, Summation summation) {
  for (int i = 0; i < lanes; ++i) {
    double& size = into.size[i];
    if (summation == Summation::kPlain) {
      size += from.size[i];
    } else if (from.size[i] > size || is_nan(from.size[i])) {
      size = from.size[i];
    }
    into.error_weight[i] += from.error_weight[i] + size;
    into.common_unit[i] = std::min(into.common_unit[i], from.common_unit[i]);
  }
}

void merge(TileSums& into, const TileSums& from, const MatmulKernels& kernels) {
  merge(into.of_rows, from.of_rows, into.rows, into.summation);
  merge(into.of_columns, from.of_columns, into.columns, into.summation);
  kernels.merge(into, from);
  into.all_overlap |= from.all_overlap;
  for (int i = 0; !into.all_overlap && i < into.rows * into.pitch; ++i)
    into.overlaps[i] = from.overlaps[i] | (into.blocks > 0 ? into.overlaps[i] : 0);
  into.blocks += from.blocks + 1;
}

// Turns the measures of plain sums into this side's factors of the bounds. One more error weight
// covers rounding the ends of an interval, and the margin covers the errors of the measures
// themselves.
void take_roots(Measures& measures, int lanes, double margin) {
  for (int i = 0; i < lanes; ++i) {
    measures.error_weight[i] =
        square_root((measures.error_weight[i] + measures.size[i]) * 0x1p-53) * margin;
    measures.size[i] = square_root(measures.size[i]) * margin;
  }
}

}  // namespace

MatmulTile::MatmulTile(const Problem& dots, const MatmulShape& shape, const MatmulKernels& kernels,
                       int64_t index)
    : dots_(dots), shape_(shape), kernels_(kernels) {
  const int64_t band = divide(index, shape.columns.tiles());
  origin = shape.batch.locate(divide(band, shape.rows.tiles()));
  locate(shape.rows, modulo(band, shape.rows.tiles()), rows);
  locate(shape.columns, modulo(index, shape.columns.tiles()), columns);
}

// Calls visit(rows, columns) with the two submatrices of each block.
template <class Visit>
void MatmulTile::for_each_block(int64_t begin, int64_t end, Visit visit) const {
  Place terms[2][kMaxDepth];
  const Axes& reduced = dots_.plan.reduced;
  for (int64_t first = begin; first < end; first += shape_.depth) {
    const int depth = std::min<int64_t>(shape_.depth, end - first);
    const Offsets next = reduced.locate(first + depth < end ? first + depth : first);
    const auto submatrix = [&](const TileSide& side) {
      const Operand& operand = dots_.operands[side.role];
      const int bytes = size_of(operand.dtype);
      find_places(reduced, side.role, first, depth, terms[side.role]);
      return Submatrix{operand.data + origin[side.role] * bytes,
                       operand.dtype,
                       side.terms,
                       side.count,
                       terms[side.role],
                       depth,
                       (next[side.role] - terms[side.role]->offset) * bytes};
    };
    visit(submatrix(rows), submatrix(columns));
  }
}

void MatmulTile::start(Summation summation, TileSums& sums) const {
  sums.summation = summation;
  sums.of_floats =
      size_of(dots_.operands[kFirst].dtype) < 8 && size_of(dots_.operands[kSecond].dtype) < 8;
  sums.rows = rows.count;
  sums.columns = columns.count;
  sums.pitch = round_up(columns.count, kMaxLanes) + 8;  // so that rows use all sets of the cache
  sums.depth = std::min<int64_t>(shape_.depth, shape_.terms);
  sums.blocks = 0;
  sums.scales[0] = sums.scales[1] = 1;
  sums.has_negative = true;
  sums.all_overlap = summation == Summation::kMagnitudes || summation == Summation::kSigns;
  clear(sums.of_rows, rows.count);
  clear(sums.of_columns, columns.count);
}

// Of the rows and of the columns.
std::array<Survey, 2> MatmulTile::survey() const {
  const OffStack<Packed> packed;
  const OffStack<Measures> unused;
  clear(*unused, std::max(rows.count, columns.count));
  std::array<Survey, 2> found;
  for_each_block(0, shape_.terms, [&](const Submatrix& of_rows, const Submatrix& of_columns) {
    for (const bool second : {false, true}) {
      const Submatrix& side = second ? of_columns : of_rows;
      kernels_.pack(side, Summation::kCompensated, 1, packed->rows, *unused);
      kernels_.survey(packed->rows, side.lane_count, side.depth, found[second]);
    }
  });
  return found;
}

void MatmulTile::add_blocks(int64_t begin, int64_t end, TileSums& sums) const {
  const OffStack<Packed> packed;
  for_each_block(begin, end, [&](const Submatrix& of_rows, const Submatrix& of_columns) {
    kernels_.pack(of_rows, sums.summation, sums.scales[0], packed->rows, sums.of_rows);
    if (sums.summation == Summation::kPlain && rows.count <= kMaxUnpackedRows) {
      kernels_.multiply_unpacked(packed->rows, of_columns, sums);
    } else {
      kernels_.pack(of_columns, sums.summation, sums.scales[1], packed->columns, sums.of_columns);
      // The bounds allow for all underflow, and some processors stall on subnormals.
      const FloatEnvironment environment(FloatEnvironment::kFlushing);
      kernels_.multiply(packed->rows, packed->columns, of_rows.depth, sums);
    }
    ++sums.blocks;
  });
}

void MatmulTile::sum(Summation summation, TileSums& sums, Threads& threads) const {
  const bool scales = summation > Summation::kCompensated && dots_.options.format.precision == 53;
  const auto [of_rows, of_columns] =
      scales || summation == Summation::kMagnitudes ? survey() : std::array<Survey, 2>{};
  const bool has_negative = of_rows.has_negative || of_columns.has_negative;
  if (summation == Summation::kMagnitudes) {
    std::copy_n(sums.words[0], sums.rows * sums.pitch, sums.words[kMaxWords - 1]);
    sums.summation = summation;
    if (!has_negative) return;  // the products are their own magnitudes
  }
  start(summation, sums);
  if (scales) {
    const auto upward = [](double largest) {
      return 0x1p495 / clamp(binade(largest), 0x1p-500, 0x1p495);
    };
    sums.scales[0] = upward(of_rows.largest), sums.scales[1] = upward(of_columns.largest);
    sums.has_negative = has_negative;
  }
  if (shape_.splits == 1) {
    add_blocks(0, shape_.terms, sums);
  } else {
    const int64_t length = round_up(ceil_div(shape_.terms, shape_.splits), shape_.depth);
    std::mutex lock;
    counters.tasks += shape_.splits;
    threads.run(ceil_div(shape_.terms, length), [&](int64_t split) {
      const OffStack<TileSums> own;
      start(summation, *own);
      std::ranges::copy(sums.scales, own->scales);
      add_blocks(split * length, std::min((split + 1) * length, shape_.terms), *own);
      const std::lock_guard guard(lock);
      merge(sums, *own, kernels_);
    });
  }
  if (summation != Summation::kPlain) return;
  const double margin = 1 + 0x1p-50 * (shape_.terms + 64);
  take_roots(sums.of_rows, rows.count, margin);
  take_roots(sums.of_columns, columns.count, margin);
}

}  // namespace jaxreduce::cpu
