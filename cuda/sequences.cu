// The kernels for records and quantiles. No two threads of one launch share anything.
#include <stdexcept>

#include "cuda/driver.h"
#include "cuda/flat.cuh"
#include "sequences/quantile.h"
#include "sequences/records.h"

namespace jaxreduce::cuda {
namespace {

__global__ void update_records(const __grid_constant__ RecordProblem problem, int64_t count) {
  for_each_index(count, [&](int64_t i) { update_record(problem, problem.layout, i); });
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
  launch<update_records>(problem.count, stream, problem, problem.count);
}

template <>
void run(const QuantileProblem& problem, std::span<char>, cudaStream_t stream) {
  if (!problem.sorted || problem.x.mask)
    throw std::invalid_argument("on CUDA, x must be sorted and have no mask");
  const int64_t count = problem.quantiles * problem.x.count();
  launch<pick_quantiles>(count, stream, problem, count);
}

}  // namespace jaxreduce::cuda
