#include "cpu/dense/tile.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace jaxreduce::cpu {

Tile::Tile(const Problem& problem, const Kernel& kernel, Workspace& workspace, int lanes)
    : problem_(problem), kernel_(kernel), workspace_(workspace), lanes_(lanes), states_{} {
  states_ = spare(lanes);
}

// Spare states, in whichever of the two buffers does not hold the live ones.
States Tile::spare(int lanes) const {
  return {workspace_.states[states_.data == workspace_.states[0]],
          ptrdiff_t{groups(lanes) + 1} * workspace_.staging.lanes * kernel_.word_bytes};
}

void Tile::clear() { kernel_.clear(states_, groups(lanes_)); }

void Tile::fold(const Operand (&operands)[kRoles], const Patch& patch, Panel& panel,
                int first_lane) {
  workspace_.reader.read(operands, patch, kernel_, problem_.options.truth, panel);
  fold(panel, first_lane);
}

void Tile::fold(const Panel& panel, int first_lane) {
  const auto fold_panel = [&](const Panel& whole) {
    in_mode(kernel_.mode, [&] { kernel_.fold(at(states_, first_lane), whole, problem_.options); });
  };
  kernel_.first_read&& kernel_.operands == 1 ? fold_panel(with_first_read(panel))
                                             : fold_panel(panel);
}

Panel Tile::with_first_read(Panel panel) {
  const Kernel& first = *static_cast<const Kernel*>(kernel_.first_read);
  const int lanes = workspace_.staging.lanes;
  const States states = spare(panel.groups * lanes);
  in_mode(first.mode, [&] { first.fold(states, panel, problem_.options); });
  first.finish(states, problem_.options,
               {{workspace_.first_results}, 1, panel.groups * lanes, nullptr});
  panel.streams[kSecond] = {workspace_.first_results, 0, lanes * size_of(first.output)};
  return panel;
}

void Tile::merge_lanes(States into, States from, int64_t count) {
  in_mode(kernel_.mode, [&] { kernel_.merge(into, from, groups(count)); });
}

void Tile::merge(States from, int count) { merge_lanes(states_, from, count); }

int Tile::count_settled(int first_lane, int lanes) const {
  return kernel_.count_settled
             ? kernel_.count_settled(at(states_, first_lane), lanes, problem_.options)
             : 0;
}

void Tile::collapse(int wrap, int outputs, int inner) {
  int slots = wrap * inner;
  if (slots == 1) return;
  // The merges and the transposition read a little past the last lane.
  kernel_.clear(at(states_, groups(lanes_) * workspace_.staging.lanes), 1);

  // Halving works in place if each slot's outputs are neighbours and no slot is ever left over.
  int pitch = outputs;
  if ((inner > 1 && outputs > 1) || !std::has_single_bit(unsigned(slots))) {
    pitch = groups(outputs) * workspace_.staging.lanes;
    const int bytes = kernel_.word_bytes;
    const States regrouped = spare(slots * pitch);
    for (int w = 0; w < wrap; ++w) {
      const States from = at(states_, w * outputs * inner), to = at(regrouped, w * inner * pitch);
      for (int word = 0; word < words(); ++word) {
        workspace_.staging.transpose({from.data + word * from.plane, inner * bytes, outputs, inner},
                                     bytes, to.data + word * to.plane, pitch * bytes);
      }
    }
    states_ = regrouped;
  }
  in_mode(kernel_.mode, [&] {
    for (; slots > 1; slots -= slots / 2) {
      kernel_.merge(states_, at(states_, (slots - slots / 2) * pitch), groups(slots / 2 * pitch));
    }
  });
}

void Tile::copy(States from, States to, int count) const {
  for (int word = 0; word < words(); ++word) {
    std::memcpy(to.data + word * to.plane, from.data + word * from.plane,
                groups(count) * workspace_.staging.lanes * kernel_.word_bytes);
  }
}

namespace {

template <int kBytes>
void copy_words(const char* from, ptrdiff_t from_pitch, char* to, ptrdiff_t to_pitch, int count) {
#pragma GCC unroll 4
  for (int i = 0; i < count; ++i) std::memcpy(to + i * to_pitch, from + i * from_pitch, kBytes);
}

}  // namespace

void Tile::pack(char* to, int64_t pitch, int count) const {
  const int bytes = kernel_.word_bytes;
  if (pitch > kernel_.state_bytes) std::memset(to, 0, count * pitch);
  for (int word = 0; word < words(); ++word) {
    (bytes == 4 ? copy_words<4> : copy_words<8>)(states_.data + word * states_.plane, bytes,
                                                 to + word * bytes, pitch, count);
  }
}

void Tile::unpack(const char* first, int64_t pitch, int64_t parts, int64_t part_pitch) {
  const int bytes = kernel_.word_bytes;
  merge_parts(parts, [&](int64_t part, States to) {
    const char* const from = first + part * part_pitch;
    // A transposition reads past the end of a state. For the last ones, that would leave the
    // buffer.
    const int most = std::max(lanes_ - 2, 0);
    workspace_.staging.transpose({from, pitch, most, words()}, bytes, to.data, to.plane);
    for (int word = 0; word < words(); ++word) {
      (bytes == 4 ? copy_words<4> : copy_words<8>)(from + most * pitch + word * bytes, pitch,
                                                   at(to, most).data + word * to.plane, bytes,
                                                   lanes_ - most);
    }
  });
}

void Tile::fold_initial(Range outputs) {
  const Operand& initial = problem_.initial;
  // A pair's second part follows its first.
  Patch patch{.origin = {{0, 1, 0}},
              .run_stride = {},
              .stride = {},
              .runs = 1,
              .length = int(outputs.size())};
  if (initial.size > kernel_.operands) {
    int64_t* table = workspace_.tables[kFirst];
    int64_t offset = problem_.initial_offset(outputs.begin);
    for (int i = 0; i < patch.length; ++i) {
      table[i] = offset;
      offset += kernel_.operands;
      if (offset == initial.size) offset = 0;
    }
    patch.pieces[kFirst] = patch.pieces[kSecond] = {1, table};
  }
  Panel panel;
  fold({initial, initial, {}}, patch, panel, 0);
}

// Results go straight to their buffers if they have the kernel's type and fill whole vectors.
template <class Write>
bool Tile::write_results(Range outputs, Undecided& undecided, Write write) {
  const int count = outputs.size(), lanes = workspace_.staging.lanes;
  const int bytes = size_of(kernel_.output);
  char* const staged = spare(0).data;
  char* results[Problem::kMaxResults];
  Targets targets{{}, problem_.result_count, count, undecided.groups};
  for (int k = 0; k < problem_.result_count; ++k) {
    const ResultBuffer& result = problem_.results[k];
    results[k] = result.data + outputs.begin * size_of(result.dtype);
    const bool direct = size_of(result.dtype) == bytes && (count & (lanes - 1)) == 0;
    targets.outputs[k] = direct ? results[k] : staged + k * groups(count) * lanes * bytes;
  }
  const bool any_undecided = write(targets);
  for (int k = 0; k < problem_.result_count; ++k) {
    if (targets.outputs[k] == results[k]) continue;
    workspace_.staging.store(targets.outputs[k], kernel_.output, results[k],
                             problem_.results[k].dtype, count);
  }
  return any_undecided;
}

bool Tile::finish(Range outputs, Undecided& undecided) {
  if (problem_.stage == Stage::kPartial) {
    const StateExchange& exchange = problem_.exchange;
    pack(exchange.states + (outputs.begin - exchange.first) * exchange.pitch, exchange.pitch,
         outputs.size());
    return false;
  }
  if (problem_.initial.data) fold_initial(outputs);
  return write_results(outputs, undecided, [&](const Targets& targets) {
    return kernel_.finish(states_, problem_.options, targets);
  });
}

bool Tile::reduce(const Patch& patch, Range outputs, Undecided& undecided) {
  Panel panel;
  panel.skip_nan = problem_.skip_nan;
  panel.position_step = 1;
  workspace_.reader.read(problem_.operands, patch, kernel_, problem_.options.truth, panel);
  return write_results(outputs, undecided, [&](const Targets& targets) {
    return in_mode(kernel_.mode, [&] { return kernel_.reduce(panel, problem_.options, targets); });
  });
}

}  // namespace jaxreduce::cpu
