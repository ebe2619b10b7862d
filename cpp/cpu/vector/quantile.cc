// The vector loops that find the elements of given ranks. Compiled for each instruction set.
#include "sequences/quantile.h"
#include "cpu/runtime/sequences.h"
#include "cpu/vector/subsequences.h"

namespace jaxreduce::inline JR_TARGET {
namespace {

template <class T>
struct Ranks {
  using Key = IntOf<T>;
  using Keys = Lanes<Key>;
  static constexpr Key kAbsent = ~UintOf<T>{0} >> 1, kNanKey = kAbsent - 1;
  static constexpr int kSteps = SubsequenceGroup::kMaxSteps;

  JR_INLINE static Keys keys_of(Lanes<T> x, bool skip_nan) {
    return select(is_nan(x), Keys(skip_nan ? kAbsent : kNanKey), flip_order(reinterpret<Key>(x)));
  }

  JR_INLINE static SubsequenceGroup group_of(const Sequences& x, int64_t first, int count) {
    SubsequenceGroup group;
    group.assign_whole(count, {x.start(first), x.inner, x.length}, modulo(first, x.inner), x.inner);
    return group;
  }

  JR_INLINE static void load_keys(const QuantileProblem& problem, const SubsequenceGroup& group,
                                  int64_t first, int steps, Keys* keys) {
    Lanes<T> elements[kSteps];
    visit_stored<T>(problem.x.dtype, [&]<class Stored>(Tag<Stored>) JR_LAMBDA {
      group.load<Stored>(problem.x.data, first, steps, elements);
    });
    for (int i = 0; i < steps; ++i) keys[i] = keys_of(elements[i], problem.skip_nan);
    if (!problem.x.mask) return;
    I32 kept[kSteps];
    group.load<uint8_t>(reinterpret_cast<const char*>(problem.x.mask), first, steps, kept);
    for (int i = 0; i < steps; ++i)
      keys[i] = select(cast<Key>(kept[i]) != 0, keys[i], Keys(kAbsent));
  }

  // Batcher's merge exchange, whose comparisons do not depend on the keys.
  JR_INLINE static void sort(Keys* keys, int count) {
    const int top = count > 1 ? 1 << (bit_length(count - 1) - 1) : 0;
    for (int p = top; p > 0; p /= 2) {
      for (int q = top, start = 0, gap = p; gap > 0; gap = q - p, q /= 2, start = p) {
        for (int i = start; i + gap < count; i = (((i | p) + 1) & ~p) | start) {
          const Keys a = keys[i], b = keys[i + gap];
          keys[i] = lesser_of(a, b);
          keys[i + gap] = greater_of(a, b);
        }
      }
    }
  }

  static void sort_and_pick(const QuantileProblem& problem, int64_t begin, int total,
                            const cpu::Staging& staging) {
    const int length = problem.x.length;
    Keys keys[cpu::kMaxSortedLength];
    keys[0] = Keys(kAbsent);
    // Where nothing is missing, all the sequences have the same positions.
    constexpr int kRemembered = 16;
    Position usual[kRemembered];
    const bool remembers = problem.shared_q && problem.quantiles <= kRemembered;
    for (int k = 0; remembers && k < problem.quantiles; ++k)
      usual[k] = position_of(problem, 0, k, length);

    for (int64_t first = begin; first < begin + total; first += kLanes) {
      const int live = lesser_of(begin + total - first, int64_t{kLanes});
      const SubsequenceGroup group = group_of(problem.x, first, live);
      for (int i = 0; i < length; i += kSteps)
        load_keys(problem, group, i, lesser_of(length - i, kSteps), keys + i);
      sort(keys, length);
      Keys numbers(length);
      for (int i = length - 1; i >= 0 && any_of(keys[i] >= kNanKey); --i)
        numbers = select(keys[i] == kNanKey, Keys(0), select(keys[i] == kAbsent, Keys(i), numbers));
      const bool is_usual = remembers && all_of(numbers == length);

      for (int64_t k = 0; k < problem.quantiles; ++k) {
        Keys lower(0), upper(0);
        F64 fraction(0);
        if (is_usual) {
          lower = keys[usual[k].rank], upper = keys[usual[k].upper_rank()];
          fraction = F64(usual[k].fraction);
        }
        for (int i = 0; !is_usual && i < live; ++i) {
          const Position position = position_of(problem, first + i, k, lane(numbers, i));
          set_lane(lower, i, lane(keys[position.rank], i));
          set_lane(upper, i, lane(keys[position.upper_rank()], i));
          set_lane(fraction, i, position.fraction);
        }
        const Lanes<T> a = reinterpret<T>(flip_order(lower)), b = reinterpret<T>(flip_order(upper));
        const F64 value = interpolate(cast<double>(a), cast<double>(b), fraction, problem.format);
        const Lanes<T> found[] = {cast<T>(value), a, b, cast<T>(fraction)};
        for (int r = 0; r < problem.result_count; ++r) {
          const ResultBuffer& result = problem.results[r];
          const Lanes<T> values = canonical_nan(found[r]);
          char* const to = result.data + (k * problem.x.count() + first) * size_of(result.dtype);
          live == kLanes&& result.dtype == kDTypeOf<T>
              ? values.store(to)
              : staging.store(reinterpret_cast<const char*>(&values), kDTypeOf<T>, to, result.dtype,
                              live);
        }
      }
    }
  }

  static void read_keys(const QuantileProblem& problem, int64_t sequence, int64_t first, int count,
                        char* keys) {
    const Sequences x = problem.x;
    const int64_t start = x.start(sequence) + first * x.inner;
    const auto load = [&]<class Stored>(Tag<Stored>, const char* data, int i) JR_LAMBDA {
      const char* const from = data + (start + i * x.inner) * sizeof(Stored);
      __builtin_prefetch(from + 2048, 0, 2);
      if (x.inner == 1) return load_some<Stored>(from, count - i);
      char gathered[kLanes * sizeof(Stored)];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k)
        memcpy(gathered + k * sizeof(Stored),
               from + lesser_of(k, count - i - 1) * x.inner * sizeof(Stored), sizeof(Stored));
      return load_lanes<Stored>(gathered);
    };
    visit_stored<T>(x.dtype, [&, skip_nan = problem.skip_nan](auto stored) JR_LAMBDA {
      for (int i = 0; i < count; i += kLanes) {
        Keys found = keys_of(load(stored, x.data, i), skip_nan);
        if (x.mask) {
          const I32 kept = load(Tag<uint8_t>{}, reinterpret_cast<const char*>(x.mask), i);
          found = select(cast<Key>(kept) != 0, found, Keys(kAbsent));
        }
        select(lane_numbers<Key>() < Key(count - i), found, Keys(kAbsent))
            .store(keys + i * sizeof(Key));
      }
    });
  }

  static void copy_keys(const QuantileProblem& problem, int64_t first, int count, char* rows,
                        int64_t pitch) {
    const SubsequenceGroup group = group_of(problem.x, first, count);
    for (int64_t step = 0; step < problem.x.length; step += kSteps) {
      const int steps = lesser_of(problem.x.length - step, int64_t{kSteps});
      Keys keys[kSteps];
      load_keys(problem, group, step, steps, keys);
      for (int i = steps; i < round_up(steps, kLanes); ++i) keys[i] = Keys(kAbsent);
      for (int column = 0; column < round_up(steps, kLanes); column += native::kCount<T>) {
        Transposer<T>::micro_panel(
            [&](int i) JR_LAMBDA { return reinterpret_cast<const char*>(keys + column + i); },
            count, rows + (step + column) * sizeof(Key), pitch);
      }
    }
  }

  template <class Visit>
  JR_INLINE static void for_each_vector(const char* keys, int count, Visit visit) {
#pragma GCC unroll 4
    for (int i = 0; i < count; i += kLanes) visit(Keys::load(keys + i * sizeof(Key)));
  }

  template <class Combine>
  JR_INLINE static Key across(Keys x, Combine combine) {
    Key result = lane(x, 0);
#pragma GCC unroll 16
    for (int i = 1; i < kLanes; ++i) result = combine(result, lane(x, i));
    return result;
  }
  JR_INLINE static Key least_of(Keys x) { return across(x, lesser_of<Key>); }
  JR_INLINE static Key greatest_of(Keys x) { return across(x, greater_of<Key>); }

  JR_INLINE static int count_below(const char* keys, int count, Key limit) {
    int below = 0;
#if JR_VECTOR_BYTES >= 32
    for_each_vector(keys, count,
                    [&](Keys x) JR_LAMBDA { below += __builtin_popcount(lane_bits(x < limit)); });
#else
    Keys counts(0);
    for_each_vector(keys, count,
                    [&](Keys x) JR_LAMBDA { counts = select(x < limit, counts + 1, counts); });
    below = across(counts, [](Key a, Key b) JR_LAMBDA { return a + b; });
#endif
    return below;
  }

  static void summarize(const char* keys, int count, cpu::KeySummary& summary) {
    Keys least(kAbsent), greatest(~kAbsent);
    for_each_vector(keys, count, [&](Keys x) JR_LAMBDA {
      least = lesser_of(x, least);
      greatest = select(x < kAbsent, greater_of(x, greatest), greatest);
    });
    const Key top = greatest_of(greatest);
    summary = {summary.numbers + count_below(keys, count, kNanKey),
               summary.has_nan || top == kNanKey,
               lesser_of<int64_t>(least_of(least), summary.least),
               greater_of<int64_t>(top, summary.greatest)};
  }

  // Each count halves the range of keys, until a limit falls between the two that are wanted.
  static void bisect(const char* keys, int count, int64_t least, int64_t greatest, int rank,
                     int64_t (&found)[2]) {
    Key low = least, high = greatest;
    while (low < high) {
      const Key middle = low + Key((UintOf<T>(high) - UintOf<T>(low)) / 2);
      const int below = count_below(keys, count, middle + 1);
      if (below <= rank + 1) low = middle + (below <= rank);
      if (below >= rank + 1) high = middle;
    }
    Keys lower(~kAbsent), upper(kAbsent);
    for_each_vector(keys, count, [&](Keys x) JR_LAMBDA {
      lower = select(x > low, lower, greater_of(x, lower));
      upper = select(x > low, lesser_of(x, upper), upper);
    });
    found[0] = greatest_of(lower);
    found[1] = count_below(keys, count, low + 1) > rank + 1 ? found[0] : least_of(upper);
  }

  static constexpr cpu::QuantileKernels kKernels = {sort_and_pick, read_keys, copy_keys, summarize,
                                                    bisect};
};

}  // namespace

extern const cpu::QuantileKernels kQuantile[2] = {Ranks<float>::kKernels, Ranks<double>::kKernels};

}  // namespace jaxreduce::inline JR_TARGET
