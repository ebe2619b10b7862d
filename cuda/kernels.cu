// Instantiates the kernel for one family of reducers.
#include JR_FAMILY_HEADER

#include <cuda_runtime.h>

#include "cuda/sparse.cuh"

namespace jaxreduce::cuda {
namespace {

template <class R>
cudaError_t launch(const Problem& problem, const Pass& pass, int blocks, cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks, pass.geometry.splits);
  config.blockDim = 1 << pass.geometry.thread_bits;
  config.stream = stream;
  if constexpr (kHasSparseKernel<R>) {
    if (pass.group > 1) return cudaLaunchKernelEx(&config, sparse_kernel<R>, problem, pass);
  }
  if constexpr (ShapesOf<R>::kHasMultiple) {
    if (pass.geometry.batch.width > 1)
      return cudaLaunchKernelEx(&config, reduce_kernel<R, true>, problem, pass);
  }
  return cudaLaunchKernelEx(&config, reduce_kernel<R, false>, problem, pass);
}

template <class R>
struct Compiled {
  using Single = typename ShapesOf<R>::Single;
  static_assert(IsReducer<R, Block<Batch<R, Single>>>);
  static constexpr Kernel kValue = {info_of<R, Compiled>(),
                                    {Single::kValue, ShapesOf<R>::Multiple::kValue},
                                    kHasSparseKernel<R>,
                                    launch<R>};
};

}  // namespace

JR_DEFINE_FAMILY(JR_FAMILY, Compiled)

}  // namespace jaxreduce::cuda
