// Checked calls that give more than one number for a group of elements: softmaxes, cumsums,
// moving windows and quantiles.
#pragma once

#include "core/problem.h"

namespace jaxreduce {

// Floats of shape [outer][length][inner]. A sequence runs along the middle axis.
struct Sequences : Operand {
  int64_t outer = 0;
  int64_t length = 0;
  int64_t inner = 0;
  const uint8_t* mask = nullptr;  // for each element

  JR_INLINE int64_t count() const { return outer * inner; }
  JR_INLINE bool wide() const { return dtype == DType::kF64; }
  JR_INLINE int64_t start(int64_t sequence) const {
    return sequence + divide(sequence, inner) * (length - 1) * inner;
  }
};

struct SoftmaxProblem {
  static constexpr int kParts = 4;

  Sequences x;
  // For each sequence, as floats or as doubles. If these are null, the sequences are rows, and
  // `parts` gets the outputs of ExponentialSum.
  const char* peaks = nullptr;
  const char* scaled_sums = nullptr;
  // If there are ids, x is [1][rows][width], and those two are [segments][width].
  Operand ids;
  int64_t segments = 0;
  Options options;
  ResultBuffer parts[kParts] = {};
  int part_count = 0;
  ResultBuffer probabilities = {};  // it may be null
};

struct CumsumProblem {
  Sequences x;
  bool reverse = false;
  bool skip_nan = false;
  const uint32_t* starts = nullptr;  // if given, a record for each sequence, of terms before it
  ResultBuffer result = {};
  FloatFormat format = {};
};

enum class Moving : uint8_t { kSum, kVariance, kExtreme };

// Each output reduces the `window` elements of its sequence that end with its own.
struct MovingProblem {
  Sequences x;
  Moving kind = {};
  Options options;
  int64_t window = 1;
  int min_count = 0;  // with fewer terms, an output is NaN
  bool skip_nan = true;
  ResultBuffer result = {};
};

// kInterval is kLinear between two elements even at one of them, as a derivative in q needs.
enum class QuantileMethod : uint8_t {
  kLinear,
  kLower,
  kHigher,
  kMidpoint,
  kNearest,
  kInvertedCdf,
  kInterval
};

struct QuantileProblem {
  Sequences x;
  bool skip_nan = false;
  bool sorted = false;  // each sequence ascends, with any NaNs at its end
  QuantileMethod method = {};
  double scale = 1;  // the q of the greatest element
  Operand q;         // [1 or sequences][quantiles]
  int64_t quantiles = 0;
  bool shared_q = true;
  // Each is [quantiles][sequences]: the values, and perhaps the two elements that each lies between
  // and the share of the upper one.
  ResultBuffer results[4] = {};
  int result_count = 0;
  FloatFormat format = {};
};

}  // namespace jaxreduce
