#include "cuda/driver.h"

#include <algorithm>

#include "cuda/checks.h"

namespace jaxreduce::cuda {

JR_FOR_EACH_FAMILY(JR_DECLARE_FAMILY)
JR_DECLARE_FAMILY(retired)

const Registry& registry() {
  static const Registry filled = [] {
    Registry registry;
    JR_FOR_EACH_FAMILY(JR_ADD_FAMILY)
    JR_ADD_FAMILY(retired)
    return registry;
  }();
  return filled;
}

namespace {

struct Driver {
  const Problem& problem;
  const Tuning& tuning;
  cudaStream_t stream;

  void launch(const Kernel& kernel, Pass pass) const {
    const Geometry& geometry = pass.geometry;
    const int64_t rows = ceil_div(pass.rows, pass.group);
    pass.bundles = rows * geometry.bundles_per_row;
    if (!pass.from.data) {
      pass.walk = walk_for(problem, geometry, geometry.batch, kernel.input);
      if (kernel.slow())
        pass.slow_walk = walk_for(problem, geometry, kernel.slow()->batches.single, kernel.input);
      pass.kept = Locator(problem.plan.kept);
      pass.reduced = Locator(problem.plan.reduced);
    }
    // Most of a list is empty, and a block that finds no job should have been cheap to start.
    const int64_t most =
        pass.jobs.jobs ? std::min(tuning.enough_blocks, tuning.max_blocks) : tuning.max_blocks;
    const int64_t blocks = std::min(geometry.tiles(rows), most);
    if (blocks > 0) kernel.launch(problem, pass, blocks, stream);
  }

  // Folds terms into `to`, or else into results, and returns whether it split the terms of an
  // output over blocks. Their states then go through `scratch` to a second launch.
  bool fold(const Kernel& kernel, int64_t outputs, StateBuffer to, Marks marks,
            std::span<char> scratch) const {
    const int64_t max_splits = scratch.size() / (outputs * kernel.state_bytes);
    const Geometry geometry = term_geometry(problem, outputs, kernel.batches, max_splits, tuning);
    const int64_t rows = outputs / geometry.columns;
    if (geometry.splits == 1) {
      launch(kernel, {geometry, rows, {}, to, marks});
      return false;
    }
    const StateBuffer parts{scratch.data(), geometry.splits, kernel.state_bytes};
    if (marks == Marks::kRedo) marks = Marks::kLeave;
    launch(kernel, {geometry, rows, {}, parts, marks});
    launch(kernel, {state_geometry(outputs, parts.parts, tuning), 1, parts, to, marks});
    return true;
  }
};

// A segment's team is the smallest that reads it in a few batches.
class SegmentDriver {
 public:
  SegmentDriver(const SegmentProblem& problem, const Tuning& tuning, cudaStream_t stream)
      : problem_(problem), tuning_(tuning), driver_{problem.columns, tuning, stream} {}

  void run(const Kernel& kernel, std::span<char> scratch) {
    grouping_ = group_rows(problem_, scratch, driver_.stream);
    const int64_t piece_bytes =
        problem_.width() * (kernel.slow() ? *kernel.slow() : kernel).state_bytes;
    // Half of the scratch is for pieces, of which there are at most two for each piece's length.
    const int64_t most_pieces = std::max<int64_t>(scratch.size() / 2 / piece_bytes, 1);
    const int64_t piece_rows =
        std::clamp(std::max(tuning_.piece_rows, ceil_div(2 * problem_.rows, most_pieces)),
                   int64_t{1}, kMaxSegmentRows);

    Tiers tiers;
    Geometry teams[Tiers::kMost];
    int64_t typical = std::min(problem_.rows / problem_.segments, piece_rows), longest = 0;
    for (; longest < piece_rows; typical = longest * kTierRatio, ++tiers.count) {
      const Geometry& team = teams[tiers.count] = geometry(kernel, std::min(typical, piece_rows));
      const int64_t in_few_batches = tuning_.loads_per_thread * team.batch.depth
                                     << team.team_bits();
      const bool is_last = tiers.count + 1 == Tiers::kMost || team.tile_bits() == team.column_bits;
      longest = is_last ? piece_rows : std::min(std::max(in_few_batches, longest + 1), piece_rows);
      tiers.longest[tiers.count] = longest;
    }
    list_jobs(problem_, grouping_, tiers, scratch, driver_.stream);
    require_scratch(tiers.pieces.capacity * piece_bytes, scratch);

    driver_.launch(kernel, {.geometry = teams[0],
                            .rows = problem_.segments,
                            .to = destination(),
                            .grouping = grouping_,
                            .longest = tiers.longest[0],
                            .group = group_for(kernel, teams[0])});
    for (int tier = 1; tier < tiers.count; ++tier)
      launch(kernel, tiers.lists[tier], {teams[tier], 0, {}, destination()});
    run_pieces(kernel, tiers, Marks::kLeave, scratch);
    if (kernel.slow() && !destination().data)
      run_pieces(*kernel.slow(), tiers, Marks::kOnly, scratch);
  }

 private:
  // There is no buffer for states if the call wants finished results.
  StateBuffer destination() const {
    const StateExchange& exchange = problem_.columns.exchange;
    return {exchange.states, 1, exchange.pitch};
  }

  Geometry geometry(const Kernel& kernel, int64_t rows) const {
    Tuning tuning = tuning_;
    // Segments far above the mean are few. They get larger teams, for one line of columns each.
    if (rows > problem_.rows / problem_.segments)
      tuning.column_bits = std::min(tuning.column_bits, 3);
    return segment_geometry(problem_.columns, rows, problem_.said_sorted, kernel.batches, tuning);
  }

  // How many segments a thread of the first tier takes.
  int group_for(const Kernel& kernel, const Geometry& team) const {
    // The threads of a warp should be in few groups, since they end their segments at other times.
    const bool is_sparse = kernel.has_sparse_kernel && !destination().data &&
                           team.packets == Packets::kAcross && team.column_bits >= 3 &&
                           problem_.rows <= kSparseBatchDepth * problem_.segments;
    return is_sparse ? std::clamp<int64_t>(team.tiles(problem_.segments) / tuning_.enough_blocks, 1,
                                           kLargestGroup)
                     : 1;
  }

  void launch(const Kernel& kernel, const JobList& jobs, Pass pass) const {
    pass.rows = jobs.capacity;
    pass.grouping = grouping_;
    pass.jobs = jobs;
    driver_.launch(kernel, pass);
  }

  void run_pieces(const Kernel& kernel, const Tiers& tiers, Marks marks,
                  std::span<char> scratch) const {
    const StateBuffer states{scratch.data(), tiers.pieces.capacity, kernel.state_bytes};
    const int64_t parts = states.parts / std::max<int64_t>(tiers.merges.capacity, 1);
    launch(kernel, tiers.pieces,
           {.geometry = geometry(kernel, tiers.longest[tiers.count - 1]),
            .rows = 0,
            .to = states,
            .marks = marks,
            .of_pieces = true});
    // One segment may have all the pieces, unless there are columns enough to keep the card busy.
    const bool few_columns = problem_.width() < tuning_.enough_blocks;
    launch(kernel, tiers.merges,
           {state_geometry(problem_.width(), few_columns ? states.parts : parts, tuning_), 0,
            states, destination(), marks});
  }

  const SegmentProblem& problem_;
  const Tuning& tuning_;
  const Driver driver_;
  Grouping grouping_;
};

}  // namespace

void run(const Problem& problem, const Kernel& kernel, std::span<char> scratch,
         const Tuning& tuning, cudaStream_t stream) {
  const Driver driver{problem, tuning, stream};
  const StateExchange& exchange = problem.exchange;
  const StateBuffer states{exchange.states, exchange.parts, exchange.pitch};
  const int64_t outputs = problem.stage == Stage::kWhole ? problem.plan.kept.count : exchange.count;
  if (outputs == 0) return;
  if (problem.stage == Stage::kCombine) {
    const Geometry geometry = state_geometry(outputs, exchange.parts, tuning);
    return driver.launch(kernel, {geometry, 1, states, {}, Marks::kLeave, exchange.undecided});
  }
  // The host cannot know whether a split output is undecided, so the slow path's passes always
  // follow. Their blocks look for marks, and mostly leave at once.
  const bool split = driver.fold(kernel, outputs, states, Marks::kRedo, scratch);
  if (split && kernel.slow() && problem.stage == Stage::kWhole) {
    driver.fold(*kernel.slow(), outputs, {}, Marks::kOnly, scratch);
  }
}

void run_segments(const SegmentProblem& problem, const Kernel& kernel, std::span<char> scratch,
                  const Tuning& tuning, cudaStream_t stream) {
  if (problem.outputs() > 0) SegmentDriver(problem, tuning, stream).run(kernel, scratch);
}

}  // namespace jaxreduce::cuda
