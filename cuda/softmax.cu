// Softmaxes. For rows, one kernel makes all three reads, and only the first goes to memory.
#include <bit>

#include "core/sequences.h"
#include "cuda/driver.h"
#include "cuda/flat.cuh"
#include "cuda/floats.cuh"
#include "cuda/team.cuh"
#include "math/elements.h"
#include "reducers/logsumexp.h"

namespace jaxreduce::cuda {
namespace {

// Elements move in aligned fours, and a thread loads so many of those before it uses any.
constexpr int kQuad = 4, kQuads = 4, kBatch = kQuad * kQuads;
// A thread gets this many batches, over which to spread the merges of its team.
constexpr int kWantedBatches = 4;
constexpr int64_t kEnoughThreads = 1 << 16;

template <class T>
struct alignas(kQuad * sizeof(T) < 16 ? kQuad * sizeof(T) : 16) Quad {
  T at[kQuad];
};

struct RowPlan {
  int team_bits;
  int batches;  // of each thread
  int cached;   // how many of them stay in shared memory; the others are read again
  bool aligned;
};

// A thread's share of a row. A term that it does not have, or that is masked, is -infinity.
template <class T>
class RowShare {
 public:
  __device__ __forceinline__ RowShare(const SoftmaxProblem& problem, const RowPlan& plan,
                                      int64_t row)
      : problem_(problem), plan_(plan), step_(kQuad << plan.team_bits) {
    const int64_t start = row * problem.x.length;
    const int member = threadIdx.x & ((1 << plan.team_bits) - 1);
    origin_ = (start & -kQuad) + kQuad * member;
    begin_ = start - origin_;
    end_ = row < problem.x.outer ? begin_ + problem.x.length : 0;
  }

  __device__ __forceinline__ void load_and_keep(int batch, T (&terms)[kBatch]) const {
    load(batch, terms);
    if (batch >= plan_.cached) return;
    JR_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      Quad<T> quad;
      memcpy(&quad, terms + q * kQuad, sizeof quad);
      cached(batch, q) = quad;
    }
  }

  __device__ __forceinline__ void load_again(int batch, T (&terms)[kBatch]) const {
    if (batch >= plan_.cached) return load(batch, terms);
    JR_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const Quad<T> quad = cached(batch, q);
      memcpy(terms + q * kQuad, &quad, sizeof quad);
    }
  }

  __device__ __forceinline__ void store(int batch, T (&values)[kBatch]) const {
    hide_masked(batch, values, T(0));
    visit_float<T>(problem_.probabilities.dtype, [&]<class Stored>(Tag<Stored>) JR_LAMBDA {
      Stored* const to = reinterpret_cast<Stored*>(problem_.probabilities.data) + origin_;
      JR_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        const int at = place(batch, q);
        Quad<Stored> quad;
        JR_UNROLL
        for (int k = 0; k < kQuad; ++k) quad.at[k] = narrow<Stored>(values[q * kQuad + k]);
        if (is_whole(at)) {
          *reinterpret_cast<Quad<Stored>*>(to + at) = quad;
          continue;
        }
        JR_UNROLL
        for (int k = 0; k < kQuad; ++k) {
          if (has(at + k)) to[at + k] = quad.at[k];
        }
      }
    });
  }

 private:
  __device__ __forceinline__ int place(int batch, int q) const {
    return (batch * kQuads + q) * step_;
  }
  __device__ __forceinline__ bool has(int at) const { return at >= begin_ && at < end_; }
  __device__ __forceinline__ bool is_whole(int at) const {
    return plan_.aligned && at >= begin_ && at + kQuad <= end_;
  }
  __device__ __forceinline__ static Quad<T>& cached(int batch, int q) {
    return reinterpret_cast<Quad<T>*>(
        dynamic_shared())[(batch * kQuads + q) * kThreads + threadIdx.x];
  }

  // All the whole quads are on their way before any other element is asked for.
  template <class Stored>
  __device__ __forceinline__ void read(const void* data, int batch, Stored fill,
                                       Quad<Stored> (&quads)[kQuads]) const {
    const Stored* const from = static_cast<const Stored*>(data) + origin_;
    bool all_whole = true;
    JR_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int at = place(batch, q);
      quads[q] = {{fill, fill, fill, fill}};
      if (is_whole(at)) quads[q] = *reinterpret_cast<const Quad<Stored>*>(from + at);
      all_whole &= is_whole(at) || at >= end_;
    }
    if (all_whole) return;
    JR_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int at = place(batch, i / kQuad);
      if (!is_whole(at) && has(at + i % kQuad))
        quads[i / kQuad].at[i % kQuad] = from[at + i % kQuad];
    }
  }

  __device__ __forceinline__ void load(int batch, T (&terms)[kBatch]) const {
    visit_terms<T>(problem_.x.dtype, [&]<class Stored>(Tag<Stored>) JR_LAMBDA {
      Quad<Stored> quads[kQuads];
      read(problem_.x.data, batch, narrow<Stored>(-Float<T>::kInfinity), quads);
      JR_UNROLL
      for (int i = 0; i < kBatch; ++i) terms[i] = widen(quads[i / kQuad].at[i % kQuad]);
    });
    hide_masked(batch, terms, -Float<T>::kInfinity);
  }

  __device__ __forceinline__ void hide_masked(int batch, T (&values)[kBatch], T fill) const {
    if (!problem_.x.mask) return;
    Quad<uint8_t> kept[kQuads];
    read(problem_.x.mask, batch, uint8_t{1}, kept);
    JR_UNROLL
    for (int i = 0; i < kBatch; ++i) values[i] = kept[i / kQuad].at[i % kQuad] ? values[i] : fill;
  }

  const SoftmaxProblem& problem_;
  const RowPlan& plan_;
  int64_t origin_;  // of its first quad
  int step_;
  int begin_, end_;  // of the row, from there
};

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    softmax_rows(const __grid_constant__ SoftmaxProblem problem,
                 const __grid_constant__ RowPlan plan) {
  using Sum = ExponentialSum<T>;
  const int64_t together = kThreads >> plan.team_bits;
  for (int64_t first = blockIdx.x * together; first < problem.x.outer;
       first += gridDim.x * together) {
    const int64_t row = first + (threadIdx.x >> plan.team_bits);
    const RowShare<T> share(problem, plan, row);
    T terms[kBatch];

    typename TopTwo<T>::State top = TopTwo<T>::identity();
    JR_UNROLL_IF(false)
    for (int batch = 0; batch < plan.batches; ++batch) {
      share.load_and_keep(batch, terms);
      TopTwo<T>::fold(top, ArrayBlock<T>(terms, kBatch), {});
    }
    JR_UNROLL_IF(false)
    for (int bit = 0; bit < plan.team_bits; ++bit) TopTwo<T>::merge(top, from_partner(top, bit));

    typename Sum::State sum = Sum::identity();
    JR_UNROLL_IF(false)
    for (int batch = plan.batches - 1; batch >= 0; --batch) {  // the last are still in a cache
      share.load_again(batch, terms);
      Sum::fold(sum, ArrayBlock<T>(terms, kBatch, top.runner_up), {});
    }
    JR_UNROLL_IF(false)
    for (int bit = 0; bit < plan.team_bits; ++bit) {
      typename Sum::State other = sum;
      JR_UNROLL
      for (uint64_t& digit : other.digits) digit = from_partner(digit, bit);
      Sum::merge(sum, other);
    }
    sum.peak = top.peak, sum.runner_up = top.runner_up;  // so the folds need not find them again

    const bool leads = row < problem.x.outer && (threadIdx.x & ((1 << plan.team_bits) - 1)) == 0;
    if (!leads && !problem.probabilities.data) continue;
    const Finished<T, 4> parts = Sum::finish(sum, problem.options, 1);
    if (leads) {
      JR_UNROLL
      for (int k = 0; k < SoftmaxProblem::kParts; ++k) {
        if (k < problem.part_count)
          write_float(problem.parts[k].data, problem.parts[k].dtype, row, parts.values[k]);
      }
    }
    JR_UNROLL_IF(false)
    for (int batch = 0; problem.probabilities.data && batch < plan.batches; ++batch) {
      share.load_again(batch, terms);
      JR_UNROLL
      for (T& term : terms) term = probability(term, parts.values[0], parts.values[1]);
      share.store(batch, terms);
    }
  }
}

template <class T>
void run_rows(const SoftmaxProblem& problem, cudaStream_t stream) {
  const Sequences& x = problem.x;
  if (x.length > 1 << 30) throw std::invalid_argument("the rows are too long");
  const int64_t batches = ceil_div(x.length + (x.length % kQuad ? kQuad - 1 : 0), kBatch);
  RowPlan plan{};
  while (plan.team_bits < kThreadBits &&
         batches > (x.outer << plan.team_bits < kEnoughThreads ? 1 : kWantedBatches)
                       << plan.team_bits) {
    ++plan.team_bits;
  }
  constexpr int kBatchBytes = kThreads * kBatch * sizeof(T);
  plan.batches = ceil_div(batches, 1 << plan.team_bits);
  plan.cached = std::min(plan.batches, kMostSharedBytes / kBatchBytes);
  plan.aligned = (uintptr_t(x.data) | uintptr_t(x.mask) | uintptr_t(problem.probabilities.data)) %
                     sizeof(uint4) ==
                 0;
  const int64_t blocks = std::min<int64_t>(ceil_div(x.outer, kThreads >> plan.team_bits), 1 << 20);
  launch_grid<softmax_rows<T>>({unsigned(blocks), kThreads, plan.cached * kBatchBytes}, stream,
                               problem, plan);
}

template <class T>
__global__ void give_probabilities(const __grid_constant__ SoftmaxProblem problem, Divisor inner,
                                   Divisor length) {
  const Sequences& x = problem.x;
  for_each_index(x.size, [&](int64_t i) {
    const int64_t line = inner.divide(i), sequence = i - (line - length.divide(line)) * x.inner;
    const T value = probability(T(read_float(x.data, x.dtype, i)),
                                reinterpret_cast<const T*>(problem.peaks)[sequence],
                                reinterpret_cast<const T*>(problem.scaled_sums)[sequence]);
    write_float(problem.probabilities.data, problem.probabilities.dtype, i,
                x.mask && !x.mask[i] ? 0 : value);
  });
}

template <class T>
void run_as(const SoftmaxProblem& problem, cudaStream_t stream) {
  const Sequences& x = problem.x;
  if (!problem.peaks) return run_rows<T>(problem, stream);
  launch<give_probabilities<T>>(x.size, stream, problem, Divisor(x.inner), Divisor(x.length));
}

}  // namespace

template <>
void run(const SoftmaxProblem& problem, std::span<char>, cudaStream_t stream) {
  if (problem.x.size > 0) (problem.x.wide() ? run_as<double> : run_as<float>)(problem, stream);
}

}  // namespace jaxreduce::cuda
