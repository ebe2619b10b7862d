#include "cpu/dense/layout.h"

#include <algorithm>
#include <numeric>

#include "cpu/dense/tuning.h"

namespace jaxreduce::cpu {
namespace {

// From this many vectors on, merging a row's lanes costs less than transposing it.
constexpr int kLongRowVectors = 8;
// The same for an accumulator, whose states are long.
constexpr int kTermsPerStateByte = 12;
// Tiles of rows are small enough to be in the second-level cache when the slow path reads them
// again.
constexpr int kRowTileElements = 1 << 16;
// Short rows are transposed, folded and finished in the first-level cache.
constexpr int kShortRowTile = 512;
// The most rows of wide columns that are read side by side.
constexpr int kMaxRowsTogether = 32;
// Gathering this many terms costs as much as the calls around a tile, a fold, and a tile that is
// reduced at once.
constexpr int kTileCost = 256, kFoldCost = 128, kAtOnceCost = 64;
// The same, where a tile copies whole lines of outputs of up to kLongestPiece.
constexpr int kPieceCost = 1024, kLongestPiece = 256;
// Waking a thread takes as long as reading this much.
constexpr int64_t kTaskBytes = 256 << 10;
// Enough tasks to balance a large machine.
constexpr int64_t kEnoughTasks = 128;

int floor_to(int64_t x, int multiple) {
  return std::max<int64_t>(divide(x, multiple), 1) * multiple;
}

class LayoutChooser {
 public:
  LayoutChooser(const Problem& problem, const Kernel& kernel, int lanes)
      : problem_(problem), plan_(problem.plan), kernel_(kernel), lanes_(lanes) {}

  Layout choose() {
    const bool rows = plan_.innermost_reduced;
    if (problem_.exchange.list) return listed();
    if (rows && can_interleave()) return interleaved();
    if (rows && streams_rows && can_stream_across() && bytes_ * row_ >= kStreams * kStreamBytes)
      return one_row();
    if (rows && rows_are_long()) return long_rows();

    const bool few = has_few_terms();
    const bool small_blocks = has_pieces() && line_is_small(few) && plan_.kept.count >= 4 * lanes_;
    if (!rows && !small_blocks && !(few && columns_ >= lanes_ / 2)) layout_.wrap = rows_to_wrap();
    if (layout_.wrap > 1) return across(LayoutKind::kFewColumns);

    // Where a line of outputs is too small to pay for its calls, a tile gathers from several.
    if (columns_ < lanes_ / 2 || line_is_small(few)) {
      layout_.line = std::max<int64_t>(plan_.kept.count, 1);
    }
    if (few && (!rows || layout_.line == columns_)) return few_terms();
    return rows ? short_rows() : across(LayoutKind::kColumns);
  }

 private:
  bool can_interleave() const {
    return plan_.reduced.rank > 1 && plan_.reduced.count >= 16 * row_ &&
           row_ < kLongRowVectors * lanes_ && row_ * lanes_ <= capacity_;
  }

  bool rows_are_long() const {
    const bool accumulates = problem_.stage == Stage::kPartial && kernel_.adds_in_fixed_point();
    if (accumulates && columns_ >= lanes_) return row_ >= kTermsPerStateByte * kernel_.state_bytes;
    return row_ >= kLongRowVectors * lanes_ || (row_ >= lanes_ && columns_ < lanes_ / 2);
  }

  bool has_few_terms() const {
    return can_reduce_at_once(problem_, kernel_) && !problem_.row_order &&
           plan_.reduced.rank == 1 && row_ > 0 &&
           row_ <= (plan_.innermost_reduced ? kMaxStepsAtOnce : kMaxRowsTogether);
  }

  bool has_pieces() const { return plan_.kept.rank > 1 && plan_.kept.last().stride[kFirst] == 1; }

  bool line_is_small(bool few_terms) const {
    if (has_pieces()) return columns_ * row_ < kPieceCost && columns_ <= kLongestPiece;
    return few_terms ? columns_ * row_ < kAtOnceCost
                     : columns_ * layout_.rows < kTileCost || columns_ * row_ < kFoldCost;
  }

  // Narrow elements are bound by arithmetic.
  bool waits_for_memory() const {
    return bytes_ * plan_.kept.count * plan_.reduced.count >= kUncachedBytes && bytes_ >= 4 &&
           !kernel_.adds_in_fixed_point() && !problem_.row_order && !problem_.exchange.list;
  }

  // A search for the first position stops early only if it meets the terms in order.
  bool can_stream_across() const {
    return waits_for_memory() && kernel_.min_block <= kStreams && !kernel_.positional;
  }

  bool reads_in_place() const {
    return kernel_.operands == 1 && !problem_.operands[kMask].data &&
           is_stored_as(problem_.operands[kFirst].dtype, kernel_.input) &&
           plan_.reduced.last().stride[kFirst] == 1;
  }

  bool rows_follow_each_other() const {
    const Offsets &down = plan_.reduced.last().stride, across = plan_.kept.last().stride * columns_;
    return std::ranges::equal(down.of, across.of);
  }

  int64_t axis_size() const { return plan_.reduced.axis[layout_.axis].size; }

  // How many rows fill whole vectors side by side, or 1 if that does not pay.
  int rows_to_wrap() const {
    const int64_t width = columns_ * layout_.inner;
    if (problem_.row_order || width >= 16 * lanes_) return 1;
    const int wrap = lanes_ / std::gcd<int64_t>(width, lanes_);
    // Regrouping pads the outputs of each of an interleaved tile's slots to whole vectors.
    const int64_t needed =
        wrap * (layout_.inner > 1 ? layout_.inner * round_up(columns_, lanes_) : width);
    return needed <= capacity_ && axis_size() >= (width < lanes_ ? 2 : 8) * wrap ? wrap : 1;
  }

  // Listed outputs are not neighbours, so no layout that loads neighbours will do.
  Layout listed() {
    if (!plan_.innermost_reduced || row_ < lanes_) {
      layout_.line = problem_.exchange.count;
      return across(LayoutKind::kColumns);
    }
    long_rows();
    layout_.line = layout_.tile = 1;
    return layout_;
  }

  Layout long_rows() {
    layout_.kind = LayoutKind::kLongRows;
    // The states of several rows are merged by transposing them, a square of lanes at a time.
    const int most = std::max(capacity_ / (lanes_ * lanes_) * lanes_, 1);
    layout_.tile = std::clamp<int64_t>(divide(kRowTileElements, row_), 1, most);
    if (streams_rows && waits_for_memory() && 2 * kStreams * row_ >= tile_elements_) {
      layout_.streams = kStreams;
      layout_.turn = std::max(kTurnBytes / (bytes_ * lanes_), kernel_.min_block);
      layout_.tile = std::min<int64_t>(kStreams * ceil_div(kStreamBytes, bytes_ * row_), most);
    }
    if (layout_.tile > lanes_) layout_.tile = floor_to(layout_.tile, lanes_);
    // A long state is copied for each fold, so terms that need no tile come in longer stretches.
    layout_.steps =
        tile_elements_ / lanes_ * (kernel_.adds_in_fixed_point() && reads_in_place() ? 16 : 1);
    return layout_;
  }

  // A very long row is a single column, so that each step can come from another stream.
  Layout one_row() {
    layout_.kind = LayoutKind::kFewColumns;
    layout_.tile = 1;
    layout_.wrap = lanes_;
    stream_across();
    return layout_;
  }

  // Widens a step of whole rows, and takes each step of a fold from a stream of its own.
  void stream_across() {
    const int width = std::min<int64_t>(layout_.tile, layout_.line) * layout_.inner;
    const int most = std::min(kStepBytes / bytes_, capacity_);
    while (2 * layout_.wrap * width <= most) layout_.wrap *= 2;
    layout_.steps = layout_.streams = kStreams;
  }

  Layout short_rows() {
    layout_.kind = LayoutKind::kShortRows;
    layout_.steps = std::clamp<int64_t>(row_, 1, tile_elements_ / lanes_);
    layout_.tile =
        std::min({floor_to(tile_elements_ / layout_.steps, lanes_), kShortRowTile, capacity_});
    return layout_;
  }

  Layout few_terms() {
    layout_.kind = LayoutKind::kFewTerms;
    layout_.tile = std::min(floor_to(tile_elements_ / row_, lanes_), kMaxTileLanes);
    take_whole_lines();
    return layout_;
  }

  // A tile that gathers from several lines takes whole ones, and so few that one fold takes all
  // their rows.
  void take_whole_lines() {
    if (layout_.line == columns_ || !has_pieces()) return;
    const int64_t fitting = tile_elements_ / std::clamp<int64_t>(axis_size(), 1, kMaxRowsTogether);
    const int most = std::min(layout_.tile, floor_to(fitting, lanes_));
    const int64_t in_vectors = std::lcm<int64_t>(columns_, lanes_);
    if (columns_ <= most) layout_.tile = floor_to(most, in_vectors <= most ? in_vectors : columns_);
  }

  Layout interleaved() {
    layout_.inner = row_;
    layout_.rows /= row_;
    layout_.axis -= 1;
    layout_.wrap = rows_to_wrap();
    return across(LayoutKind::kInterleaved);
  }

  // The kinds whose steps load neighbouring lanes as they lie.
  Layout across(LayoutKind kind) {
    layout_.kind = kind;
    layout_.tile = layout_.wrap > 1 ? columns_ : floor_to(capacity_ / layout_.inner, lanes_);
    if (layout_.wrap == 1 && !problem_.exchange.list) take_whole_lines();
    // Narrow tiles take more rows at a time. More rows of wide ones would overflow the TLB.
    const int64_t tile_lanes =
        std::min<int64_t>(layout_.tile, layout_.line) * layout_.inner * layout_.wrap;
    layout_.steps =
        std::max<int64_t>(tile_elements_ / round_up(tile_lanes, lanes_), kernel_.min_block);
    if (axis_size() <= kMaxRowsTogether) layout_.steps = std::max<int>(layout_.steps, axis_size());
    const bool whole_rows =
        layout_.line == columns_ && layout_.tile >= columns_ && layout_.inner == 1;
    if (whole_rows && can_stream_across() && (layout_.wrap > 1 || rows_follow_each_other()) &&
        bytes_ * columns_ * axis_size() >= kStreams * kLeastStreamBytes) {
      layout_.tile = columns_;
      stream_across();
    }
    return layout_;
  }

  const Problem& problem_;
  const Plan& plan_;
  const Kernel& kernel_;
  const int lanes_;
  const int capacity_ = lane_capacity(kernel_, lanes_);
  const int bytes_ = size_of(problem_.operands[kFirst].dtype);
  const int tile_elements_ = kTileBytes / size_of(kernel_.input);
  const int64_t row_ = plan_.reduced.last().size, columns_ = plan_.kept.last().size;
  Layout layout_{.axis = plan_.reduced.rank - 1, .rows = plan_.reduced.count, .line = columns_};
};

}  // namespace

int lane_capacity(const Kernel& kernel, int lanes) {
  return std::min(floor_to(kStateBytes / kernel.state_bytes - lanes, lanes), kMaxTileLanes);
}

bool can_reduce_at_once(const Problem& problem, const Kernel& kernel) {
  return kernel.reduce && problem.stage == Stage::kWhole && !problem.initial.data;
}

Layout choose_layout(const Problem& problem, const Kernel& kernel, int lanes) {
  return LayoutChooser(problem, kernel, lanes).choose();
}

Tiling::Tiling(const Layout& layout, Range outputs)
    : outputs_(outputs),
      line_(layout.line),
      tile_(layout.tile),
      per_line_(ceil_div(line_, tile_)),
      first_(tile_of(outputs.begin)),
      end_(tile_of(outputs.end - 1) + 1) {}

int64_t Tiling::tile_of(int64_t output) const {
  return divide(output, line_) * per_line_ + divide(modulo(output, line_), tile_);
}

Range Tiling::operator[](int64_t index) const {
  const int64_t line = divide(first_ + index, per_line_), line_start = line * line_;
  const int64_t begin = line_start + (first_ + index - line * per_line_) * tile_;
  return {std::max(begin, outputs_.begin),
          std::min({begin + tile_, line_start + line_, outputs_.end})};
}

Schedule choose_schedule(const Layout& layout, int64_t tiles, int64_t outputs, int element_bytes,
                         int64_t tile_state_bytes) {
  // Finishing an output costs about as much as reading a few terms.
  const int64_t bytes = outputs * (layout.rows * layout.inner + 2) * element_bytes;
  if (bytes < 2 * kTaskBytes) return {1, tiles, layout.rows};
  const int64_t tile_bytes = bytes / tiles;
  const int64_t affordable = (bytes / 256 + (256 << 10)) / (tiles * tile_state_bytes);
  const int64_t splits = std::min({kEnoughTasks / tiles, tile_bytes / kTaskBytes, affordable});
  if (splits <= 1) {
    const int64_t task_bytes = std::max(kTaskBytes, bytes / (4 * kEnoughTasks));
    return {1, ceil_div(task_bytes, tile_bytes), layout.rows};
  }
  const int64_t granule = layout.along() ? 1024 : 64 * layout.wrap;
  const int64_t rows = round_up(ceil_div(layout.rows, splits), granule);
  return {ceil_div(layout.rows, rows), 1, rows};
}

}  // namespace jaxreduce::cpu
