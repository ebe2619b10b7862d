// A checked call, ready for a back end to run.
#pragma once

#include <cstdint>

#include "core/dtype.h"
#include "core/plan.h"

namespace jaxreduce {

// How a reduction reads a complex array.
enum class Complex : uint8_t {
  kRejected,
  kEachPart,   // the parts are reduced apart, into a complex result
  kBothParts,  // the parts are two terms of one output
  kAsPair,     // the parts are the reducer's two operands; real arrays are rejected
};

// The run-time variations of a reducer. They cost a branch or an XOR, and save a compilation.
struct Options {
  Complex complex = Complex::kRejected;
  bool divide = false;         // by the number of terms, less `ddof`
  bool empty_is_zero = false;  // and not NaN, when dividing
  bool root = false;           // of the power that the reducer sums
  bool lowest = false;         // select the least, or test for all
  bool is_unsigned = false;    // the integer terms are unsigned
  bool truth = false;          // read each element as `x != 0`
  bool for_softmax = false;    // give what a softmax needs, and not the logsumexp itself

  // Set for each call.
  FloatFormat format = format_of(DType::kF64);  // of the first result
  double ddof = 0;
  const double* traced_ddof = nullptr;  // it takes the place of `ddof`, and may lie on a GPU
  double elements_per_term = 1;         // a half where both parts of a complex element are terms
  bool of_booleans = false;             // every term is 0 or 1
  int results = 1;                      // how many of the outputs are stored
};

struct Operand {
  const char* data = nullptr;
  DType dtype = DType::kBool;
  int64_t size = 0;  // in elements
};

struct ResultBuffer {
  char* data;
  DType dtype;
};

enum class Stage : uint8_t {
  kWhole,    // terms to results
  kPartial,  // terms to unfinished states
  kCombine,  // unfinished states to results
};

// Unfinished states on their way between devices: bytes of shape [parts][count][pitch].
struct StateExchange {
  char* states = nullptr;
  int64_t parts = 0;
  int64_t count = 0;
  int64_t pitch = 0;
  const int32_t* page = nullptr;  // kPartial emits `count` outputs from count * *page on,
  const int32_t* list = nullptr;  // or else these; one that does not exist has no terms
  int64_t first = 0;              // the output, or the entry of the list, whose state comes first
  uint8_t* undecided = nullptr;   // kCombine flags the outputs that need the slow path

  // The page's first output, or `outputs` if it has none.
  JR_INLINE int64_t page_start(int64_t outputs) const {
    return *page >= 0 && *page <= divide(outputs, count) ? *page * count : outputs;
  }
};

struct Problem {
  static constexpr int kMaxResults = 8;

  Stage stage = Stage::kWhole;
  Plan plan;
  Options options;
  Operand operands[kRoles];  // null where absent
  bool skip_nan = false;
  bool reads_twice = false;  // the second operand is absent, and the reducer's FirstRead gives it
  bool by_segment = false;   // it is the `columns` of a SegmentProblem
  const uint32_t* row_order = nullptr;  // if given, the rows that the one reduced axis runs over

  Operand initial;  // one more term for each output, repeated to cover them all

  ResultBuffer results[kMaxResults];
  int result_count = 0;

  StateExchange exchange;

  // The element of `initial` that belongs to an output. A pair's second part follows it.
  JR_INLINE int64_t initial_offset(int64_t output) const {
    return modulo(options.complex == Complex::kAsPair ? 2 * output : output, initial.size);
  }
};

}  // namespace jaxreduce
