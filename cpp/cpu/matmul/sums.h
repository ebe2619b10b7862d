// Sums the products of one tile.
#pragma once

#include <array>

#include "cpu/matmul/shape.h"
#include "cpu/runtime/threads.h"

namespace jaxreduce::cpu {

// A tile's rows, or its columns.
struct TileSide {
  int role;
  int count;
  Place terms[kMaxSide];    // where each one's terms start in its operand
  Place results[kMaxSide];  // and what it adds to the place of a result
};

class MatmulTile {
 public:
  MatmulTile(const Problem& dots, const MatmulShape& shape, const MatmulKernels& kernels,
             int64_t index);

  void sum(Summation summation, TileSums& sums, Threads& threads) const;

  Offsets origin;
  TileSide rows;
  TileSide columns;

 private:
  void start(Summation summation, TileSums& sums) const;
  std::array<Survey, 2> survey() const;
  void add_blocks(int64_t begin, int64_t end, TileSums& sums) const;
  template <class Visit>
  void for_each_block(int64_t begin, int64_t end, Visit visit) const;

  const Problem& dots_;
  const MatmulShape& shape_;
  const MatmulKernels& kernels_;
};

}  // namespace jaxreduce::cpu
