// Loads one operand's part of a batch into registers. A thread waits only when it first uses what
// it has loaded. So no use, and no branch, may stand between two loads.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/geometry.h"

namespace jaxreduce::cuda {

// Reads so many aligned bytes that no kernel of this launch writes.
template <int kBytes>
__device__ __forceinline__ auto load_constant(const char* from) {
  using Small =
      std::conditional_t<kBytes == 1, uint8_t, std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
  using Bits =
      std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint64_t, Small>>;
  return __ldg(reinterpret_cast<const Bits*>(from));
}

// Where one operand's slots lie, and which of them exist.
template <class Shape>
struct Slots {
  const Walk& walk;
  const Walk::Reading& reading;
  int64_t offset;        // of slot 0, which need not exist
  const uint32_t* rows;  // if given, the row of each term, from slot 0 on
  uint32_t present;

  __device__ __forceinline__ bool has(int output, int term) const {
    return present >> Shape::slot(output, term) & 1;
  }

  __device__ __forceinline__ bool in_packets() const {
    return (offset <= reading.last_packed) & (offset % Shape::kPacket == 0) &
           (Shape::kWidth > 1 || !rows);
  }

  // Calls `visit` with each of the first kCount terms, its address in the first output, and a term
  // that exists if that address may be read.
  template <int kBytes, int kCount, class Visit>
  __device__ __forceinline__ void for_each_term(Visit visit) const {
    const char* from = reading.data + offset * kBytes;
    if (rows) {
      // Absent terms repeat the last row. With a test for each, the compiler mixes the two rounds
      // of loads, and they wait for each other.
      const int last = walk.distance((31 - __clz(present)) / Shape::kWidth, Shape::kPacket);
      uint32_t row[kCount];
      JR_UNROLL
      for (int term = 0; term < kCount; ++term)
        row[term] = __ldg(rows + lesser_of(walk.distance(term, Shape::kPacket), last));
      JR_UNROLL
      for (int term = 0; term < kCount; ++term) visit(term, from + row[term] * reading.along, 0);
      return;
    }
    JR_UNROLL
    for (int term = 0; term < kCount; ++term) {
      visit(term, from, term);
      from += (term + 1) % Shape::kPacket ? reading.to_next_term : reading.to_next_group;
    }
  }

  // Loads a few slots from `first` on, for a loop that need not be unrolled.
  template <class Bits, int kCount>
  __device__ __forceinline__ void load_group(int first, Bits (&to)[kCount]) const {
    uint32_t row[kCount];
    JR_UNROLL
    for (int i = 0; i < kCount; ++i)
      row[i] = walk.distance((unsigned(first) + i) / Shape::kWidth, Shape::kPacket);
    if (rows) {
      JR_UNROLL
      for (int i = 0; i < kCount; ++i)
        row[i] = present >> (first + i) & 1 ? __ldg(rows + row[i]) : 0;
    }
    const char* const origin = reading.data + offset * int{sizeof(Bits)};
    JR_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const char* const from = origin + row[i] * reading.along + i % Shape::kWidth * reading.across;
      to[i] = present >> (first + i) & 1 ? load_constant<sizeof(Bits)>(from) : 0;
    }
  }
};

// The packets of a batch, whose elements have kBytes bytes.
template <class Shape, int kBytes>
class PacketBatch {
 public:
  __device__ __forceinline__ static bool lie_along(const Slots<Shape>& slots) {
    return Shape::kWidth == 1 || slots.walk.packets == Packets::kAlong;
  }

  __device__ __forceinline__ void load_across(const Slots<Shape>& slots) {
    slots.template for_each_term<kBytes, Shape::kDepth>(
        [&](int term, const char* from, int witness) JR_LAMBDA {
          if (witness == 0 || slots.has(0, witness))
            packets_[term] = load_constant<kPacket * kBytes>(from);
        });
  }

  __device__ __forceinline__ void load_along(const Slots<Shape>& slots) {
    const int64_t step = kPacket * kBytes << slots.walk.lane_bits;
    const char* start = slots.reading.data + slots.offset * kBytes;
    JR_UNROLL
    for (int output = 0; output < Shape::kWidth; ++output) {
      if (slots.has(output, 0) && output > 0) start += slots.reading.across;
      const char* from = start;
      JR_UNROLL
      for (int term = 0; term < Shape::kDepth; term += kPacket) {
        auto& packet = packets_[(output * Shape::kDepth + term) / kPacket];
        if constexpr (Shape::kWidth == 1) {
          if (slots.present >> term & ((1 << kPacket) - 1))
            packet = load_constant<kPacket * kBytes>(from);
          from += step;
        } else {
          // These packets are whole. An absent one repeats the one before, as rows do above.
          if (slots.has(0, term) && term > 0) from += step;
          packet = load_constant<kPacket * kBytes>(from);
        }
      }
    }
  }

  // Puts each slot's element in the low bits of its word, with anything above it.
  template <class Word>
  __device__ __forceinline__ void unpack(bool along, Word (&words)[Shape::kSlots]) const {
    JR_UNROLL
    for (int i = 0; i < Shape::kSlots; ++i) {
      Word parts[(kPacket * kBytes - 1) / sizeof(Word) + 1] = {};
      memcpy(parts, &packets_[i / kPacket], kPacket * kBytes);
      const int byte = i % kPacket * kBytes;
      words[along ? Shape::slot(i / Shape::kDepth, i % Shape::kDepth) : i] =
          parts[byte / sizeof(Word)] >> 8 * (byte % sizeof(Word));
    }
  }

 private:
  static constexpr int kPacket = Shape::kPacket;
  static_assert(Shape::kSlots <= 32 && Shape::kDepth % kPacket == 0 &&
                (Shape::kWidth == 1 || Shape::kWidth == kPacket));

  decltype(load_constant<kPacket * kBytes>(nullptr)) packets_[Shape::kSlots / kPacket] = {};
};

template <int kBytes, int kTerms, class Shape, class Word>
__device__ __forceinline__ void load_elements(const Slots<Shape>& slots,
                                              Word (&words)[Shape::kSlots]) {
  slots.template for_each_term<kBytes, kTerms>(
      [&](int term, const char* from, int witness) JR_LAMBDA {
        JR_UNROLL
        for (int output = 0; output < Shape::kWidth; ++output, from += slots.reading.across) {
          words[Shape::slot(output, term)] =
              slots.has(output, witness) ? load_constant<kBytes>(from) : 0;
        }
      });
  JR_UNROLL
  for (int slot = Shape::slot(0, kTerms); slot < Shape::kSlots; ++slot) words[slot] = 0;
}

template <int kBytes, class Shape, class Word>
__device__ __forceinline__ void load_words(const Slots<Shape>& slots,
                                           Word (&words)[Shape::kSlots]) {
  PacketBatch<Shape, kBytes> packets;
  if (!slots.in_packets()) {
    // Rows of two or three elements are common enough to have code of their own.
    const bool tiny = Shape::kWidth > 1 && kBytes == sizeof(Word) && !slots.rows &&
                      slots.present >> Shape::slot(0, 3) == 0;
    tiny ? load_elements<kBytes, 3>(slots, words)
         : load_elements<kBytes, Shape::kDepth>(slots, words);
  } else if (packets.lie_along(slots)) {
    packets.load_along(slots);
    packets.unpack(true, words);
  } else {
    packets.load_across(slots);
    packets.unpack(false, words);
  }
}

// The bits of each slot's element as a T.
template <class T, class Shape>
__device__ __forceinline__ void load_terms(const Slots<Shape>& slots, DType dtype, bool truth,
                                           UintOf<T> (&words)[Shape::kSlots]) {
  const int bytes = slots.reading.bytes;
  if (bytes == sizeof(T)) {
    load_words<sizeof(T)>(slots, words);
    if (!slots.reading.needs_converting) return;
  } else if (bytes == 2) {
    load_words<2>(slots, words);
  } else if (bytes == 1) {
    load_words<1>(slots, words);
  } else if constexpr (sizeof(T) == 8) {
    load_words<4>(slots, words);
  } else {
    // These are wider than a word, and are converted as they come: 64 bytes at a time.
    constexpr int kGroup = 8, kRest = Shape::kSlots - kGroup;
    JR_UNROLL
    for (auto& word : words) word = 0;
    JR_UNROLL_IF(false)
    for (int first = 0; first < Shape::kSlots; first += kGroup) {
      uint64_t bits[kGroup];
      slots.load_group(first, bits);
      JR_UNROLL
      for (int i = 0; i < kRest; ++i) words[i] = words[i + kGroup];
      JR_UNROLL
      for (int i = 0; i < kGroup; ++i)
        words[kRest + i] = reinterpret<uint32_t>(convert<T>(bits[i], dtype, truth));
    }
    return;
  }
  convert_all<T>(words, dtype, truth);
}

// A mask's packets are loaded before the terms and used after them, so both are in flight together.
template <class Shape>
class MaskReader {
 public:
  __device__ __forceinline__ void start(const Slots<Shape>& slots) {
    if (slots.in_packets())
      packets_.lie_along(slots) ? packets_.load_along(slots) : packets_.load_across(slots);
  }

  // A bit for each slot.
  __device__ __forceinline__ uint32_t finish(const Slots<Shape>& slots) const {
    if (slots.in_packets()) return packets_.lie_along(slots) ? unpacked(true) : unpacked(false);
    constexpr int kGroup = Shape::kSlots < 16 ? Shape::kSlots : 16;
    uint32_t kept = 0;
    JR_UNROLL_IF(false)
    for (int first = 0; first < Shape::kSlots && slots.present >> first; first += kGroup) {
      uint8_t bytes[kGroup];
      slots.load_group(first, bytes);
      kept |= truths(bytes) << first;
    }
    return kept;
  }

 private:
  template <class Word, int kCount>
  __device__ __forceinline__ static uint32_t truths(const Word (&words)[kCount]) {
    uint32_t bits = 0;
    JR_UNROLL
    for (int i = 0; i < kCount; ++i) bits |= uint32_t{(words[i] & 0xff) != 0} << i;
    return bits;
  }

  __device__ __forceinline__ uint32_t unpacked(bool along) const {
    uint32_t words[Shape::kSlots];
    packets_.unpack(along, words);
    return truths(words);
  }

  PacketBatch<Shape, 1> packets_;
};

}  // namespace jaxreduce::cuda
