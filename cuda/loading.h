// Loads all the kernels before a program runs. CUDA would load each at its first launch, which
// waits for the device, and so can deadlock between two collectives.
#pragma once

#include <cuda_runtime_api.h>

namespace jaxreduce::cuda {

bool list_kernel(const void* kernel);

// For the current device, once. It throws an error that says what to rebuild if none fit the card.
void load_kernels(cudaStream_t stream);

}  // namespace jaxreduce::cuda
