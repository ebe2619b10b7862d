// The kernels for records and sequences. No two threads of one launch share anything.
#include <stdexcept>

#include "cuda/driver.h"
#include "cuda/flat.cuh"
#include "sequences/cumsum.h"
#include "sequences/quantile.h"

namespace jaxreduce::cuda {
namespace {

// Enough threads to fill a card, and the fewest steps that are worth one.
constexpr int64_t kWantedSubsequences = 1 << 16, kLeastPieceSteps = 64;

__global__ void update_records(const __grid_constant__ RecordProblem problem, int64_t count) {
  for_each_index(count, [&](int64_t i) { update_record(problem, problem.layout, i); });
}

template <class T>
__global__ void give_probabilities(const __grid_constant__ SoftmaxProblem problem, int64_t count) {
  const Sequences& x = problem.x;
  for_each_index(count, [&](int64_t i) {
    const int64_t line = divide(i, x.inner);
    const int64_t sequence = i - (line - divide(line, x.length)) * x.inner;
    const T value = probability(T(read_float(x.data, x.dtype, i)),
                                reinterpret_cast<const T*>(problem.peaks)[sequence],
                                reinterpret_cast<const T*>(problem.scaled_sums)[sequence]);
    write_float(problem.probabilities.data, problem.probabilities.dtype, i,
                x.mask && !x.mask[i] ? 0 : value);
  });
}

template <class T>
struct SubsequenceSource {
  const CumsumProblem& problem;
  Subsequence subsequence;

  JR_INLINE void load(int64_t first, int steps, T* terms) const {
    for (int i = 0; i < steps; ++i) {
      const T term = read_float(problem.x.data, problem.x.dtype, subsequence.at(first + i));
      terms[i] = problem.skip_nan && is_nan(term) ? 0 : term;
    }
  }
};

template <class T>
__global__ void total_pieces(const __grid_constant__ CumsumProblem problem,
                             const CumsumPieces pieces) {
  for_each_index(pieces.subsequences(), [&](int64_t i) {
    const SubsequenceSource<T> source{problem, pieces.subsequence(i)};
    Cumsum<T> cumsum;
    cumsum.start_from_zero();
    set_total(pieces, i,
              {reinterpret_cast<const char*>(&cumsum.catch_up(source, source.subsequence.length))});
  });
}

__global__ void chain_pieces(const __grid_constant__ CumsumProblem problem,
                             const CumsumPieces pieces) {
  for_each_index(problem.x.count(), [&](int64_t i) { chain(pieces, i, problem.starts); });
}

template <class T>
__global__ void cumsum_pieces(const __grid_constant__ CumsumProblem problem,
                              const CumsumPieces pieces) {
  constexpr int kSteps = Cumsum<T>::kMaxSteps;
  for_each_index(pieces.subsequences(), [&](int64_t i) {
    const SubsequenceSource<T> source{problem, pieces.subsequence(i)};
    Cumsum<T> cumsum;
    cumsum.start_from_zero();
    if (pieces.starts) {
      cumsum.start_from(
          [&](auto& exact) { get_start(pieces, i, {reinterpret_cast<char*>(&exact)}); }, 1);
    }
    for (int64_t first = 0; first < source.subsequence.length; first += kSteps) {
      const int steps = lesser_of(source.subsequence.length - first, int64_t{kSteps});
      T sums[kSteps];
      cumsum.advance(source, first, steps, problem.format, 1, sums);
      for (int k = 0; k < steps; ++k)
        write_float(problem.result.data, problem.result.dtype, source.subsequence.at(first + k),
                    sums[k]);
    }
  });
}

__global__ void pick_quantiles(const __grid_constant__ QuantileProblem problem, int64_t count) {
  const Sequences& x = problem.x;
  for_each_index(count, [&](int64_t i) {
    const int64_t quantile = divide(i, x.count()), sequence = i - quantile * x.count();
    const auto element = [&, start = x.start(sequence)](int64_t rank) {
      return rank < x.length ? read_float(x.data, x.dtype, start + rank * x.inner) : kNan;
    };
    int64_t numbers = 0;
    for (int64_t end = x.length; numbers < end;) {
      const int64_t middle = (numbers + end) / 2;
      is_nan(element(middle)) ? end = middle : numbers = middle + 1;
    }
    const Position position = position_of(problem, sequence, quantile,
                                          problem.skip_nan || numbers == x.length ? numbers : 0);
    const double lower = element(position.rank), upper = element(position.upper_rank());
    const double found[] = {interpolate(lower, upper, position.fraction, problem.format), lower,
                            upper, position.fraction};
    JR_UNROLL
    for (int k = 0; k < 4; ++k) {
      if (k < problem.result_count)
        write_float(problem.results[k].data, problem.results[k].dtype, i, found[k]);
    }
  });
}

}  // namespace

template <>
void run(const RecordProblem& problem, std::span<char>, cudaStream_t stream) {
  launch(update_records, problem.count, stream, problem, problem.count);
}

template <>
void run(const SoftmaxProblem& problem, std::span<char>, cudaStream_t stream) {
  launch(problem.x.wide() ? give_probabilities<double> : give_probabilities<float>, problem.x.size,
         stream, problem, problem.x.size);
}

template <>
void run(const CumsumProblem& problem, std::span<char> scratch, cudaStream_t stream) {
  if (problem.x.size == 0) return;
  const bool wide = problem.x.wide();
  const int64_t record_bytes = 4 * RecordLayout{Holds::kSums, wide}.words();
  const int64_t room = scratch.size() / record_bytes;
  CumsumPieces pieces(problem, std::min(kWantedSubsequences, room), kLeastPieceSteps);
  if (pieces.count > 1) {
    pieces.keep_in(reinterpret_cast<uint32_t*>(scratch.data()));
    launch(wide ? total_pieces<double> : total_pieces<float>, pieces.subsequences(), stream,
           problem, pieces);
    launch(chain_pieces, problem.x.count(), stream, problem, pieces);
  }
  launch(wide ? cumsum_pieces<double> : cumsum_pieces<float>, pieces.subsequences(), stream,
         problem, pieces);
}

template <>
void run(const QuantileProblem& problem, std::span<char>, cudaStream_t stream) {
  if (!problem.sorted || problem.x.mask)
    throw std::invalid_argument("on CUDA, x must be sorted and have no mask");
  const int64_t count = problem.quantiles * problem.x.count();
  launch(pick_quantiles, count, stream, problem, count);
}

}  // namespace jaxreduce::cuda
