// The vector loops around one family of reducers. Compiled for each family and instruction set.
#include JR_FAMILY_HEADER

#include "cpu/runtime/kernel.h"
#include "cpu/vector/float_mode.h"
#include "cpu/vector/loads.h"
#include "cpu/vector/transposer.h"
#include "reducers/block.h"

namespace jaxreduce::inline JR_TARGET {

extern const cpu::Staging kStaging;

namespace {

using cpu::Panel;
using cpu::States;
using cpu::Stream;
using cpu::Targets;

template <class T, class Stored, int kOperands, bool kIsGuarded>
class Block : public BlockReading<Block<T, Stored, kOperands, kIsGuarded>, T> {
 public:
  static constexpr bool kGuarded = kIsGuarded;

  // The turn of a group that starts at step `first`.
  JR_INLINE Block(const Panel& panel, int group, int first = 0)
      : tested_bits_(panel.skip_nan ? ~UintOf<T>{0} : 0),
        size_(lesser_of(panel.steps - first, panel.turn)),
        position_(panel.position + first * panel.position_step),
        position_step_(panel.position_step),
        lane_positions_(panel.lane_positions + group * panel.lane_positions_pitch) {
    for_each_role([&](int role) JR_LAMBDA {
      const Stream& stream = panel.streams[role];
      data_[role] = stream.data + group * stream.group_bytes + first * stream.step_bytes;
      step_[role] = stream.step_bytes;
      prefetch_[role] = stream.prefetch_bytes;
    });
  }

  JR_INLINE int size() const { return size_; }

  JR_INLINE Lanes<T> raw(int i, int role = kFirst) const {
    return role == kFirst ? cast<T>(load_lanes<Stored>(at(i, role))) : Lanes<T>::load(at(i, role));
  }

  JR_INLINE MaskOf<T> valid(int i) const {
    if constexpr (kGuarded) {
      const auto kept = cast<IntOf<T>>(I32::load(at(i, kMask))) != 0;
      const Lanes<T> tested = reinterpret<T>(bits_of(raw(i)) & tested_bits_);
      return kIsFloat<T> ? kept & (tested == tested) : kept;
    } else {
      return Lanes<IntOf<T>>(0) == 0;
    }
  }

  JR_INLINE F64 wide(int i, Lanes<T> fill, int role = kFirst) const {
    if constexpr (!kGuarded && std::is_same_v<Stored, float>) {
      return load_as_doubles(at(i, role));
    } else {
      return cast<double>(this->get(i, fill, role));
    }
  }

  JR_INLINE I64 position(I64 i) const {
    return i * position_step_ + position_ + cast<int64_t>(I32::load(lane_positions_));
  }

  template <class Visit>
  JR_INLINE void peek_each(Visit visit) const {
    for (int i = 0; i < size_; ++i) visit(i);
  }

  template <class Visit>
  JR_INLINE void peek_pairs(Visit visit) const {
    for (int i = 0; i < (size_ + 1) / 2; ++i) visit(i, i + size_ / 2);
  }

  template <class Visit>
  JR_INLINE void visit_each(Visit visit) const {
#pragma GCC unroll 2
    for (int i = 0; i < size_; ++i) {
      for (int role = 0; role < kOperands; ++role) {
        for (size_t line = 0; line < kLanes * sizeof(Stored); line += 64) {
          __builtin_prefetch(at(i, role) + prefetch_[role] + line, 0, 2);
        }
      }
      visit(i);
    }
  }

  template <int kRun, class Visit>
  JR_INLINE void for_each_run(Visit visit) const {
    Block run = *this;
    for (int left = size_; left > 0; left -= kRun) {
      run.size_ = lesser_of(left, kRun);
      visit(run);
      for_each_role([&](int role) JR_LAMBDA { run.data_[role] += kRun * step_[role]; });
      run.position_ += kRun * position_step_;
    }
  }

 private:
  template <class Visit>
  JR_INLINE static void for_each_role(Visit visit) {
    visit(kFirst);
    if constexpr (kOperands == 2) visit(kSecond);
    if constexpr (kGuarded) visit(kMask);
  }

  JR_INLINE const char* at(int i, int role) const { return data_[role] + i * step_[role]; }

  Lanes<UintOf<T>> tested_bits_;  // for NaN: all of them, or none
  const char* data_[kRoles] = {};
  ptrdiff_t step_[kRoles] = {};
  ptrdiff_t prefetch_[kRoles] = {};
  int size_;
  int64_t position_;
  int64_t position_step_;
  const int32_t* lane_positions_;
};

template <class R>
struct Compiled {
  static_assert(IsReducer<R, Block<typename R::Input, typename R::Input, R::kOperands, true>>);
  using State = typename R::State;
  using Words = Lanes<typename R::Word>;
  using Input = typename R::Input;
  using Output = typename R::Output;
  static constexpr int kWords = sizeof(State) / sizeof(Words);
  static constexpr bool kIsPlain = R::kOperands == 1 && R::kMinBlock < kMaxBlock;
  static constexpr bool kIsCommon = kIsPlain && sizeof(Input) == 4;
  // Converting into a tile leaves memory idle meanwhile, so common cases have loops of their own.
  static constexpr bool kReadsBFloat16 =
      std::is_same_v<Input, float> && (kIsPlain || !std::is_void_v<typename R::FirstRead>);
  static constexpr bool kReadsBytes =
      kIsPlain && !kIsFloat<Input> && sizeof(State) == sizeof(Lanes<Input>);
  static constexpr uint32_t kNarrowDTypes =
      kReadsBFloat16 << int(DType::kBF16) | kReadsBytes << int(DType::kBool) |
      kReadsBytes << int(DType::kU8) | kReadsBytes << int(DType::kI8);

  // Calls `visit` with the Tag of the Block that reads a panel.
  template <class Visit>
  JR_INLINE static void visit_block(const Panel& panel, Visit visit) {
    if (panel.streams[kMask].data) return visit(Tag<Block<Input, Input, R::kOperands, true>>{});
    if constexpr (kReadsBFloat16) {
      if (panel.stored == DType::kBF16)
        return visit(Tag<Block<Input, BFloat16, R::kOperands, false>>{});
    } else if constexpr (kReadsBytes) {
      if (panel.stored == DType::kI8) return visit(Tag<Block<Input, int8_t, 1, false>>{});
      if (size_of(panel.stored) == 1) return visit(Tag<Block<Input, uint8_t, 1, false>>{});
    }
    visit(Tag<Block<Input, Input, R::kOperands, false>>{});
  }

  // Register by register, so that a small state never touches the stack.
  template <class Copy>
  JR_INLINE static void for_each_register(States states, int group, Copy copy) {
    const auto copy_word = [&](int word) JR_LAMBDA {
      char* const memory = states.data + word * states.plane + group * sizeof(Words);
      copy(word * sizeof(Words), memory);
      if constexpr (Words::kParts == 2) {
        copy(word * sizeof(Words) + JR_VECTOR_BYTES, memory + JR_VECTOR_BYTES);
      }
    };
    if constexpr (kWords <= 8) {
#pragma GCC unroll 8
      for (int word = 0; word < kWords; ++word) copy_word(word);
    } else {
      for (int word = 0; word < kWords; ++word) copy_word(word);
    }
  }

  JR_INLINE static State load(States states, int group) {
    State state;
    for_each_register(states, group, [&](int offset, const char* memory) JR_LAMBDA {
      native::store<typename R::Word>(reinterpret_cast<char*>(&state) + offset,
                                      native::load<typename R::Word>(memory));
    });
    return state;
  }

  JR_INLINE static void store(const State& state, States states, int group) {
    for_each_register(states, group, [&](int offset, char* memory) JR_LAMBDA {
      native::store<typename R::Word>(
          memory, native::load<typename R::Word>(reinterpret_cast<const char*>(&state) + offset));
    });
  }

  static void clear(States states, int groups) {
    for (int group = 0; group < groups; ++group) store(R::identity(), states, group);
  }

  template <class Reading>
  JR_OUTLINE static void fold_groups(States states, const Panel& shared_panel,
                                     const Options& shared_options) {
    const Panel panel = shared_panel;  // copies that no store can alias
    const Options options = shared_options;
    int first = 0;
    do {
      const bool fresh = panel.fresh && first == 0;
      for (int group = 0; group < panel.groups; ++group) {
        State state = fresh ? R::identity() : load(states, group * panel.state_pitch);
        Reading(panel, group, first)
            .template for_each_run<kMaxBlock>([&](const auto& block)
                                                  JR_LAMBDA { R::fold(state, block, options); });
        store(state, states, group * panel.state_pitch);
      }
      first += panel.turn;
    } while (first < panel.steps);
  }

  static void fold(States states, const Panel& panel, const Options& options) {
    visit_block(panel, [&]<class Reading>(Tag<Reading>)
                           JR_LAMBDA { fold_groups<Reading>(states, panel, options); });
  }

  static void merge(States into, States from, int groups) {
    for (int group = 0; group < groups; ++group) {
      State state = load(into, group);
      R::merge(state, load(from, group));
      store(state, into, group);
    }
  }

  // Returns the undecided lanes.
  JR_INLINE static uint32_t emit(State& state, const Options& options, const Targets& targets,
                                 int group) {
    const int live = lesser_of(targets.lanes - group * kLanes, kLanes);
    const auto finished = R::finish(state, options, live);
#pragma GCC unroll 8
    for (int k = 0; k < R::kOutputs; ++k) {
      if (k > 0 && k >= targets.output_count) break;
      Lanes<Output> value = finished.values[k];
      if constexpr (kIsFloat<Output>) value = canonical_nan(value);
      __builtin_prefetch(targets.outputs[k] + group * sizeof value + 2048, 1);
      value.store(targets.outputs[k] + group * sizeof value);
    }
    if constexpr (std::is_void_v<typename R::SlowPath>) return 0;
    return targets.undecided[group] = lane_bits(!finished.decided) & ((1u << live) - 1);
  }

  static bool finish(States states, const Options& shared_options, const Targets& shared_targets) {
    const Options options = shared_options;
    const Targets targets = shared_targets;
    uint32_t undecided = 0;
    for (int group = 0; group * kLanes < targets.lanes; ++group) {
      State state = load(states, group);
      undecided |= emit(state, options, targets, group);
    }
    return undecided != 0;
  }

  template <class Reading>
  JR_OUTLINE static bool reduce_groups(const Panel& shared_panel, const Options& shared_options,
                                       const Targets& shared_targets) {
    Panel panel = shared_panel;
    const Options options = shared_options;
    const Targets targets = shared_targets;
    const Stream rows = panel.streams[kFirst];
    const RowTransposer transpose(panel.steps);
    static_assert(cpu::kMaxStepsAtOnce <= kMaxBlock);
    F32 columns[2][kMaxBlock];
    uint32_t undecided = 0;
    if (panel.in_rows) transpose(rows.data, columns[0]);
    for (int group = 0; group < panel.groups; ++group) {
      if (panel.in_rows) {
        // A group ahead, so that the fold does not wait. The fold walks over as many bytes as the
        // rows have, so it can prefetch later ones.
        const char* const next = rows.data + (group + 1) * rows.group_bytes;
        if (group + 1 < panel.groups) transpose(next, columns[~group & 1]);
        const char* const terms = reinterpret_cast<const char*>(columns[group & 1]);
        panel.streams[kFirst] = {terms, sizeof(F32), 0,
                                 intptr_t(next) + rows.prefetch_bytes - intptr_t(terms)};
      }
      State state = R::identity();
      if (panel.steps > 0) R::fold(state, Reading(panel, group), options);
      undecided |= emit(state, options, targets, group);
    }
    return undecided != 0;
  }

  static bool reduce(const Panel& panel, const Options& options, const Targets& targets) {
    bool undecided;
    visit_block(panel, [&]<class Reading>(Tag<Reading>) JR_LAMBDA {
      undecided = reduce_groups<Reading>(panel, options, targets);
    });
    return undecided;
  }

  // A finish rounds to nearest, so it cannot share a call with a fold that rounds upward.
  static constexpr decltype(cpu::Kernel::reduce) reduce_if_possible() {
    if constexpr (kIsCommon && mode_of<R>() != cpu::FloatMode::kUpward) return reduce;
    return nullptr;
  }

  static constexpr decltype(cpu::Kernel::count_settled) count_settled_if_possible() {
    if constexpr (kSettles<R>) {
      return [](States states, int lanes, const Options& options) {
        int count = 0;
        for (int group = 0; group * kLanes < lanes; ++group) {
          const uint32_t live = (1u << lesser_of(lanes - group * kLanes, kLanes)) - 1;
          count += __builtin_popcount(lane_bits(R::settled(load(states, group), options)) & live);
        }
        return count;
      };
    }
    return nullptr;
  }

  static constexpr const cpu::Kernel* second_try() {
    if constexpr (!std::is_void_v<typename R::SecondTry>)
      return &Compiled<typename R::SecondTry>::kValue;
    return nullptr;
  }

  static constexpr cpu::Kernel kValue = {info_of<R, Compiled>(),
                                         &kStaging,
                                         sizeof(typename R::Word),
                                         R::kMinBlock,
                                         mode_of<R>(),
                                         kNarrowDTypes,
                                         second_try(),
                                         clear,
                                         fold,
                                         merge,
                                         finish,
                                         reduce_if_possible(),
                                         count_settled_if_possible()};
};

}  // namespace

JR_DEFINE_FAMILY(JR_FAMILY, Compiled)

}  // namespace jaxreduce::inline JR_TARGET
