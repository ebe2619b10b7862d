// Checks a call of the contraction targets. docs/export.md describes the format.
#pragma once

#include "core/contraction.h"
#include "ffi/call.h"

namespace jaxreduce {

// Fills `contraction` and returns its reducer. Throws std::invalid_argument.
const Signature& decode_contraction(const ffi::Dictionary& attributes, Call& call, Stage stage,
                                    const Registry& registry, Contraction& contraction);

}  // namespace jaxreduce
