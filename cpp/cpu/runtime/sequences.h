// The boundary to the vector code of softmaxes, cumsums, moving windows and quantiles. Most tables
// are there once for floats and once for doubles, and `char*` points to those.
#pragma once

#include "core/sequences.h"
#include "cpu/runtime/kernel.h"

namespace jaxreduce {
struct CumsumPieces;
struct MovingPieces;
}  // namespace jaxreduce

namespace jaxreduce::cpu {

struct SoftmaxKernels {
  // Writes whole vectors of each part. Whole vectors of rows, and one more of elements, are read.
  // Meanwhile as many bytes are prefetched from `next` on.
  void (*find_parts)(const char* x, const char* next, int rows, int64_t length,
                     const Options& options, char* const* parts);
  // Each element has its own peak and scaled sum, or else they all have the first.
  void (*give_probabilities)(const char* x, const char* peaks, const char* scaled_sums, bool shared,
                             int count, char* to);
  // Replaces the elements that are masked, in whole vectors.
  void (*hide)(char* values, const uint8_t* mask, int count, double fill);
};

// Some neighbouring subsequences, which fill the lanes of up to kMaxCumsumGroups vectors.
struct SubsequenceRange {
  int64_t first;
  int count;
};
inline constexpr int kMaxCumsumGroups = 32;

struct CumsumKernels {
  size_t workspace_bytes;  // aligned to 64
  void (*total)(const CumsumProblem& problem, const CumsumPieces& pieces,
                SubsequenceRange subsequences);
  // Returns whether a prefix was undecided.
  bool (*prefixes)(const CumsumProblem& problem, const CumsumPieces& pieces,
                   SubsequenceRange subsequences, const Staging& staging, char* workspace);
};

// The most outputs of a piece. A vector of their states should stay in the first-level cache.
inline constexpr int kMovingSteps = 128;

struct MovingWork {
  const MovingProblem& problem;
  const MovingPieces& pieces;
  char* totals;  // if given, each piece writes its total there, and no outputs
  const char* cores = nullptr;
  uint8_t* has_marks = nullptr;  // for each piece
};

struct MovingKernels {
  size_t workspace_bytes;  // aligned to 64
  // Takes up to a vector of pieces.
  void (*run)(const MovingWork& work, SubsequenceRange pieces, const Staging& staging,
              char* workspace);
};

// A key is an integer that is ordered as its element is. The two greatest stand for a NaN that
// counts, and for an element that does not.
struct KeySummary {
  int64_t numbers = 0;
  bool has_nan = false;
  int64_t least = INT64_MAX;  // of the numbers
  int64_t greatest = INT64_MIN;
};

inline constexpr int kMaxSortedLength = 256;

struct QuantileKernels {
  // All the quantiles of a vector of short sequences.
  void (*sort_and_pick)(const QuantileProblem& problem, int64_t first, int count,
                        const Staging& staging);
  // The keys of part of a sequence, padded to whole vectors.
  void (*read_keys)(const QuantileProblem& problem, int64_t sequence, int64_t first, int count,
                    char* keys);
  // All the keys of a vector of sequences, each in a row of its own.
  void (*copy_keys)(const QuantileProblem& problem, int64_t first, int count, char* keys,
                    int64_t pitch);
  // These two read whole vectors, which must be padded with the greatest key.
  void (*summarize)(const char* keys, int count, KeySummary& summary);
  // The keys of one rank and of the next.
  void (*bisect)(const char* keys, int count, int64_t least, int64_t greatest, int rank,
                 int64_t (&found)[2]);
};

struct SequenceKernels {
  const SoftmaxKernels* softmax;
  const CumsumKernels* cumsum;
  const MovingKernels* moving;
  const QuantileKernels* quantile;
};

// For the namespace of an instruction set.
#define JR_DECLARE_SEQUENCE_KERNELS               \
  extern const cpu::SoftmaxKernels kSoftmax[2];   \
  extern const cpu::CumsumKernels kCumsum[2];     \
  extern const cpu::MovingKernels kMoving;        \
  extern const cpu::QuantileKernels kQuantile[2]; \
  constexpr cpu::SequenceKernels kSequences{kSoftmax, kCumsum, &kMoving, kQuantile};

}  // namespace jaxreduce::cpu
