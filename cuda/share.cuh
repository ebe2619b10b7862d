// Finds the bundle that a thread works on, and where its terms or states are.
#pragma once

#include "cuda/pass.h"

namespace jaxreduce::cuda {

struct Bundle {
  int outputs = 0;  // how many of its outputs exist
  int64_t row = 0;
  int64_t column = 0;  // of the first of them
};

__device__ __forceinline__ Bundle bundle_at(const Pass& pass, int width, int64_t index) {
  const Geometry& geometry = pass.geometry;
  Bundle bundle{width, 0, index};
  if (index >= geometry.bundles_per_row) {
    bundle.row = geometry.to_row.divide(index);
    bundle.column -= bundle.row * geometry.bundles_per_row;
  }
  if (width > 1 && geometry.packets == Packets::kAcross) {
    bundle.column *= width;
  } else if (width > 1) {
    // Rows of such bundles are long, so only the last output of one can be missing.
    bundle.outputs -= bundle.column + (width - 1) * geometry.spacing >= geometry.columns;
  }
  return bundle;
}

// Calls `visit` with the thread's bundle in each tile of its block. All the threads take part.
template <class Visit>
__device__ __forceinline__ void for_each_bundle(const Pass& pass, int width, Visit visit) {
  const Geometry& geometry = pass.geometry;
  const int64_t bundles =
      pass.jobs.jobs ? *pass.jobs.count * geometry.bundles_per_row : pass.bundles;
  const int64_t step = int64_t{gridDim.x} << geometry.tile_bits();
  for (int64_t first = int64_t{blockIdx.x} << geometry.tile_bits(); first < bundles;
       first += step) {
    const int64_t index = first + geometry.bundle_in_tile(threadIdx.x);
    visit(index < bundles ? bundle_at(pass, width, index) : Bundle{});
  }
}

// A bundle, with the places of its results and its terms.
struct Share {
  int outputs = 0;
  int64_t row = 0;
  int64_t column = 0;
  int64_t result = 0;  // of the first output
  // The places of a segment, or the pieces to merge.
  uint32_t begin = 0;
  uint32_t end = 0;
};

__device__ __forceinline__ Share share_of(const Problem& problem, const Pass& pass,
                                          const Bundle& bundle) {
  const int64_t columns = pass.geometry.columns;
  Share share{bundle.outputs, bundle.row, bundle.column, bundle.row * columns + bundle.column};
  if (!problem.by_segment || bundle.outputs == 0) return share;
  if (pass.jobs.jobs) {
    const Job job = pass.jobs.jobs[bundle.row];
    return {bundle.outputs, bundle.row, bundle.column, job.segment * columns + bundle.column,
            job.begin,      job.end};
  }
  share.begin = pass.grouping.starts[bundle.row];
  share.end = pass.grouping.starts[bundle.row + 1];
  return share.end - share.begin > pass.longest ? Share{} : share;
}

}  // namespace jaxreduce::cuda
