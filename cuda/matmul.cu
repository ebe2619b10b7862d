// Rounds the estimates of XLA's float64 product, and redoes the outputs that they leave undecided.
#include "cuda/driver.h"
#include "cuda/flat.cuh"
#include "cuda/store.cuh"
#include "cuda/team.cuh"
#include "reducers/estimate.h"

namespace jaxreduce::cuda {
namespace {

static_assert(kThreads == kMaxThreads);

// All the threads of a block sum one output in fixed point.
__device__ __attribute__((noinline)) void redo(const Problem& dots, int64_t output) {
  using Slow = FixedSum<Product<float>>;
  const Offsets origin = dots.plan.kept.locate(output);
  Slow::State total = Slow::identity();
  for (int64_t term = threadIdx.x; term < dots.plan.reduced.count; term += kThreads) {
    const Offsets at = origin + dots.plan.reduced.locate(term);
    const auto read = [&](int role) {
      const Operand& operand = dots.operands[role];
      const int bytes = size_of(operand.dtype);
      return convert<double>(load_bits(operand.data + at[role] * bytes, bytes), operand.dtype,
                             false);
    };
    total.finite.reserve(1);
    total.add<Form::kProduct, true>({read(kFirst), read(kSecond)});
  }
  JR_UNROLL_IF(false)
  for (int bit = 0; 1 << bit < kThreads && 1 << bit < dots.plan.reduced.count; ++bit)
    Slow::merge(total, total, [bit](auto field) JR_LAMBDA { return from_partner(field, bit); });
  if (threadIdx.x > 0) return;
  const ResultBuffer& result = dots.results[0];
  store_converted(result.data, result.dtype, output,
                  Slow::finish(total, dots.options, 1).values[0]);
}

__global__ void __launch_bounds__(kThreads)
    settle(const __grid_constant__ MatmulProblem matmul, int64_t outputs) {
  __shared__ uint32_t undecided[kThreads], count;
  const Problem& dots = matmul.dots;
  for (int64_t first = int64_t{kThreads} * blockIdx.x; first < outputs;
       first += int64_t{kThreads} * gridDim.x) {
    const int64_t output = first + threadIdx.x;
    bool certain = true;
    if (output < outputs) {
      const Estimate estimate{matmul.estimates[output], matmul.radii[output]};
      const Rounded<float> rounded = estimate.enclosure().round(dots.options.format);
      store_converted(dots.results[0].data, dots.results[0].dtype, output, rounded.value);
      certain = rounded.certain;
    }
    if (threadIdx.x == 0) count = 0;
    if (!__syncthreads_or(!certain)) continue;
    if (!certain) undecided[atomicAdd(&count, 1u)] = threadIdx.x;
    __syncthreads();
    for (uint32_t i = 0; i < count; ++i) redo(dots, first + undecided[i]);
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
    return launch(emit_states, dots.exchange.count, stream, matmul, outputs);
  launch(settle, outputs, stream, matmul, outputs);
}

}  // namespace jaxreduce::cuda
