// The boundary to the vector code of matrix products. docs/proofs.md derives the error bounds.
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

// The ways to sum a tile, with their cost in multiplications. The first two take only floats.
enum class Summation : uint8_t {
  kPlain,        // 1: one double for each output, bounded by the norms of its row and its column
  kMagnitudes,   // 1: after that, the magnitudes of the products, which bound it where those cannot
  kSigns,        // 1: finite elements count as their signs, which gives what infinities make
  kCompensated,  // 4: a head and a tail, bounded by the largest elements
  kThreeWords,   // 16, or 10 for floats: bounded by the magnitudes, to 2^-129 of them
  kFourWords,    // 22: and to 2^-172
};

inline constexpr int kMaxWords = 4;

JR_INLINE constexpr int words_of(Summation summation) {
  return summation < Summation::kCompensated ? 1 : int(summation) - int(Summation::kSigns) + 1;
}

// What all the elements of one side have in common.
struct Survey {
  double largest = 0;  // of the finite ones
  bool has_negative = false;
};

// Each plane has an entry for each output. Only those that a summation needs are touched.
struct TileSums {
  Summation summation;
  bool of_floats;  // so each product is a double
  int rows;
  int columns;
  int pitch;
  int depth;       // of the longest block
  int64_t blocks;  // and merges, that went into the sums
  // For three words or more, each side is multiplied by a power of two, so that no product that
  // matters underflows.
  double scales[2];
  bool has_negative;
  bool
      all_overlap;  // or else `overlaps` is 0 for each output whose products all have a factor of 0
  Measures of_rows;
  Measures of_columns;
  // With kMagnitudes, the plain sums wait in the last plane.
  alignas(64) double words[kMaxWords][kMaxTileOutputs];
  alignas(64) double errors[kMaxTileOutputs];  // for three words or more
  alignas(64) uint64_t overlaps[kMaxTileOutputs];
};

struct MatmulKernels {
  void (*pack)(const Submatrix& submatrix, Summation summation, double scale,
               MicroPanels& micro_panels, Measures& measures);
  void (*survey)(const MicroPanels& micro_panels, int lanes, int depth, Survey& survey);
  // Adds a block to the sums, or starts them with it if they have none.
  void (*multiply)(const MicroPanels& rows, const MicroPanels& columns, int depth, TileSums& sums);
  // Adds a block to plain sums of a few rows, and measures the columns without packing them.
  void (*multiply_unpacked)(const MicroPanels& rows, const Submatrix& columns, TileSums& sums);
  // Adds the words and the errors of other terms.
  void (*merge)(TileSums& into, const TileSums& from);
  // Writes how far each plain or compensated sum of a row can be from the truth.
  void (*bound)(const TileSums& sums, int row, double* radii);
  // Writes a row, and a bit for each undecided output of each vector. The values are floats if the
  // summation takes only those, and otherwise doubles.
  void (*round)(const TileSums& sums, int row, FloatFormat format, char* values,
                uint16_t* undecided);
};

inline constexpr int kMaxUnpackedRows = 8;

}  // namespace jaxreduce::cpu
