#include "cuda/driver.h"

#include <algorithm>

#include "cuda/checks.h"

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

  // The host cannot know whether a split output is undecided, so the slow path's passes always
  // follow. Their blocks read the flags, and mostly leave at once.
  void reduce(const Kernel& kernel, std::span<char> scratch) const {
    const int64_t outputs = problem.plan.kept.count;
    const size_t flag_bytes = std::min<size_t>(round_up(outputs, 16), scratch.size());
    const std::span<char> rest = scratch.subspan(flag_bytes);
    Pass pass{geometry(kernel, outputs, rest), outputs};
    if (pass.geometry.splits == 1 || !kernel.slow_path) return fold(kernel, pass, rest);

    pass.undecided = reinterpret_cast<uint8_t*>(scratch.data());
    fold(kernel, pass, rest);
    const Kernel& slow = *static_cast<const Kernel*>(kernel.slow_path);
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
  const Grouping grouping = group_rows(problem, scratch, stream);

  // Each column of a stretch needs the states of two pieces, and a flag.
  const Kernel* const slow = static_cast<const Kernel*>(kernel.slow_path);
  const int64_t pair_bytes = 2 * (slow ? *slow : kernel).state_bytes;
  const int64_t most_stretches = std::max<int64_t>(scratch.size() / (width * (pair_bytes + 1)), 1);
  const int64_t piece_rows = std::max(tuning.piece_rows, ceil_div(rows, most_stretches));
  const auto launch = [&](const Kernel& reducer, SegmentStep step, int64_t typical_rows,
                          Pass pass) {
    pass.geometry =
        segment_geometry(pass.outputs, width, typical_rows, reducer.terms_per_load, tuning);
    pass.segments = {step, grouping, piece_rows, {scratch.data(), 1, reducer.state_bytes}};
    if (step == SegmentStep::kPieces) pass.to = pass.segments.pieces;
    driver.launch(reducer, pass);
  };
  launch(kernel, SegmentStep::kShort, std::min(rows / problem.segments, piece_rows),
         {.outputs = problem.outputs()});
  if (rows <= piece_rows) return;

  const int64_t stretches = ceil_div(rows, piece_rows), outputs = stretches * width;
  require_scratch(outputs * (pair_bytes + 1), scratch);
  uint8_t* const flags = reinterpret_cast<uint8_t*>(scratch.data() + outputs * pair_bytes);
  const auto run_long = [&](const Kernel& reducer, const uint8_t* only, uint8_t* undecided) {
    launch(reducer, SegmentStep::kPieces, piece_rows, {.outputs = 2 * outputs, .only = only});
    launch(reducer, SegmentStep::kLong, stretches,
           {.outputs = outputs, .only = only, .undecided = undecided});
  };
  run_long(kernel, nullptr, flags);
  if (slow) run_long(*slow, flags, nullptr);
}

}  // namespace jaxreduce::cuda
