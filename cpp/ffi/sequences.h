// Checks the calls of the targets for records and for sequences. docs/export.md has their formats.
#pragma once

#include "core/records.h"
#include "core/sequences.h"
#include "ffi/call.h"

namespace jaxreduce {

// Each reads its attributes too, and throws std::invalid_argument.
void decode_records(const ffi::Dictionary& attributes, Call& call, RecordProblem& problem);
void decode_softmax(const ffi::Dictionary& attributes, Call& call, SoftmaxProblem& problem);
void decode_segment_softmax(const ffi::Dictionary& attributes, Call& call, SoftmaxProblem& problem);
void decode_row_softmax(const ffi::Dictionary& attributes, Call& call, SoftmaxProblem& problem);
void decode_scan(const ffi::Dictionary& attributes, Call& call, ScanProblem& problem);
void decode_quantiles(const ffi::Dictionary& attributes, Call& call, QuantileProblem& problem);

}  // namespace jaxreduce
