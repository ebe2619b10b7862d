#include "cpu/matmul/sums.h"

#include <algorithm>
#include <mutex>

#include "cpu/runtime/counters.h"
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

void merge(TileSums& into, const TileSums& from) {
  merge(into.of_rows, from.of_rows, into.rows, into.summation);
  merge(into.of_columns, from.of_columns, into.columns, into.summation);
  const int count = into.rows * into.pitch;
  const bool plain = into.summation == Summation::kPlain;
  if (into.blocks == 0) {
    std::copy_n(from.heads, count, into.heads);
    std::copy_n(from.tails, plain ? 0 : count, into.tails);
  } else if (plain) {
    for (int i = 0; i < count; ++i) into.heads[i] += from.heads[i];
  } else {
    for (int i = 0; i < count; ++i) {
      Wide sum{into.heads[i], into.tails[i]};
      accumulate(sum, {from.heads[i], from.tails[i]});
      into.heads[i] = sum.head;
      into.tails[i] = sum.tail;
    }
  }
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
  sums.rows = rows.count;
  sums.columns = columns.count;
  sums.pitch = round_up(columns.count, kMaxLanes) + 8;  // so that rows use all sets of the cache
  sums.depth = std::min<int64_t>(shape_.depth, shape_.terms);
  sums.blocks = 0;
  clear(sums.of_rows, rows.count);
  clear(sums.of_columns, columns.count);
}

void MatmulTile::add_blocks(int64_t begin, int64_t end, TileSums& sums) const {
  const OffStack<Packed> packed;
  for_each_block(begin, end, [&](const Submatrix& of_rows, const Submatrix& of_columns) {
    kernels_.pack(of_rows, sums.summation, packed->rows, sums.of_rows);
    if (sums.summation == Summation::kPlain && rows.count <= kMaxUnpackedRows) {
      kernels_.multiply_unpacked(packed->rows, of_columns, sums);
    } else {
      kernels_.pack(of_columns, sums.summation, packed->columns, sums.of_columns);
      kernels_.multiply(packed->rows, packed->columns, of_rows.depth, sums);
    }
    ++sums.blocks;
  });
}

void MatmulTile::sum(Summation summation, TileSums& sums, Threads& threads) const {
  start(summation, sums);
  if (shape_.splits == 1) {
    add_blocks(0, shape_.terms, sums);
  } else {
    const int64_t length = round_up(ceil_div(shape_.terms, shape_.splits), shape_.depth);
    std::mutex lock;
    counters.tasks += shape_.splits;
    threads.run(ceil_div(shape_.terms, length), [&](int64_t split) {
      const OffStack<TileSums> own;
      start(summation, *own);
      add_blocks(split * length, std::min((split + 1) * length, shape_.terms), *own);
      const std::lock_guard guard(lock);
      merge(sums, *own);
    });
  }
  if (summation == Summation::kCompensated) return;
  const double margin = 1 + 0x1p-50 * (shape_.terms + 64);
  take_roots(sums.of_rows, rows.count, margin);
  take_roots(sums.of_columns, columns.count, margin);
}

size_t MatmulTile::partition_by_overlap(std::vector<Cell>& cells) const {
  struct Supports {
    Measures unused;
    uint64_t bits[2][kMaxDepth / 64][kMaxSide];
  };
  const OffStack<Packed> packed;
  const OffStack<Supports> supports;
  clear(supports->unused, kMaxSide);
  auto &of_rows = supports->bits[0], &of_columns = supports->bits[1];
  auto disjoint = cells.begin();
  for_each_block(
      0, shape_.terms, [&](const Submatrix& row_submatrix, const Submatrix& column_submatrix) {
        if (disjoint == cells.end()) return;
        for (const Submatrix* submatrix : {&row_submatrix, &column_submatrix}) {
          kernels_.pack(*submatrix, Summation::kCompensated, packed->rows, supports->unused);
          kernels_.find_support(packed->rows, submatrix->lane_count, submatrix->depth,
                                submatrix == &row_submatrix ? of_rows : of_columns);
        }
        disjoint = std::partition(disjoint, cells.end(), [&](Cell cell) {
          static_assert(kMaxDepth == 128);
          return (of_rows[0][cell.row] & of_columns[0][cell.column]) |
                 (of_rows[1][cell.row] & of_columns[1][cell.column]);
        });
      });
  return disjoint - cells.begin();
}

}  // namespace jaxreduce::cpu
