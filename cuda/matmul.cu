// Rounds the estimates of XLA's float64 product, and redoes the outputs that they leave undecided.
#include "cuda/driver.h"
#include "cuda/flat.cuh"
#include "cuda/floats.cuh"
#include "cuda/store.cuh"
#include "cuda/team.cuh"
#include "reducers/estimate.h"

namespace jaxreduce::cuda {
namespace {

static_assert(kThreads == kMaxThreads);

constexpr int kWarp = 1 << kWarpBits, kWarps = kThreads / kWarp;
// A block rounds so many outputs before it redoes any, so that its list has work for every warp.
constexpr int kBatchOutputs = 8 * kThreads;

// Calls visit(product) for a lane's share of the terms of an output. Each product is exact.
template <class Visit>
__device__ __forceinline__ void for_each_product(const Problem& dots, int64_t output, Visit visit) {
  const Offsets origin = dots.plan.kept.locate(output);
  const Operand &lhs = dots.operands[kFirst], &rhs = dots.operands[kSecond];
  const int64_t terms = dots.plan.reduced.count;
  const auto walk = [&](auto read) JR_LAMBDA {
    constexpr int kInFlight = 4;
    JR_UNROLL_IF(false)
    for (int64_t first = threadIdx.x % kWarp; first < terms; first += kInFlight * kWarp) {
      Offsets at[kInFlight];
      double products[kInFlight];
      JR_UNROLL
      for (int k = 0; k < kInFlight; ++k)
        at[k] = origin + dots.plan.reduced.locate(lesser_of(first + k * kWarp, terms - 1));
      JR_UNROLL
      for (int k = 0; k < kInFlight; ++k)
        products[k] = read(lhs, at[k][kFirst]) * read(rhs, at[k][kSecond]);
      JR_UNROLL
      for (int k = 0; k < kInFlight; ++k) visit(first + k * kWarp < terms ? products[k] : 0.0);
    }
  };
  if (lhs.dtype != rhs.dtype)
    return walk([](const Operand& x, int64_t i) { return read_float(x.data, x.dtype, i); });
  visit_float<float>(lhs.dtype, [&]<class Stored>(Tag<Stored>) JR_LAMBDA {
    walk([](const Operand& x, int64_t i)
             JR_LAMBDA { return double(widen(reinterpret_cast<const Stored*>(x.data)[i])); });
  });
}

// All the threads of a block call these two. Each warp sums one output, unless that is -1.
__device__ __attribute__((noinline)) float sum_in_fixed_point(const Problem& dots, int64_t output) {
  using Slow = FixedSum<Product<float>>;
  Slow::State total = Slow::identity();
  if (output >= 0) {
    for_each_product(dots, output, [&](double product) JR_LAMBDA {
      total.finite.reserve(1);
      total.add<Form::kSingle, true>({product, 0});
    });
  }
  JR_UNROLL_IF(false)
  for (int bit = 0; bit < kWarpBits; ++bit)
    Slow::merge(total, total, [bit](auto field) JR_LAMBDA { return from_partner(field, bit); });
  return Slow::finish(total, dots.options, 1).values[0];
}

__device__ __attribute__((noinline)) void redo(const Problem& dots, int64_t output) {
  WideBounds sum{};
  if (output >= 0) for_each_product(dots, output, [&](double x) JR_LAMBDA { sum.add(x); });
  JR_UNROLL_IF(false)
  for (int bit = 0; bit < kWarpBits; ++bit) sum.merge(from_partner(sum, bit));
  auto [value, certain] = sum.enclosure().round(dots.options.format);
  if (__syncthreads_or(!certain)) value = sum_in_fixed_point(dots, output);
  if (output >= 0 && threadIdx.x % kWarp == 0)
    store_converted(dots.results[0].data, dots.results[0].dtype, output, float(value));
}

__global__ void __launch_bounds__(kThreads, 3)
    settle(const __grid_constant__ MatmulProblem matmul, int64_t outputs) {
  __shared__ uint16_t undecided[kBatchOutputs];
  __shared__ uint32_t count;
  const Problem& dots = matmul.dots;
  for (int64_t first = int64_t{kBatchOutputs} * blockIdx.x; first < outputs;
       first += int64_t{kBatchOutputs} * gridDim.x) {
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    Estimate estimates[kBatchOutputs / kThreads] = {};
    JR_UNROLL
    for (int k = 0; k < kBatchOutputs / kThreads; ++k) {
      if (const int64_t output = first + k * kThreads + threadIdx.x; output < outputs)
        estimates[k] = {matmul.estimates[output], matmul.radii[output]};
    }
    JR_UNROLL
    for (int k = 0; k < kBatchOutputs / kThreads; ++k) {
      const int at = k * kThreads + threadIdx.x;
      const auto [value, certain] = estimates[k].enclosure().round(dots.options.format);
      if (!certain) {
        undecided[atomicAdd(&count, 1u)] = at;
      } else if (first + at < outputs) {
        write_float(dots.results[0].data, dots.results[0].dtype, first + at, value);
      }
    }
    __syncthreads();
    for (uint32_t done = 0; done < count; done += kWarps) {
      const uint32_t own = done + threadIdx.x / kWarp;
      redo(dots, own < count ? first + undecided[own] : -1);
    }
    __syncthreads();  // the next round clears the count
  }
}

__global__ void emit_states(const __grid_constant__ MatmulProblem matmul, int64_t outputs) {
  const StateExchange& exchange = matmul.dots.exchange;
  for_each_index(exchange.count, [&](int64_t i) {
    const int64_t output = exchange.list ? exchange.list[i] : exchange.page_start(outputs) + i;
    Estimate estimate{0, 0};
    if (output >= 0 && output < outputs)
      estimate = {matmul.estimates[output], matmul.radii[output]};
    store_state({exchange.states, 1, exchange.pitch}, i, estimate.state());
  });
}

}  // namespace

void run_matmul(const MatmulProblem& matmul, const Kernel& kernel, std::span<char> scratch,
                const Tuning& tuning, cudaStream_t stream) {
  const Problem& dots = matmul.dots;
  const int64_t outputs = dots.plan.kept.count;
  if (!matmul.estimates || !kernel.slow()) return run(dots, kernel, scratch, tuning, stream);
  if (dots.stage == Stage::kPartial)
    return launch<emit_states>(dots.exchange.count, stream, matmul, outputs);
  launch<settle>(outputs / (kBatchOutputs / kThreads), stream, matmul, outputs);
}

}  // namespace jaxreduce::cuda
