// The reading stage: a thread's terms, converted and masked, in registers.
#pragma once

#include "cuda/geometry.h"
#include "math/half.h"
#include "reducers/block.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

namespace jaxreduce::cuda {

template <class Stored>
__device__ inline auto widen(Stored x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<Stored, Float16>) {
    return __half2float(__ushort_as_half(x.bits));
  } else
#endif
      if constexpr (std::is_arithmetic_v<Stored>) {
    return x;
  } else {
    return from_bits(Tag<Stored>{}, x.bits);
  }
}

__device__ __forceinline__ uint64_t load_bits(const char* from, int bytes) {
  return bytes == 1   ? *reinterpret_cast<const uint8_t*>(from)
         : bytes == 2 ? *reinterpret_cast<const uint16_t*>(from)
         : bytes == 4 ? *reinterpret_cast<const uint32_t*>(from)
                      : *reinterpret_cast<const uint64_t*>(from);
}

// Converts an element of any dtype, given its bits. Rare dtypes share this one copy.
template <class T>
__device__ inline __attribute__((noinline)) T convert(uint64_t bits, DType dtype, bool truth) {
  return visit_dtype(dtype, [=]<class Stored>(Tag<Stored>) {
    Stored stored;
    memcpy(&stored, &bits, sizeof stored);
    return truth ? T(widen(stored) != 0) : T(widen(stored));
  });
}

// Where one operand's slots lie, and which of them exist.
struct Slots {
  const Geometry& geometry;
  int64_t offset;  // of slot 0, which need not exist
  int64_t stride;
  const uint32_t* rows;  // if given, the multiples of the stride, from slot 0 on
  uint32_t present;

  __device__ __forceinline__ int64_t at(int slot) const {
    const int distance = geometry.slot_distance(slot);
    return offset + (rows ? int64_t{rows[distance]} : distance) * stride;
  }

  // Loads as they are stored. Absent slots get zeros.
  template <class Stored, int kCount>
  __device__ __forceinline__ void load(const Operand& operand, Stored (&to)[kCount]) const {
    const Stored* const data = reinterpret_cast<const Stored*>(operand.data);
    constexpr int kPacket = 16 / sizeof(Stored);
    if constexpr (kPacket <= kCount) {
      const bool in_packets =
          stride == 1 && (1 << geometry.packet_bits) == kPacket &&
          (reinterpret_cast<uintptr_t>(data) + offset * sizeof(Stored)) % 16 == 0;
      if (in_packets && fills_packets<kPacket>()) {
        JR_UNROLL
        for (int slot = 0; slot < kCount; slot += kPacket) {
          uint4 packet = {};
          if (present >> slot & 1) {
            packet = __ldg(
                reinterpret_cast<const uint4*>(data + (offset + (slot << geometry.lane_bits))));
          }
          memcpy(&to[slot], &packet, sizeof packet);
        }
        return;
      }
    }
    JR_UNROLL
    for (int slot = 0; slot < kCount; ++slot) {
      to[slot] = present >> slot & 1 ? data[at(slot)] : Stored{};
    }
  }

  template <class T, int kCount>
  __device__ __forceinline__ void read(const Operand& operand, bool truth, T (&to)[kCount]) const {
    const auto read_as = [&]<class Stored>(Tag<Stored>, auto conversion) JR_LAMBDA {
      Stored stored[kCount];
      load(operand, stored);
      JR_UNROLL
      for (int slot = 0; slot < kCount; ++slot) to[slot] = conversion(stored[slot]);
    };
    const auto widened = [](auto x) JR_LAMBDA { return T(widen(x)); };
    const auto converted = [&](auto bits)
                               JR_LAMBDA { return convert<T>(bits, operand.dtype, truth); };

    if (stored_as<T>(operand.dtype) && !truth) return read_as(Tag<T>{}, widened);
    if (operand.dtype == DType::kBool) return read_as(Tag<uint8_t>{}, widened);
    if constexpr (std::is_same_v<T, float>) {
      if (operand.dtype == DType::kBF16) return read_as(Tag<BFloat16>{}, widened);
      if (operand.dtype == DType::kF16) return read_as(Tag<Float16>{}, widened);
    }
    read_rare(operand, converted, to);
  }

 private:
  // Whether each packet is present whole or not at all.
  template <int kPacket>
  __device__ __forceinline__ bool fills_packets() const {
    constexpr uint32_t kOnePacket = (1u << kPacket) - 1;
    return (present & (0xffffu / kOnePacket)) * kOnePacket == present;
  }

  template <class T, int kCount, class Conversion>
  __device__ __forceinline__ void read_rare(const Operand& operand, Conversion conversion,
                                            T (&to)[kCount]) const {
    // Four loads at a time are in flight, since the conversion is a call.
    const int bytes = size_of(operand.dtype);
    JR_UNROLL
    for (int first = 0; first < kCount; first += 4) {
      uint64_t bits[4];
      JR_UNROLL
      for (int i = 0; i < 4; ++i) {
        bits[i] =
            present >> (first + i) & 1 ? load_bits(operand.data + at(first + i) * bytes, bytes) : 0;
      }
      JR_UNROLL
      for (int i = 0; i < 4; ++i) to[first + i] = conversion(bits[i]);
    }
  }
};

// Slots kBegin to kEnd of a thread's terms. Every index is known when compiling, so that the terms
// stay in registers.
template <class Terms, int kBegin = 0, int kEnd = Terms::kCount>
class Block : public BlockReading<Block<Terms, kBegin, kEnd>, typename Terms::Element> {
 public:
  static constexpr bool kGuarded = true;

  JR_INLINE explicit Block(const Terms& terms) : terms_(terms) {}

  JR_INLINE int size() const { return kEnd - kBegin; }
  JR_INLINE auto raw(int i, int role = kFirst) const { return terms_.values[role][kBegin + i]; }
  JR_INLINE bool valid(int i) const { return terms_.valid >> (kBegin + i) & 1; }
  JR_INLINE int64_t position(int64_t i) const {
    return terms_.position + terms_.geometry.slot_distance(kBegin + int(i & 15));
  }

  template <class Visit>
  JR_INLINE void visit_each(Visit visit) const {
    JR_UNROLL
    for (int i = 0; i < kEnd - kBegin; ++i) {
      // Short rows stop early. Testing every slot would keep the terms' work from overlapping.
      if (i % 4 == 0 && terms_.valid >> (kBegin + i) == 0) break;
      visit(i);
    }
  }

  template <class Visit>
  JR_INLINE void peek_each(Visit visit) const {
    visit_each(visit);
  }

  template <class Visit>
  JR_INLINE void peek_pairs(Visit visit) const {
    visit_each([&](int i) JR_LAMBDA { visit(i, i); });
  }

  template <int kRun, class Visit>
  JR_INLINE void for_each_run(Visit visit) const {
    if constexpr (kBegin + kRun < kEnd) {
      visit(Block<Terms, kBegin, kBegin + kRun>(terms_));
      if (terms_.valid >> (kBegin + kRun) == 0) return;
      Block<Terms, kBegin + kRun, kEnd>(terms_).template for_each_run<kRun>(visit);
    } else {
      visit(*this);
    }
  }

 private:
  const Terms& terms_;
};

template <class R, int kSlots = kBytesPerThread / (sizeof(typename R::Input) * R::kOperands)>
struct Terms {
  using Element = typename R::Input;
  static constexpr int kCount = kSlots;

  const Geometry& geometry;
  int64_t position = 0;  // of slot 0 among the output's terms
  uint32_t valid = 0;
  Element values[R::kOperands][kCount] = {};

  __device__ __forceinline__ void load(const Problem& problem, const Offsets& origin,
                                       const Offsets& stride, const uint32_t* rows,
                                       uint32_t present) {
    const auto slots = [&](int role) JR_LAMBDA {
      return Slots{geometry, origin[role], stride[role], rows, present};
    };
    JR_UNROLL
    for (int role = 0; role < R::kOperands; ++role) {
      slots(role).read(problem.operands[role], problem.options.truth, values[role]);
    }
    valid = present;
    if (problem.operands[kMask].data) {
      uint8_t kept[kCount];
      slots(kMask).load(problem.operands[kMask], kept);
      JR_UNROLL
      for (int i = 0; i < kCount; ++i) valid &= ~(uint32_t{kept[i] == 0} << i);
    }
    if (problem.skip_nan) skip_nans();
  }

  __device__ __forceinline__ void skip_nans() {
    JR_UNROLL
    for (int i = 0; i < kCount; ++i) valid &= ~(uint32_t{is_nan(values[kFirst][i])} << i);
  }

  // Makes one element of any dtype the term in slot 0.
  __device__ __forceinline__ void load_one(const Operand& operand, int64_t offset, bool truth) {
    const int bytes = size_of(operand.dtype);
    JR_UNROLL
    for (int role = 0; role < R::kOperands; ++role) {
      values[role][0] = convert<Element>(load_bits(operand.data + (offset + role) * bytes, bytes),
                                         operand.dtype, truth);
    }
    valid = 1;
  }
};

}  // namespace jaxreduce::cuda
