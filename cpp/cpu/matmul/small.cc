#include "cpu/matmul/small.h"

#include <algorithm>
#include <cstring>

#include "cpu/dense/driver.h"
#include "cpu/dense/tile.h"
#include "cpu/runtime/counters.h"

namespace jaxreduce::cpu {
namespace {

// The most outputs of one product, and the most elements of one operand that it spans.
constexpr int kMaxOutputs = 64, kMaxSpan = 128;
// Waking a thread takes as long as this many multiplications.
constexpr int64_t kTaskProducts = 1 << 16;

// The first kept axis counts the products.
class SmallProducts {
 public:
  SmallProducts(const Problem& dots, const Kernel& kernel, const Staging& staging)
      : dots_(dots),
        kernel_(kernel),
        staging_(staging),
        each_(dots.plan.kept.axis[0]),
        along_(dots.plan.reduced.last()),
        outputs_(dots.plan.kept.count / each_.size),
        spans_(dots.plan.kept.locate(outputs_ - 1) + along_.stride * (along_.size - 1) +
               Offsets{{1, 1}}) {}

  bool apply() const { return outputs_ <= kMaxOutputs && widest() <= kMaxSpan; }

  void run(Threads& threads) const {
    const int64_t fitting =
        std::min({kTileBytes / size_of(kernel_.input) / widest(), kMaxTileLanes / outputs_});
    const int64_t together = fitting & -staging_.lanes;
    const int64_t per_task = round_up(ceil_div(kTaskProducts, outputs_ * along_.size), together);
    const int64_t tasks = ceil_div(each_.size, per_task);
    counters.tasks += tasks > 1 ? tasks : 0;
    threads.run(tasks, [&](int64_t task) {
      const OffStack<Workspace> workspace(staging_);
      const int64_t end = std::min((task + 1) * per_task, each_.size);
      Stream elements[2];
      for (int64_t first = task * per_task; first < end; first += together) {
        const int count = std::min(together, end - first);
        for (const int role : {kFirst, kSecond}) {
          // An operand that they all share stays in its tile.
          if (!elements[role].data || each_.stride[role] != 0)
            elements[role] = read(role, first, count, *workspace);
        }
        run_some(elements, first, count, *workspace);
      }
    });
  }

 private:
  int64_t widest() const { return std::max(spans_[kFirst], spans_[kSecond]); }

  // A step for each element that a product spans.
  Stream read(int role, int64_t first, int count, Workspace& workspace) const {
    const Patch patch{.origin = each_.stride * first,
                      .run_stride = {{1, 1}},
                      .stride = each_.stride,
                      .runs = int(spans_[role]),
                      .length = count,
                      .extent = Patch::kComplete};
    return workspace.reader.read_operand(dots_.operands[role], role, patch, kernel_.input);
  }

  // The states, and then the values, lie as [output][product].
  void run_some(const Stream (&elements)[2], int64_t first, int count, Workspace& workspace) const {
    const int pitch = staging_.padded(count), lanes = outputs_ * pitch;
    const Tile tile(dots_, kernel_, workspace, lanes);
    Panel panel{
        .streams = {}, .steps = int(along_.size), .groups = staging_.groups(count), .fresh = true};
    in_mode(kernel_.mode, [&] {
      for (int output = 0; output < outputs_; ++output) {
        const Offsets start = dots_.plan.kept.locate(output);
        for (const int role : {kFirst, kSecond}) {
          Stream& terms = panel.streams[role] = elements[role];
          terms.data += start[role] * terms.step_bytes;
          terms.step_bytes *= along_.stride[role];
        }
        kernel_.fold(tile.at(tile.states(), output * pitch), panel, dots_.options);
      }
    });
    Undecided undecided;
    char* const values = workspace.first_results;
    const bool any =
        kernel_.finish(tile.states(), dots_.options, {{values}, 1, lanes, undecided.groups});
    write(values, pitch, first, count, tile.states().data);
    if (any) redo(undecided, pitch, first, count);
  }

  void write(const char* values, int pitch, int64_t first, int count, char* spare) const {
    const ResultBuffer result = dots_.results[0];
    if (result.dtype != kernel_.output) {
      staging_.store(values, kernel_.output, spare, result.dtype, outputs_ * pitch);
      values = spare;
    }
    visit_size(size_of(result.dtype), [=, outputs = int(outputs_)]<class Bits>(Tag<Bits>) {
      // Several outputs at a time, so that their stores share a line of the cache.
      int output = 0;
      const auto move = [&]<int kTogether>() JR_LAMBDA {
        for (; output + kTogether <= outputs; output += kTogether) {
          const char* from = values + output * pitch * sizeof(Bits);
          char* to = result.data + (first * outputs + output) * sizeof(Bits);
#pragma GCC unroll 2
          for (int i = 0; i < count; ++i, from += sizeof(Bits), to += outputs * sizeof(Bits)) {
#pragma GCC unroll 4
            for (int k = 0; k < kTogether; ++k)
              std::memcpy(to + k * sizeof(Bits), from + k * pitch * sizeof(Bits), sizeof(Bits));
          }
        }
      };
      move.template operator()<3>(), move.template operator()<2>(), move.template operator()<1>();
    });
  }

  // From the first product with an undecided output to the last.
  void redo(const Undecided& undecided, int pitch, int64_t first, int count) const {
    Range range{count, 0};
    for (int output = 0; output < outputs_; ++output) {
      for (int64_t i = 0; i < count; ++i) {
        if (undecided.has(output * pitch + i, staging_.lanes))
          range = {std::min(range.begin, i), std::max(range.end, i + 1)};
      }
    }
    OneThread alone;
    run_outputs(dots_, kernel_, staging_,
                {(first + range.begin) * outputs_, (first + range.end) * outputs_}, alone);
  }

  const Problem& dots_;
  const Kernel& kernel_;
  const Staging& staging_;
  const Axis &each_, &along_;
  const int64_t outputs_;
  const Offsets spans_;
};

}  // namespace

bool run_small_products(const Problem& dots, const Kernel& kernel, const Staging& staging,
                        Threads& threads) {
  const Plan& plan = dots.plan;
  if (dots.stage != Stage::kWhole || dots.operands[kMask].data || plan.kept.rank < 2 ||
      plan.kept.axis[0].size < staging.lanes || plan.reduced.rank > 1 || plan.reduced.count == 0) {
    return false;
  }
  const SmallProducts products(dots, kernel, staging);
  if (!products.apply()) return false;
  counters.calls.fetch_add(1, std::memory_order_relaxed);
  ++counters.small;
  prefer_huge_results(dots, plan.kept.count);
  products.run(threads);
  return true;
}

}  // namespace jaxreduce::cpu
