#include "cpu/dense/traverse.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/runtime/counters.h"

namespace jaxreduce::cpu {
namespace {

// A long row that may settle is first looked at after this many terms.
constexpr int kFirstLook = 256;

class Traversal {
 public:
  Traversal(const Problem& problem, const Kernel& kernel, const Layout& layout, Range outputs,
            Workspace& workspace)
      : problem_(problem),
        layout_(layout),
        workspace_(workspace),
        axis_(problem.plan.reduced.axis[layout.axis]),
        vector_(workspace.staging.lanes),
        capacity_(kTileBytes / size_of(kernel.input)),
        outputs_(outputs.size()),
        inner_(layout.along() ? vector_ : layout.inner),
        lanes_(layout.wrap * outputs_ * inner_),
        list_(problem.exchange.list ? problem.exchange.list + outputs.begin : nullptr),
        origin_(problem.plan.kept.locate(list_ ? *list_ : outputs.begin)),
        tile_(problem, kernel, workspace, lanes_) {
    panel_.skip_nan = problem.skip_nan;
    if (kernel.positional) number_lanes();
    if (!layout.along()) place_lanes(outputs);
  }

  Folded run(Range rows) {
    fresh_ = rows.size() > 0 && axis_.size - modulo(rows.begin, axis_.size) >= layout_.wrap &&
             rows.size() >= layout_.wrap;
    if (!fresh_) tile_.clear();
    for (int64_t row = rows.begin; row < rows.end && !settled_;) {
      const int64_t run = divide(row, axis_.size), within = row - run * axis_.size;
      const int64_t length = std::min(axis_.size - within, rows.end - row);
      const Offsets start =
          origin_ + axis_.stride * within + problem_.plan.reduced.locate(run, layout_.axis);
      layout_.along() ? fold_along(start, row, length) : fold_across(start, row, length);
      row += length;
    }
    tile_.collapse(layout_.wrap, outputs_, inner_);
    if (settled_) ++counters.stopped;
    return {tile_, settled_};
  }

  bool reduce_at_once(Range outputs, Undecided& undecided) {
    Patch patch{.origin = origin_,
                .run_stride = axis_.stride,
                .stride = lane_stride_,
                .runs = int(layout_.rows),
                .length = outputs_,
                .extent = Patch::kAtOnce};
    std::ranges::copy(pieces_, patch.pieces);
    return tile_.reduce(patch, outputs, undecided);
  }

 private:
  // Tells the fold where each lane's terms stand among those of its output.
  void number_lanes() {
    int32_t* position = workspace_.lane_positions;
    panel_.position_step = layout_.wrap * inner_;
    panel_.lane_positions_pitch = layout_.along() || panel_.position_step == 1 ? 0 : vector_;
    if (panel_.lane_positions_pitch == 0) {
      for (int i = 0; i < vector_; ++i) position[i] = layout_.along() ? i : 0;
      return;
    }
    for (int w = 0; w < layout_.wrap; ++w) {
      for (int o = 0; o < outputs_; ++o, position += inner_) {
        std::iota(position, position + inner_, w * inner_);
      }
    }
    std::fill_n(position, round_up(lanes_, vector_) - lanes_, 0);
  }

  // Finds each operand's stride from lane to lane or, if it has none, a table of the lanes.
  void place_lanes(Range outputs) {
    const Axes& kept = problem_.plan.kept;
    const int64_t columns = kept.last().size;
    const bool one_line = !list_ && modulo(outputs.begin, columns) + outputs_ <= columns;
    const Axis axes[] = {{inner_, problem_.plan.reduced.last().stride},
                         {outputs_, kept.last().stride},
                         {layout_.wrap, axis_.stride}};
    const Axis* fastest = std::find_if(axes, axes + 2, [](const Axis& a) { return a.size > 1; });
    lane_stride_ = fastest->stride;
    for (int role = 0; role < kRoles; ++role) {
      if (!problem_.operands[role].data) continue;
      bool regular = one_line;
      int64_t span = lane_stride_[role];
      for (const Axis& axis : axes) {
        regular &= axis.size == 1 || axis.stride[role] == span;
        span *= axis.size;
      }
      if (!regular) tabulate(role, outputs.begin, axes[0].stride[role]);
    }
  }

  // How many lanes follow each other in an operand's memory, wherever the table starts a piece.
  int piece_of(int role, int64_t first_output, int64_t inner_stride) const {
    const Axis& last = problem_.plan.kept.last();
    const bool whole_lines =
        modulo(first_output, last.size) == 0 && modulo(outputs_, last.size) == 0;
    const int lines = !list_ && whole_lines && last.stride[role] == inner_ ? last.size : 1;
    const int piece = inner_ > 1 && inner_stride != 1 ? 1 : inner_ * lines;
    // A fold takes all the lanes, or else whole pieces that fill whole vectors.
    const int64_t fewest =
        std::min<int64_t>(round_up(lanes_, vector_), std::lcm(piece, lane_multiple_));
    return fewest * std::min<int64_t>(layout_.steps, axis_.size) <= capacity_ ? piece : 1;
  }

  void tabulate(int role, int64_t first_output, int64_t inner_stride) {
    const Axes& kept = problem_.plan.kept;
    int64_t* const table = workspace_.tables[role];
    const int piece = piece_of(role, first_output, inner_stride);
    lane_multiple_ = std::lcm(piece, lane_multiple_);
    int entries = piece > inner_ ? outputs_ * inner_ / piece : outputs_;
    if (piece > inner_ && layout_.wrap == 1 && kept.rank > 1) {
      const Axis& lines = kept.axis[kept.rank - 2];
      if (modulo(divide(first_output, kept.last().size), lines.size) + entries <= lines.size) {
        pieces_[role] = {piece, nullptr, lines.stride[role]};
        return;
      }
    }
    pieces_[role] = {piece, table};
    workspace_.reader.forget_mask();
    if (list_) {
      for (int o = 0; o < outputs_; ++o) table[o] = kept.locate(list_[o])[role] - origin_[role];
    } else if (piece > inner_) {
      count_offsets(role, kept.rank - 1, divide(first_output, kept.last().size), entries, table);
    } else {
      count_offsets(role, kept.rank, first_output, entries, table);
    }
    if (piece < inner_) {
      for (int o = entries - 1; o >= 0; --o) {
        for (int i = inner_ - 1; i >= 0; --i) table[o * inner_ + i] = table[o] + i * inner_stride;
      }
      entries *= inner_;
    }
    for (int i = entries; i < layout_.wrap * entries; ++i)
      table[i] = table[i - entries] + axis_.stride[role];
  }

  // The offsets of `count` positions over the first `rank` kept axes, from that of `first`.
  void count_offsets(int role, int rank, int64_t first, int count, int64_t* to) const {
    const Axes& kept = problem_.plan.kept;
    if (rank == 0) return void(*to = 0);
    // Counting up the indices one by one spares a division for each position.
    int64_t digits[Axes::kCapacity], offset = 0;
    for (int d = rank - 1; d >= 0; --d) {
      digits[d] = modulo(first, kept.axis[d].size);
      first = divide(first, kept.axis[d].size);
    }
    const int64_t stride = kept.axis[rank - 1].stride[role];
    for (int64_t run; count > 0; count -= run, to += run) {
      run = std::min<int64_t>(count, kept.axis[rank - 1].size - digits[rank - 1]);
#pragma GCC unroll 4
      for (int i = 0; i < run; ++i) to[i] = offset + i * stride;
      offset -= std::exchange(digits[rank - 1], 0) * stride;
      for (int d = rank - 2; d >= 0; --d) {
        offset += kept.axis[d].stride[role];
        if (++digits[d] < kept.axis[d].size) break;
        offset -= kept.axis[d].stride[role] * std::exchange(digits[d], 0);
      }
    }
  }

  void fold(const Patch& patch, int64_t row, int first_lane, bool fresh) {
    panel_.fresh = fresh;
    panel_.position = row * layout_.inner;
    panel_.lane_positions =
        workspace_.lane_positions + (panel_.lane_positions_pitch ? first_lane : 0);
    tile_.fold(problem_.operands, patch, panel_, first_lane);
  }

  // Short rows go several to a fold, and a long one takes several folds.
  void fold_along(const Offsets& start, int64_t row, int64_t length) {
    const Offsets& output_stride = problem_.plan.kept.last().stride;
    const int64_t body = length & -int64_t{vector_};
    const auto fold_piece = [&](int output, int runs, int apart, int64_t at, int size) {
      const Patch patch{.origin = start + output_stride * output + axis_.stride * at,
                        .run_stride = output_stride * apart,
                        .stride = axis_.stride,
                        .runs = runs,
                        .length = size,
                        .along = true,
                        .ragged = at == body};
      panel_.state_pitch = apart;
      fold(patch, row + at, output * vector_, fresh_ && at == 0);
    };
    const bool may_stop = 2 * body > capacity_ && tile_.can_settle();
    int settled = 0;
    const auto fold_rows = [&](int output, int runs, int apart) {
      const int most = layout_.steps / runs * vector_;
      int stopped = 0;
      for (int64_t at = 0, size; at < body && stopped < runs; at += size) {
        size = std::min<int64_t>(may_stop && row + at == 0 ? kFirstLook : most, body - at);
        fold_piece(output, runs, apart, at, size);
        while (may_stop && stopped < runs &&
               tile_.count_settled((output + stopped * apart) * vector_, vector_) > 0) {
          ++stopped;
        }
      }
      settled += stopped;
    };
    const int per_stream = layout_.streams > 1 ? outputs_ / layout_.streams : 0;
    panel_.turn = layout_.turn;
    for (int output = 0; output < per_stream; ++output)
      fold_rows(output, layout_.streams, per_stream);
    panel_.turn = INT32_MAX;
    const int together = std::max<int64_t>(divide(capacity_, std::max<int64_t>(body, 1)), 1);
    for (int output = per_stream * layout_.streams; output < outputs_; output += together) {
      fold_rows(output, std::min(together, outputs_ - output), 1);
    }
    settled_ = settled == outputs_;
    if (body < length) fold_piece(0, outputs_, 1, body, length - body);
    fresh_ = false;
  }

  // If the first lane has not settled, there is no need to look at the others. Any lane can settle
  // the output that they all share.
  bool all_outputs_settled() const {
    if (layout_.streams > 1 && outputs_ == 1) return tile_.count_settled(0, vector_) > 0;
    return tile_.count_settled(0, 1) == 1 && tile_.count_settled(0, lanes_) == lanes_;
  }

  void fold_across(const Offsets& start, int64_t row, int64_t length) {
    const int wrap = layout_.wrap;
    const auto fold_steps = [&](int64_t step, int steps, int64_t apart, int lanes, bool ragged) {
      const int fitting = capacity_ / steps & -vector_;
      const int most = lanes <= fitting ? lanes : fitting / lane_multiple_ * lane_multiple_;
      for (int lane = 0; lane < lanes; lane += most) {
        Patch patch{
            .origin = start + axis_.stride * (step * wrap),
            .run_stride = axis_.stride * (apart * wrap),
            .stride = lane_stride_,
            .runs = steps,
            .length = std::min(most, lanes - lane),
            .ragged = ragged,
            .extent = apart > 1 || steps * wrap == axis_.size ? Patch::kComplete : Patch::kPartial};
        if (problem_.row_order) {
          patch.origin = origin_;
          patch.run_order = {problem_.row_order + row + step, size_t(length - step)};
        }
        for (int role = 0; role < kRoles; ++role) {
          Pieces& pieces = patch.pieces[role] = pieces_[role];
          if (lane == 0) continue;
          if (pieces.table) {
            pieces.table += lane / pieces.length;
          } else {
            patch.origin.of[role] +=
                pieces.length ? lane / pieces.length * pieces.pitch : lane * lane_stride_[role];
          }
        }
        fold(patch, row + step * wrap, lane, fresh_);
      }
      fresh_ = false;
    };
    const int64_t whole = divide(length, wrap), left = length - whole * wrap;
    // An odd distance keeps the streams in different sets of the caches.
    const int64_t per_stream =
        layout_.streams > 1 && whole >= layout_.streams ? (whole / layout_.streams - 1) | 1 : 0;
    for (int64_t step = 0; step < per_stream && !settled_; ++step) {
      fold_steps(step, layout_.streams, per_stream, lanes_, false);
      settled_ = all_outputs_settled();
    }
    for (int64_t step = per_stream * layout_.streams; step < whole && !settled_;
         step += layout_.steps) {
      fold_steps(step, std::min<int64_t>(layout_.steps, whole - step), 1, lanes_, false);
      if (row + (step + layout_.steps) * wrap < layout_.rows) settled_ = all_outputs_settled();
    }
    if (left && !settled_) fold_steps(whole, 1, 1, left * outputs_ * inner_, true);
  }

  const Problem& problem_;
  const Layout& layout_;
  Workspace& workspace_;
  const Axis& axis_;
  const int vector_, capacity_, outputs_, inner_, lanes_;
  const int32_t* const list_;  // if given, the outputs
  const Offsets origin_;
  Tile tile_;
  Panel panel_{};
  Offsets lane_stride_{};
  Pieces pieces_[kRoles] = {};
  int lane_multiple_ = vector_;  // at which a step may be cut
  bool fresh_ = true;
  bool settled_ = false;
};

}  // namespace

Folded fold_tile(const Problem& problem, const Kernel& kernel, const Layout& layout, Range outputs,
                 Range rows, Workspace& workspace) {
  return Traversal(problem, kernel, layout, outputs, workspace).run(rows);
}

bool reduce_tile(const Problem& problem, const Kernel& kernel, const Layout& layout, Range outputs,
                 Workspace& workspace, Undecided& undecided) {
  return Traversal(problem, kernel, layout, outputs, workspace).reduce_at_once(outputs, undecided);
}

}  // namespace jaxreduce::cpu
