// The boundary to the vector code of matrix products. docs/promises.md derives the error bounds.
//
// A tile of outputs is summed a block of terms at a time. Each side of the product, the rows of the
// one operand or the columns of the other, is packed into doubles and measured on the way.
#pragma once

#include "cpu/runtime/kernel.h"

namespace jaxreduce::cpu {

inline constexpr int kMaxSide = 1024;  // rows, or columns, of a tile
inline constexpr int kMaxDepth = 128;  // terms of a block
inline constexpr int kMaxTileOutputs = 272 * 272;
inline constexpr int kMaxPacked = 288 * kMaxDepth;  // doubles of one side of a block

// Where something lies, in elements, and how many from it on are neighbours in memory.
struct Place {
  int64_t offset;
  int64_t run;
};

// One side of a block. An element lies at the sum of its lane's offset and its term's.
struct Submatrix {
  const char* data;
  DType dtype;
  const Place* lanes;
  int lane_count;
  const Place* terms;
  int depth;
  ptrdiff_t prefetch_bytes;  // to the next block
};

// What the error bounds need to know of each lane of one side.
struct Measures {
  // For plain sums, the sum of squares; for compensated ones, the largest magnitude.
  alignas(64) double size[kMaxSide];
  alignas(64) double block_size[kMaxSide];  // the same, of the last block
  // The squares, each counted once for every addition whose result holds its term.
  alignas(64) double error_weight[kMaxSide];
  // Every element is a multiple of a power of two that is at least this.
  alignas(64) double common_unit[kMaxSide];
};

// A side as micro-panels of a register's width: [lanes / width][terms][width].
struct MicroPanels {
  alignas(64) double data[kMaxPacked + kMaxSide * 4];
};

enum class Summation : uint8_t {
  kPlain,        // one double for each output; only for products of floats
  kCompensated,  // a head and a tail, at four times the cost
};

struct TileSums {
  Summation summation;
  int rows;
  int columns;
  int pitch;
  int depth;       // of the longest block
  int64_t blocks;  // and merges, that went into the sums
  Measures of_rows;
  Measures of_columns;
  alignas(64) double heads[kMaxTileOutputs];
  alignas(64) double tails[kMaxTileOutputs];
};

struct MatmulKernels {
  void (*pack)(const Submatrix& submatrix, Summation summation, MicroPanels& micro_panels,
               Measures& measures);
  // Adds a block to the sums, or starts them with it if they have none.
  void (*multiply)(const MicroPanels& rows, const MicroPanels& columns, int depth, TileSums& sums);
  // Adds a block to plain sums of a few rows, and measures the columns without packing them.
  void (*multiply_unpacked)(const MicroPanels& rows, const Submatrix& columns, TileSums& sums);
  // Writes how far each sum of a row can be from the truth.
  void (*bound)(const TileSums& sums, int row, double* radii);
  // Writes a row as floats, or as doubles if it is compensated, and a bit for each undecided output
  // of each vector. Returns whether there is any.
  bool (*round)(const TileSums& sums, int row, FloatFormat format, char* values,
                uint16_t* undecided);
  // For each lane, sets a bit for each term that is not zero: [term / 64][lane].
  void (*find_support)(const MicroPanels& micro_panels, int lanes, int depth,
                       uint64_t (*bits)[kMaxSide]);
};

inline constexpr int kMaxUnpackedRows = 8;

}  // namespace jaxreduce::cpu
