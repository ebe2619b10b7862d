#include "cuda/geometry.h"

#include <algorithm>
#include <bit>

namespace jaxreduce::cuda {
namespace {

// The fewest bits that can number `count` things, but at most `limit`.
int bits_for(int64_t count, int limit) {
  return std::min<int>(std::bit_width(uint64_t(std::max<int64_t>(count, 1) - 1)), limit);
}

// Whether every run of the first operand starts on a 16-byte boundary.
bool runs_are_aligned(const Problem& problem) {
  const Operand& operand = problem.operands[kFirst];
  uint64_t bytes = reinterpret_cast<uintptr_t>(operand.data);
  const auto include = [&](const Axes& axes, int count) {
    for (int d = 0; d < count; ++d) bytes |= axes.axis[d].stride[kFirst] * size_of(operand.dtype);
  };
  include(problem.plan.kept, problem.plan.kept.rank);
  include(problem.plan.reduced, problem.plan.reduced.rank - 1);
  return bytes % 16 == 0;
}

}  // namespace

Geometry term_geometry(const Problem& problem, int64_t outputs, int terms_per_load,
                       int64_t max_splits, const Tuning& tuning) {
  const Plan& plan = problem.plan;
  const int64_t run = plan.reduced.last().size;
  Geometry g{.thread_bits = tuning.thread_bits, .terms_per_load = terms_per_load};

  int64_t span = run;  // with the slots that a misaligned run leaves empty
  if (plan.innermost_reduced) {
    const int packet = 16 / size_of(problem.operands[kFirst].dtype);
    const bool aligned = runs_are_aligned(problem);
    if (plan.reduced.last().stride[kFirst] == 1 && packet <= terms_per_load &&
        (aligned || run >= 8 * packet)) {
      g.packet_bits = std::countr_zero(unsigned(packet));
      span += aligned ? 0 : packet - 1;
    }
    g.lane_bits = bits_for(ceil_div(span, terms_per_load), kWarpBits);
  } else {
    g.column_bits = bits_for(plan.kept.last().size, std::min(tuning.column_bits, g.thread_bits));
    // With few columns, the rest of a warp takes the rows that follow.
    g.lane_bits = bits_for(ceil_div(run, terms_per_load), std::max(kWarpBits - g.column_bits, 0));
  }
  g.chunks_per_run = std::max<int64_t>(ceil_div(span, g.chunk_terms()), 1);
  g.chunks = run == 0 ? 0 : plan.reduced.count / run * g.chunks_per_run;

  // Crews are added while each keeps enough loads, and beyond that while blocks are too few.
  const int spare_bits = g.thread_bits - g.column_bits - g.lane_bits;
  g.crew_bits = bits_for(g.chunks / tuning.loads_per_thread, spare_bits);
  while (g.crew_bits < bits_for(g.chunks, spare_bits) &&
         ceil_div(outputs, g.tile_outputs()) < tuning.enough_blocks) {
    ++g.crew_bits;
  }
  g.tiles = ceil_div(outputs, g.tile_outputs());
  const int64_t worthwhile = (g.chunks >> g.crew_bits) / tuning.loads_per_split;
  g.splits =
      std::max<int64_t>(std::min({tuning.enough_blocks / g.tiles, worthwhile, max_splits}), 1);
  return g;
}

Geometry segment_geometry(int64_t outputs, int64_t width, int64_t rows, int terms_per_load,
                          const Tuning& tuning) {
  Geometry g{.thread_bits = tuning.thread_bits, .terms_per_load = terms_per_load};
  const int64_t loads = ceil_div(rows, terms_per_load);
  g.column_bits = bits_for(width, std::min(tuning.column_bits, g.thread_bits));
  g.lane_bits = bits_for(loads, std::max(kWarpBits - g.column_bits, 0));
  g.crew_bits = bits_for((loads >> g.lane_bits) / tuning.loads_per_thread,
                         g.thread_bits - g.column_bits - g.lane_bits);
  g.tiles = ceil_div(outputs, g.tile_outputs());
  return g;
}

Geometry state_geometry(int64_t outputs, int64_t parts, const Tuning& tuning) {
  Geometry g{.thread_bits = tuning.thread_bits};
  g.crew_bits = bits_for(parts / 4, g.thread_bits);
  g.tiles = ceil_div(outputs, g.tile_outputs());
  return g;
}

}  // namespace jaxreduce::cuda
