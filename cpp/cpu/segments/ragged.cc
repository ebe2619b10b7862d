#include "cpu/segments/ragged.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>

namespace jaxreduce::cpu {
namespace {

// A transposition reads a whole run of the longest length from each lane, and a little more.
constexpr int kSlack = kShortSegment + 2 * kMaxLanes;

constexpr auto kOnesThenZeros = [] {
  std::array<int32_t, kShortSegment + kSlack> mask{};
  std::fill_n(mask.begin(), kShortSegment, 1);
  return mask;
}();

// A few vectors of lanes share the length of their longest run.
constexpr int kTogether = 2 * kMaxLanes;

// Room for elements of 8 bytes.
struct Buffers {
  alignas(64) char gathered[kRaggedTerms * 8];
  alignas(64) char terms[2][(kRaggedTerms + kSlack) * 8];
  alignas(64) char tiles[kRoles][kShortSegment * kTogether * 8];
};

// Converts one operand's terms into `buffers.terms`, output after output.
void line_up(const Problem& columns, const Grouping& grouping, Range segments, int role, DType type,
             const Staging& staging, Buffers& buffers) {
  char *const gathered = buffers.gathered, *const to = buffers.terms[role];
  const Operand& operand = columns.operands[role];
  const uint32_t *const starts = grouping.starts.get(), *const order = grouping.order.get();
  const int64_t width = columns.plan.kept.count,
                row_stride = columns.plan.reduced.last().stride[role];
  const int bytes = size_of(operand.dtype);
  const int count = (starts[segments.end] - starts[segments.begin]) * width;
  Runs terms{operand.data + int64_t{starts[segments.begin]} * bytes, 0, 1, count, 4096};
  if (order || row_stride != 1) {
    visit_size(bytes, [&]<class Bits>(Tag<Bits>) {
      Bits* next = reinterpret_cast<Bits*>(gathered);
      for (int64_t s = segments.begin; s < segments.end; ++s) {
        for (int64_t column = 0; column < width; ++column) {
          const Bits* const top =
              reinterpret_cast<const Bits*>(operand.data) + columns.plan.kept.locate(column)[role];
          for (int64_t place = starts[s]; place < starts[s + 1]; ++place)
            *next++ = top[(order ? order[place] : place) * row_stride];
        }
      }
    });
    terms = {gathered, 0, 1, count};
  }
  staging.convert(terms, operand.dtype, to, type, columns.options.truth);
  std::memset(to + count * size_of(type), 0, kSlack * size_of(type));
}

}  // namespace

void fold_ragged(const Problem& columns, const Grouping& grouping, Range segments,
                 const Kernel& kernel, const Staging& staging, Tile& tile, Panel& panel) {
  const int width = columns.plan.kept.count, lanes = staging.lanes, bytes = size_of(kernel.input);
  const OffStack<Buffers> buffers;
  for (int role = 0; role < kernel.operands; ++role) {
    line_up(columns, grouping, segments, role, kernel.input, staging, *buffers);
  }
  // Where each lane's run starts, in `terms` and in kOnesThenZeros.
  int32_t term_starts[kRaggedOutputs], mask_starts[kRaggedOutputs];
  const uint32_t* const starts = grouping.starts.get() + segments.begin;
  const int outputs = segments.size() * width;
  for (int column = 0; column < width; ++column) {
    for (int s = 0, output = column; output < outputs; ++s, output += width) {
      const int length = starts[s + 1] - starts[s];
      term_starts[output] = (starts[s] - starts[0]) * width + column * length;
      mask_starts[output] = kShortSegment - length;
    }
  }

  panel.fresh = true;
  for (int first = 0; first < outputs; first += kTogether) {
    const int count = std::min(kTogether, outputs - first);
    panel.steps =
        kShortSegment - std::reduce(mask_starts + first, mask_starts + first + count, kShortSegment,
                                    [](int32_t a, int32_t b) { return std::min(a, b); });
    panel.groups = staging.groups(count);
    const auto transpose = [&](int role, const void* data, const int32_t* starts, int size) {
      staging.transpose(
          {static_cast<const char*>(data), size, count, panel.steps, 0, starts + first}, size,
          buffers->tiles[role], kTogether * size);
      panel.streams[role] = {buffers->tiles[role], kTogether * size, lanes * size};
    };
    for (int role = 0; role < kernel.operands; ++role)
      transpose(role, buffers->terms[role], term_starts, bytes);
    transpose(kMask, kOnesThenZeros.data(), mask_starts, 4);
    tile.fold(panel, first);
  }
}

}  // namespace jaxreduce::cpu
