// The states of one tile of outputs, and all that is done to them on one thread.
#pragma once

#include "cpu/dense/reader.h"
#include "cpu/runtime/float_environment.h"
#include "cpu/runtime/memory.h"

namespace jaxreduce::cpu {

template <class Call>
auto in_mode(FloatMode mode, Call call) {
  if (mode == FloatMode::kNearest) return call();
  const FloatEnvironment environment(mode == FloatMode::kUpward ? FloatEnvironment::kUpward
                                                                : FloatEnvironment::kFlushing);
  return call();
}

// A thread's working memory. Only the part in use is ever touched.
struct Workspace {
  explicit Workspace(const Staging& staging) : staging(staging), reader(staging) {}

  const Staging& staging;
  Reader reader;
  alignas(64) char states[2][kStateBytes];
  int64_t tables[kRoles][kMaxTileLanes];
  int32_t lane_positions[kMaxTileLanes];
  alignas(64) char first_results[kMaxTileLanes * 8];
};

// A bit for each output of a tile.
struct Undecided {
  uint16_t groups[kMaxTileLanes / 4];

  bool has(int output, int lanes) const {
    return groups[output >> __builtin_ctz(lanes)] >> (output & (lanes - 1)) & 1;
  }
};

class Tile {
 public:
  // Makes room for `lanes` states, which hold nothing until the first fold or clear.
  Tile(const Problem& problem, const Kernel& kernel, Workspace& workspace, int lanes);

  States states() const { return states_; }
  States at(States states, int64_t lane) const {
    return {states.data + lane * kernel_.word_bytes, states.plane};
  }

  void clear();

  // Folds a patch into the states from `first_lane` on. `panel` brings positions and freshness.
  // A kernel that has a first read and takes one operand must get all its terms in one fold.
  void fold(const Operand (&operands)[kRoles], const Patch& patch, Panel& panel, int first_lane);
  void fold(const Panel& panel, int first_lane);

  bool can_settle() const { return kernel_.count_settled; }
  // How many of some lanes no later term can change.
  int count_settled(int first_lane, int lanes) const;

  // Merges lanes [wrap][outputs][inner] into lanes [outputs].
  void collapse(int wrap, int outputs, int inner);

  void merge(States from, int count);
  void copy(States from, States to, int count) const;

  // Sets the states to several parts, merged in order. `write(part, to)` brings each.
  template <class Write>
  void merge_parts(int64_t parts, Write write) {
    for (int64_t part = 0; part < parts; ++part) {
      const States to = part == 0 ? states_ : spare(lanes_);
      kernel_.clear(at(to, (groups(lanes_) - 1) * workspace_.staging.lanes), 1);
      write(part, to);
      if (part > 0) merge(to, lanes_);
    }
  }

  // The same from the packed form of a StateExchange.
  void unpack(const char* first, int64_t pitch, int64_t parts, int64_t part_pitch);

  // Adds `initial` and writes the results, or else the states of a kPartial problem. Returns
  // whether any output is undecided.
  bool finish(Range outputs, Undecided& undecided);

  // As `finish`, but it folds one complete patch itself, and keeps no states in memory.
  bool reduce(const Patch& patch, Range outputs, Undecided& undecided);

 private:
  int groups(int64_t lanes) const { return workspace_.staging.groups(lanes); }
  int words() const { return kernel_.state_bytes / (kernel_.word_bytes == 4 ? 4 : 8); }
  States spare(int lanes) const;
  Panel with_first_read(Panel panel);
  void merge_lanes(States into, States from, int64_t count);
  void pack(char* to, int64_t pitch, int count) const;
  void fold_initial(Range outputs);
  template <class Write>
  bool write_results(Range outputs, Undecided& undecided, Write write);

  const Problem& problem_;
  const Kernel& kernel_;
  Workspace& workspace_;
  int lanes_;
  States states_;
};

}  // namespace jaxreduce::cpu
