#include "cuda/loading.h"

#include <mutex>
#include <set>
#include <vector>

#include "cuda/checks.h"
#include "cuda/grouping.h"

namespace jaxreduce::cuda {
namespace {

std::vector<const void*>& listed() {
  static std::vector<const void*> kernels;
  return kernels;
}

std::string why_none_fit(int device) {
  int major = 0, minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  const std::string card = "this GPU has compute capability " + std::to_string(major) + "." +
                           std::to_string(minor) + ", and ";
  if (major < 8) return card + "our kernels need 8.0. Set JAX_PLATFORMS=cpu to run on the CPU.";
  return card +
         "the kernels were built for " JR_ARCHITECTURES ". Reinstall jaxreduce from source " +
         "with JAXREDUCE_CUDA=ON CUDAARCHS=" + std::to_string(10 * major + minor) + ".";
}

}  // namespace

bool list_kernel(const void* kernel) { return listed().push_back(kernel), true; }

void load_kernels(cudaStream_t stream) {
  static std::mutex lock;
  static std::set<int> loaded;
  int device;
  check(cudaGetDevice(&device));
  const std::lock_guard guard(lock);
  if (loaded.contains(device)) return;
  for (const void* kernel : listed()) {
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
        status == cudaErrorUnsupportedPtxVersion) {
      throw std::runtime_error(why_none_fit(device));
    }
    check(status);
  }
  load_sorts(stream);
  loaded.insert(device);
}

}  // namespace jaxreduce::cuda
