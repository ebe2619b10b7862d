// Reductions that pick one of their terms: extremes, their positions, `any` and `all`.
#pragma once

#include "reducers/reducer.h"

namespace jaxreduce::inline JR_TARGET {

// Maps terms to signed integers of which the greatest wins: NaN first, and +0 above -0.
template <class T>
struct Ranking {
  using Int = IntOf<T>;
  using Key = Lanes<Int>;
  static constexpr Int kFirstPlace = Int(~UintOf<T>{0} >> 1);
  static constexpr Int kLastPlace = -kFirstPlace - 1;  // as a float, a NaN

  Int flip;

  JR_INLINE explicit Ranking(const Options& options)
      : flip((options.is_unsigned ? kLastPlace : 0) ^ (options.lowest ? -1 : 0)) {}

  JR_INLINE Key key_of(Lanes<T> x) const {
    const Key key = in_order(reinterpret<Int>(x)) ^ flip;
    if constexpr (kIsFloat<T>) {
      return select(x == x, key, kFirstPlace);
    } else {
      return key;
    }
  }

  JR_INLINE Lanes<T> value_of(Key key) const { return reinterpret<T>(in_order(key ^ flip)); }

 private:
  // Applying this twice gives the bits back.
  JR_INLINE static Key in_order(Key bits) {
    return kIsFloat<T> ? bits ^ ((bits >> (8 * sizeof(T) - 1)) & kFirstPlace) : bits;
  }
};

// Of no terms at all, the extreme is NaN for floats, and the far end of the range for integers.
template <class T>
struct Extreme : Reducer<T> {
  static constexpr bool kAnyOrder = true;
  using State = typename Ranking<T>::Key;

  JR_INLINE static State identity() { return State(Ranking<T>::kLastPlace); }

  template <class Block>
  JR_INLINE static void fold(State& best, const Block& block, const Options& options) {
    const Ranking<T> ranking(options);
    block.for_each([&](int i) JR_LAMBDA {
      best = select(block.valid(i), greater_of(ranking.key_of(block.raw(i)), best), best);
    });
  }

  JR_INLINE static void merge(State& best, const State& other) { best = greater_of(best, other); }

  JR_INLINE static Finished<T, 1> finish(const State& best, const Options& options, int) {
    return {{Ranking<T>(options).value_of(best)}};
  }
};

// Gives the first position of the extreme, or -1 if there are no terms, and then its key.
template <class T>
struct ExtremePosition : Reducer<T, int64_t, int64_t> {
  static constexpr int kOutputs = 2;
  static constexpr const char* kOutputNames = "value key";
  static constexpr bool kPositional = true;
  static constexpr int kMinBlock = 16;
  using Int = IntOf<T>;
  using Key = Lanes<Int>;

  struct State {
    I64 key;
    U64 position;  // unsigned, so that -1 loses every tie
  };

  JR_INLINE static State identity() { return {I64(Ranking<T>::kLastPlace), U64(~uint64_t{0})}; }

  template <class Block>
  JR_INLINE static void fold(State& state, const Block& block, const Options& options) {
    const Ranking<T> ranking(options);
    Key best(Ranking<T>::kLastPlace), found(-1);
    block.for_each([&](int i) JR_LAMBDA {
      const Key key = ranking.key_of(block.raw(i) + T(0));  // the two zeros tie
      // No float has the least key, which marks "no term", but an integer can have it.
      const auto better = block.valid(i) & (kIsFloat<T> ? key > best : (key > best) | (found < 0));
      best = select(better, key, best);
      found = select(better, Key(i), found);
    });
    const I64 index = cast<int64_t>(found);
    merge(state, {cast<int64_t>(best), bits_of(select(index < 0, index, block.position(index)))});
  }

  JR_INLINE static void merge(State& state, const State& other) {
    const auto better =
        (other.key > state.key) | ((other.key == state.key) & (other.position < state.position));
    state = {select(better, other.key, state.key), select(better, other.position, state.position)};
  }

  JR_INLINE static auto settled(const State& state, const Options& options) {
    const Key best = options.of_booleans ? Ranking<T>(options).key_of(Lanes<T>(!options.lowest))
                                         : Key(Ranking<T>::kFirstPlace);
    return state.key == cast<int64_t>(best);
  }

  JR_INLINE static Finished<int64_t, 2> finish(const State& state, const Options&, int) {
    return {{reinterpret<int64_t>(state.position), state.key}};
  }
};

// Whether any term is 1 or, with `lowest`, whether none is 0.
struct Logical : Reducer<int32_t> {
  using State = I32;

  JR_INLINE static State identity() { return State(0); }

  template <class Block>
  JR_INLINE static void fold(State& found, const Block& block, const Options& options) {
    const int32_t neutral = options.lowest;
    block.for_each([&](int i) JR_LAMBDA { found = found | (block.get(i, neutral) ^ neutral); });
  }

  JR_INLINE static void merge(State& found, const State& other) { found = found | other; }

  JR_INLINE static auto settled(const State& found, const Options&) { return found != 0; }

  JR_INLINE static Finished<int32_t, 1> finish(const State& found, const Options& options, int) {
    return {{found ^ int32_t{options.lowest}}};
  }
};

template <template <class> class Selection, class Registrar>
void register_selection(Registrar r, const char* operation, bool lowest) {
  using Selection32 = Selection<int32_t>;
  using Selection64 = Selection<int64_t>;
  r.template add<Selection<float>, Selection<double>, Selection32, Selection64>(operation,
                                                                                {.lowest = lowest});
  r.template add<Selection32, Selection64>(operation, {.lowest = lowest, .is_unsigned = true});
}

template <class Registrar>
void register_select(Registrar r) {
  register_selection<Extreme>(r, "max", false);
  register_selection<Extreme>(r, "min", true);
  register_selection<ExtremePosition>(r, "argmax", false);
  register_selection<ExtremePosition>(r, "argmin", true);
  r.template add<Logical>("any", {.complex = Complex::kBothParts, .truth = true});
  r.template add<Logical>("all", {.lowest = true, .truth = true});
}

}  // namespace jaxreduce::inline JR_TARGET
