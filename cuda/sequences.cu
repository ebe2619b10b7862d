// The kernels for records and sequences. No two threads of one launch share anything.
#include <stdexcept>

#include "cuda/driver.h"
#include "cuda/flat.cuh"
#include "reducers/quantile.h"
#include "reducers/scan_pieces.h"

namespace jaxreduce::cuda {
namespace {

// Enough threads to fill a card, and the fewest steps that are worth one.
constexpr int64_t kWantedStrands = 1 << 16, kLeastPieceSteps = 64;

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
struct StrandSource {
  const ScanProblem& problem;
  Strand strand;

  JR_INLINE void load(int64_t first, int steps, T* terms) const {
    for (int i = 0; i < steps; ++i) {
      const T term = read_float(problem.x.data, problem.x.dtype, strand.at(first + i));
      terms[i] = problem.skip_nan && is_nan(term) ? 0 : term;
    }
  }
};

template <class T>
__global__ void total_pieces(const __grid_constant__ ScanProblem problem, const ScanPieces pieces) {
  for_each_index(pieces.strands(), [&](int64_t i) {
    const StrandSource<T> source{problem, pieces.strand(i)};
    Scanner<T> scanner;
    scanner.start_from_zero();
    set_total(pieces, i,
              {reinterpret_cast<const char*>(&scanner.catch_up(source, source.strand.length))});
  });
}

__global__ void chain_pieces(const __grid_constant__ ScanProblem problem, const ScanPieces pieces) {
  for_each_index(problem.x.count(), [&](int64_t i) { chain(pieces, i, problem.starts); });
}

template <class T>
__global__ void scan_pieces(const __grid_constant__ ScanProblem problem, const ScanPieces pieces) {
  constexpr int kSteps = Scanner<T>::kMaxSteps;
  for_each_index(pieces.strands(), [&](int64_t i) {
    const StrandSource<T> source{problem, pieces.strand(i)};
    Scanner<T> scanner;
    scanner.start_from_zero();
    if (pieces.starts) {
      scanner.start_from(
          [&](auto& exact) { get_start(pieces, i, {reinterpret_cast<char*>(&exact)}); }, 1);
    }
    for (int64_t first = 0; first < source.strand.length; first += kSteps) {
      const int steps = lesser_of(source.strand.length - first, int64_t{kSteps});
      T sums[kSteps];
      scanner.scan(source, first, steps, problem.format, 1, sums);
      for (int k = 0; k < steps; ++k)
        write_float(problem.result.data, problem.result.dtype, source.strand.at(first + k),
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

void run(const RecordProblem& problem, std::span<char>, cudaStream_t stream) {
  launch(update_records, problem.count, stream, problem, problem.count);
}

void run(const SoftmaxProblem& problem, std::span<char>, cudaStream_t stream) {
  launch(problem.x.wide() ? give_probabilities<double> : give_probabilities<float>, problem.x.size,
         stream, problem, problem.x.size);
}

void run(const ScanProblem& problem, std::span<char> scratch, cudaStream_t stream) {
  if (problem.x.size == 0) return;
  const bool wide = problem.x.wide();
  const int64_t record_bytes = 4 * RecordLayout{Holds::kSums, wide}.words();
  const int64_t room = scratch.size() / record_bytes;
  ScanPieces pieces(problem, std::min(kWantedStrands, room), kLeastPieceSteps);
  if (pieces.count > 1) {
    pieces.keep_in(reinterpret_cast<uint32_t*>(scratch.data()));
    launch(wide ? total_pieces<double> : total_pieces<float>, pieces.strands(), stream, problem,
           pieces);
    launch(chain_pieces, problem.x.count(), stream, problem, pieces);
  }
  launch(wide ? scan_pieces<double> : scan_pieces<float>, pieces.strands(), stream, problem,
         pieces);
}

void run(const QuantileProblem& problem, std::span<char>, cudaStream_t stream) {
  if (!problem.sorted || problem.x.mask)
    throw std::invalid_argument("on CUDA, x must be sorted and have no mask");
  const int64_t count = problem.quantiles * problem.x.count();
  launch(pick_quantiles, count, stream, problem, count);
}

}  // namespace jaxreduce::cuda
