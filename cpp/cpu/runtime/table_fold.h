// The boundary to the code that folds rows into a table. A table has, for each key, as many vectors
// of states as cover a row.
#pragma once

#include "cpu/runtime/kernel.h"

namespace jaxreduce::cpu {

// Rows of the reducer's type, end to end. A vector past the last must be readable.
struct KeyedRows {
  const char* terms;
  int count;
  int width;
  const uint32_t* keys;
  uint32_t first_key;  // of the table
};

// The functions are null where the reducer has no such form.
struct TableFold : ReducerInfo {
  int lanes;
  FloatMode mode;  // for `fold`
  void (*clear)(char* table, int64_t vectors) = nullptr;
  void (*fold)(char* table, const KeyedRows& rows, const Options& options) = nullptr;
  // Lines the states up as a Tile has them. It writes up to a vector past them.
  void (*to_planes)(const char* table, int keys, int width, States to) = nullptr;
};

}  // namespace jaxreduce::cpu
