// Deals rows, in order, into buckets of neighbouring ids: so few that their ends stay in cache.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <utility>
#include <vector>

#include "cpu/runtime/memory.h"
#include "cpu/segments/keys.h"

namespace jaxreduce::cpu {

template <class Payload>
struct Entry {
  uint32_t id;
  Payload payload;
};

class Buckets {
 public:
  static constexpr int kBits = 8;

  // How many low bits of an id tell it from the others in its bucket.
  static int shift_for(int64_t segments) {
    return std::max(int(std::bit_width(uint64_t(segments - 1))) - kBits, 0);
  }

  Buckets(const SegmentProblem& problem, Threads& threads)
      : problem_(problem),
        shift_(shift_for(problem.segments)),
        count_(((problem.segments - 1) >> shift_) + 1),
        chunks_{problem.rows},
        places_(chunks_.count) {
    threads.run(chunks_.count, [&](int64_t chunk) {
      Places counts[kWays] = {};  // several, so that equal neighbours do not wait for each other
      for_each_row(chunk,
                   [&](int64_t, uint32_t, uint32_t bucket, int way) { ++counts[way][bucket]; });
      Places& total = places_[chunk];
      for (const Places& part : counts)
        std::ranges::transform(total, part, total.begin(), std::plus<>());
    });
    for (uint32_t bucket = 0, place = 0; bucket <= count_; ++bucket) {
      for (Places& chunk : places_) place += std::exchange(chunk[bucket], place);
    }
  }

  int64_t count() const { return count_; }
  Range places(int64_t bucket) const { return {places_[0][bucket], places_[0][bucket + 1]}; }
  Range segments(int64_t bucket) const {
    return {bucket << shift_, std::min((bucket + 1) << shift_, problem_.segments)};
  }

  // Writes make(row, id) to each row's place in `to`. The dropped rows come last.
  template <class T, class Make>
  void deal(T* to, Make make, Threads& threads) const {
    threads.run(chunks_.count, [&](int64_t chunk) {
      Places next = places_[chunk];
      for_each_row(chunk, [&next, to, make](int64_t row, uint32_t id, uint32_t bucket, int) {
        T* const place = to + next[bucket]++;
        __builtin_prefetch(reinterpret_cast<char*>(place) + 128, 1);
        *place = make(row, id);
      });
    });
  }

  template <class PayloadOf, class Payload = std::invoke_result_t<PayloadOf, int64_t>>
  std::unique_ptr<Entry<Payload>[]> entries(PayloadOf payload_of, Threads& threads) const {
    auto dealt = allocate<Entry<Payload>>(problem_.rows);
    deal(
        dealt.get(),
        [payload_of](int64_t row, uint32_t id) { return Entry<Payload>{id, payload_of(row)}; },
        threads);
    return dealt;
  }

 private:
  static constexpr int kWays = 4;
  using Places = std::array<uint32_t, (1 << kBits) + 1>;

  // A last bucket takes the dropped rows, which spares a branch.
  template <class Visit>
  void for_each_row(int64_t chunk, Visit visit) const {
    const uint32_t segments = problem_.segments, dropped = count_, shift = shift_;
    for_each_keys(problem_, chunks_[chunk], [=](int64_t row, const uint32_t* keys, int count) {
      const auto one = [&](int i, int way) {
        const uint32_t id = keys[i] - 1;
        visit(row + i, id, id < segments ? id >> shift : dropped, way);
      };
      int i = 0;
      for (; i + kWays <= count; i += kWays) {
#pragma GCC unroll 4
        for (int way = 0; way < kWays; ++way) one(i + way, way);
      }
      for (; i < count; ++i) one(i, 0);
    });
  }

  const SegmentProblem& problem_;
  const int shift_;
  const uint32_t count_;
  const Chunks chunks_;
  std::vector<Places> places_;  // where each chunk's rows go in each bucket
};

}  // namespace jaxreduce::cpu
