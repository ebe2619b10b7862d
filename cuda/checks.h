// Turns what can go wrong while enqueueing work into exceptions.
#pragma once

#include <cuda_runtime_api.h>

#include <span>
#include <stdexcept>
#include <string>

namespace jaxreduce::cuda {

inline void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline void require_scratch(size_t bytes, std::span<char> scratch) {
  if (bytes > scratch.size()) throw std::invalid_argument("the scratch is too small");
}

}  // namespace jaxreduce::cuda
