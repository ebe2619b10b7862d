// Instantiates the kernel for one family of reducers.
#include JR_FAMILY_HEADER

#include <cuda_runtime.h>

#include "cuda/reduce.cuh"

namespace jaxreduce::cuda {
namespace {

template <class R>
cudaError_t launch(const Problem& problem, const Pass& pass, int blocks, cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = blocks;
  config.blockDim = 1 << pass.geometry.thread_bits;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, reduce_kernel<R>, problem, pass);
}

template <class R>
struct Compiled {
  static_assert(IsReducer<R, Block<Terms<R>>>);
  static constexpr Kernel kValue = {signature_of<R, Compiled>(), Terms<R>::kCount, launch<R>};
};

}  // namespace

JR_DEFINE_FAMILY(JR_FAMILY, Compiled)

}  // namespace jaxreduce::cuda
