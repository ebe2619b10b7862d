// The kernel, for single-output bundles and for multi-output ones. See geometry.h for who does
// what, and driver.cc for the passes of a call.
#pragma once

#include "cuda/fold.cuh"
#include "cuda/store.cuh"
#include "cuda/team.cuh"

namespace jaxreduce::cuda {

template <class T>
__device__ inline __attribute__((noinline)) T read_initial(const Problem& problem, int64_t output,
                                                           int role) {
  const Operand& initial = problem.initial;
  const int bytes = size_of(initial.dtype);
  const char* const from = initial.data + (problem.initial_offset(output) + role) * bytes;
  return convert<T>(load_bits(from, bytes), initial.dtype, problem.options.truth);
}

template <class R>
__device__ __forceinline__ void fold_initial(typename R::State& state, const Problem& problem,
                                             const Walk& walk, int64_t output) {
  Batch<R, FixedShape<1, 1, 1>> initial{.walk = walk, .valid = 1};
  JR_UNROLL
  for (int role = 0; role < R::kOperands; ++role)
    initial.values[role][0] = read_initial<typename R::Input>(problem, output, role);
  R::fold(state, Block(initial, 0), problem.options);
}

// Adds `initial`, writes the results, and returns whether any is undecided.
template <class R, int kWidth>
__device__ __forceinline__ bool finish(typename R::State (&states)[kWidth], const Problem& problem,
                                       const Pass& pass, const Share& share) {
  const auto place = [&](int i) JR_LAMBDA { return share.result + i * pass.geometry.spacing; };
  if (problem.initial.data) {
    JR_UNROLL
    for (int i = 0; i < kWidth; ++i) fold_initial<R>(states[i], problem, pass.walk, place(i));
  }
  Packet<typename R::Output, kWidth> values[R::kOutputs];
  uint32_t undecided = 0;
  JR_UNROLL
  for (int i = 0; i < kWidth; ++i) {
    const auto finished = R::finish(states[i], problem.options, 1);
    undecided |= uint32_t{!finished.decided} << i;
    JR_UNROLL
    for (int k = 0; k < R::kOutputs; ++k) values[k].at[i] = finished.values[k];
  }
  JR_UNROLL
  for (int k = 0; k < R::kOutputs; ++k) {
    if (k == 0 || k < problem.result_count)
      store_results(problem.results[k], pass.geometry, share, values[k]);
  }
  if (kWidth == 1 && pass.undecided) pass.undecided[share.result] = undecided;
  if (undecided == 0) return false;
  JR_UNROLL_IF(false)
  for (int i = 0; i < share.outputs; ++i) {
    if (undecided >> i & 1) mark(problem.results[0].data, problem.results[0].dtype, place(i));
  }
  return true;
}

// All the threads of a block call this together. It returns whether this one made a mark.
template <class R, class Shape>
__device__ __forceinline__ bool run_bundle(const Problem& problem, const Pass& pass,
                                           const Walk& walk, const Share& share) {
  using State = typename R::State;
  const Geometry& geometry = pass.geometry;
  const int member = geometry.member(threadIdx.x);

  State states[Shape::kWidth] = {R::identity()};
  JR_UNROLL
  for (int i = 1; i < Shape::kWidth; ++i) states[i] = states[0];
  if (Shape::kWidth == 1 && pass.from.data) {
    const int64_t end = problem.by_segment || share.outputs == 0 ? share.end : pass.from.parts;
    for (int64_t part = share.begin + member; part < end; part += 1 << geometry.team_bits()) {
      R::merge(states[0], state_at<State>(pass.from, part * geometry.columns + share.column));
    }
  } else {
    fold_terms<R, Shape>(states, problem, pass, walk, share);
  }
  merge_team<R>(states, geometry);

  if (share.outputs == 0 || member != 0) return false;
  if (!pass.to.data) return finish<R>(states, problem, pass, share);
  const int64_t first = pass.of_pieces ? share.row * geometry.columns + share.column
                                       : blockIdx.y * pass.rows * geometry.columns + share.result;
  JR_UNROLL
  for (int i = 0; i < Shape::kWidth; ++i) {
    if (i < share.outputs) store_state(pass.to, first + i * geometry.spacing, states[i]);
  }
  return false;
}

// Runs the slow path R for one output of each team, if that is marked or `all` are wanted.
template <class R>
__device__ __forceinline__ void run_slowly(const Problem& problem, const Pass& pass,
                                           const Walk& walk, Share share, bool all) {
  if (!all && share.outputs > 0) share.outputs = is_marked(problem.results[0], share.result);
  // This barrier also lets a whole team see the mark before its leader replaces it.
  if (__syncthreads_or(share.outputs))
    run_bundle<R, typename ShapesOf<R>::Single>(problem, pass, walk, share);
}

// It is a call, and the kernel's last act, so it takes no registers from the fast path.
template <class R>
__device__ __attribute__((noinline)) void redo_marked(const Problem& problem, const Pass& pass) {
  const int width = pass.geometry.batch.width;
  for_each_bundle(pass, width, [&](const Bundle& bundle) JR_LAMBDA {
    JR_UNROLL_IF(false)
    for (int i = 0; i < width * pass.group; ++i) {
      const int output = i % width;
      const int64_t row = bundle.row * pass.group + i / width;
      const Bundle one{output < bundle.outputs && row < pass.rows, row,
                       bundle.column + output * pass.geometry.spacing};
      run_slowly<R>(problem, pass, pass.slow_walk, share_of(problem, pass, one), false);
    }
  });
}

template <class R>
__device__ __forceinline__ void redo_if_marked(const Problem& problem, const Pass& pass,
                                               bool marked) {
  if constexpr (!std::is_void_v<typename R::SlowPath>) {
    if (pass.marks == Marks::kRedo && __syncthreads_or(marked))
      redo_marked<typename R::SlowPath>(problem, pass);
  }
}

template <class R, bool kMultiple>
__global__ void __launch_bounds__(kMaxThreads, kBlocksPerMultiprocessor)
    reduce_kernel(const __grid_constant__ Problem problem, const __grid_constant__ Pass pass) {
  using Shape =
      std::conditional_t<kMultiple, typename ShapesOf<R>::Multiple, typename ShapesOf<R>::Single>;
  bool marked = false;
  for_each_bundle(pass, Shape::kWidth, [&](const Bundle& bundle) JR_LAMBDA {
    const Share share = share_of(problem, pass, bundle);
    if constexpr (kMergesInPlace<R>) {
      run_slowly<R>(problem, pass, pass.walk, share, pass.marks != Marks::kOnly);
    } else {
      marked |= run_bundle<R, Shape>(problem, pass, pass.walk, share);
    }
  });
  redo_if_marked<R>(problem, pass, marked);
}

}  // namespace jaxreduce::cuda
