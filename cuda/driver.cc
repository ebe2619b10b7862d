#include "cuda/driver.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace jaxreduce::cuda {

JR_FOR_EACH_FAMILY(JR_DECLARE_FAMILY)

const Registry& registry() {
  static const Registry filled = [] {
    Registry registry;
    JR_FOR_EACH_FAMILY(JR_ADD_FAMILY)
    return registry;
  }();
  return filled;
}

void check(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

namespace {

struct Driver {
  const Problem& problem;
  const Tuning& tuning;
  cudaStream_t stream;

  void launch(const Kernel& kernel, const Pass& pass) const {
    const int64_t blocks = std::min(pass.geometry.tiles * pass.geometry.splits, tuning.max_blocks);
    check(kernel.launch(problem, pass, blocks, stream));
  }

  Geometry geometry(const Kernel& kernel, int64_t outputs, std::span<char> scratch) const {
    const int64_t max_splits = scratch.size() / (outputs * kernel.state_bytes);
    return term_geometry(problem, outputs, kernel.terms_per_load, max_splits, tuning);
  }

  // Runs a pass from terms. If it is split, the states go through `scratch` to a second launch.
  void fold(const Kernel& kernel, Pass pass, std::span<char> scratch) const {
    if (pass.geometry.splits > 1) {
      const StateBuffer parts{scratch.data(), pass.geometry.splits, kernel.state_bytes};
      launch(kernel, {pass.geometry, pass.outputs, {}, parts, pass.only});
      pass.geometry = state_geometry(pass.outputs, parts.parts, tuning);
      pass.from = parts;
    }
    launch(kernel, pass);
  }

  // The host cannot know whether a split output is undecided, so the fallback's passes always
  // follow. Their blocks read the flags, and mostly leave at once.
  void reduce(const Kernel& kernel, std::span<char> scratch) const {
    const int64_t outputs = problem.plan.kept.count;
    const size_t flag_bytes = std::min<size_t>(round_up(outputs, 16), scratch.size());
    const std::span<char> rest = scratch.subspan(flag_bytes);
    Pass pass{geometry(kernel, outputs, rest), outputs};
    if (pass.geometry.splits == 1 || !kernel.fallback) return fold(kernel, pass, rest);

    pass.undecided = reinterpret_cast<uint8_t*>(scratch.data());
    fold(kernel, pass, rest);
    const Kernel& slow = *static_cast<const Kernel*>(kernel.fallback);
    fold(slow,
         {.geometry = geometry(slow, outputs, rest), .outputs = outputs, .only = pass.undecided},
         rest);
  }
};

}  // namespace

void run(const Problem& problem, const Kernel& kernel, std::span<char> scratch,
         const Tuning& tuning, cudaStream_t stream) {
  const Driver driver{problem, tuning, stream};
  const StateExchange& exchange = problem.exchange;
  const StateBuffer states{exchange.states, exchange.parts, exchange.pitch};
  const int64_t outputs = problem.stage == Stage::kWhole ? problem.plan.kept.count : exchange.count;
  if (outputs == 0) return;
  switch (problem.stage) {
    case Stage::kWhole: return driver.reduce(kernel, scratch);
    case Stage::kPartial:
      return driver.fold(kernel, {driver.geometry(kernel, outputs, scratch), outputs, {}, states},
                         scratch);
    case Stage::kCombine:
      return driver.launch(kernel, {.geometry = state_geometry(outputs, exchange.parts, tuning),
                                    .outputs = outputs,
                                    .from = states,
                                    .undecided = exchange.undecided});
  }
}

void run_segments(const SegmentProblem& problem, const Kernel& kernel, std::span<char> scratch,
                  const Tuning& tuning, cudaStream_t stream) {
  if (problem.outputs() == 0) return;
  const Driver driver{problem.columns, tuning, stream};
  const int64_t rows = problem.rows, width = problem.width();
  const auto geometry = [&](int64_t outputs, int64_t typical_rows) {
    return segment_geometry(outputs, width, typical_rows, kernel.terms_per_load, tuning);
  };
  SegmentPass segments{group_rows(problem, scratch, stream)};
  const int64_t most_cuts = scratch.size() / (2 * width * kernel.state_bytes);
  segments.piece_rows =
      std::max(tuning.piece_rows, ceil_div(rows, std::max<int64_t>(most_cuts, 1)));
  if (rows > segments.piece_rows) {
    const int64_t outputs = 2 * ceil_div(rows, segments.piece_rows) * width;
    segments.pieces = {scratch.data(), 1, kernel.state_bytes};
    driver.launch(kernel, {.geometry = geometry(outputs, segments.piece_rows),
                           .outputs = outputs,
                           .to = segments.pieces,
                           .segments = segments});
  }
  driver.launch(kernel, {.geometry = geometry(problem.outputs(), rows / problem.segments),
                         .outputs = problem.outputs(),
                         .segments = segments});
}

}  // namespace jaxreduce::cuda
