// Finds the keys of given ranks, in time that is linear on any input.
//
// A histogram of the keys' leading bits shows which buckets hold the ranks. Small buckets are
// copied out, and large ones get a finer histogram, until a bucket fits in cache and is bisected.
#pragma once

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>
#include <mutex>
#include <span>
#include <vector>

#include "cpu/runtime/counters.h"
#include "cpu/runtime/memory.h"
#include "cpu/sequences/drivers.h"

namespace jaxreduce::cpu {

struct Ranked {
  int64_t rank;
  int64_t key;
};

template <class Key>
class Selection {
 public:
  static constexpr Key kAbsent = std::numeric_limits<Key>::max();
  static constexpr int kChunk = 2048;
  static constexpr int64_t kCachedKeys = 32768 / sizeof(Key);

  // Gives keys from the first on, padded to whole vectors, in the buffer or where they lie.
  using Read = std::function<const Key*(int64_t first, int count, Key* buffer)>;

  Selection(const QuantileKernels& kernels, Threads& threads, int64_t count, Read read)
      : kernels_(kernels), threads_(threads), count_(count), read_(std::move(read)) {}

  // Of keys in memory, which are padded to whole vectors.
  Selection(const QuantileKernels& kernels, Threads& threads, int64_t count, const Key* keys)
      : Selection(kernels, threads, count,
                  [keys](int64_t first, int, Key*) { return keys + first; }) {
    keys_ = keys;
  }

  KeySummary summarize() const {
    KeySummary all;
    in_tasks([&](auto for_each_chunk, std::mutex& lock) {
      KeySummary own;
      for_each_chunk(
          [&](const Key* keys, int count) { kernels_.summarize(bytes(keys), count, own); });
      const std::lock_guard guard(lock);
      all = {all.numbers + own.numbers, all.has_nan || own.has_nan, std::min(all.least, own.least),
             std::max(all.greatest, own.greatest)};
    });
    return all;
  }

  // The ranks ascend. Their keys lie from `least` to `greatest`, and `below` keys are less.
  void find(std::span<Ranked> wanted, Key least, Key greatest, int64_t below = 0) const {
    if (least == greatest) {
      for (Ranked& one : wanted) one.key = least;
    } else if (keys_ && count_ <= kCachedKeys) {
      bisect(wanted, least, greatest, below);
    } else {
      split(wanted, least, greatest, below);
    }
  }

 private:
  using Offset = std::make_unsigned_t<Key>;

  struct Bucket {
    Offset index;
    int64_t below;
    int64_t size;
    std::span<Ranked> wanted;
    std::vector<Key> keys;  // empty if it is too large to copy
  };

  static const char* bytes(const Key* keys) { return reinterpret_cast<const char*>(keys); }

  // Calls task(for_each_chunk, lock) for some shares of the keys.
  template <class Task>
  void in_tasks(Task task) const {
    std::mutex lock;
    const auto run = [&](int64_t begin, int64_t end) {
      const auto for_each_chunk = [&](auto visit) {
        alignas(64) Key buffer[kChunk];
        for (int64_t first = begin; first < end; first += kChunk) {
          const int count = std::min<int64_t>(end - first, kChunk);
          visit(read_(first, count, buffer), count);
        }
      };
      task(for_each_chunk, lock);
    };
    if (count_ <= kTaskElements) return run(0, count_);
    const int64_t share =
        std::clamp<int64_t>(ceil_div(count_, 2 * threads_.size()), kTaskElements, 1 << 30);
    run_in_ranges(threads_, count_, round_up(share, kChunk), run);
  }

  void bisect(std::span<Ranked> wanted, Key least, Key greatest, int64_t below) const {
    int64_t found[2], last = -2;
    for (Ranked& one : wanted) {
      if (one.rank > last + 1)
        kernels_.bisect(bytes(keys_), count_, least, greatest, (last = one.rank) - below, found);
      least = one.key = found[one.rank - last];
    }
  }

  void split(std::span<Ranked> wanted, Key least, Key greatest, int64_t below) const {
    const Offset range = Offset(greatest) - Offset(least);
    const int bits = std::clamp(int(std::bit_width(uint64_t(count_))) - 6, 10, 15);
    const int shift = std::max(int(std::bit_width(range)) - bits, 0);
    const Offset outside = (range >> shift) + 1;  // the bucket of all the other keys
    const auto bucket_of = [=](Key key) {
      const Offset offset = Offset(key) - Offset(least);
      return offset > range ? outside : offset >> shift;
    };

    std::vector<int64_t> sizes(outside + 1);
    in_tasks([&](auto for_each_chunk, std::mutex& lock) {
      // Two counters for each bucket keep equal neighbours from waiting for each other.
      std::vector<uint32_t> own(2 * sizes.size());
      for_each_chunk([bucket_of, counts = own.data()](const Key* keys, int count) {
        for (int i = 0; i < count; i += 2)
          ++counts[2 * bucket_of(keys[i])], ++counts[2 * bucket_of(keys[i + 1]) + 1];
      });
      const std::lock_guard guard(lock);
      for (size_t i = 0; i < own.size(); ++i) sizes[i / 2] += own[i];
    });

    std::vector<Bucket> buckets;
    for (Offset index = 0; !wanted.empty() && index < outside; below += sizes[index++]) {
      size_t count = 0;
      while (count < wanted.size() && wanted[count].rank < below + sizes[index]) ++count;
      if (count == 0) continue;
      buckets.push_back({index, below, sizes[index], wanted.first(count), {}});
      wanted = wanted.subspan(count);
    }
    if (shift > 0) copy_out(buckets, bucket_of, outside);

    for (Bucket& bucket : buckets) {
      const Offset first = bucket.index << shift,
                   last = std::min(first | ((Offset{1} << shift) - 1), range);
      const Key low = Offset(least) + first, high = Offset(least) + last;
      if (bucket.keys.empty()) {
        find(bucket.wanted, low, high, bucket.below);
      } else {
        Selection(kernels_, threads_, bucket.size, bucket.keys.data())
            .find(bucket.wanted, low, high, bucket.below);
      }
    }
  }

  template <class BucketOf>
  void copy_out(std::vector<Bucket>& buckets, BucketOf bucket_of, Offset outside) const {
    std::vector<uint16_t> places(outside + 1);  // among the buckets, counted from 1
    int64_t copied = 0;
    for (Bucket& bucket : buckets) {
      if (bucket.size > std::max(count_ / 16, kCachedKeys)) continue;
      bucket.keys.reserve(bucket.size + kMaxLanes);
      places[bucket.index] = &bucket - buckets.data() + 1;
      copied += bucket.size;
    }
    if (copied == 0) return;
    counters.note_heap(copied * sizeof(Key));
    in_tasks([&](auto for_each_chunk, std::mutex& lock) {
      for_each_chunk([&, bucket_of, place_of = places.data()](const Key* keys, int count) {
        Key chosen[kChunk];
        int found = 0;
        for (int i = 0; i < count; ++i) {
          chosen[found] = keys[i];
          found += place_of[bucket_of(keys[i])] != 0;
        }
        const std::lock_guard guard(lock);
        for (Key key : std::span(chosen, found))
          buckets[place_of[bucket_of(key)] - 1].keys.push_back(key);
      });
    });
    for (Bucket& bucket : buckets) {
      if (!bucket.keys.empty()) bucket.keys.resize(bucket.size + kMaxLanes, kAbsent);
    }
  }

  const QuantileKernels& kernels_;
  Threads& threads_;
  int64_t count_;
  Read read_;
  const Key* keys_ = nullptr;
};

}  // namespace jaxreduce::cpu
