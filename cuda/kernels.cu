// Instantiates the kernel for one family of reducers.
#include JR_FAMILY_HEADER

#include "cuda/flat.cuh"
#include "cuda/sparse.cuh"

namespace jaxreduce::cuda {
namespace {

template <class R>
void launch_pass(const Problem& problem, const Pass& pass, int blocks, cudaStream_t stream) {
  const Grid grid{dim3(blocks, pass.geometry.splits), 1 << pass.geometry.thread_bits};
  if constexpr (kHasSparseKernel<R>) {
    if (pass.group > 1) return launch_grid<sparse_kernel<R>>(grid, stream, problem, pass);
  }
  if constexpr (ShapesOf<R>::kHasMultiple) {
    if (pass.geometry.batch.width > 1)
      return launch_grid<reduce_kernel<R, true>>(grid, stream, problem, pass);
  }
  launch_grid<reduce_kernel<R, false>>(grid, stream, problem, pass);
}

template <class R>
struct Compiled {
  using Single = typename ShapesOf<R>::Single;
  static_assert(IsReducer<R, Block<Batch<R, Single>>>);
  static constexpr Kernel kValue = {info_of<R, Compiled>(),
                                    {Single::kValue, ShapesOf<R>::Multiple::kValue},
                                    kHasSparseKernel<R>,
                                    launch_pass<R>};
};

}  // namespace

JR_DEFINE_FAMILY(JR_FAMILY, Compiled)

}  // namespace jaxreduce::cuda
