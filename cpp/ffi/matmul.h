// Checks a call of the matmul targets. cpp/ffi/README.md describes the format.
#pragma once

#include "core/matmul.h"
#include "ffi/call.h"

namespace jaxreduce {

// Fills `matmul` and returns its reducer. Throws std::invalid_argument.
const ReducerInfo& decode_matmul(const ffi::Dictionary& attributes, Call& call, Stage stage,
                                 const Registry& registry, MatmulProblem& matmul);

}  // namespace jaxreduce
