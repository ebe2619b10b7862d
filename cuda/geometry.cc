#include "cuda/geometry.h"

#include <algorithm>
#include <bit>

namespace jaxreduce::cuda {
namespace {

// The fewest bits that can number `count` things, but at most `limit`.
int bits_for(int64_t count, int limit) {
  return std::clamp<int>(limit, 0, std::bit_width(uint64_t(std::max<int64_t>(count, 1) - 1)));
}

bool is_aligned(const void* data, int bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

// Whether an operand can be read in packets that run along the last of `axes`.
bool has_packets(const Problem& problem, int role, const Axes& axes, int packet) {
  const Operand& operand = problem.operands[role];
  const int bytes = packet * size_of(operand.dtype);
  return axes.last().stride[role] == 1 && bytes <= 16 && is_aligned(operand.data, bytes);
}

// Whether every run of the first operand along the last of `axes` is made of whole packets.
bool packets_are_whole(const Problem& problem, const Axes& axes, int packet) {
  int64_t sizes = axes.last().size;
  for (const Axes* all : {&problem.plan.kept, &problem.plan.reduced}) {
    for (int d = 0; d < all->rank - (all == &axes); ++d) sizes |= all->axis[d].stride[kFirst];
  }
  return has_packets(problem, kFirst, axes, packet) && sizes % packet == 0;
}

void set_rows(Geometry& g, int64_t columns) {
  g.columns = columns;
  g.bundles_per_row = ceil_div(columns, g.batch.width);
  g.to_row = Divisor(g.bundles_per_row);
  // Without packets across, neighbouring threads must have the neighbouring outputs.
  g.spacing = g.packets == Packets::kAcross ? 1 : g.bundles_per_row;
}

// Chooses the bundles, the packets and the lanes, for runs of about `run` terms. A block is left to
// up to 2^column_bits bundles of columns.
Geometry arrange(const Problem& problem, int64_t run, bool along_memory, const BatchShapes& shapes,
                 const Tuning& tuning) {
  const Plan& plan = problem.plan;
  const BatchShape& multiple = shapes.multiple;
  const int64_t columns = plan.kept.last().size;
  Geometry g{.thread_bits = tuning.thread_bits, .batch = shapes.single};
  if (multiple.width > 1 && !along_memory &&
      packets_are_whole(problem, plan.kept, multiple.packet)) {
    g.batch = multiple;
    g.packets = Packets::kAcross;
  } else if (multiple.width > 1 && run <= shapes.single.depth && columns >= 8 * multiple.width) {
    g.batch = multiple;
    if (packets_are_whole(problem, plan.reduced, multiple.packet)) g.packets = Packets::kAlong;
  } else if (along_memory && has_packets(problem, kFirst, plan.reduced, multiple.packet) &&
             (run >= 4 * multiple.packet ||
              packets_are_whole(problem, plan.reduced, multiple.packet))) {
    g.packets = Packets::kAlong;
  }
  set_rows(g, columns);

  const int64_t batches = ceil_div(run, g.batch.depth);
  if (along_memory) {
    const int elements = g.packets == Packets::kAlong ? g.batch.packet : 1;
    const int per_line = kLineBytes / (elements * size_of(problem.operands[kFirst].dtype));
    g.lane_bits = bits_for(std::min<int64_t>(batches, per_line), kWarpBits);
  } else {
    g.column_bits = bits_for(g.bundles_per_row, std::min(tuning.column_bits, g.thread_bits));
    // With few columns, the rest of a warp takes the rows that follow.
    g.lane_bits = bits_for(batches, kWarpBits - g.column_bits);
  }
  return g;
}

int spare_bits(const Geometry& g) { return g.thread_bits - g.column_bits - g.lane_bits; }

// All of a walk except how it reads each operand.
Walk cut_runs(const Problem& problem, const Geometry& geometry, const BatchShape& batch) {
  const Plan& plan = problem.plan;
  Walk walk{.packets = geometry.packets, .lane_bits = geometry.lane_bits};
  if (walk.packets == Packets::kAcross && batch.width == 1) walk.packets = Packets::kNone;
  const bool along = walk.packets == Packets::kAlong;
  walk.step_bits = along ? 0 : walk.lane_bits;
  walk.reach = walk.distance(batch.depth - 1, batch.packet);
  // Packets are aligned in memory. Segments start anywhere.
  const bool whole = !problem.by_segment && packets_are_whole(problem, plan.reduced, batch.packet);
  if (along && !whole) walk.misalignment = batch.packet - 1;

  const int64_t run = walk.run_length = plan.reduced.last().size;
  walk.chunks_per_run = ceil_div(run + walk.misalignment, batch.depth << walk.lane_bits);
  walk.to_run = Divisor(walk.chunks_per_run);
  walk.chunks = run == 0 ? 0 : plan.reduced.count / run * walk.chunks_per_run;
  return walk;
}

}  // namespace

Geometry term_geometry(const Problem& problem, int64_t outputs, const BatchShapes& shapes,
                       int64_t max_splits, const Tuning& tuning) {
  const Plan& plan = problem.plan;
  // A page or a list of the outputs need not consist of whole rows.
  const bool is_page = outputs != plan.kept.count || problem.exchange.list;
  Geometry g = arrange(problem, plan.reduced.last().size, plan.innermost_reduced,
                       {shapes.single, is_page ? shapes.single : shapes.multiple}, tuning);
  if (is_page) set_rows(g, outputs);
  const int64_t rows = outputs / g.columns, chunks = cut_runs(problem, g, g.batch).chunks;

  // Crews are added while each keeps enough batches, and beyond that while blocks are far too few.
  g.crew_bits = bits_for(chunks / tuning.loads_per_thread, spare_bits(g));
  while (g.crew_bits < bits_for(chunks, spare_bits(g)) &&
         g.tiles(rows) * 2 < tuning.enough_blocks) {
    ++g.crew_bits;
  }
  const int64_t worthwhile = (chunks >> g.crew_bits) / tuning.loads_per_split;
  g.splits = std::clamp<int64_t>(
      std::min({tuning.enough_blocks / g.tiles(rows), worthwhile, max_splits}), 1, UINT16_MAX);
  return g;
}

Geometry segment_geometry(const Problem& problem, int64_t rows, bool sorted,
                          const BatchShapes& shapes, const Tuning& tuning) {
  Geometry g = arrange(problem, rows, problem.plan.kept.count == 1, shapes, tuning);
  if (!sorted && g.packets == Packets::kAlong) g.packets = Packets::kNone;
  const int64_t chunks = ceil_div(rows, int64_t{g.batch.depth} << g.lane_bits);
  g.crew_bits = bits_for(chunks / tuning.loads_per_split, spare_bits(g));
  return g;
}

Geometry state_geometry(int64_t columns, int64_t parts, const Tuning& tuning) {
  Geometry g{.thread_bits = tuning.thread_bits};
  set_rows(g, columns);
  g.crew_bits = bits_for(parts / 4, g.thread_bits);
  return g;
}

Walk walk_for(const Problem& problem, const Geometry& geometry, const BatchShape& batch,
              DType input) {
  const Plan& plan = problem.plan;
  Walk walk = cut_runs(problem, geometry, batch);
  const bool along = walk.packets == Packets::kAlong;
  walk.stride = plan.reduced.last().stride;
  for (int role = 0; role < kRoles; ++role) {
    const Operand& operand = problem.operands[role];
    const int64_t term_stride = walk.stride[role];
    const int64_t output_stride =
        batch.width == 1 ? 0 : plan.kept.last().stride[role] * geometry.spacing;
    const int bytes = size_of(operand.dtype);
    Walk::Reading& reading = walk.operands[role];
    const bool as_is = is_stored_as(operand.dtype, input) && !problem.options.truth;
    const auto gap_before = [&](int term) {
      return (walk.distance(term, batch.packet) - walk.distance(term - 1, batch.packet)) *
             term_stride * bytes;
    };
    reading = {operand.data,         bytes,         !as_is,
               term_stride * bytes,  gap_before(1), gap_before(batch.packet),
               output_stride * bytes};
    if (walk.packets == Packets::kNone || (along ? output_stride : term_stride) % batch.packet ||
        !has_packets(problem, role, along ? plan.reduced : plan.kept, batch.packet)) {
      continue;
    }
    // A packet at the end of a run reads on into the next. The last run has none.
    reading.last_packed = walk.misalignment ? operand.size - 1 - walk.reach : INT64_MAX;
  }
  return walk;
}

}  // namespace jaxreduce::cuda
